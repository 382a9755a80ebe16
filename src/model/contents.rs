//! The weights that a folder with no manifest holds, by the files' names.

use std::path::{Path, PathBuf};

use super::shards;
use crate::util::walk;

/// Only a package has these.
const PACKAGE_FILES: [&str; 6] =
    ["noulxp.json", "odxp.json", "conformance.json", "calibration.json", "prompt.json", "template.json"];

pub struct Contents {
    /// In the folder, or in its `onnx`.
    pub graphs: Vec<PathBuf>,
    /// The first shard of each, whether or not it is there.
    pub ggufs: Vec<PathBuf>,
    pub has_pytorch_weights: bool,
    /// It has a package's files and no manifest, so its weights must not pass for another kind of model.
    pub is_a_broken_package: bool,
}

pub fn is_weights(path: &Path, format: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(format)) && !path.is_dir()
}

impl Contents {
    pub fn of(folder: &Path) -> Self {
        let entries = |folder: &Path| walk::entries(folder).unwrap_or_default();
        let (own, inner) = (entries(folder), entries(&folder.join("onnx")));
        let named = |test: &dyn Fn(&str) -> bool| own.iter().filter_map(|path| path.file_name()?.to_str()).any(test);
        let mut ggufs: Vec<PathBuf> =
            own.iter().filter(|it| is_weights(it, "gguf")).map(|it| shards::first(it)).collect();
        ggufs.dedup();
        let has_config = named(&|name| name == "config.json");
        Self {
            graphs: own.iter().chain(&inner).filter(|path| is_weights(path, "onnx")).cloned().collect(),
            ggufs,
            has_pytorch_weights: has_config
                && named(&|name| name.ends_with(".safetensors") || name.starts_with("pytorch_model")),
            is_a_broken_package: !has_config && named(&|name| PACKAGE_FILES.iter().any(|file| name.starts_with(file))),
        }
    }

    /// Then each is a model of its own, and the folder is none.
    pub fn is_only_ggufs(&self) -> bool {
        !self.ggufs.is_empty() && self.graphs.is_empty() && !self.is_a_broken_package
    }
}
