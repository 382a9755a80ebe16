//! `runtime install`: ONNX Runtime's official wheel, fetched with the user's own pip.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{LIBRARY_FOLDER, entries, installed_folder, library_in, name_of};
use crate::engine::protocol::Cuda;
use crate::failure::{Failure, Result};
use crate::files::unwritable;
use crate::text::notice;

/// Later GPU wheels need CUDA 13.
const LAST_FOR_CUDA_12: &str = "1.23.*";

/// pip's requirement, and whether NVIDIA's libraries come with it.
fn requirement(cuda: Option<&Cuda>, version: Option<&str>) -> Result<(String, bool)> {
    let major = cuda.and_then(|cuda| cuda.version).map(|(major, _)| major);
    let suitable = match major {
        Some(..12) => {
            return Err(Failure::not_as_asked("this host's driver is older than CUDA 12", "upgrade the NVIDIA driver"));
        }
        Some(12) => Some(LAST_FOR_CUDA_12),
        _ => None,
    };
    let with_libraries = major.is_some() && cuda.is_some_and(|cuda| !cuda.has_libraries);
    let name = match (cuda, with_libraries) {
        (None, _) => "onnxruntime",
        (_, false) => "onnxruntime-gpu",
        (_, true) => "onnxruntime-gpu[cuda,cudnn]",
    };
    Ok((version.or(suitable).map_or(name.to_owned(), |version| format!("{name}=={version}")), with_libraries))
}

/// `cuda` describes the host where a CUDA build is wanted. Returns the library's file.
pub fn install(cuda: Option<&Cuda>, version: Option<&str>) -> Result<PathBuf> {
    let (requirement, with_libraries) = requirement(cuda, version)?;
    if cuda.is_some_and(|cuda| cuda.version.is_none()) {
        notice("warning: this host has no NVIDIA driver, so the wheel comes without CUDA's own libraries");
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
    // Only the library is kept, so an old Python must not hold its version back.
    pip.args(["--python-version", "3.12"]);
    pip.args((!with_libraries).then_some("--no-deps"))
        .arg(&requirement)
        .current_dir(staging.path())
        .stdin(Stdio::null());
    let output = pip.env("PIP_ROOT_USER_ACTION", "ignore").output();
    let output = output.map_err(|error| {
        Failure::could_not_run(format!("cannot start python3: {error}"), "install Python 3 with pip, or use the bundle")
    })?;
    if !output.status.success() || library_in(&wheel.join(LIBRARY_FOLDER)).is_none() {
        let failure = Failure::could_not_run(
            format!("pip could not fetch {requirement} with its library"),
            "check the version, and that `python3 -m pip` reaches its index",
        );
        return Err(failure.with_detail(&String::from_utf8_lossy(&output.stderr)));
    }
    // The old copy goes only once the new one is whole.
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

    #[test]
    fn the_wheel_suits_the_driver() {
        let host = |major, has_libraries| Cuda { version: Some((major, 4)), has_libraries, ..Cuda::default() };
        let chosen = |cuda: Option<&Cuda>, version| requirement(cuda, version).map(|(requirement, _)| requirement);
        assert_eq!(chosen(None, Some("1.23.2")).unwrap(), "onnxruntime==1.23.2");
        assert_eq!(chosen(Some(&host(12, true)), None).unwrap(), "onnxruntime-gpu==1.23.*");
        assert_eq!(chosen(Some(&host(13, false)), None).unwrap(), "onnxruntime-gpu[cuda,cudnn]");
        assert!(chosen(Some(&host(11, true)), None).is_err());
    }
}
