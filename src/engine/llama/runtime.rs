//! Starting llama.cpp on a device.

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_sys_2 as sys;

use super::{backends, devices};
use crate::engine::protocol::{Setup, Started};
use crate::engine::system::text;
use crate::settings::Device;

pub struct Llama {
    pub setup: Setup,
    pub device: sys::ggml_backend_dev_t,
    /// As the evidence names it: `CPU`, `CUDA0`.
    pub device_name: String,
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

    pub fn on_cpu(&self) -> bool {
        self.setup.device == Device::Cpu
    }
}
