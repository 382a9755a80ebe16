//! Loading llama.cpp's backends, and finding the device that was asked for.

use std::ffi::{c_char, c_void};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use llama_cpp_2::{LlamaBackendDevice, list_llama_ggml_backend_devices};
use llama_cpp_sys_2 as sys;

use crate::engine::cuda;
use crate::engine::protocol::{Setup, Started};
use crate::engine::system::{c_path, open_library, text};
use crate::failure::Failure;
use crate::placement::CPU;
use crate::settings::Device;

const DYNAMIC: bool = cfg!(feature = "dynamic-backends");

pub fn log_errors_only() {
    unsafe extern "C" fn log(level: sys::ggml_log_level, message: *const c_char, _: *mut c_void) {
        if level == sys::GGML_LOG_LEVEL_ERROR {
            // SAFETY: llama.cpp passes a C string.
            let _ = io::stderr().write_all(unsafe { text(message) }.as_bytes());
        }
    }
    // SAFETY: the callback is a plain function that uses no data.
    unsafe { sys::llama_log_set(Some(log), std::ptr::null_mut()) };
}

fn backend_file(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("libggml-{name}.so"))
}

/// The backends that this build has: linked in, or as files in `folder`.
pub fn offered(folder: &Path) -> Vec<String> {
    if !DYNAMIC {
        let linked = [("cpu", true), ("cuda", cfg!(feature = "cuda")), ("metal", cfg!(target_os = "macos"))];
        return linked.into_iter().filter(|(_, linked)| *linked).map(|(name, _)| name.to_owned()).collect();
    }
    let name =
        |file: fs::DirEntry| Some(file.file_name().to_str()?.strip_prefix("libggml-")?.strip_suffix(".so")?.to_owned());
    let mut names: Vec<String> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(name).collect();
    names.retain(|name| name != "base");
    names.sort();
    names
}

fn register(file: &Path) -> anyhow::Result<()> {
    // llama.cpp keeps the loader's reason to itself.
    std::mem::forget(open_library(file)?);
    let path = c_path(file)?;
    // SAFETY: the path is a C string.
    anyhow::ensure!(
        !unsafe { sys::ggml_backend_load(path.as_ptr()) }.is_null(),
        "{} is not a backend of this llama.cpp",
        file.display()
    );
    Ok(())
}

/// How well a CPU variant suits this processor; 0 if it cannot run here.
fn score(file: &Path) -> i32 {
    // SAFETY: every CPU variant exports this function, built for the oldest processor.
    open_library(file)
        .and_then(|library| unsafe { Ok(library.get::<unsafe extern "C" fn() -> i32>(b"ggml_backend_score")?()) })
        .unwrap_or(0)
}

/// Registers what the run needs, and names the CPU variant. This must come first, or llama.cpp would
/// load whatever it finds in the current folder.
pub fn load(setup: &Setup) -> anyhow::Result<String> {
    if !DYNAMIC {
        if setup.cpu_variant.is_some() {
            return Err(Failure::not_as_asked(
                "this build has one CPU variant, linked in",
                "use the bundle (scripts/bundle) for --cpu-variant",
            )
            .into());
        }
        return Ok(format!("linked ({})", linked_features()));
    }
    let (folder, offered) = (&setup.library, offered(&setup.library));
    let variants = offered
        .iter()
        .filter_map(|name| Some((score(&backend_file(folder, name.starts_with("cpu-").then_some(name)?)), &name[4..])));
    let mut usable: Vec<(i32, &str)> = variants.filter(|(score, _)| *score > 0).collect();
    usable.sort();
    let best = usable.last().map(|(_, name)| *name).ok_or_else(|| {
        Failure::could_not_run(
            format!("{} holds no CPU backend for this processor", folder.display()),
            "unpack the whole bundle, or name the folder with --backends",
        )
    })?;
    let variant = setup.cpu_variant.as_deref().unwrap_or(best);
    if usable.iter().all(|(_, name)| *name != variant) {
        let names: Vec<&str> = usable.iter().map(|(_, name)| *name).collect();
        return Err(Failure::not_as_asked(
            format!("the CPU variant '{variant}' does not run here"),
            format!("choose one of {}", names.join(", ")),
        )
        .into());
    }
    register(&backend_file(folder, &format!("cpu-{variant}")))?;
    if let Some(name) = backend_name(&setup.device).filter(|name| offered.iter().any(|offered| offered == name)) {
        let file = backend_file(folder, name);
        register(&file).map_err(|error| unloadable(&setup.device, file).with_detail(&format!("{error:#}")))?;
    }
    Ok(variant.to_owned())
}

fn unloadable(device: &Device, file: PathBuf) -> Failure {
    let explained = match device {
        Device::Cuda(card) => cuda::explain_load_failure(*card, "this llama.cpp", &[file], ""),
        _ => None,
    };
    let message = format!("llama.cpp's backend for {device} did not load");
    explained.unwrap_or_else(|| Failure::not_as_asked(message, "unpack the bundle again"))
}

fn linked_features() -> String {
    // SAFETY: it returns a string that lives until the next call.
    let info = unsafe { text(sys::llama_print_system_info()) };
    let features =
        info.rsplit("CPU : ").next().unwrap_or_default().split('|').filter_map(|flag| flag.trim().strip_suffix(" = 1"));
    let telling =
        |flag: &&str| flag.starts_with("AVX") || ["NEON", "SVE", "DOTPROD", "MATMUL_INT8", "AMX_INT8"].contains(flag);
    features.filter(telling).collect::<Vec<_>>().join(" ")
}

fn backend_name(device: &Device) -> Option<&'static str> {
    match device {
        Device::Cuda(_) => Some("cuda"),
        Device::Metal => Some("metal"),
        _ => None,
    }
}

pub fn find_device(setup: &Setup) -> Result<LlamaBackendDevice, Failure> {
    let wanted = match &setup.device {
        Device::Cpu => CPU.to_owned(),
        Device::Cuda(card) => format!("CUDA{card}"),
        Device::Metal => "MTL0".to_owned(),
        other => {
            return Err(Failure::not_as_asked(
                format!("llama.cpp cannot run on {other}"),
                "for a GGUF package, use --device cpu, cuda or metal",
            ));
        }
    };
    if let Some(device) = list_llama_ggml_backend_devices().into_iter().find(|device| device.name == wanted) {
        return Ok(device);
    }
    let backend = backend_name(&setup.device).unwrap_or("cpu");
    if !offered(&setup.library).iter().any(|offered| offered == backend) {
        return Err(Failure::not_as_asked(
            format!("this build of driftgate has no {} backend for llama.cpp", backend.to_uppercase()),
            format!("use a bundle that has it, or build with `--features {backend}`"),
        ));
    }
    if let Device::Cuda(card) = setup.device {
        cuda::describe(card, &mut Started::default())
            .map_err(|failure| failure.at("this build has CUDA, but on this host"))?;
    }
    Err(Failure::not_as_asked(
        format!("llama.cpp has its {backend} backend, but finds no device {wanted}"),
        "check that the driver is as new as the build's toolkit",
    ))
}
