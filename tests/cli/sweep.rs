//! `sweep`. These tests check only that timings are present, and do not measure speed.

use std::fs;

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

fn variants(invocation: Invocation) -> Vec<Value> {
    let report: Value = serde_json::from_str(&invocation.args(&["--report", "-"]).exits(0).stdout).unwrap();
    report["variants"].as_array().unwrap().clone()
}

#[test]
fn each_file_is_measured_at_each_precision_and_drift_does_not_gate() {
    let (folder, other) = (changed_gguf("f16"), changed_gguf("changed-tensor"));
    fs::copy(other.join("model.gguf"), folder.join("other.gguf")).unwrap();
    let all = variants(gate!("sweep", folder, "--reference", reference("next-token")));
    let outline: Vec<Value> = all.iter().map(|it| json!([it["model"], it["precision"], it["passed"]])).collect();
    let of = |name: &str, passed: bool| ["fast", "exact", "float32"].map(|precision| json!([name, precision, passed]));
    assert_eq!(outline, [of("model.gguf", true), of("other.gguf", false)].concat());
    assert_eq!(all[0]["size_bytes"], fs::metadata(folder.join("model.gguf")).unwrap().len());
    assert!(number(&all[2]["max_abs_dp"]) < number(&all[0]["max_abs_dp"]) && number(&all[3]["flips"]) > 100.0);
    assert!(all.iter().all(|it| it["speed_spread"].is_number() && number(&it["memory_bytes"]) > 1e6));
    let best = all[..3].iter().map(|it| number(&it["cases_per_second"])).fold(0.0, f64::max);
    let marked: Vec<f64> =
        all.iter().filter(|it| it["fastest"] == true).map(|it| number(&it["cases_per_second"])).collect();
    assert_eq!(marked, [best]);
}

#[test]
fn a_folders_graphs_are_its_variants_and_a_broken_one_is_a_row() {
    let folder = Folder::copy_of(model("embed"));
    let odd = "<b>odd.onnx";
    fs::copy(folder.join("onnx/model.onnx"), folder.join("onnx").join(odd)).unwrap();
    folder.write("onnx/cut.onnx", &fs::read(folder.join("onnx/model.onnx")).unwrap()[..999]);
    let (page, markdown) = (folder.join("sweep.html"), folder.join("sweep.md"));
    gate!("sweep", folder, "--precision", "fast", "--html", page, "--markdown", markdown)
        .exits(0)
        .says("the fastest that passes is ")
        .says("is not a valid ONNX graph")
        .says("┄ is the tolerance");
    for text in [read(page), read(markdown)] {
        assert!(text.contains("odd.onnx") && !text.contains(odd) && text.contains("cut.onnx"));
    }
}

#[test]
fn packages_are_compared_with_the_largest_ones_own_answers() {
    let all =
        variants(gate!("sweep", Folder::derived("q8_0", CAUSAL), CAUSAL, "--precision", "fast", "--tolerance", "1e-3"));
    assert_eq!([&all[0]["passed"], &all[1]["passed"], &all[1]["fastest"]], [false, true, true]);
}

#[test]
fn a_sweep_that_measured_nothing_fails() {
    let folder = Folder::new();
    gate!("sweep", ENCODER, "--device", "cuda").exits(3).says("none of 3 variants passes");
    gate!("sweep", ENCODER, folder.join("missing")).exits(4);
    gate!("sweep", ENCODER, "--url", "http://127.0.0.1:1").exits(2).says("leave out --url");
    let recorded = folder.save("float32.json", 0, gate!("record", ENCODER));
    gate!("sweep", ENCODER, "--report", recorded).exits(2).says("would be overwritten");
}

#[test]
fn the_timed_cases_do_not_depend_on_the_clock_and_upcasting_is_reported_once() {
    let folder = changed_gguf("f16");
    let texts = folder.write("texts.txt", (0..200).map(|number| format!("ticket {number}\n")).collect::<String>());
    let printed = gate!("sweep", folder, "--requests", texts, "--precision", "float32").exits(0);
    assert_eq!(printed.says("50 of 200 cases").stderr.matches("converting the weights").count(), 1);
}
