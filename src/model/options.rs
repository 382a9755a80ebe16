//! What the caller says about opening models.

use std::path::PathBuf;

use crate::task::{Pooling, Task};

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub skip_hashes: bool,
    /// For a folder that has none.
    pub tokenizer: Option<PathBuf>,
    /// In place of a package's own.
    pub weights: Option<PathBuf>,
    /// These four overrule the files of a model with no manifest.
    pub task: Option<Task>,
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
    pub max_length: Option<usize>,
}

impl OpenOptions {
    pub fn files(&self) -> Vec<PathBuf> {
        self.tokenizer.iter().chain(&self.weights).cloned().collect()
    }

    /// The first flag given that only an embedder takes.
    pub(super) fn embedding_flag(&self) -> Option<&'static str> {
        self.pooling.map(|_| "--pooling").or(self.normalize.map(|_| "--normalize"))
    }

    /// The first flag given that only a model with no manifest takes.
    pub(super) fn inference_flag(&self) -> Option<&'static str> {
        self.task.map(|_| "--task").or(self.max_length.map(|_| "--max-length")).or(self.embedding_flag())
    }
}
