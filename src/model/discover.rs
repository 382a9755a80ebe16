//! Finds the models in folders. Anything that might be a model is included, so that a broken one fails the check.

use std::fs;
use std::path::{Path, PathBuf};

use super::paths::{Contents, is_archive, is_package, is_weights, model_name};
use crate::util::files;
use crate::util::files::Visited;

/// Substrings of the names of weights files, and of the files that come with them.
const WEIGHTS_FILES: [&str; 4] = [".onnx", ".gguf", ".safetensors", "pytorch_model"];
const COMPANION_FILES: [&str; 5] =
    ["noulxp.json", "odxp.json", "conformance.json", "calibration.json", "tokenizer.json"];

pub struct Located {
    pub path: PathBuf,
    /// The model's name, or its path relative to the folder that was searched.
    pub name: String,
}

#[derive(Default)]
pub struct Found {
    pub packages: Vec<Located>,
    /// Files and folders that were skipped because they contain no model.
    pub left_out: Vec<PathBuf>,
    /// Whether the user gave more than one path, or a folder of models.
    pub several: bool,
}

/// Expands each folder of models into the models that it contains, recursively.
pub fn discover(paths: &[PathBuf]) -> Found {
    let mut found = Found { several: paths.len() > 1, ..Found::default() };
    for path in paths {
        let mut search = Search { root: path, visited: Visited::default(), packages: Vec::new(), left_out: Vec::new() };
        if path.is_dir() && !is_package(path) {
            search.folder(path, false);
        }
        // The path is a single model, a broken model or no model at all. Opening it will report which.
        if search.packages.iter().all(|only| only.path == *path) {
            found.packages.push(Located { path: path.clone(), name: model_name(path) });
        } else {
            found.several = true;
            found.packages.append(&mut search.packages);
            found.left_out.append(&mut search.left_out);
        }
    }
    found
}

/// Like `discover`, but a folder with several ONNX graphs gives one entry per graph.
pub fn variants(paths: &[PathBuf]) -> Found {
    let mut found = discover(paths);
    let each_graph = |located: Located| match Contents::of(&located.path).graphs {
        graphs if graphs.len() > 1 && !is_package(&located.path) => {
            graphs.into_iter().map(|path| Located { name: model_name(&path), path }).collect()
        }
        _ => vec![located],
    };
    found.packages = found.packages.into_iter().flat_map(each_graph).collect();
    found
}

struct Search<'a> {
    root: &'a Path,
    visited: Visited,
    packages: Vec<Located>,
    left_out: Vec<PathBuf>,
}

impl Search<'_> {
    /// Inside a model's folder, weights belong to that model, so only a manifest marks a nested model.
    fn folder(&mut self, folder: &Path, in_model: bool) {
        if !self.visited.is_new(folder) {
            return;
        }
        let Ok(entries) = files::entries(folder) else { return self.keep(folder) };
        let contents = Contents::of(folder);
        // If a folder has only GGUF files, each file is a separate model.
        let only_ggufs = !contents.ggufs.is_empty() && contents.graphs.is_empty() && !contents.is_a_broken_package;
        let has_ggufs = only_ggufs && !in_model && !is_package(folder);
        let has_model_files = !contents.graphs.is_empty() || entries.iter().any(|entry| is_model_file(entry));
        let holds_model = is_package(folder) || (!in_model && !has_ggufs && has_model_files);
        match &contents.ggufs[..] {
            _ if !has_ggufs => {}
            [_] => self.keep(folder),
            several => several.iter().for_each(|gguf| self.keep(gguf)),
        }
        if holds_model {
            self.keep(folder);
        } else if entries.is_empty() && !in_model {
            self.left_out.push(folder.to_owned());
        }
        for entry in entries {
            match fs::metadata(&entry) {
                Ok(metadata) if metadata.is_dir() => self.folder(&entry, in_model || holds_model),
                _ if in_model || holds_model || is_weights(&entry, "gguf") => {}
                Ok(_) if !is_archive(&entry) => self.left_out.push(entry),
                _ => self.keep(&entry),
            }
        }
    }

    fn keep(&mut self, path: &Path) {
        let below = path.strip_prefix(self.root).unwrap_or(path).to_string_lossy().into_owned();
        let name = if below.is_empty() { model_name(path) } else { below };
        self.packages.push(Located { path: path.to_owned(), name });
    }
}

/// Whether a file with this name, inside a model's folder, may be read by a runtime or a server.
pub fn may_belong_to_a_model(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_metadata = ["config", "token", "vocab", "merges", "modules", "template"].iter().any(|it| name.contains(it));
    let has_extension = |all: &[&str]| path.extension().is_some_and(|extension| all.iter().any(|it| extension == *it));
    has_extension(&["onnx", "gguf", "safetensors", "bin", "model", "jinja", "data", "onnx_data", "pb"])
        || (is_metadata && has_extension(&["json", "txt"]))
}

fn is_model_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !path.is_dir() && WEIGHTS_FILES.iter().chain(&COMPANION_FILES).any(|part| name.contains(part))
}
