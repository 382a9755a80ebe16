//! The interface that the worker needs from a runtime.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;

use super::protocol::{ArrayPass, Evidence, Logits, MatmulError, ModelFile, Started};
use super::trace::{Trace, TracedPass};
use crate::run::Placement;
use crate::task::arrays::Arrays;
use crate::task::{Sequence, Text};

const NO_VOCABULARY: &str = "only GGUF files have a built-in vocabulary";

/// Called after each forward pass with the number of tokens done and the total.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A runtime that has found its device.
pub trait Backend {
    fn self_test(&self) -> Result<(Vec<MatmulError>, Placement)>;
    fn load(&self, model: ModelFile, progress: Progress) -> Result<Box<dyn Runner + '_>>;
    fn load_vocabulary(&self, _weights: &Path) -> Result<Box<dyn Runner + '_>> {
        anyhow::bail!(NO_VOCABULARY)
    }
}

/// A loaded model.
pub trait Runner {
    /// Returns `None` if prefix sharing changed any bit of the output, in which case the results are discarded.
    fn forward(&mut self, batches: &[Vec<Sequence>], extra_padding: bool, progress: Progress)
    -> Result<Option<Logits>>;
    fn run_path(
        &mut self,
        batches: &[Vec<Sequence>],
        extra_padding: bool,
        progress: Progress,
    ) -> Result<(Logits, Evidence)>;

    /// Returns each pass's outputs, and the compute time in milliseconds.
    fn run_arrays(&mut self, _: &[ArrayPass], _is_path: bool, _: Progress) -> Result<(Vec<Arrays>, f64, Evidence)> {
        anyhow::bail!("only ONNX graphs take arrays")
    }

    fn draft(&mut self, ids: Vec<u32>, count: usize, progress: Progress) -> Result<Vec<u32>>;

    fn set_context(&mut self, _tokens: usize) {}

    fn tokenize(&self, _text: &Text, _max_length: usize) -> Result<Vec<u32>> {
        anyhow::bail!(NO_VOCABULARY)
    }
    fn detokenize(&self, _ids: &[u32]) -> Result<Vec<String>> {
        anyhow::bail!(NO_VOCABULARY)
    }
    fn trace(&mut self, pass: &TracedPass, nodes: Range<usize>, progress: Progress) -> Result<Trace>;
    fn evidence(&self) -> Evidence;
}

impl Started {
    /// Call this only while a runtime is starting, before it has threads of its own.
    pub(super) fn set_variable(&mut self, name: &str, value: &str) {
        // SAFETY: the worker's one other thread only reads standard input.
        unsafe { std::env::set_var(name, value) };
        self.variables.insert(name.to_owned(), value.to_owned());
    }
}
