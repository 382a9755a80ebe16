//! Finding, installing and explaining real ONNX Runtime wheels.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::*;

/// Without the tools' own wheel, and with a Python that has none.
fn without_python(mut invocation: Invocation, data: &Path) -> Invocation {
    invocation.0.env_remove("ORT_DYLIB_PATH");
    invocation.env("VIRTUAL_ENV", "").env("CONDA_PREFIX", "").env("PATH", "/nowhere").with_data_in(data)
}

fn install(data: &Path, flags: &[&str]) -> PathBuf {
    gate!("runtime", "install").args(flags).with_data_in(data).exits(0).stdout.trim().into()
}

/// Kept between runs, since it is 250 MB.
static GPU_WHEEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let data = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-wheel");
    let library = data.join("driftgate/runtime/onnxruntime/capi/libonnxruntime.so.1.32.0");
    if library.exists() { library } else { install(&data, &["--cuda", "--version", "1.32.0"]) }
});

fn host_has_cuda() -> bool {
    Path::new("/proc/driver/nvidia").exists() || Path::new("/usr/local/cuda").exists()
}

/// A site-packages folder that holds the GPU wheel.
fn gpu_site() -> (Folder, PathBuf) {
    let site = Folder::new();
    fs::create_dir(site.join("onnxruntime")).unwrap();
    symlink(GPU_WHEEL.parent().unwrap(), site.join("onnxruntime/capi")).unwrap();
    let library = site.join("onnxruntime/capi").join(GPU_WHEEL.file_name().unwrap());
    (site, library)
}

#[test]
fn a_missing_library_gives_the_command_that_fixes_it_and_1_23_works() {
    let data = Folder::new();
    without_python(gate!("check", ENCODER), &data).exits(5).says("driftgate runtime install");
    let library = install(&data, &["--version", "1.23.2"]);
    gate!("runtime", "install", "--version", "0.0.0").with_data_in(&data).exits(5).says("pip could not fetch");

    let used = |invocation: Invocation| invocation.with_data_in(&data).report(0)["runtime"]["backend"].clone();
    assert_eq!(used(without_python(gate!("check", ENCODER, "--precision", "exact"), &data)), "onnxruntime 1.23.2");
    assert_eq!(used(gate!("check", ENCODER)), "onnxruntime 1.32.0");
    assert_eq!(
        used(gate!("check", ENCODER).env("VIRTUAL_ENV", "").env("PATH", tools().join("bin"))),
        "onnxruntime 1.32.0"
    );
    assert_eq!(used(gate!("check", ENCODER).env("ORT_DYLIB_PATH", &library)), "onnxruntime 1.23.2");
    assert_eq!(
        used(gate!("check", ENCODER, "--ort-lib", library).env("ORT_DYLIB_PATH", "/missing.so")),
        "onnxruntime 1.23.2"
    );
}

#[test]
fn a_named_library_that_does_not_load_is_not_replaced_by_another() {
    gate!("check", ENCODER, "--ort-lib", format!("{ROOT}/LICENSE")).exits(5).says("LICENSE does not load");
    gate!("check", ENCODER).env("ORT_DYLIB_PATH", "/missing.so").exits(5).says("/missing.so");
}

/// danielgatis/rembg#841
#[test]
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), ignore = "it needs the GPU wheel")]
fn the_gpu_wheel_with_no_cuda_names_the_driver_first_and_then_every_missing_library() {
    gate!("check", ENCODER, "--ort-lib", *GPU_WHEEL).exits(0);
    gate!("doctor", "--ort-lib", *GPU_WHEEL).exits(0).says("built for CUDA 13");
    if !host_has_cuda() {
        let cuda = gate!("check", ENCODER, "--device", "cuda", "--ort-lib", *GPU_WHEEL);
        let problem = &cuda.report(3)["problems"][0];
        assert_eq!(
            problem["message"],
            "cuda:0 is missing: this host has no NVIDIA driver (libcuda.so.1 does not load). Also, libcublasLt.so.13, \
             libcublas.so.13, libcurand.so.10, libcudart.so.13 are missing; this ONNX Runtime was built for CUDA 13"
        );
        assert!(problem["next"].as_str().unwrap().starts_with("install the NVIDIA driver"));
    }
}

