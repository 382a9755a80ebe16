//! What the worker asks of a runtime.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;

use super::protocol::{Evidence, Logits, MatmulError, ModelFile, Started};
use super::trace::Trace;
use crate::run::Placement;
use crate::task::{Sequence, Text};

const NO_VOCABULARY: &str = "only a GGUF file has a vocabulary of its own";

/// Told of each pass as it ends: how many tokens are done, and how many there are in all.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A runtime that has found its device.
pub trait Backend {
    fn probe(&self) -> Result<(Vec<MatmulError>, Placement)>;
    fn load(&self, model: ModelFile, progress: Progress) -> Result<Box<dyn Reader + '_>>;
    fn load_vocabulary(&self, _weights: &Path) -> Result<Box<dyn Reader + '_>> {
        anyhow::bail!(NO_VOCABULARY)
    }
}

/// A loaded model.
pub trait Reader {
    /// `None` means that sharing prefixes changed a bit, and so nothing was read.
    fn read(&mut self, batches: &[Vec<Sequence>], extra_padding: bool, progress: Progress) -> Result<Option<Logits>>;
    fn encode(&self, _text: &Text, _max_length: usize) -> Result<Vec<u32>> {
        anyhow::bail!(NO_VOCABULARY)
    }
    fn spell(&self, _ids: &[u32]) -> Result<Vec<String>> {
        anyhow::bail!(NO_VOCABULARY)
    }
    fn trace(&mut self, pass: &[Sequence], nodes: Range<usize>, progress: Progress) -> Result<Trace>;
    fn evidence(&self) -> Evidence;
}

impl Started {
    /// Only while a runtime starts, before it has threads of its own.
    pub(super) fn set_variable(&mut self, name: &str, value: &str) {
        // SAFETY: the worker's one other thread only reads standard input.
        unsafe { std::env::set_var(name, value) };
        self.variables.insert(name.to_owned(), value.to_owned());
    }
}
