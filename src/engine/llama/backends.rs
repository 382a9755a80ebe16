//! Loads llama.cpp's backends.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use anyhow::ensure;
use llama_cpp_sys_2 as sys;

use crate::engine::cuda;
use crate::engine::protocol::Setup;
use crate::engine::system::{c_path, open_library, text};
use crate::settings::Device;
use crate::util::Failure;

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
        let (cuda, vulkan, metal) = (cfg!(feature = "cuda"), cfg!(feature = "vulkan"), cfg!(target_os = "macos"));
        let linked = [("cpu", true), ("cuda", cuda), ("vulkan", vulkan), ("metal", metal)];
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
    // Open it ourselves first, because llama.cpp does not report the loader's error.
    std::mem::forget(open_library(file)?);
    let path = c_path(file)?;
    // SAFETY: the path is a C string.
    let backend = unsafe { sys::ggml_backend_load(path.as_ptr()) };
    ensure!(!backend.is_null(), "{} is not a backend of this llama.cpp", file.display());
    Ok(())
}

/// How well a CPU variant suits this processor; 0 if it cannot run here.
fn score(file: &Path) -> i32 {
    // SAFETY: every CPU variant exports this function, built for the oldest processor.
    open_library(file)
        .and_then(|library| unsafe { Ok(library.get::<unsafe extern "C" fn() -> i32>(b"ggml_backend_score")?()) })
        .unwrap_or(0)
}

/// Registers the backends that the run needs, and returns the CPU variant's name. This must run first, or llama.cpp
/// would load whatever it finds in the current folder.
pub fn load(setup: &Setup) -> anyhow::Result<String> {
    if !DYNAMIC {
        let next = "use the bundle (scripts/bundle) for --cpu-variant";
        ensure!(setup.cpu_variant.is_none(), Failure::not_as_asked("this build has only one CPU variant", next));
        return Ok(format!("built in ({})", linked_features()));
    }
    let (variant, file) = choose_cpu_variant(&setup.library, setup.cpu_variant.as_deref())?;
    register(&file)?;
    if let Some(name) = setup.device.llama_backend().filter(|_| setup.device != Device::Cpu) {
        let file = backend_file(&setup.library, name);
        register(&file).map_err(|error| unloadable(&setup.device, file).with_detail(&format!("{error:#}")))?;
    }
    Ok(variant)
}

/// The name and file of the requested variant, or by default of the best one that this processor supports.
fn choose_cpu_variant(folder: &Path, requested: Option<&str>) -> Result<(String, PathBuf), Failure> {
    let mut usable = Vec::new();
    for name in offered(folder) {
        // A build with one variant does not name it.
        let Some(variant) = name.strip_prefix("cpu-").or((name == "cpu").then_some("default")) else { continue };
        let file = backend_file(folder, &name);
        usable.extend(Some((score(&file), variant.to_owned(), file)).filter(|(score, ..)| *score > 0));
    }
    usable.sort();
    let names = usable.iter().map(|(_, name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let chosen = usable.into_iter().rfind(|(_, name, _)| requested.is_none_or(|requested| requested == name));
    if let Some((_, name, file)) = chosen {
        return Ok((name, file));
    }
    if let Some(requested) = requested.filter(|_| !names.is_empty()) {
        let message = format!("the CPU variant '{requested}' is not available on this host");
        return Err(Failure::not_as_asked(message, format!("choose one of {names}")));
    }
    let message = format!("{} has no CPU backend for this processor", folder.display());
    Err(Failure::could_not_run(message, "unpack the whole bundle, or pass its folder with --backends"))
}

fn unloadable(device: &Device, file: PathBuf) -> Failure {
    let explained = match device {
        Device::Cuda(gpu) => cuda::explain_load_failure(*gpu, "this llama.cpp", &[file], ""),
        _ => None,
    };
    let message = format!("llama.cpp's backend for {device} did not load");
    let next = match device {
        Device::Vulkan(_) => "check GGML_VK_VISIBLE_DEVICES, and that the loader supports Vulkan 1.2 or later",
        _ => "unpack the bundle again",
    };
    explained.unwrap_or_else(|| Failure::not_as_asked(message, next))
}

/// What the CPU backend was compiled for. Read it only once that backend is registered.
static CPU_FEATURES: LazyLock<Vec<String>> = LazyLock::new(|| {
    // SAFETY: it returns a string that lives until the next call, and this is the only one.
    let info = unsafe { text(sys::llama_print_system_info()) };
    let flags = info.rsplit("CPU : ").next().unwrap_or_default().split('|');
    flags.filter_map(|flag| flag.trim().strip_suffix(" = 1")).map(str::to_owned).collect()
});

/// With Arm's float16 vector instructions, an F16 matmul also accumulates in float16.
pub fn has_half_arithmetic() -> bool {
    CPU_FEATURES.iter().any(|feature| feature == "FP16_VA")
}

fn linked_features() -> String {
    let others = ["NEON", "FP16_VA", "SVE", "DOTPROD", "MATMUL_INT8", "AMX_INT8"];
    let features = CPU_FEATURES.iter().map(String::as_str);
    Vec::from_iter(features.filter(|flag| flag.starts_with("AVX") || others.contains(flag))).join(" ")
}
