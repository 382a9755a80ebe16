//! Naming the hardware behind an execution provider. A profile names only the provider.

use std::path::Path;

use super::openvino;
use crate::engine::protocol::{Setup, Started};
use crate::engine::{cuda, vulkan};
use crate::run::Hardware;
use crate::settings::{Device, OPENVINO};
use crate::util::Failure;

const CPU_PROVIDERS: [&str; 4] =
    ["CPUExecutionProvider", "XnnpackExecutionProvider", "DnnlExecutionProvider", "ACLExecutionProvider"];

/// Before the provider loads, since this may hide drivers from it. `runtime` is ONNX Runtime's file.
/// The hardware of any other provider stays as `started` has it: a plugin's own word, or unobserved.
pub fn describe(setup: &Setup, runtime: &Path, started: &mut Started) -> Result<(), Failure> {
    match &setup.device {
        // On a Mac, WebGPU runs on Metal.
        Device::WebGpu if !cfg!(target_os = "macos") => {
            vulkan::describe_choice(&vulkan::survey_for_webgpu(started)?, started);
        }
        device if device.is_provider(OPENVINO) && setup.plugin.is_none() => {
            openvino::describe(&setup.all_provider_options()["device_type"], runtime, started)?;
        }
        device if CPU_PROVIDERS.iter().any(|provider| device.is_provider(provider)) => started.hardware = Hardware::Cpu,
        _ => {}
    }
    Ok(())
}

/// After the provider has loaded, since a failure to load says more: the driver, and every missing library too.
pub fn describe_card(setup: &Setup, started: &mut Started) -> Result<(), Failure> {
    setup.nvidia_gpu().map_or(Ok(()), |card| cuda::describe(card, started))
}
