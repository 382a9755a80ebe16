//! llama.cpp. The safe crate has no hook for watching nodes, so models and contexts use its `sys` crate.

mod backends;
mod context;
mod devices;
mod jobs;
mod model;
mod narrow;
mod probe;
mod reader;
mod tensor;
mod watch;
mod widen;

use std::path::Path;

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_sys_2 as sys;

use super::protocol::{ModelFile, Product, Setup, Started};
use super::system::text;
use super::{Backend, Progress, Reader};
use crate::placement::Placement;
use crate::settings::Device;

pub struct Llama {
    setup: Setup,
    device: sys::ggml_backend_dev_t,
    /// As the evidence names it: `CPU`, `CUDA0`.
    device_name: String,
    _backend: LlamaBackend,
}

pub fn version() -> String {
    // SAFETY: both return static strings, and need no set-up.
    unsafe { format!("llama.cpp {} (ggml {})", text(sys::llama_version()), text(sys::ggml_version())) }
}

impl Llama {
    pub fn start(setup: Setup) -> anyhow::Result<(Self, Started)> {
        backends::log_errors_only();
        let mut started =
            Started { backend: version(), offers: backends::offered(&setup.library), ..Started::default() };
        let vulkan = devices::prepare(&setup.device, &mut started)?;
        let variant = backends::load(&setup)?;
        let backend = LlamaBackend::init()?;
        started.libraries.insert("CPU variant".into(), variant);
        let found = devices::find(&setup.device, vulkan, &mut started)?;
        // SAFETY: the index comes from the registry, which never shrinks here.
        let device = unsafe { sys::ggml_backend_dev_get(found.index) };
        Ok((Self { setup, device, device_name: found.name, _backend: backend }, started))
    }

    fn on_cpu(&self) -> bool {
        self.setup.device == Device::Cpu
    }
}

impl Backend for Llama {
    fn probe(&self) -> anyhow::Result<(Vec<Product>, Placement)> {
        let (products, sightings) = probe::run(self.device)?;
        Ok((products, Placement::new(&self.device_name, &sightings)))
    }

    fn load(&self, model: ModelFile, progress: Progress) -> anyhow::Result<Box<dyn Reader + '_>> {
        let ModelFile::Gguf(file) = model else { anyhow::bail!("llama.cpp was given an ONNX file") };
        Ok(Box::new(reader::Decoder::new(self, model::LoadedModel::load(self, &file, progress)?)))
    }

    fn tokenize(&self, weights: &Path, texts: &[String]) -> anyhow::Result<Vec<Vec<u32>>> {
        let model = model::LoadedModel::vocabulary_only(weights)?;
        Ok(texts.iter().map(|text| model.tokenize(text)).collect())
    }
}
