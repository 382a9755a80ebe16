//! `runtime install`: ONNX Runtime's official wheel, fetched with the user's own pip.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use super::python::{entries, name_of};
use super::{LIBRARY_FOLDER, installed_folder, library_in};
use crate::engine::protocol::{Cuda, CudaGpu};
use crate::util::files::unwritable;
use crate::util::{Failure, Result, notice};

/// The last wheel for CUDA 12. It is built with 12.8, for Pascal and every later GPU.
const LAST_FOR_CUDA_12: &str = "1.26.*";
const FOR_EARLY_CUDA_12: &str = "1.23.*";

/// The CUDA 13 wheels have kernels for only these GPUs, and no PTX to compile for others such as the V100 or B200.
fn newest_wheel_runs_on(gpu: &CudaGpu) -> bool {
    matches!(gpu.capability, (7, 5) | (8, _) | (9, 0) | (12, 0))
}

/// The wheel version for this driver and these GPUs (`None` for the newest), and the major CUDA version it needs.
fn suitable_wheel(driver: (i32, i32), cards: &[CudaGpu]) -> Result<(Option<&'static str>, i32)> {
    if let Some(gpu) = cards.iter().find(|gpu| gpu.capability.0 < 6) {
        let message = format!("no ONNX Runtime wheel has kernels for the {}", gpu.name);
        return Err(Failure::not_as_asked(message, "hide that GPU with CUDA_VISIBLE_DEVICES, or use --device cpu"));
    }
    match driver {
        (..12, _) => {
            Err(Failure::not_as_asked("the NVIDIA driver is too old for CUDA 12", "upgrade the NVIDIA driver"))
        }
        (12, ..8) => Ok((Some(FOR_EARLY_CUDA_12), 12)),
        (13.., _) if cards.iter().all(newest_wheel_runs_on) => Ok((None, 13)),
        _ => Ok((Some(LAST_FOR_CUDA_12), 12)),
    }
}

/// pip's requirement, and whether NVIDIA's libraries come with it.
fn requirement(cuda: Option<&Cuda>, version: Option<&str>) -> Result<(String, bool)> {
    let (name, suitable, with_libraries) = match cuda {
        None => ("onnxruntime", None, false),
        Some(Cuda { version: None, .. }) => ("onnxruntime-gpu", None, false),
        Some(Cuda { version: Some(driver), cards, toolkits, .. }) => {
            let (suitable, toolkit) = suitable_wheel(*driver, cards)?;
            let with_libraries = !toolkits.contains(&toolkit);
            (if with_libraries { "onnxruntime-gpu[cuda,cudnn]" } else { "onnxruntime-gpu" }, suitable, with_libraries)
        }
    };
    Ok((version.or(suitable).map_or(name.to_owned(), |version| format!("{name}=={version}")), with_libraries))
}

/// Returns the path of the installed library. `cuda` describes the host, and is `None` for a CPU build.
pub fn install(cuda: Option<&Cuda>, version: Option<&str>) -> Result<PathBuf> {
    let (requirement, with_libraries) = requirement(cuda, version)?;
    if cuda.is_some_and(|cuda| cuda.version.is_none()) {
        notice("warning: this host has no NVIDIA driver, so the CUDA libraries will not be installed");
    }
    let folder = installed_folder()
        .ok_or_else(|| Failure::could_not_run("this user has no data folder", "set HOME or XDG_DATA_HOME"))?;
    let parent = folder.with_file_name("");
    let staging = fs::create_dir_all(&parent)
        .and_then(|()| tempfile::tempdir_in(&parent))
        .map_err(|error| unwritable(&parent, &error))?;
    let (wheel, kept) = (staging.path().join("wheel"), staging.path().join("kept"));

    notice(format_args!("fetching {requirement} with pip"));
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", "--target"]).arg(&wheel);
    // Only the library is kept, so an old Python must not force an older wheel.
    pip.args(["--python-version", "3.12"]);
    pip.args((!with_libraries).then_some("--no-deps")).arg(&requirement);
    let output = pip.current_dir(staging.path()).stdin(Stdio::null()).env("PIP_ROOT_USER_ACTION", "ignore").output();
    let output = output.map_err(|error| {
        Failure::could_not_run(format!("cannot start python3: {error}"), "install Python 3 with pip, or use the bundle")
    })?;
    if !output.status.success() || library_in(&wheel.join(LIBRARY_FOLDER)).is_none() {
        let message = format!("pip could not fetch {requirement} with its library");
        let next = "check the version, and that `python3 -m pip` can reach its package index";
        return Err(Failure::could_not_run(message, next).with_detail(&String::from_utf8_lossy(&output.stderr)));
    }
    // Remove the old copy only after the new one is complete.
    let swap = || {
        keep_libraries(&wheel, &kept)?;
        if folder.exists() {
            fs::rename(&folder, staging.path().join("old"))?;
        }
        fs::rename(&kept, &folder)
    };
    swap().map_err(|error| unwritable(&folder, &error))?;
    Ok(library_in(&folder.join(LIBRARY_FOLDER)).unwrap_or(folder))
}

fn keep_libraries(wheel: &Path, kept: &Path) -> io::Result<()> {
    fs::create_dir_all(kept.join(LIBRARY_FOLDER))?;
    let libraries = entries(&wheel.join(LIBRARY_FOLDER)).into_iter().filter(|path| name_of(path).starts_with("lib"));
    let others = ["onnxruntime/LICENSE", "onnxruntime/ThirdPartyNotices.txt", "nvidia"].map(|name| wheel.join(name));
    for path in libraries.chain(others).filter(|path| path.exists()) {
        fs::rename(&path, kept.join(path.strip_prefix(wheel).map_err(io::Error::other)?))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(driver: (i32, i32), capability: (i32, i32), toolkits: &[i32]) -> Result<String> {
        let cards = vec![CudaGpu { capability, ..CudaGpu::default() }];
        let host = Cuda { version: Some(driver), cards, toolkits: toolkits.to_vec(), ..Cuda::default() };
        requirement(Some(&host), None).map(|(requirement, _)| requirement)
    }

    #[test]
    fn the_wheel_suits_the_driver_and_the_gpu() {
        let (v100, h100, b200) = ((7, 0), (9, 0), (10, 0));
        assert_eq!(requirement(None, Some("1.23.2")).unwrap().0, "onnxruntime==1.23.2");
        assert_eq!(chosen((12, 4), h100, &[12]).unwrap(), "onnxruntime-gpu==1.23.*");
        assert_eq!(chosen((12, 8), h100, &[12]).unwrap(), "onnxruntime-gpu==1.26.*");
        assert_eq!(chosen((13, 0), h100, &[12]).unwrap(), "onnxruntime-gpu[cuda,cudnn]");
        assert_eq!(chosen((13, 0), v100, &[12]).unwrap(), "onnxruntime-gpu==1.26.*");
        assert_eq!(chosen((13, 0), b200, &[13]).unwrap(), "onnxruntime-gpu[cuda,cudnn]==1.26.*");
        assert!(chosen((11, 8), v100, &[]).is_err() && chosen((12, 8), (5, 2), &[12]).is_err());
    }
}
