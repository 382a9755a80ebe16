//! Rows to logits, with evidence of where they ran. This runs in the worker process, and holds all the `unsafe`.
#![allow(unsafe_code)]

mod cuda;
mod lanes;
mod llama;
mod onnx;
mod probe;
pub mod protocol;
pub mod system;
mod vulkan;
mod worker;

pub use cuda::{cuda_libraries_of, cuda_major};
pub use llama::version as llama_version;
pub use worker::serve;

use crate::placement::Placement;
use crate::settings::Engine;
use crate::task::decision::Row;
use protocol::{Evidence, Logits, Product, Setup, Started};

/// Told of each pass as it ends: how many tokens are done, and how many there are in all.
type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A runtime that has found its device.
trait Backend {
    fn probe(&self) -> anyhow::Result<(Vec<Product>, Placement)>;
    fn load(&self, model: protocol::ModelFile, progress: Progress) -> anyhow::Result<Box<dyn Reader + '_>>;
    fn tokenize(&self, _weights: &std::path::Path, _texts: &[String]) -> anyhow::Result<Vec<Vec<u32>>> {
        anyhow::bail!("only a GGUF file has a tokenizer of its own")
    }
}

/// A loaded model.
trait Reader {
    /// Each request's rows. `None` means that sharing prefixes changed a bit, and so nothing was read.
    fn read(&mut self, requests: &[Vec<Row>], progress: Progress) -> anyhow::Result<Option<Logits>>;
    fn read_padded(&mut self, _requests: &[Vec<Row>], _progress: Progress) -> anyhow::Result<Option<Logits>> {
        anyhow::bail!("only an ONNX graph is given padding")
    }
    fn evidence(&self) -> Evidence;
}

fn start(setup: Setup) -> anyhow::Result<(Box<dyn Backend>, Started)> {
    Ok(match setup.engine {
        Engine::Onnx => onnx::Onnx::start(setup).map(|(onnx, started)| (Box::new(onnx) as _, started))?,
        Engine::Llama => llama::Llama::start(setup).map(|(llama, started)| (Box::new(llama) as _, started))?,
    })
}

impl Started {
    /// Only while a runtime starts, before it has threads of its own.
    fn set_variable(&mut self, name: &str, value: &str) {
        // SAFETY: the worker's one other thread only reads standard input.
        unsafe { std::env::set_var(name, value) };
        self.variables.insert(name.to_owned(), value.to_owned());
    }
}
