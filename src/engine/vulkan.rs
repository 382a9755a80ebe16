//! Queries the Vulkan loader for its devices. Neither runtime reports whether its device is real hardware.

use std::env;
use std::ffi::CStr;

use ash::vk;

use super::protocol::{Started, VulkanDevice};
use super::system::open_library;
use crate::run::Hardware;
use crate::util::Failure;

const LOADER: &str = "libvulkan.so.1";
const LLAMA_DEVICES: &str = "GGML_VK_VISIBLE_DEVICES";
const HIDDEN_DRIVERS: &str = "VK_LOADER_DRIVERS_DISABLE";
/// Patterns that match the drivers' manifest file names.
const SOFTWARE_DRIVERS: &str = "*lvp*,*swiftshader*";
/// A virtual machine's driver may report one of these as a GPU.
const SOFTWARE_NAMES: [&str; 2] = ["llvmpipe", "SwiftShader"];

/// Returns at least one device, in the loader's order.
pub fn survey() -> Result<Vec<VulkanDevice>, Failure> {
    let entry = open_loader().map_err(|error| {
        let message = format!("this host has no Vulkan loader ({LOADER} does not load)");
        Failure::not_as_asked(message, "install it (libvulkan1 or vulkan-loader), and the GPU's Vulkan driver")
            .with_detail(&format!("{error:#}"))
    })?;
    match list_devices(&entry) {
        Ok(devices) if !devices.is_empty() => Ok(devices),
        result => Err(no_driver(result.err())),
    }
}

fn no_driver(error: Option<vk::Result>) -> Failure {
    let names = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", HIDDEN_DRIVERS];
    let set = names.into_iter().find_map(|name| Some((name, env::var(name).ok()?)));
    let under = set.map_or(String::new(), |(name, value)| format!(" under {name}='{value}'"));
    let message = format!("this host has no Vulkan driver that reports a device{under}");
    let next = "install the GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel); a container needs /dev/dri";
    Failure::not_as_asked(message, next).with_detail(&error.map_or(String::new(), |error| error.to_string()))
}

fn open_loader() -> anyhow::Result<ash::Entry> {
    let loader = Box::leak(Box::new(open_library(LOADER)?));
    // SAFETY: this is the entry point's signature in vulkan_core.h, and the library is never unloaded.
    unsafe {
        let get_instance_proc_addr = *loader.get::<vk::PFN_vkGetInstanceProcAddr>(b"vkGetInstanceProcAddr")?;
        Ok(ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr }))
    }
}

fn list_devices(entry: &ash::Entry) -> ash::prelude::VkResult<Vec<VulkanDevice>> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
    // SAFETY: the instance outlives every use of its devices, and is destroyed once.
    unsafe {
        let instance =
            entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let devices = instance.enumerate_physical_devices();
        let devices = devices.map(|devices| devices.into_iter().map(|device| describe(&instance, device)).collect());
        instance.destroy_instance(None);
        devices
    }
}

/// # Safety
/// `device` belongs to `instance`.
unsafe fn describe(instance: &ash::Instance, device: vk::PhysicalDevice) -> VulkanDevice {
    let text = |text: Result<&CStr, _>| text.map_or(String::new(), |text| text.to_string_lossy().into_owned());
    let mut driver = vk::PhysicalDeviceDriverProperties::default();
    let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
    unsafe { instance.get_physical_device_properties2(device, &mut all) };
    let (name, kind) = (text(all.properties.device_name_as_c_str()), all.properties.device_type);
    VulkanDevice {
        software: kind == vk::PhysicalDeviceType::CPU || SOFTWARE_NAMES.iter().any(|known| name.contains(known)),
        driver: format!("{} {}", text(driver.driver_name_as_c_str()), text(driver.driver_info_as_c_str())),
        name,
    }
}

/// llama.cpp hides software devices. If there are no others, expose them and let the parent process decide.
pub fn survey_for_llama(started: &mut Started) -> Result<Vec<VulkanDevice>, Failure> {
    let devices = survey()?;
    if hardware_of(&devices) != Hardware::Software {
        return Ok(devices);
    }
    if env::var_os(LLAMA_DEVICES).is_none() {
        let indices: Vec<String> = (0..devices.len()).map(|index| index.to_string()).collect();
        started.set_variable(LLAMA_DEVICES, &indices.join(","));
    }
    // llama.cpp gives wrong answers with the cooperative matrix extension of Mesa 26.2's software device.
    started.set_variable("GGML_VK_DISABLE_COOPMAT", "1");
    Ok(devices)
}

/// WebGPU skips a GPU that is missing a feature and silently picks a software device. To prevent that, software devices
/// are hidden when the host also has a GPU.
pub fn survey_for_webgpu(started: &mut Started) -> Result<Vec<VulkanDevice>, Failure> {
    let devices = survey()?;
    if hardware_of(&devices) != Hardware::Unobserved {
        return Ok(devices);
    }
    let inherited = env::var(HIDDEN_DRIVERS).map_or(String::new(), |drivers| drivers + ",");
    started.set_variable(HIDDEN_DRIVERS, &(inherited + SOFTWARE_DRIVERS));
    survey()
}

/// `candidates` are the devices that the runtime may have selected.
pub fn describe_choice(candidates: &[VulkanDevice], started: &mut Started) {
    let either = |part: fn(&VulkanDevice) -> &str| {
        candidates.iter().map(part).collect::<indexmap::IndexSet<_>>().into_iter().collect::<Vec<_>>().join(" or ")
    };
    started.hardware = hardware_of(candidates);
    if !candidates.is_empty() {
        started.device_name = Some(either(|device| &device.name));
        started.libraries.insert("Vulkan driver".into(), either(|device| &device.driver));
    }
}

fn hardware_of(candidates: &[VulkanDevice]) -> Hardware {
    let has = |software| candidates.iter().any(|device| device.software == software);
    match (has(true), has(false)) {
        (true, false) => Hardware::Software,
        (false, true) => Hardware::Gpu,
        _ => Hardware::Unobserved,
    }
}
