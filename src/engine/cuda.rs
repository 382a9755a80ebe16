//! Queries NVIDIA's driver for the GPUs that this process can use, and explains CUDA's failures.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use elf::ElfStream;
use elf::endian::AnyEndian;
use indexmap::IndexSet;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::protocol::{Cuda, CudaGpu, Started};
use super::system::{open_library, text};
use crate::run::Hardware;
use crate::util::{Failure, ProblemKind, some_of};

const DRIVER: &str = "libcuda.so.1";
const NO_DEVICE: c_int = 100;
/// The device attributes that hold a GPU's compute capability.
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;

pub fn survey() -> Cuda {
    let mut cuda = query_gpus();
    cuda.toolkits = [12, 13].into_iter().filter(|&major| has_toolkit(major)).collect();
    cuda
}

/// TF32 came with compute capability 8.0. A GPU that the driver does not list is taken to have it.
pub fn has_tf32(gpu: usize) -> bool {
    static GPUS: LazyLock<Vec<CudaGpu>> = LazyLock::new(|| query_gpus().cards);
    GPUS.get(gpu).is_none_or(|gpu| gpu.capability >= (8, 0))
}

/// Whether the dynamic loader finds every library that ONNX Runtime's CUDA provider may need.
fn has_toolkit(major: i32) -> bool {
    let versions =
        [("cudart", major), ("cublas", major), ("cublasLt", major), ("cufft", major - 1), ("curand", 10), ("cudnn", 9)];
    versions.iter().all(|(name, version)| open_library(format!("lib{name}.so.{version}")).is_ok())
}

fn query_gpus() -> Cuda {
    let mut cuda = Cuda::default();
    cuda.problem = query_driver(&mut cuda).err().map(|error| error.to_string());
    if let Some(nvml) = cuda.version.and_then(|_| Nvml::init().ok()) {
        cuda.driver = nvml.sys_driver_version().ok();
        // A scheduler may deny this job access to other jobs' GPUs.
        let ours = |index: &u32| !matches!(nvml.device_by_index(*index), Err(NvmlError::NoPermission));
        cuda.attached = (0..nvml.device_count().unwrap_or(0)).filter(ours).count();
    }
    cuda
}

/// Uses the driver API because NVML ignores CUDA_VISIBLE_DEVICES and numbers GPUs differently from the runtimes.
fn query_driver(cuda: &mut Cuda) -> anyhow::Result<()> {
    let driver = open_library(DRIVER).context(format!("this host has no NVIDIA driver ({DRIVER} does not load)"))?;
    let driver = Box::leak(Box::new(driver));
    // SAFETY: the signatures are those of cuda.h, and every pointer is to a live local.
    unsafe {
        let (mut version, mut count) = (0, 0);
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion")?(&mut version);
        cuda.version = Some((version / 1000, version % 1000 / 10));
        let status = driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit")?(0);
        ensure!(status == 0 || status == NO_DEVICE, "the NVIDIA driver failed to initialize (CUDA error {status})");
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?(&mut count);
        ensure!(count > 0, "the NVIDIA driver reports no GPU{}", visibility());
        for ordinal in 0..count {
            let (mut gpu, mut name) = (0, [0; 256]);
            driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?(&mut gpu, ordinal);
            let get_name =
                driver.get::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>(b"cuDeviceGetName")?;
            get_name(name.as_mut_ptr(), 255, gpu);
            let attribute =
                driver.get::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(b"cuDeviceGetAttribute")?;
            let mut capability = (0, 0);
            attribute(&mut capability.0, CAPABILITY_MAJOR, gpu);
            attribute(&mut capability.1, CAPABILITY_MINOR, gpu);
            cuda.cards.push(CudaGpu { name: text(name.as_ptr()), capability });
        }
    }
    Ok(())
}

fn visibility() -> String {
    std::env::var("CUDA_VISIBLE_DEVICES")
        .map_or(String::new(), |value| format!(" under CUDA_VISIBLE_DEVICES='{value}'"))
}

/// The reason that `gpu` is unavailable, if it is.
fn missing_gpu(cuda: &Cuda, gpu: usize) -> Option<Failure> {
    if gpu < cuda.cards.len() {
        return None;
    }
    let names = cuda.cards.iter().map(|gpu| &gpu.name);
    let problem = cuda
        .problem
        .clone()
        .unwrap_or_else(|| format!("the driver reports only {}{}", some_of(names, 16), visibility()));
    let next = match cuda.version {
        None => "install the NVIDIA driver, or give the container the GPU (docker run --gpus all)",
        Some(_) => "check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the container has access to the GPU",
    };
    Some(Failure::not_as_asked(format!("cuda:{gpu} is missing: {problem}"), next))
}

/// Records the GPU's name and driver in `started`. Fails if there is no such GPU.
pub fn describe(gpu: usize, started: &mut Started) -> Result<(), Failure> {
    let cuda = query_gpus();
    missing_gpu(&cuda, gpu).map_or(Ok(()), Err)?;
    started.hardware = Hardware::Gpu;
    let CudaGpu { name, capability: (major, minor) } = &cuda.cards[gpu];
    started.device_name = Some(name.clone());
    started.libraries.insert("compute capability".into(), format!("{major}.{minor}"));
    started.libraries.extend(cuda.driver.map(|driver| ("NVIDIA driver".to_owned(), driver)));
    let version = cuda.version.map(|(major, minor)| format!("{major}.{minor}"));
    started.libraries.extend(version.map(|version| ("driver's CUDA".to_owned(), version)));
    Ok(())
}

