//! Asking NVIDIA's driver which cards this process can use, and explaining a library that will not load.

use std::ffi::{c_char, c_int};

use anyhow::{Context, ensure};

use super::protocol::{Cuda, Started};
use super::system::{open_library, text};
use crate::failure::Failure;

const NO_DEVICE: c_int = 100;

pub fn survey() -> Cuda {
    let mut cuda = cards();
    if let Some((major, _)) = cuda.version {
        cuda.has_libraries =
            [&format!("libcublasLt.so.{major}"), "libcudnn.so.9"].iter().all(|name| open_library(name).is_ok());
    }
    cuda
}

fn cards() -> Cuda {
    let mut cuda = Cuda::default();
    cuda.problem = ask_driver(&mut cuda).err().map(|error| error.to_string());
    if cuda.version.is_some() {
        cuda.driver = nvml_wrapper::Nvml::init().and_then(|nvml| nvml.sys_driver_version()).ok();
    }
    cuda
}

/// The driver and not NVML, since only it honours CUDA_VISIBLE_DEVICES and numbers cards as the runtimes do.
fn ask_driver(cuda: &mut Cuda) -> anyhow::Result<()> {
    let driver = open_library("libcuda.so.1").context("this host has no NVIDIA driver (libcuda.so.1 does not load)")?;
    let driver = Box::leak(Box::new(driver));
    // SAFETY: the signatures are those of cuda.h, and every pointer is to a live local.
    unsafe {
        let (mut version, mut count) = (0, 0);
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion")?(&mut version);
        cuda.version = Some((version / 1000, version % 1000 / 10));
        let status = driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit")?(0);
        ensure!(status == 0 || status == NO_DEVICE, "the NVIDIA driver does not start (CUDA error {status})");
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?(&mut count);
        ensure!(count > 0, "the NVIDIA driver shows no card{}", visibility());
        for ordinal in 0..count {
            let (mut card, mut name) = (0, [0; 256]);
            driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?(&mut card, ordinal);
            driver.get::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>(b"cuDeviceGetName")?(
                name.as_mut_ptr(),
                255,
                card,
            );
            cuda.cards.push(text(name.as_ptr()));
        }
    }
    Ok(())
}

fn visibility() -> String {
    std::env::var("CUDA_VISIBLE_DEVICES")
        .map_or(String::new(), |value| format!(" under CUDA_VISIBLE_DEVICES='{value}'"))
}

/// Names the card in `started`, or says why there is no such card.
pub fn describe(card: usize, started: &mut Started) -> Result<(), Failure> {
    let cuda = cards();
    let Some(name) = cuda.cards.get(card) else {
        let problem =
            cuda.problem.unwrap_or_else(|| format!("the driver shows {} only{}", cuda.cards.join(", "), visibility()));
        return Err(Failure::not_as_asked(
            format!("cuda:{card} is missing: {problem}"),
            "check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that a container was given the GPU",
        ));
    };
    started.device_name = Some(name.clone());
    started.libraries.extend(cuda.driver.map(|driver| ("NVIDIA driver".to_owned(), driver)));
    started
        .libraries
        .extend(cuda.version.map(|(major, minor)| ("driver's CUDA".to_owned(), format!("{major}.{minor}"))));
    Ok(())
}

/// Reads a loader's error: which library is missing, and what that implies for `built`.
pub fn missing_library(built: &str, error: &str, install: &str) -> Option<Failure> {
    let library = error.split(": cannot open shared object file").next().filter(|start| start.len() < error.len())?;
    let library = library.rsplit([' ', '/']).next()?;
    let of_toolkit = ["libcublas", "libcudart", "libnvrtc"].iter().any(|name| library.starts_with(name));
    let implies = match library.rsplit_once(".so.") {
        Some(("libcuda", _)) => "; this host has no NVIDIA driver".to_owned(),
        Some(("libcudnn", major)) => format!("; {built} was built for cuDNN {major}"),
        Some((_, major)) if of_toolkit => format!("; {built} was built for CUDA {major}"),
        _ => String::new(),
    };
    Some(Failure::not_as_asked(
        format!("CUDA did not load: {library} is missing{implies}"),
        format!("put that library's folder on LD_LIBRARY_PATH{install}"),
    ))
}
