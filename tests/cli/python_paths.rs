//! With no environment active, the wheel that `python3` would import is found without starting it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

const OLDER: &str = "onnxruntime 1.23.2";

fn put_older_wheel_in(site: &Path) {
    fs::create_dir_all(site.join("onnxruntime")).unwrap();
    symlink(older_runtime().parent().unwrap(), site.join("onnxruntime/capi")).unwrap();
}

/// An interpreter that cannot be started, so that only its file layout can be used. Returns its `bin`.
fn interpreter_in(prefix: &Path) -> PathBuf {
    let bin = prefix.join("bin");
    fs::create_dir_all(&bin).unwrap();
    fs::write(bin.join("python3.12"), "").unwrap();
    symlink("python3.12", bin.join("python3")).unwrap();
    bin
}

fn write_script(path: &Path, line: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{line}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn version(path: &Path, home: &Path) -> Invocation {
    let mut version = Command::new(env!("CARGO_BIN_EXE_driftgate"));
    version.arg("-V").env_clear().env("PATH", path).env("HOME", home).current_dir(home);
    version.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    Invocation(version)
}

#[test]
fn each_usual_folder_of_packages_is_looked_in() {
    for site in [
        "usr/lib/python3.12/site-packages",
        "usr/local/lib/python3.12/dist-packages",
        "usr/local/lib64/python3.12/site-packages",
        ".local/lib/python3.12/site-packages",
    ] {
        let home = Folder::new();
        put_older_wheel_in(&home.join(site));
        version(&interpreter_in(&home.join("usr")), &home).exits(0).says(OLDER);
    }
}

#[test]
fn another_pythons_wheel_is_taken_only_where_a_path_names_it() {
    let home = Folder::new();
    let (bin, other) = (interpreter_in(&home), home.join("lib/python3.11/site-packages"));
    put_older_wheel_in(&other);
    version(&bin, &home).exits(0).never_says(OLDER);
    version(&bin, &home).env("PYTHONPATH", &other).exits(0).says(OLDER);
    fs::create_dir_all(home.join("lib/python3.12/site-packages")).unwrap();
    home.write("lib/python3.12/site-packages/more.pth", format!("import os\n{}\n", other.display()));
    version(&bin, &home).exits(0).says(OLDER);
}

#[test]
fn a_virtual_environment_on_the_path_hides_the_users_packages() {
    let home = Folder::new();
    let python = fs::canonicalize(tools().join("bin/python3")).unwrap();
    put_older_wheel_in(&home.join(".local/lib").join(python.file_name().unwrap()).join("site-packages"));
    version(&tools().join("bin"), &home).exits(0).says("onnxruntime 1.32.0");
}

#[test]
fn pyenvs_choice_of_version_is_followed() {
    let home = Folder::new();
    write_script(&home.join("shims/python3"), "exit 1");
    ["with", "without"].iter().for_each(|name| _ = interpreter_in(&home.join("versions").join(name)));
    put_older_wheel_in(&home.join("versions/with/lib/python3.12/site-packages"));
    let through_shim = || version(&home.join("shims"), &home);
    home.write("version", "with\n");
    through_shim().exits(0).says(OLDER);
    home.write(".python-version", "without\n");
    through_shim().exits(0).never_says(OLDER);
    through_shim().env("PYENV_VERSION", "with").exits(0).says(OLDER);
}

#[test]
fn any_other_wrapper_is_queried() {
    let home = Folder::new();
    put_older_wheel_in(&home.join("elsewhere"));
    write_script(&home.join("bin/python3"), "echo \"$HOME/elsewhere\"");
    version(&home.join("bin"), &home).exits(0).says(OLDER);
}
