//! The llama.cpp engine. The safe crate has no hook for observing nodes, so models and contexts use the `sys` crate.

mod backends;
mod context;
mod dequantizing;
mod jobs;
mod model;
mod precision;
mod runner;
mod runtime;
mod self_test;
mod tensor;
mod tracing;
mod upcast;
mod watch;

use std::path::Path;

pub use runtime::{Llama, version};

use super::backend::{Backend, Progress, Runner};
use super::protocol::{MatmulError, ModelFile};
use crate::run::Placement;

impl Backend for Llama {
    fn self_test(&self) -> anyhow::Result<(Vec<MatmulError>, Placement)> {
        let (matmuls, sightings) = self_test::run(self.device)?;
        Ok((matmuls, Placement::new(&self.device_name, &sightings)))
    }

    fn load(&self, model: ModelFile, progress: Progress) -> anyhow::Result<Box<dyn Runner + '_>> {
        let ModelFile::Gguf(file) = model else { anyhow::bail!("llama.cpp was given an ONNX file") };
        Ok(Box::new(runner::LlamaRunner::new(
            self,
            model::LoadedModel::load(self, &file, progress)?,
            file.has_long_rope,
        )))
    }

    fn load_vocabulary(&self, weights: &Path) -> anyhow::Result<Box<dyn Runner + '_>> {
        Ok(Box::new(runner::LlamaRunner::new(self, model::LoadedModel::vocabulary_only(weights)?, false)))
    }
}
