//! Public bug reports that a CPU can reproduce. Each test names its source.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::*;

fn first_cause(report: &Value) -> String {
    format!("{} {}", report["causes"][0]["kind"], report["causes"][0]["evidence"])
}

/// CreativeMayhemLtd/provcheck#32
#[test]
fn a_cpu_only_library_does_not_fall_back_when_cuda_is_requested() {
    gate!("check", ENCODER, "--device", "cuda")
        .exits(3)
        .says("has no CUDAExecutionProvider")
        .says("runtime install --cuda");
}

/// ggml-org/llama.cpp#15946
#[test]
#[cfg_attr(target_os = "macos", ignore = "every build for a Mac has Metal")]
fn a_build_with_no_gpu_backend_says_that_it_is_the_build() {
    for device in ["cuda", "cuda:all", "gpu"] {
        gate!("check", CAUSAL, "--device", device).exits(3).says("this build of driftgate has no CUDA backend");
    }
    gate!("check", CAUSAL, "--device", "vulkan").exits(3).says("has no Vulkan backend").says("use a Linux bundle");
    gate!("check", CAUSAL, "--device", "metal", "--precision", "exact").exits(3).says("Metal has no exact mode");
    gate!("check", CAUSAL, "--device", "auto").exits(0).says("--device auto chose cpu");
}

/// ikawrakow/ik_llama.cpp#217
#[test]
fn flash_attention_is_named() {
    let report = gate!("explain", CAUSAL, "--set", "flash_attention=enabled", "--tolerance", "1e-4").report(1);
    assert!(first_cause(&report).contains("flash attention"), "{}", report["causes"]);
    assert_eq!(report["cure"]["args"], json!(["--set", "flash_attention=disabled"]));
}

/// eullm/eullm#140
#[test]
fn nan_logits_are_traced_to_the_weights() {
    let report = gate!("explain", Folder::derived("nan-weight", ENCODER)).report(1);
    assert!(first_cause(&report).starts_with("\"weights\"") && first_cause(&report).contains("non-finite logit"));
}

/// microsoft/onnxruntime#5849. Only an x86 CPU without VNNI saturates.
#[test]
fn int8_saturation_is_measured_and_exact_prevents_it() {
    let report = gate!("doctor", "--device", "cpu").report(0);
    let rows = report["examined"][0]["tables"][0]["rows"].as_array().unwrap();
    let reading =
        |precision: &str| rows.iter().find(|row| row[2] == precision && row[3] == "U8xS8").unwrap()[5].clone();
    let flags = report["examined"][0]["facts"]["CPU"].as_str().unwrap();
    assert_eq!(reading("fast"), if flags.contains("avx2") && !flags.contains("vnni") { "saturates" } else { "exact" });
    assert_eq!(reading("exact"), "exact");
}

/// Anush008/fastembed-rs#107
#[test]
fn dynamic_quantization_makes_an_answer_depend_on_its_batch() {
    let (quantized, folder) = (Folder::derived("dynamic-int8", ENCODER), Folder::new());
    gate!("validate", quantized).exits(0).says("DynamicQuantizeLinear");
    let own = folder.save("own.json", 0, gate!("record", quantized, "--precision", "fast"));
    gate!("check", quantized, "--reference", own, "--precision", "exact", "--tolerance", "1", "--tie-margin", "1")
        .exits(0)
        .says("partly exact");
    let run = folder.save("run.json", 1, gate!("check", quantized, "--reference", own, "--invariance"));
    gate!("diff", own, run).exits(1).says("among others and padding");
    let report = read_json(run);
    assert_eq!(
        (&report["cases_passed"], &report["invariance"][0]["max_abs_dp"], &report["invariance"][2]["passed"]),
        (&json!(51), &json!(0.0), &json!(false))
    );
}

/// ggml-org/llama.cpp#4479
#[test]
fn the_micro_batch_is_named() {
    let folder = Folder::new();
    let flash = ["--precision", "fast", "--set", "flash_attention=enabled"];
    let reference = folder.save("reference.json", 0, gate!("record", CAUSAL).args(&flash));
    let report = gate!(
        "explain",
        CAUSAL,
        "--reference",
        reference,
        "--set",
        "ubatch=1",
        "--tag",
        "lang:de",
        "--tolerance",
        "1e-6"
    )
    .args(&flash)
    .report(1);
    assert!(report["causes"].to_string().contains("micro-batch"), "{}", report["causes"]);
    assert_eq!(report["cure"]["args"], json!(["--set", "ubatch=2048"]));
}

/// microsoft/onnxruntime#17689
#[test]
fn a_fusion_that_changes_the_numbers_is_named_and_no_optimization_is_tried() {
    let (int8, folder) = (Folder::derived("int8-weights", ENCODER), Folder::new());
    let report = gate!(
        "explain",
        int8,
        "--reference",
        folder.save("float32.json", 0, gate!("record", int8)),
        "--tolerance",
        "1e-3"
    )
    .report(1);
    assert!(first_cause(&report).contains("activations to int8"), "{}", report["causes"]);
    let unoptimized =
        report["experiments"].as_array().unwrap().iter().find(|each| each["args"][1] == "optimization=disable");
    assert_eq!(unoptimized.unwrap()["passed"], true);
}

/// spiceai/spiceai#13416
#[test]
fn padding_and_truncation_saved_in_a_tokenizer_are_cleared() {
    let package = Folder::copy_of(ENCODER);
    package.edit_hashed("tokenizer.json", |tokenizer| {
        tokenizer["truncation"] = json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
        tokenizer["padding"] = json!({"strategy": {"Fixed": 128}, "direction": "Right", "pad_to_multiple_of": null, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"});
    });
    gate!("check", package, "--tolerance", "1e-5").exits(0);
}

/// ggml-org/llama.cpp#7476
#[test]
fn a_gguf_that_tokenizes_differently_is_named_with_the_first_position() {
    let package = Folder::copy_of(CAUSAL);
    package.edit_hashed("tokenizer.json", |tokenizer| tokenizer["normalizer"] = json!({"type": "NFC"}));
    gate!("explain", package, "--tolerance", "1e-4")
        .exits(1)
        .says("tokens: the GGUF tokenizes every failing state differently")
        .says("from token");
}

/// commaai/commavq#12
#[test]
fn a_git_lfs_pointer_is_named_with_its_fix() {
    for (source, name) in
        [(ENCODER, "model.onnx"), (CAUSAL, "model.gguf"), (CAUSAL, "tokenizer.json"), (CAUSAL, "noulxp.json")]
    {
        let package = Folder::copy_of(source);
        package.write(
            name,
            format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1234567\n", "0".repeat(64)),
        );
        gate!("check", package, "--no-hashes").exits(4).says(name).says("git lfs pull").says("1234567 bytes");
    }
}

/// microsoft/onnxruntime#27353
#[test]
fn symlinks_as_a_hub_cache_makes_them_are_fine() {
    let only_data: fn(&str) -> bool = |name| name.ends_with(".data");
    for (source, linked) in [(ENCODER, (|_| true) as fn(&str) -> bool), (ENCODER, only_data), (CAUSAL, |_| true)] {
        let (snapshot, blobs) = (Folder::copy_of(source), Folder::new());
        let files: Vec<_> = fs::read_dir(&*snapshot).unwrap().map(|file| file.unwrap().path()).collect();
        for file in files.iter().filter(|file| linked(file.to_str().unwrap())) {
            let blob = blobs.join(sha256(fs::read(file).unwrap()));
            fs::rename(file, &blob).unwrap();
            symlink(blob, file).unwrap();
        }
        gate!("check", snapshot).exits(0);
    }
}
