//! Where a Hugging Face folder keeps its files, and how to export one that has no graph.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::config::Config;
use crate::task::{Output, Task};
use crate::util::{Failure, Result, files, limits, shell_line};

/// The folders that hold a graph's other files, and those files that were read.
pub struct Layout {
    folders: Vec<PathBuf>,
    /// By their roles.
    pub opened: Vec<(String, PathBuf)>,
}

impl Layout {
    /// The folder that was named comes first.
    pub fn of(graph: &Path, named: Option<&Path>) -> Self {
        let beside = graph.with_file_name("");
        let whole = || ["config.json", "tokenizer.json"].iter().all(|name| beside.join(name).exists());
        let is_inner = || std::path::absolute(beside.join(".")).is_ok_and(|it| it.ends_with("onnx")) || !whole();
        // Not `..` where the path names a parent, since that would follow a link to a folder somewhere else.
        let parent = beside.parent().filter(|_| beside.file_name().is_some());
        let above = || is_inner().then(|| parent.map_or(beside.join(".."), Path::to_owned));
        let folders = match named {
            Some(named) => vec![named.to_owned(), beside.clone()],
            None => [beside.clone()].into_iter().chain(above()).collect(),
        };
        Self { folders, opened: Vec::new() }
    }

    /// A link to nowhere counts, so that it fails and is not taken for a file that the model lacks.
    pub fn find(&mut self, role: &str, name: &str) -> Option<PathBuf> {
        let path = self.folders.iter().map(|folder| folder.join(name)).find(|path| path.symlink_metadata().is_ok())?;
        self.opened.push((role.to_owned(), path.clone()));
        Some(path)
    }

    pub fn read<T: DeserializeOwned>(&mut self, role: &str, name: &str) -> Result<Option<T>> {
        let read =
            |path: PathBuf| files::check_present(&path).and_then(|()| files::read_json(&path, &limits::SETTINGS_FILE));
        self.find(role, name).map(read).transpose()
    }
}

pub fn how_to_export(folder: &Path, given: Option<Task>) -> Failure {
    let config = Layout::of(&folder.join("model.onnx"), Some(folder)).read::<Config>("config", "config.json");
    let stated = || Some(config.ok()??.task()?.0).filter(|_| !folder.join("1_Pooling").exists());
    let task = match given.or_else(stated).map(|task| task.definition().output) {
        Some(Output::LabelLogits | Output::OneLogit) => "text-classification",
        Some(Output::LabelLogitsPerToken) => "token-classification",
        Some(Output::VocabularyLogits) => "text-generation",
        Some(Output::Embedding | Output::Declared) | None => "feature-extraction",
    };
    let (from, to) = (folder.to_string_lossy(), folder.join("onnx"));
    let words = ["optimum-cli", "export", "onnx", "--model", &from, "--task", task, "--library-name", "transformers"];
    let command = shell_line(words.into_iter().chain([&*to.to_string_lossy()]));
    let message = format!("{} holds PyTorch weights, and no ONNX graph or GGUF to check", folder.display());
    Failure::invalid(message, format!("`pip install optimum-onnx`, then export it: {command}"))
}
