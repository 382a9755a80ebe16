//! Locates the files of a Hugging Face folder.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::config::GENAI_CONFIG;

use crate::util::{Result, files, limits};

/// The folders to search for a graph's config and tokenizer files.
pub struct Layout {
    folders: Vec<PathBuf>,
    /// The files found so far, each with its role.
    pub opened: Vec<(String, PathBuf)>,
}

impl Layout {
    /// `named` is the folder that the user gave, if any. It is searched first.
    pub fn of(graph: &Path, named: Option<&Path>) -> Self {
        let beside = graph.with_file_name("");
        let whole = || {
            ["config.json", GENAI_CONFIG].iter().any(|name| beside.join(name).exists())
                && beside.join("tokenizer.json").exists()
        };
        let is_inner = || std::path::absolute(beside.join(".")).is_ok_and(|it| it.ends_with("onnx")) || !whole();
        // Prefer the lexical parent to `..`, which leads somewhere else if the folder is a symlink.
        let parent = beside.parent().filter(|_| beside.file_name().is_some());
        let above = || is_inner().then(|| parent.map_or(beside.join(".."), Path::to_owned));
        let folders = match named {
            Some(named) => vec![named.to_owned(), beside.clone()],
            None => [beside.clone()].into_iter().chain(above()).collect(),
        };
        Self { folders, opened: Vec::new() }
    }

    /// A vision model has no tokenizer to mark its folder, so the parent is searched only from a folder named `onnx`.
    pub fn of_vision_graph(graph: &Path, named: Option<&Path>) -> Self {
        let mut layout = Self::of(graph, named);
        if named.is_none() && !std::path::absolute(graph).is_ok_and(|it| it.with_file_name("").ends_with("onnx")) {
            layout.folders.truncate(1);
        }
        layout
    }

    /// A dangling symlink counts as found, so that it causes an error instead of being treated as an absent file.
    pub fn find(&mut self, role: &str, name: &str) -> Option<PathBuf> {
        let path = self.folders.iter().map(|folder| folder.join(name)).find(|path| path.symlink_metadata().is_ok())?;
        self.opened.push((role.to_owned(), path.clone()));
        Some(path)
    }

    pub fn read<T: DeserializeOwned>(&mut self, role: &str, name: &str) -> Result<Option<T>> {
        let read = |path: PathBuf| {
            files::check_present(&path)?;
            let text = files::read_text(&path, &limits::SETTINGS_FILE)?;
            files::parse_json(&files::without_python_floats(&text)).map_err(|failure| failure.at(path.display()))
        };
        self.find(role, name).map(read).transpose()
    }
}
