use std::fs::File;
use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

const REQUESTS: &str = concat!(
    r#"{"state": "Où est mon colis ?", "questions": {"angry": {"type": "noul", "instructions": "Is the customer angry?"}}}"#,
    "\n",
    r#"{"id": "b", "tags": ["t"], "request": {"state": {"n": 1.0}, "questions": {"q": {"type": "choice", "criteria": ["x", "y"]}}}}"#,
    "\n",
    r#"{"state": "", "questions": {"q": {"type": "choice", "criteria": ["only"]}}}"#,
    "\n",
);

fn results(invocation: Invocation) -> Value {
    serde_json::from_str::<Value>(&invocation.args(&["--output", "-"]).exits(0).stdout).unwrap()["results"].clone()
}

#[test]
fn a_recording_is_true_float32() {
    let folder = Folder::new();
    for (name, package) in [("encoder.json", ENCODER), ("causal.json", CAUSAL)] {
        gate!("diff", package, folder.save(name, 0, gate!("record", package)), "--tolerance", "2e-5").exits(0);
    }
}

#[test]
fn reduced_precision_weights_are_upcast_before_they_run() {
    let (bf16, folder) = (Folder::derived("bf16", CAUSAL), Folder::new());
    let (upcast, reference) = (Folder::derived("f32", bf16.to_str().unwrap()), folder.join("reference.json"));
    gate!("record", bf16, "--output", reference).exits(0).says("converting the weights to F32 needs");
    gate!("check", upcast, "--reference", reference, "--tolerance", "0").exits(0).says("the weights differ");
    gate!("check", bf16, "--reference", reference, "--tolerance", "1e-4").exits(1);
}

