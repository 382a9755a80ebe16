//! Finds the runtimes' libraries on this host, without loading them.

mod install;
mod python;

use std::path::{Path, PathBuf};
use std::{env, fs};

pub use install::install;
use python::{entries, name_of, variable};

use crate::engine::{cuda_libraries_of, cuda_major};

/// Where our wheel puts llama.cpp's libraries, relative to the Python environment.
const WHEEL_FOLDER: &str = "lib/driftgate";
const LIBRARY_FOLDER: &str = "onnxruntime/capi";

/// The path of the ONNX Runtime library, and how it was found.
#[derive(Clone)]
pub struct OrtLibrary {
    /// An absolute path, or a bare name for the dynamic loader to resolve.
    pub path: PathBuf,
    pub source: &'static str,
}

/// Picks the newest library, because installing one wheel over another leaves the old file behind.
fn library_in(folder: &Path) -> Option<PathBuf> {
    let libraries = entries(folder).into_iter().filter(|path| name_of(path).starts_with("libonnxruntime."));
    libraries.max_by_key(|path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok())
}

fn wheel_under(prefix: &Path) -> Option<PathBuf> {
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib)));
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    sites.into_iter().find_map(|site| library_in(&site.join(LIBRARY_FOLDER)))
}

/// The Python environment that pip installed this binary in, if it did.
fn own_environment() -> Option<PathBuf> {
    Some(beside_binary("")?.parent()?.to_owned()).filter(|prefix| prefix.join(WHEEL_FOLDER).is_dir())
}

/// The Python environment that driftgate is in, and then the active one.
pub(super) fn environments() -> impl Iterator<Item = PathBuf> {
    own_environment().into_iter().chain(active_environment())
}

fn active_environment() -> Option<PathBuf> {
    variable("VIRTUAL_ENV").or_else(|| variable("CONDA_PREFIX"))
}

fn wheel_among(import_path: Vec<PathBuf>) -> Option<PathBuf> {
    import_path.into_iter().find_map(|folder| library_in(&folder.join(LIBRARY_FOLDER)))
}

fn python_wheel() -> Option<PathBuf> {
    let active = active_environment().and_then(|prefix| wheel_under(&prefix));
    active.or_else(|| wheel_among(python::known_import_path().unwrap_or_else(python::queried_import_path)))
}

fn beside_binary(name: &str) -> Option<PathBuf> {
    Some(fs::canonicalize(env::current_exe().ok()?).ok()?.with_file_name(name))
}

/// Where `runtime install` keeps its copy, laid out as pip lays it out.
fn installed_folder() -> Option<PathBuf> {
    Some(dirs::data_dir()?.join("driftgate/runtime"))
}

/// The folder of llama.cpp's backends, in a build that loads them at run time.
pub fn backends_folder(named: Option<&Path>) -> PathBuf {
    named
        .and_then(|named| std::path::absolute(named).ok())
        .or_else(|| Some(own_environment()?.join(WHEEL_FOLDER)))
        .or_else(|| beside_binary("lib"))
        .unwrap_or_else(|| "/nonexistent".into())
}

impl OrtLibrary {
    pub fn find(named: Option<&Path>) -> Self {
        let given = |path: PathBuf| {
            let inside =
                ["", "capi", LIBRARY_FOLDER, "lib"].into_iter().find_map(|folder| library_in(&path.join(folder)));
            std::path::absolute(inside.or_else(|| wheel_under(&path)).unwrap_or(path)).ok()
        };
        let places: [(&str, &dyn Fn() -> Option<PathBuf>); 7] = [
            ("--ort-lib", &|| given(named?.to_owned())),
            ("ORT_DYLIB_PATH", &|| given(variable("ORT_DYLIB_PATH")?)),
            ("the Python environment that driftgate is in", &|| wheel_under(&own_environment()?)),
            ("the active Python environment", &python_wheel),
            ("the bundle", &|| library_in(&beside_binary("lib")?.join(LIBRARY_FOLDER))),
            ("driftgate runtime install", &|| library_in(&installed_folder()?.join(LIBRARY_FOLDER))),
            // Python's startup code may add folders to `sys.path` that cannot be found by reading files.
            ("the active Python environment", &|| wheel_among(python::queried_import_path())),
        ];
        let by_loader = if cfg!(target_os = "macos") { "libonnxruntime.dylib" } else { "libonnxruntime.so.1" };
        let found = places.into_iter().find_map(|(source, look)| Some(Self { path: look()?, source }));
        found.unwrap_or(Self { path: by_loader.into(), source: "the system's loader" })
    }

    fn site_packages(&self) -> Option<&Path> {
        self.path.parent().filter(|folder| folder.ends_with(LIBRARY_FOLDER))?.parent()?.parent()
    }

    /// The folders of the CUDA libraries that pip installed with this wheel. The dynamic loader does not search them.
    pub fn cuda_folders(&self) -> Vec<PathBuf> {
        let packages = self.site_packages().map(|site| entries(&site.join("nvidia"))).unwrap_or_default();
        packages.into_iter().map(|package| package.join("lib")).filter(|folder| folder.is_dir()).collect()
    }

    /// The major version of CUDA that its CUDA provider needs.
    pub fn built_for_cuda(&self) -> Option<String> {
        cuda_major(&cuda_libraries_of(&self.path.with_file_name("libonnxruntime_providers_cuda.so"))).map(str::to_owned)
    }

    /// The CPU and GPU wheels own the same folder, so the later one silently replaces the other's library.
    pub fn clashing_wheels(&self) -> Option<String> {
        let site = self.site_packages()?;
        let variants = ["", "_gpu", "_openvino", "_rocm", "_migraphx", "_qnn", "_webgpu"];
        let prefixes = variants.map(|variant| format!("onnxruntime{variant}-"));
        let records = entries(site);
        let mut wheels: Vec<&str> =
            records.iter().filter_map(|path| name_of(path).strip_suffix(".dist-info")).collect();
        wheels.retain(|wheel| prefixes.iter().any(|prefix| wheel.starts_with(prefix)));
        let (names, site) = (wheels.join(" and "), site.display());
        (wheels.len() > 1)
            .then(|| format!("{names} are installed over each other in {site}: uninstall both, then install one"))
    }
}