/// microsoft/onnxruntime#25609
#[test]
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), ignore = "it needs the GPU wheel")]
fn cuda_libraries_that_pip_installed_are_used_and_pointed_out() {
    let (site, library) = gpu_site();
    fs::create_dir_all(site.join("nvidia/cu13/lib")).unwrap();
    site.write("nvidia/cu13/lib/libcublasLt.so.13", "");
    // The loader's error about this empty file shows that it looked there.
    gate!("check", ENCODER, "--device", "cuda", "--ort-lib", library)
        .exits(3)
        .says("nvidia/cu13/lib/libcublasLt.so.13");
    if !host_has_cuda() {
        gate!("doctor", "--ort-lib", library).exits(0).says("not on the loader's path").says("nvidia/cu13/lib");
    }
}

/// microsoft/onnxruntime#26996
#[test]
fn two_wheels_installed_over_each_other_are_named() {
    let site = Folder::new();
    for wheel in ["onnxruntime_gpu-1.32.0.dist-info", "onnxruntime-1.32.0.dist-info"] {
        fs::create_dir(site.join(wheel)).unwrap();
    }
    let cpu_library = PathBuf::from(gate!("check", ENCODER).report(0)["runtime"]["address"].as_str().unwrap());
    symlink(cpu_library.ancestors().nth(2).unwrap(), site.join("onnxruntime")).unwrap();
    let library = site.join("onnxruntime/capi");
    gate!("doctor", "--ort-lib", library).exits(0).says("installed over each other");
    gate!("check", ENCODER, "--device", "cuda", "--ort-lib", library).exits(3).says("uninstall both");
}

#[test]
fn the_version_names_both_runtimes() {
    gate!("--version").exits(0).says("driftgate 0.").says("llama.cpp ").says("onnxruntime 1.32.0");
}

/// A folder for the loader's path: see tests/tools/nvidia_driver.c.
fn stand_in_driver() -> Folder {
    let (folder, source) = (Folder::new(), format!("{ROOT}/tests/tools/nvidia_driver.c"));
    succeed(Command::new("cc").args(["-shared", "-fPIC", &source, "-o"]).arg(folder.join("libcuda.so.1")));
    for name in ["libnvidia-ml.so.1", "libnvidia-ml.so"] {
        symlink("libcuda.so.1", folder.join(name)).unwrap();
    }
    folder
}

#[test]
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), ignore = "it needs the GPU wheel")]
fn a_gpu_that_cuda_lost_fails_cuda_all_and_a_hidden_one_is_a_caveat() {
    let driver = stand_in_driver();
    let all =
        || gate!("check", ENCODER, "--device", "cuda:all", "--ort-lib", *GPU_WHEEL).env("LD_LIBRARY_PATH", &driver);
    let lost =
        all().exits(3).says("cuda:1 is missing: the driver reports only Stand-in").never_says("no NVIDIA driver");
    if !host_has_cuda() {
        lost.says(
            "CUDA did not load: libcublasLt.so.13, libcublas.so.13, libcurand.so.10, libcudart.so.13 are missing",
        );
    }
    all().env("CUDA_VISIBLE_DEVICES", "0").exits(3).says("1 of this host's 2 GPUs").never_says("cuda:1");
}

#[test]
fn a_binary_that_pip_installed_uses_its_own_environments_runtime_with_no_python() {
    let (prefix, data) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), Folder::new());
    let (binary, site) =
        (prefix.path().join("bin/driftgate"), prefix.path().join("lib/python3.12/site-packages/onnxruntime"));
    [binary.parent().unwrap(), &site].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::hard_link(env!("CARGO_BIN_EXE_driftgate"), &binary).unwrap();
    symlink(older_runtime().parent().unwrap(), site.join("capi")).unwrap();
    let version = || without_python(Invocation(std::process::Command::new(&binary)).arg("-V"), &data);
    version().exits(0).says("onnxruntime: not found");
    fs::create_dir(prefix.path().join("lib/driftgate")).unwrap();
    version().exits(0).says("onnxruntime 1.23.2");
    version().env("VIRTUAL_ENV", tools()).exits(0).says("onnxruntime 1.23.2");
}

#[test]
fn ort_lib_takes_a_wheel_s_folder_at_any_level() {
    for folder in older_runtime().ancestors().skip(1).take(3) {
        let report = gate!("check", ENCODER, "--ort-lib", folder).report(0);
        assert_eq!(report["runtime"]["backend"], "onnxruntime 1.23.2", "{folder:?}");
    }
}
