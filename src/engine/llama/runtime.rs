//! Starts llama.cpp on the requested device, and identifies the hardware behind it.

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::{LlamaBackendDevice, LlamaBackendDeviceType, list_llama_ggml_backend_devices};
use llama_cpp_sys_2 as sys;

use super::backends;
use crate::engine::protocol::{Setup, Started, VulkanDevice};
use crate::engine::system::text;
use crate::engine::{cuda, vulkan};
use crate::run::Hardware;
use crate::settings::Device;
use crate::util::{Failure, Result};

pub struct Llama {
    pub setup: Setup,
    pub device: sys::ggml_backend_dev_t,
    /// The name in placement evidence, such as `CPU` or `CUDA0`.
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
        let vulkan = prepare(&setup.device, &mut started)?;
        let variant = backends::load(&setup)?;
        let backend = LlamaBackend::init()?;
        started.libraries.insert("CPU variant".into(), variant);
        let found = find_device(&setup.device, vulkan, &mut started)?;
        // SAFETY: the index comes from the registry, which never shrinks here.
        let device = unsafe { sys::ggml_backend_dev_get(found.index) };
        Ok((Self { setup, device, device_name: found.name, _backend: backend }, started))
    }

    pub fn on_cpu(&self) -> bool {
        self.setup.device == Device::Cpu
    }
}

/// Checks what must hold before the backends load. Returns the Vulkan devices if one of them was requested.
fn prepare(device: &Device, started: &mut Started) -> Result<Vec<VulkanDevice>> {
    let Some(backend) = device.llama_backend() else {
        let next = "for a GGUF model, use --device cpu, cuda, vulkan or metal";
        return Err(Failure::not_as_asked(format!("llama.cpp cannot run on {device}"), next));
    };
    if *device != Device::Cpu && !started.offers.iter().any(|offered| offered == backend) {
        let (name, bundle) = match device {
            Device::Cuda(_) => ("CUDA", "a CUDA bundle"),
            Device::Vulkan(_) => ("Vulkan", "a Linux bundle (scripts/bundle makes one)"),
            _ => ("Metal", "a Mac"),
        };
        return Err(Failure::not_as_asked(
            format!("this build of driftgate has no {name} backend for llama.cpp"),
            format!("use {bundle}, or build with `--features {backend}`"),
        ));
    }
    if device.is_vulkan() { vulkan::survey_for_llama(started) } else { Ok(Vec::new()) }
}

fn find_device(device: &Device, mut vulkan: Vec<VulkanDevice>, started: &mut Started) -> Result<LlamaBackendDevice> {
    if let Device::Cuda(gpu) = device {
        cuda::describe(*gpu, started).map_err(|failure| failure.at("this build has CUDA, but on this host"))?;
    }
    let all = list_llama_ggml_backend_devices();
    let Some(found) = all.iter().find(|found| Some(&found.name) == device.llama_name().as_ref()).cloned() else {
        return Err(missing(device, &all));
    };
    let siblings = all.iter().filter(|other| other.backend == found.backend);
    started.discrete = siblings.map(|other| other.device_type == LlamaBackendDeviceType::Gpu).collect();
    started.hardware = if *device == Device::Cpu { Hardware::Cpu } else { Hardware::Gpu };
    started.device_name = (*device != Device::Cpu).then(|| found.description.clone());
    if device.is_vulkan() {
        // Match by name, because llama.cpp has its own numbering and reports a software device as a GPU.
        vulkan.retain(|candidate| candidate.name == found.description);
        vulkan::describe_choice(&vulkan, started);
    }
    Ok(found)
}

fn missing(device: &Device, all: &[LlamaBackendDevice]) -> Failure {
    let found: Vec<String> = all.iter().map(|found| format!("{} ({})", found.name, found.description)).collect();
    let next = match device {
        Device::Vulkan(_) => "check GGML_VK_VISIBLE_DEVICES; `driftgate doctor` lists this host's Vulkan devices",
        _ => "check that the driver supports the toolkit version that this build uses",
    };
    Failure::not_as_asked(format!("{device} is missing: llama.cpp finds only {}", found.join(", ")), next)
}
