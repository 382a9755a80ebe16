//! A plugin execution provider (`--provider-lib`), which is registered through the devices that it offers.

use std::path::Path;

use anyhow::Result;
use ort::environment::Environment;
use ort::memory::DeviceType;
use ort::session::builder::SessionBuilder;

use super::provider::built;
use crate::engine::protocol::{Setup, Started};
use crate::run::Hardware;
use crate::settings::{Assignments, Device, OPENVINO};
use crate::util::Failure;

/// One of the environment's devices.
pub struct PluginDevice {
    index: usize,
    provider: String,
    kind: DeviceType,
}

/// Loads the plugin, and chooses its device.
pub fn load(environment: &Environment, file: &Path, setup: &Setup, started: &mut Started) -> Result<PluginDevice> {
    if setup.device == Device::WebGpu && setup.allow_software {
        started.set_variable("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1");
    }
    let built_in = environment.devices().count();
    environment.register_ep_library("plugin", file).map_err(|error| {
        let message = format!("{} does not load as a plugin provider", file.display());
        Failure::not_as_asked(message, "pass the plugin's own library, and use an ONNX Runtime version it supports")
            .with_detail(error.message())
    })?;
    let mut offered = Vec::new();
    for (index, device) in environment.devices().enumerate().skip(built_in) {
        offered.push(PluginDevice { index, provider: device.ep()?.to_owned(), kind: device.hardware_device().ty() });
    }
    let listed: Vec<String> =
        offered.iter().map(|device| format!("{} on {:?}", device.provider, device.kind)).collect();
    let chosen = choose(offered, setup).ok_or_else(|| no_device(file, setup, &listed))?;

    let vendor =
        environment.devices().nth(chosen.index).and_then(|it| Some(it.hardware_device().vendor().ok()?.to_owned()));
    started.device_name = Some(format!("{} {:?}", vendor.unwrap_or_default(), chosen.kind).trim().to_owned());
    started.hardware = match chosen.kind {
        DeviceType::CPU => Hardware::Cpu,
        DeviceType::GPU => Hardware::Gpu,
        // A provider may fall back to the CPU for anything that an NPU or similar device cannot compile.
        _ => Hardware::Unobserved,
    };
    started.libraries.insert("plugin".into(), file.display().to_string());
    started.offers.push(chosen.provider.clone());
    Ok(chosen)
}

/// The device that the options name, or else the plugin's first accelerator, or else its CPU.
fn choose(mut offered: Vec<PluginDevice>, setup: &Setup) -> Option<PluginDevice> {
    offered.retain(|device| setup.device.is_provider(&device.provider));
    offered.sort_by_key(|device| device.kind == DeviceType::CPU);
    let mut number = setup.nvidia_gpu().unwrap_or(0);
    if setup.device.is_provider(OPENVINO) {
        let device_type = &setup.all_provider_options()["device_type"];
        let (kind, gpu) = device_type.split_once('.').unwrap_or((device_type, "0"));
        offered.retain(|device| format!("{:?}", device.kind) == kind);
        number = gpu.parse().ok()?;
    }
    offered.into_iter().nth(number)
}

fn no_device(file: &Path, setup: &Setup, listed: &[String]) -> Failure {
    let kind = setup.all_provider_options().get("device_type").map_or(String::new(), |kind| format!(" ({kind})"));
    let others = if listed.is_empty() { String::new() } else { format!("; it offers {}", listed.join(", ")) };
    let next = match setup.device {
        Device::WebGpu if listed.is_empty() => {
            "install the GPU's driver; a software device needs --allow-software-device"
        }
        _ => "check --device, that this host has the plugin's hardware and driver, and that a container can see it",
    };
    let message = format!("the plugin {} offers no device for {}{kind}{others}", file.display(), setup.device);
    Failure::not_as_asked(message, next)
}

impl PluginDevice {
    pub fn register(
        &self,
        builder: SessionBuilder,
        environment: &Environment,
        mut options: Assignments,
    ) -> ort::Result<SessionBuilder> {
        // `device_type` has already selected the device, and the plugin rejects it as an option.
        options.shift_remove("device_type");
        let options: Vec<_> =
            options.into_iter().map(|(key, value)| (format!("{}.{key}", self.provider), value)).collect();
        built(builder.with_devices(environment.devices().nth(self.index), Some(&options)))
    }
}
