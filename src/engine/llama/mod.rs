//! llama.cpp. The safe crate has no hook for watching nodes, so models and contexts use its `sys` crate.

mod backends;
mod context;
mod jobs;
mod model;
mod narrow;
mod probe;
mod reader;
mod runtime;
mod tensor;
mod tracing;
mod watch;
mod widen;

use std::path::Path;

pub use runtime::{Llama, version};

use super::backend::{Backend, Progress, Reader};
use super::protocol::{MatmulError, ModelFile};
use crate::run::Placement;

impl Backend for Llama {
    fn probe(&self) -> anyhow::Result<(Vec<MatmulError>, Placement)> {
        let (products, sightings) = probe::run(self.device)?;
        Ok((products, Placement::new(&self.device_name, &sightings)))
    }

    fn load(&self, model: ModelFile, progress: Progress) -> anyhow::Result<Box<dyn Reader + '_>> {
        let ModelFile::Gguf(file) = model else { anyhow::bail!("llama.cpp was given an ONNX file") };
        Ok(Box::new(reader::LlamaRunner::new(self, model::LoadedModel::load(self, &file, progress)?)))
    }

    fn load_vocabulary(&self, weights: &Path) -> anyhow::Result<Box<dyn Reader + '_>> {
        Ok(Box::new(reader::LlamaRunner::new(self, model::LoadedModel::vocabulary_only(weights)?)))
    }
}
