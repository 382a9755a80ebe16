//! Queries OpenVINO for the hardware that its `device_type` option selects on this host.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use crate::engine::protocol::Started;
use crate::engine::system::{open_library, text};
use crate::run::Hardware;
use crate::util::Failure;

const LIBRARY: &str = "libopenvino_c.so";

/// `device_type` is one device, such as `GPU.1`, or a choice among several, such as `AUTO:GPU,CPU`.
pub fn describe(device_type: &str, runtime: &Path, started: &mut Started) -> Result<(), Failure> {
    started.hardware = hardware(device_type);
    // Without OpenVINO's C library there are no device names, but the provider itself rejects a missing device.
    let Ok(core) = Core::open(&runtime.with_file_name(LIBRARY)).or_else(|_| Core::open(Path::new(LIBRARY))) else {
        return Ok(());
    };
    let mut names = Vec::new();
    for device in devices(device_type) {
        let next = "install its driver (a container also needs /dev/dri), or use --provider-option device_type=CPU";
        let missing = || Failure::not_as_asked(format!("OpenVINO finds no {device} on this host"), next);
        names.push(core.full_name(device).ok_or_else(missing)?);
    }
    started.device_name = Some(names.join(" or ")).filter(|names| !names.is_empty());
    Ok(())
}

/// The devices in `device_type`, without a batch size as in `BATCH:GPU(4)` or a precision as in `GPU_FP16`.
fn devices(device_type: &str) -> impl Iterator<Item = &str> {
    let listed = device_type.rsplit(':').next().unwrap_or_default().split(',');
    listed.filter_map(|device| device.split(['(', '_']).next()).filter(|device| *device != "AUTO")
}

/// An NPU counts as unobserved, because the provider silently runs a graph on the CPU if the NPU cannot compile it.
fn hardware(device_type: &str) -> Hardware {
    let all_are = |kind| devices(device_type).next().is_some() && devices(device_type).all(|it| it.starts_with(kind));
    match (all_are("CPU"), all_are("GPU")) {
        (true, _) => Hardware::Cpu,
        (_, true) => Hardware::Gpu,
        _ => Hardware::Unobserved,
    }
}

type GetProperty = unsafe extern "C" fn(*const c_void, *const c_char, *const c_char, *mut *mut c_char) -> c_int;

/// Never freed: it lives as long as the worker.
struct Core {
    pointer: *mut c_void,
    get_property: GetProperty,
}

impl Core {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let (library, mut pointer) = (Box::leak(Box::new(open_library(path)?)), ptr::null_mut());
        // SAFETY: the signatures are those of ov_core.h, and the library is never unloaded.
        unsafe {
            let status =
                library.get::<unsafe extern "C" fn(*mut *mut c_void) -> c_int>(b"ov_core_create")?(&mut pointer);
            anyhow::ensure!(status == 0, "OpenVINO failed to initialize (status {status})");
            Ok(Self { pointer, get_property: *library.get(b"ov_core_get_property")? })
        }
    }

    fn full_name(&self, device: &str) -> Option<String> {
        let (device, mut name) = (CString::new(device).ok()?, ptr::null_mut());
        // SAFETY: the core is live, and on success `name` is a C string.
        unsafe {
            let status = (self.get_property)(self.pointer, device.as_ptr(), c"FULL_DEVICE_NAME".as_ptr(), &mut name);
            (status == 0).then(|| text(name).trim().to_owned())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_that_may_be_the_cpu_is_never_called_a_gpu() {
        for (expected, device_types) in [
            (Hardware::Cpu, &["CPU", "CPU_FP32", "AUTO:CPU"][..]),
            (Hardware::Gpu, &["GPU", "GPU.1", "MULTI:GPU.0,GPU.1", "BATCH:GPU(4)"]),
            (Hardware::Unobserved, &["AUTO", "AUTO:GPU,CPU", "HETERO:GPU,CPU", "NPU", ""]),
        ] {
            device_types.iter().for_each(|device_type| assert_eq!(hardware(device_type), expected, "{device_type}"));
        }
    }
}
