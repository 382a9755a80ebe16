//! `validate`, `doctor`, and `explain` beyond scripts/test-explain.

use crate::support::*;

#[test]
fn validate_needs_no_runtime_and_reports_the_level() {
    let validate = gate!("validate", format!("{ROOT}/packages")).env("ORT_DYLIB_PATH", "/missing.so");
    validate.exits(0).says("1, conformant package").says("→ option_logits").says("blk.N.ffn_up.weight");
    let package = Folder::copy_of(CAUSAL);
    package.write("calibration.json", "{}");
    gate!("validate", package).exits(4).says("calibration.json");
}

#[test]
fn validate_checks_labels_against_the_vocabulary_and_a_graph_against_its_signature() {
    let package = Folder::copy_of(CAUSAL);
    package.edit_hashed("tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["A"], vocabulary["B"]) = (vocabulary["B"].clone(), vocabulary["A"].clone());
    });
    gate!("validate", package).exits(4).says("labels map to different tokens in the GGUF");
    let (package, other) = (Folder::copy_of(ENCODER), Folder::derived("openjevx", ENCODER));
    package.replace("model.onnx", std::fs::read(other.join("openjevx.w8.onnx")).unwrap());
    gate!("validate", package).exits(4).says("marker_pos (INT64)");
}

#[test]
fn validate_against_lists_reduced_precision_tensors() {
    gate!("validate", Folder::derived("q8_0", CAUSAL), "--against", CAUSAL)
        .exits(0)
        .says("22 of 29 tensors")
        .says("blk.2.ffn_down.weight");
    gate!("validate", Folder::derived("int8-weights", ENCODER), "--against", format!("{ENCODER}/model.onnx"))
        .exits(0)
        .says("INT8")
        .never_says("not found");
    gate!("validate", CAUSAL, "--against", CAUSAL).exits(0).says("0 of 29 tensors");
}

#[test]
fn doctor_measures_matmuls_and_gates_a_device() {
    let doctor = gate!("doctor").env("NVIDIA_TF32_OVERRIDE", "1").exits(0);
    doctor
        .says("activations rounded to int8")
        .says("activations rounded to 16 bits")
        .says("NVIDIA_TF32_OVERRIDE=1 is set in the environment");
    gate!("doctor", "--device", "cuda").exits(3).says("no CUDAExecutionProvider").says("no CUDA backend");
    gate!("doctor", "--device", "AzureExecutionProvider").exits(3).says("nothing ran on Azure");
}

#[test]
fn explain_from_a_saved_run_needs_the_same_settings() {
    let folder = Folder::new();
    let f16_kv_cache = ["--set", "kv_cache=f16", "--tolerance", "1e-4"];
    let run = folder.save("run.json", 1, gate!("check", CAUSAL).args(&f16_kv_cache));
    gate!("explain", CAUSAL, "--from", run)
        .args(&f16_kv_cache)
        .exits(1)
        .says("--set kv_cache=f32 passes every case")
        .says("-ctk f32");
    gate!("explain", CAUSAL, "--from", run).exits(4).says("leave out --from");
}