/// Explains why a runtime's CUDA `backends` did not load: first the driver, then every missing library (the loader
/// reports only one). `or_else` suggests another way to get the libraries.
pub fn explain_load_failure(gpu: usize, runtime: &str, backends: &[PathBuf], or_else: &str) -> Option<Failure> {
    let needed: IndexSet<String> = backends.iter().flat_map(|backend| cuda_libraries_of(backend)).collect();
    let missing: Vec<&String> = needed.iter().filter(|name| open_library(name).is_err()).collect();
    let absent = missing_gpu(&query_gpus(), gpu);
    if missing.is_empty() {
        return absent;
    }
    let built = cuda_major(&needed).map_or(String::new(), |major| format!("; {runtime} was built for CUDA {major}"));
    let libraries =
        format!("{} {} missing{built}", some_of(&missing, 16), if missing.len() == 1 { "is" } else { "are" });
    let fix = format!("add the folder with the CUDA libraries to LD_LIBRARY_PATH{or_else}");
    Some(match absent {
        Some(Failure { message, next, .. }) => {
            Failure::not_as_asked(format!("{message}. Also, {libraries}"), format!("{next}; then {fix}"))
        }
        None => Failure::not_as_asked(format!("CUDA did not load: {libraries}"), fix),
    })
}

/// llama.cpp aborts on any CUDA error, after it has logged the error. Any other failure is returned as it is.
pub fn explain_cuda_crash(failure: Failure, uses_cuda_graphs: bool) -> Failure {
    let stderr = failure.detail.as_deref().filter(|_| failure.kind == ProblemKind::Crash).unwrap_or_default();
    let Some(error) = stderr.lines().find_map(|line| line.strip_prefix("CUDA error: ")) else { return failure };
    let (when, next) = if error.contains("out of memory") {
        ("", "free memory on the GPU (`nvidia-smi` lists what uses it), or lower --set ubatch")
    } else if error.contains("no kernel image") || error.contains("PTX") {
        (
            "",
            "this build has no CUDA kernels for this GPU: upgrade the NVIDIA driver, or use a bundle that was built for it",
        )
    } else if uses_cuda_graphs {
        let next = "CUDA graphs are known to crash on some small models, and a server uses them too. Check again with \
                    --set cuda_graphs=off; if that passes, serve with GGML_CUDA_DISABLE_GRAPHS=1";
        (", with CUDA graphs on", next)
    } else {
        ("", failure.next.as_str())
    };
    let (message, next) = (format!("llama.cpp crashed in CUDA{when}: {error}"), next.to_owned());
    Failure { message, next, ..failure }
}

/// The NVIDIA libraries that a shared library links against, excluding the driver.
pub fn cuda_libraries_of(library: &Path) -> Vec<String> {
    let mut names = linked_libraries(library).unwrap_or_default();
    names.retain(|name| (name.starts_with("libcu") || name.starts_with("libnv")) && name != DRIVER);
    names
}

/// The CUDA version that these libraries belong to.
pub fn cuda_major<'a>(libraries: impl IntoIterator<Item = &'a String>) -> Option<&'a str> {
    libraries.into_iter().find_map(|name| name.strip_prefix("libcublas.so."))
}

/// An ELF file's `DT_NEEDED` entries.
fn linked_libraries(library: &Path) -> Option<Vec<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(library).ok()?).ok()?;
    let entries = elf.dynamic().ok()??.iter().filter(|entry| entry.d_tag == elf::abi::DT_NEEDED);
    let offsets: Vec<usize> = entries.map(|entry| entry.d_val() as usize).collect();
    let (_, strings) = elf.dynamic_symbol_table().ok()??;
    offsets.into_iter().map(|offset| Some(strings.get(offset).ok()?.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crash(stderr: &str, uses_cuda_graphs: bool) -> Failure {
        let failure = Failure::could_not_run("the worker crashed (signal 6)", "see its stderr above");
        explain_cuda_crash(failure.of_kind(ProblemKind::Crash).with_detail(stderr), uses_cuda_graphs)
    }

    #[test]
    fn cuda_graphs_are_blamed_only_for_a_crash_that_they_could_have_caused() {
        let illegal = "CUDA error: an illegal instruction was encountered\n  current device: 0";
        let blamed = crash(illegal, true);
        assert_eq!(
            blamed.message,
            "llama.cpp crashed in CUDA, with CUDA graphs on: an illegal instruction was encountered"
        );
        assert!(blamed.next.contains("--set cuda_graphs=off") && blamed.outcome.exit_code() == 5);
        assert_eq!(crash(illegal, false).next, "see its stderr above");
        assert!(crash("CUDA error: out of memory", true).next.starts_with("free memory on the GPU"));
        let unbuilt = crash("CUDA error: no kernel image is available for execution on the device", true);
        assert!(unbuilt.next.contains("no CUDA kernels for this GPU"));
        assert_eq!(crash("GGML_ASSERT(n_tokens > 0) failed", true).message, "the worker crashed (signal 6)");
    }
}
