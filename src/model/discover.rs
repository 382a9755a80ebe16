//! Finding the packages in folders. Whatever may hold a model is kept, so that it fails if it cannot be opened.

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
    /// Its folder's name, or its path below the folder that was named.
    pub name: String,
}

#[derive(Default)]
pub struct Found {
    pub packages: Vec<Located>,
    /// Files and folders that hold no model.
    pub left_out: Vec<PathBuf>,
    /// More than one path was named, or a folder of packages.
    pub several: bool,
}

/// Replaces each folder of packages by all that is in it, at any depth.
pub fn discover(paths: &[PathBuf]) -> Found {
    let mut found = Found { several: paths.len() > 1, ..Found::default() };
    for path in paths {
        let mut search = Search { root: path, visited: Visited::default(), packages: Vec::new(), left_out: Vec::new() };
        if path.is_dir() && !is_package(path) {
            search.folder(path, false);
        }
        // It is a model, or a broken one, or holds none. Opening it says which.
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

/// As `discover`, with each graph of a folder that has several.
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
    /// Inside a package, files and folders of weights are that package's own, and only manifests count.
    fn folder(&mut self, folder: &Path, in_package: bool) {
        if !self.visited.is_new(folder) {
            return;
        }
        let Ok(entries) = files::entries(folder) else { return self.keep(folder) };
        let contents = Contents::of(folder);
        // In a folder of GGUF files alone, each file is a model.
        let only_ggufs = !contents.ggufs.is_empty() && contents.graphs.is_empty() && !contents.is_a_broken_package;
        let has_ggufs = only_ggufs && !in_package && !is_package(folder);
        let has_model_files = !contents.graphs.is_empty() || entries.iter().any(|entry| is_model_file(entry));
        let holds_model = is_package(folder) || (!in_package && !has_ggufs && has_model_files);
        match &contents.ggufs[..] {
            _ if !has_ggufs => {}
            [_] => self.keep(folder),
            several => several.iter().for_each(|gguf| self.keep(gguf)),
        }
        if holds_model {
            self.keep(folder);
        } else if entries.is_empty() && !in_package {
            self.left_out.push(folder.to_owned());
        }
        for entry in entries {
            match fs::metadata(&entry) {
                Ok(metadata) if metadata.is_dir() => self.folder(&entry, in_package || holds_model),
                _ if in_package || holds_model || is_weights(&entry, "gguf") => {}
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

fn is_model_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !path.is_dir() && WEIGHTS_FILES.iter().chain(&COMPANION_FILES).any(|part| name.contains(part))
}
