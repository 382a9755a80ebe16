//! What `explain` reports for publicly reported faults, where a fitted temperature or "unknown" would mislead.

use std::process::Command;

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

fn kinds(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|cause| cause["kind"].as_str().unwrap()).collect()
}

/// Runs the last `next` that was printed, as a user would paste it into a shell.
fn paste_next(printed: &Printed, folder: &Folder) -> Option<i32> {
    let line = printed.stdout.lines().rev().find_map(|line| line.trim().strip_prefix("next ")).unwrap();
    let binary = std::path::Path::new(env!("CARGO_BIN_EXE_driftgate")).parent().unwrap();
    let path = format!("{}:{}", binary.display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).env("PATH", path).env("VIRTUAL_ENV", tools()).current_dir(&**folder);
    shell.output().unwrap().status.code()
}

/// microsoft/onnxruntime#32228
#[test]
fn an_optimizer_bug_that_looks_like_a_temperature_is_named_by_its_pass() {
    let (package, folder) = (Folder::derived("identity-transpose", ENCODER), Folder::new());
    gate!("check", package).exits(0);
    let printed = gate!("explain", package, "--ort-lib", older_runtime(), "--report", folder.join("why.json")).exits(1);
    let report = read_json(folder.join("why.json"));
    assert_eq!(
        (kinds(&report["causes"]), &report["causes"][0]["certainty"]),
        (vec!["arithmetic"], &json!("confirmed"))
    );
    assert_eq!(kinds(&report["ruled_out"]), ["noise", "weights", "calibration"]);
    assert_eq!(report["cure"]["args"], json!(["--set", "disabled_passes=GemmTransposeFusion"]));
    assert_eq!(paste_next(&printed, &folder), Some(0));
    printed.says("optimization.disable_specified_optimizers=GemmTransposeFusion").never_says("temperature");
    let timed = report["experiments"].as_array().unwrap().last().unwrap();
    assert!(timed["relative_speed"].is_number() && timed["speed_spread"].is_number(), "{timed}");
}

/// microsoft/onnxruntime#29153
#[test]
fn a_graph_that_the_optimizer_breaks_is_explained_though_it_does_not_load() {
    let half = changed_folder("float16", "next-token");
    let run =
        |command: &str| gate!(command, half, "--reference", reference("next-token"), "--ort-lib", older_runtime());
    run("check").exits(5).says("`driftgate explain` shows whether the graph optimizer is at fault");
    let printed =
        run("explain").exits(5).says("loading: onnxruntime 1.23.2's optimizer pass SimplifiedLayerNormFusion");
    assert_eq!(paste_next(&printed, &half), Some(0));
    run("explain").args(&["--tolerance", "1e-6"]).exits(5).says("but its answers differ");
}

#[test]
fn no_temperature_is_offered_unless_float32_passes_at_it() {
    let package = Folder::derived("noisy-weights", ENCODER);
    package.edit_hashed("calibration.json", |it| it["temperature"]["choice"] = 4.into());
    let report = gate!("explain", package).report(1);
    assert_eq!((kinds(&report["causes"]), &report["cure"]), (vec!["unknown"], &Value::Null));
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn int8_saturation_is_named_and_not_the_weights() {
    let (package, folder) = (Folder::derived("dynamic-int8", ENCODER), Folder::new());
    let recorded = folder.save("float32.json", 0, gate!("record", package));
    let explain = gate!("explain", package, "--reference", recorded, "--case", "bulk-quote", "--tolerance", "1e-4");
    let report = explain.without_vnni().report(1);
    assert_eq!(kinds(&report["causes"]), ["arithmetic"]);
    assert!(report["causes"][0]["evidence"].as_str().unwrap().contains("saturate"), "{}", report["causes"]);
}

/// microsoft/onnxruntime#29849
#[test]
fn nodes_that_request_int8_activations_are_named() {
    let package = Folder::derived("int8-blocks-level-4", ENCODER);
    let printed = gate!("explain", package, "--against-float32", "--tolerance", "1e-3").exits(1);
    assert_eq!(
        paste_next(&printed.says("arithmetic: the graph's MatMulNBits nodes have accuracy_level=4"), &package),
        Some(0)
    );
}

/// ollama/ollama#13942
#[test]
fn a_tokenizer_is_suspected_where_only_some_texts_move() {
    let embedder = Folder::copy_of(model("embed"));
    embedder.edit("tokenizer.json", |it| {
        (it["normalizer"]["lowercase"], it["normalizer"]["strip_accents"]) = (false.into(), true.into())
    });
    embedder
        .edit("tokenizer_config.json", |it| (it["do_lower_case"], it["strip_accents"]) = (false.into(), true.into()));
    gate!("explain", embedder, "--reference", reference("embed"))
        .exits(1)
        .says("tokens: ")
        .says("each with upper-case letters")
        .says("suspected");

    let package = Folder::copy_of(ENCODER);
    package.edit_hashed("tokenizer.json", |it| it["normalizer"] = json!({"type": "Lowercase"}));
    let cause = gate!("explain", package).report(1)["causes"][0].take();
    assert_eq!((&cause["kind"], &cause["certainty"]), (&json!("tokens"), &json!("suspected")));
}

#[test]
fn a_recorded_reference_names_the_tensor_that_changed() {
    let (folder, changed) = (Folder::new(), changed_gguf("changed-tensor"));
    let recorded = folder.save("float32.json", 0, gate!("record", model("next-token.gguf")));
    gate!("explain", changed, "--reference", recorded)
        .exits(1)
        .says("1 tensor changed: blk.1.ffn_up.weight (layer 1)")
        .never_says("these are F32");
}

#[test]
fn the_advice_to_approve_quantized_weights_works_when_pasted() {
    let (q8, folder) = (Folder::derived("q8_0", CAUSAL), Folder::new());
    let recorded = folder.save("float32.json", 0, gate!("record", CAUSAL));
    for reference in [&[][..], &["--reference", recorded.to_str().unwrap()]] {
        let printed = gate!("explain", q8, "--tolerance", "2e-3", "--threads", "1").args(reference).exits(1);
        assert_eq!(paste_next(&printed.says("recording a new reference"), &Folder::new()), Some(0));
    }
}

#[test]
fn an_export_that_is_wrong_only_for_long_texts_is_suspected() {
    let frozen = changed_folder("frozen-branch", "classify");
    let report = gate!("explain", frozen, "--reference", reference("classify")).report(1);
    assert_eq!(kinds(&report["causes"]), ["path"], "{}", report["causes"]);
    assert!(report["causes"][0]["next"].as_str().unwrap().contains("suspect the export"));
}

#[test]
fn int8_results_that_differ_between_versions_name_both() {
    let folder = changed_folder("dynamic-int8", "classify");
    folder.run("record . --output older.json --ort-lib").arg(&older_runtime()).exits(0);
    let report = folder.run("explain . --reference older.json --tolerance 1e-9").report(1);
    let versions = [&read_json(folder.join("older.json")), &report].map(|run| run["runtime"]["backend"].clone());
    let evidence = report["causes"][0]["evidence"].as_str().unwrap();
    assert!(versions.iter().all(|version| evidence.contains(version.as_str().unwrap())), "{}", report["causes"]);
    assert!(!kinds(&report["ruled_out"]).contains(&"arithmetic"));
}
