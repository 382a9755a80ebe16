//! Finds the import path of the `python3` on PATH. Starting Python can take longer than checking a small model.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::util::files;

/// Starts Python and returns its `sys.path`.
pub fn queried_import_path() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).stderr(Stdio::null());
    let printed = python.output().map(|output| output.stdout).unwrap_or_default();
    // An empty entry means the current folder, which is not a safe place to load code from.
    String::from_utf8_lossy(&printed).lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}

/// The `sys.path` entries that can hold a wheel, found without starting Python. `None` if that is not possible.
pub fn known_import_path() -> Option<Vec<PathBuf>> {
    let on_path = env::split_paths(&variable("PATH")?).map(|folder| folder.join("python3")).find(|it| it.is_file())?;
    let python = behind_pyenv(&on_path).unwrap_or(on_path);
    if !cfg!(target_os = "linux") || variable("PYTHONHOME").is_some() || files::start_of(&python).starts_with("#!") {
        return None;
    }
    let named = variable("PYTHONPATH").map(|path| env::split_paths(&path).collect::<Vec<_>>()).unwrap_or_default();
    let named = named.into_iter().filter(|path| path.is_absolute());
    Some(named.chain(site_folders(&python)?.into_iter().flat_map(with_pth_entries)).collect())
}

/// The interpreter that a shim in pyenv's `shims` folder would start.
fn behind_pyenv(shim: &Path) -> Option<PathBuf> {
    let root = shim.parent().filter(|folder| folder.ends_with("shims"))?.parent()?;
    let here = env::current_dir().ok()?;
    let mut files = here.ancestors().map(|folder| folder.join(".python-version")).chain([root.join("version")]);
    let versions = env::var("PYENV_VERSION").ok().filter(|versions| !versions.is_empty());
    let versions = versions.or_else(|| files.find_map(|file| fs::read_to_string(file).ok()))?;
    let first = versions.trim().split([':', ' ', '\r', '\n']).next()?;
    Some(root.join("versions").join(first).join("bin/python3")).filter(|python| python.is_file())
}

/// In the order of Python's `site` module, with Debian's and Fedora's additions.
fn site_folders(python: &Path) -> Option<Vec<PathBuf>> {
    let real = fs::canonicalize(python).ok()?;
    let version = Some(name_of(&real)).filter(|name| name.starts_with("python3."))?;
    let environment = python.parent()?.parent()?;
    if let Ok(config) = fs::read_to_string(environment.join("pyvenv.cfg")) {
        let own = ["lib64", "lib"].map(|lib| environment.join(format!("{lib}/{version}/site-packages")));
        return config.contains("include-system-site-packages = false").then(|| own.to_vec());
    }
    let user = variable("PYTHONUSERBASE").or_else(|| Some(dirs::home_dir()?.join(".local")));
    let user = user.filter(|_| variable("PYTHONNOUSERSITE").is_none());
    let prefix = real.parent()?.parent()?;
    let own = [
        format!("local/lib/{version}/dist-packages"),
        "lib/python3/dist-packages".to_owned(),
        format!("local/lib64/{version}/site-packages"),
        format!("lib64/{version}/site-packages"),
        format!("lib/{version}/site-packages"),
    ];
    let user = user.map(|base| base.join(format!("lib/{version}/site-packages")));
    Some(user.into_iter().chain(own.map(|folder| prefix.join(folder))).collect())
}

fn with_pth_entries(site: PathBuf) -> Vec<PathBuf> {
    let lists = entries(&site).into_iter().filter(|path| name_of(path).ends_with(".pth")).flat_map(fs::read_to_string);
    let listed = lists.flat_map(|list| list.lines().map(|line| site.join(line.trim_end())).collect::<Vec<_>>());
    [site.clone()].into_iter().chain(listed.filter(|path| path.is_dir())).collect()
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