#[test]
fn requests_give_the_same_run_however_they_are_saved() {
    let folder = Folder::new();
    let record = |content: &[u8]| results(gate!("record", ENCODER, "--requests", folder.write("requests", content)));
    let clean = record(REQUESTS.as_bytes());
    assert_eq!([&clean[0]["id"], &clean[1]["id"], &clean[1]["tags"][0]], ["request-1", "b", "t"]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(REQUESTS.as_bytes()).unwrap();
    for saved in ways_to_save(REQUESTS).into_iter().chain([gzip.finish().unwrap()]) {
        assert_eq!(record(&saved), clean);
    }
    let mut piped = gate!("record", ENCODER, "--requests", "-");
    piped.0.stdin(File::open(folder.join("requests")).unwrap());
    assert_eq!(results(piped), clean);
    let run = folder.save("run.json", 0, gate!("record", ENCODER, "--requests", folder.join("requests")));
    assert_eq!(results(gate!("record", ENCODER, "--requests", run)), clean);
}

#[test]
fn a_bad_line_is_named_before_any_model_loads() {
    let wide = json!({"questions": {"q": {"type": "choice", "criteria": vec!["x"; 2000]}}}).to_string();
    let deep = format!(r#"{{"questions": {{}}, "state": {}{}}}"#, "[".repeat(200), "]".repeat(200));
    let long = json!({"state": "x".repeat(17 << 20), "questions": {}}).to_string();
    let lines: [(&[u8], &str); 8] = [
        (b"{\"state\": ", "line 5: the file is truncated"),
        (b"{\"state\": \"x\"\n{}", "line 5: not JSON"),
        (b"{\"state\": \"x\"}", "line 5: has none of the keys"),
        (b"[1]", "line 5: not a JSON object"),
        (b"{\"state\": \"caf\xe9\"}", "line 5: not UTF-8"),
        (wide.as_bytes(), "line 5: over the limit of 1024 options"),
        (deep.as_bytes(), "line 5: over the limit of 100 levels"),
        (long.as_bytes(), "line 5: over the limit of 16777216 bytes"),
    ];
    let folder = Folder::new();
    for (line, words) in lines {
        let requests = folder.write("requests.jsonl", [REQUESTS.as_bytes(), b"\n", line].concat());
        gate!("record", ENCODER, "--requests", requests, "--output", "-", "--ort-lib", "/missing.so")
            .exits(4)
            .says(words);
    }
}

#[test]
fn refusals_are_listed_and_all_refused_is_a_failure() {
    let folder = Folder::new();
    let record =
        |text: &str| gate!("record", ENCODER, "--requests", folder.write("requests.jsonl", text), "--output", "-");
    record(REQUESTS).exits(0).says("Refused: 1 request").says("request-3").says("needs at least 2 options");
    assert_eq!(record(REQUESTS.lines().last().unwrap()).exits(4).says("every request was refused").stdout, "");
}

#[test]
fn an_old_reference_is_replaced_only_with_force_and_a_valid_run() {
    let (folder, nan) = (Folder::new(), Folder::derived("nan-weight", ENCODER));
    let old = folder.write("reference.json", "old");
    gate!("record", ENCODER, "--output", old).exits(2).says("--force");
    gate!("record", ENCODER, "--output", old, "--force", "--device", "AzureExecutionProvider").exits(3);
    gate!("record", nan, "--output", old, "--force").exits(1).says("non-finite");
    assert_eq!(read(&old), "old");
    gate!("record", ENCODER, "--output", old, "--force").exits(0);
    gate!("record", ENCODER, "--output", old, "--force", "--requests", old).exits(2).says("is an input");
    gate!("check", ENCODER, "--reference", old, "--report", old).exits(2);
    gate!("check", ENCODER, "--reference", old).arg("-v").exits(0).says("not of the model that it was exported from");
}

#[test]
fn a_package_with_no_cases_gets_the_built_in_set_which_covers_the_minimum() {
    let package = Folder::copy_of(ENCODER);
    package.edit("noulxp.json", |manifest| manifest["conformance"] = Value::Null);
    let report =
        gate!("check", package, "--reference", package.save("run.json", 0, gate!("record", package))).report(0);
    assert_eq!(
        (&report["cases"], &report["errors"]["matched"], &report["coverage"]["ok"]),
        (&json!(54), &json!(3), &json!(true))
    );
}

#[test]
fn text_under_another_key_is_refused_and_the_key_is_named() {
    let (folder, questions) = (Folder::new(), json!({"q": {"type": "noul", "instructions": "Angry?"}}));
    let record = |line: Value| {
        gate!("record", ENCODER, "--requests", folder.write("requests.jsonl", line.to_string()), "-o", "-")
    };
    let lost = [
        (json!({"text": "Help", "questions": questions}), "no \"state\", and \"text\" would be ignored"),
        (json!({"request": {"text": "Help", "questions": questions}}), "no \"state\", and \"text\" would be ignored"),
        (json!({"state": "Help", "request": {"questions": questions}}), "\"state\" outside the request"),
        (
            json!({"state": "Help", "questions": {"q": {"type": "noul", "instruction": "Angry?"}}}),
            "\"instruction\" would be ignored",
        ),
        (
            json!({"state": "", "questions": {"q": {"type": "choice", "instructions": "", "options": ["a", "b"]}}}),
            "\"options\"",
        ),
    ];
    for (line, words) in lost {
        record(line).exits(4).says("line 1").says(words);
    }
    record(json!({"questions": questions})).exits(0);
    record(json!({"state": "Help", "questions": questions, "run_id": "a", "status": 200})).exits(0);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "macOS cannot limit memory")]
fn a_state_of_15_mib_is_recorded_within_1_gb() {
    let folder = Folder::new();
    let request = json!({"state": "my parcel is late. ".repeat(820_000), "questions": {"q": {"type": "noul"}}});
    let requests = folder.write("requests.jsonl", request.to_string());
    gate!("record", ENCODER, "--requests", requests, "--threads", "2", "--output", folder.join("reference.json"))
        .under(&["sh", "-c", r#"ulimit -d 1000000 && exec "$0" "$@""#])
        .exits(0);
}

#[test]
fn a_number_past_the_range_of_a_float_is_read_as_python_reads_it() {
    let folder = Folder::new();
    let hashes = |name: &str, state: &str| {
        let requests = folder
            .write("requests.jsonl", format!(r#"{{"state": {state}, "questions": {{"q": {{"type": "noul"}}}}}}"#));
        let reference = folder.save(name, 0, gate!("record", ENCODER, "--requests", requests));
        gate!("check", ENCODER, "--reference", reference).exits(0);
        read(reference).split("token_hashes").nth(1).unwrap().to_owned()
    };
    assert_eq!(hashes("number.json", "[1e400]"), hashes("text.json", "\"[Infinity]\""));
}

#[test]
fn a_reference_is_float32_even_where_the_graph_requests_int8_activations() {
    let (folder, level_4) = (Folder::new(), Folder::derived("int8-blocks-level-4", ENCODER));
    let float = folder.save("float.json", 0, gate!("record", Folder::derived("int8-blocks", ENCODER)));
    let recorded = folder.save("recorded.json", 0, gate!("record", level_4));
    assert!(read_json(&recorded)["runtime"]["partly_exact"].is_null());
    gate!("diff", float, recorded, "--tolerance", "2e-5").exits(0);
    let exact = gate!("check", level_4, "--reference", recorded, "--precision", "exact", "--tolerance", "1e-4");
    exact.exits(1).says("accuracy_level 4");
}

/// On a CPU with VNNI nothing saturates, and this holds either way.
#[test]
fn a_reference_does_not_keep_this_cpu_s_saturation() {
    let (folder, quantized) = (Folder::new(), Folder::derived("dynamic-int8", ENCODER));
    let reference = folder.save("reference.json", 0, gate!("record", quantized));
    gate!("check", quantized, "--reference", reference, "--precision", "exact").exits(0);
}
