//! Detects what a path contains from file names alone.

use std::path::{Path, PathBuf};

use super::hub_id::{HubId, is_hub_id};
use super::test_data::test_data_sets;
use super::weights::CHECKPOINT_FILES;
use super::{openjevx, shards};
use crate::util::files;

pub const MANIFEST_NAMES: [&str; 2] = ["noulxp.json", "odxp.json"];
const ARCHIVES: [&str; 9] = ["tar", "tgz", "gz", "zip", "zst", "xz", "bz2", "7z", "rar"];

pub fn manifest_in(folder: &Path) -> Option<PathBuf> {
    let present = |name: &str| Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
    let openjevx = || present(openjevx::GRAPH).map(|_| folder.join(openjevx::CONFIG));
    MANIFEST_NAMES.into_iter().find_map(present).or_else(openjevx)
}

/// Whether `path` is a decision package's folder or manifest.
pub fn is_package(path: &Path) -> bool {
    if path.is_dir() { manifest_in(path).is_some() } else { MANIFEST_NAMES.iter().any(|name| path.ends_with(name)) }
}

/// Whether `path` is a model that comes with expected answers: a decision package, or a graph with ONNX's test data.
pub fn holds_own_reference(path: &Path) -> bool {
    let folder = if is_weights(path, "onnx") { &path.with_file_name(".") } else { path };
    is_package(path) || !test_data_sets(folder).is_empty()
}

pub fn is_checkpoint_file(path: &Path) -> bool {
    CHECKPOINT_FILES.iter().any(|name| path.ends_with(name)) && !path.is_dir()
}

/// The PyTorch weights that a `--reference` names, also in a folder that has an export beside them.
pub fn checkpoint_at(path: &Path) -> Option<PathBuf> {
    let in_folder = || Contents::of(path).checkpoint.filter(|_| !holds_own_reference(path));
    is_checkpoint_file(path).then(|| path.to_owned()).or_else(in_folder)
}

pub fn names_a_checkpoint(reference: &Path) -> bool {
    is_hub_id(reference) || checkpoint_at(reference).is_some()
}

/// The name of a package's folder, whether `path` is the folder or a file in it.
pub(super) fn folder_name(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let folder = if absolute.is_file() { absolute.parent().unwrap_or(&absolute) } else { &absolute };
    folder.file_name().map_or_else(|| "package".to_owned(), |name| name.to_string_lossy().into_owned())
}

/// The model's name in reports, whether `path` is its folder or one of its files.
pub fn model_name(path: &Path) -> String {
    if let Some(Ok(id)) = HubId::of(path) {
        let is_file = ["gguf", "onnx"].iter().any(|format| is_weights(path, format)) && !id.file.is_empty();
        return if is_file {
            model_name(&Path::new("/hub").join(id.name()).join(&id.file))
        } else {
            id.name().to_owned()
        };
    }
    if is_checkpoint_file(path) {
        return model_name(&path.with_file_name("."));
    }
    let is_file = is_weights(path, "gguf") || (is_weights(path, "onnx") && !path.ends_with(openjevx::GRAPH));
    if !is_file && (is_package(path) || !path.is_dir()) {
        return folder_name(path);
    }
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let names: Vec<_> = absolute.iter().rev().map(|name| name.to_string_lossy()).collect();
    let names: Vec<&str> = names.iter().map(|name| &**name).collect();
    let (file, folders) = names.split_at(usize::from(is_file));
    let folder = match if is_file { folders.strip_prefix(&["onnx"]).unwrap_or(folders) } else { folders } {
        // The Hugging Face cache stores a model in `models--OWNER--NAME/snapshots/COMMIT`.
        [_, "snapshots", repository, ..] => repository.rsplit("--").next().unwrap_or_default(),
        [folder, _, ..] if *folder != ".." => folder,
        _ => "model",
    };
    match file {
        [file] if file.starts_with("model") => format!("{folder}/{file}"),
        [file] => (*file).to_owned(),
        _ => folder.to_owned(),
    }
}

pub fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ARCHIVES.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Files that only a decision package has.
const PACKAGE_FILES: [&str; 6] =
    ["noulxp.json", "odxp.json", "conformance.json", "calibration.json", "prompt.json", "template.json"];

pub struct Contents {
    /// The ONNX files in the folder and in its `onnx` subfolder.
    pub graphs: Vec<PathBuf>,
    /// The first shard of each GGUF model, even if that shard is missing.
    pub ggufs: Vec<PathBuf>,
    /// The PyTorch weights that transformers would load, or their index.
    pub checkpoint: Option<PathBuf>,
    /// The folder has a package's files but no manifest. Its weights must not be mistaken for another kind of model.
    pub is_a_broken_package: bool,
}

pub fn is_weights(path: &Path, format: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(format)) && !path.is_dir()
}

impl Contents {
    pub fn of(folder: &Path) -> Self {
        let entries = |folder: &Path| files::entries(folder).unwrap_or_default();
        let (own, inner) = (entries(folder), entries(&folder.join("onnx")));
        let named = |test: &dyn Fn(&str) -> bool| own.iter().filter_map(|path| path.file_name()?.to_str()).any(test);
        let mut ggufs: Vec<PathBuf> =
            own.iter().filter(|it| is_weights(it, "gguf")).map(|it| shards::first(it)).collect();
        ggufs.dedup();
        let has_config = named(&|name| ["config.json", "genai_config.json"].contains(&name));
        Self {
            graphs: own.iter().chain(&inner).filter(|path| is_weights(path, "onnx")).cloned().collect(),
            ggufs,
            checkpoint: CHECKPOINT_FILES
                .iter()
                .find(|file| named(&|name| name == **file))
                .filter(|_| named(&|name| name == "config.json"))
                .map(|file| folder.join(file)),
            is_a_broken_package: !has_config && named(&|name| PACKAGE_FILES.iter().any(|file| name.starts_with(file))),
        }
    }
}
