//! A reference must be valid.

use serde_json::{Value, json};

use crate::support::*;

fn first_answer(case: &mut Value) -> &mut Value {
    case["expected"].as_object_mut().unwrap().values_mut().next().unwrap()
}

fn first_probability(case: &mut Value) -> &mut Value {
    first_answer(case)["probabilities"].as_object_mut().unwrap().values_mut().next().unwrap()
}

#[test]
fn an_invalid_case_is_named() {
    type Plant = fn(&mut Value);
    let faults: [(Plant, &str); 7] = [
        (|case| *first_probability(case) = (number(first_probability(case)) + 0.001).into(), "not 1"),
        (|case| *first_probability(case) = Value::Null, "line 1: expected."),
        (|case| case["id"] = "forum-spam".into(), "two cases have the id 'forum-spam'"),
        (|case| case["request"]["questions"]["unanswered"] = json!({"type": "noul"}), "unanswered"),
        (|case| case["expected"]["unasked"] = first_answer(case).clone(), "unasked"),
        (|case| case["expected"] = json!({}), "either answers or a refusal"),
        (|case| case["error"] = json!({"message": "too"}), "either \"expected\" or \"error\""),
    ];
    for (plant, words) in faults {
        let package = Folder::copy_of(ENCODER);
        package.edit_first_case(plant);
        gate!("check", package).exits(4).says(words);
    }
}

#[test]
fn a_nan_reference_is_invalid() {
    let package = Folder::copy_of(ENCODER);
    package.edit_first_case(|case| *first_probability(case) = "?".into());
    package.replace("conformance.jsonl", read(package.join("conformance.jsonl")).replace("\"?\"", "NaN"));
    gate!("check", package).exits(4).says("line 1: NaN");
}

#[test]
fn a_file_with_no_answered_question_is_invalid() {
    let package = Folder::copy_of(ENCODER);
    let refusals: Vec<String> = read(package.join("conformance.jsonl"))
        .lines()
        .filter(|line| !line.contains("\"expected\""))
        .map(String::from)
        .collect();
    gate!("check", ENCODER, "--reference", package.write("refusals.jsonl", refusals.join("\n")))
        .exits(4)
        .says("has no answers");
    gate!("check", ENCODER, "--case", "refuse-score-of-11").exits(2).says("the model would not run");
    package.replace("conformance.jsonl", "");
    gate!("check", package).exits(4).says("no cases");
}

#[test]
fn the_counts_must_be_those_of_the_manifest() {
    for count in ["cases", "questions", "errors"] {
        let package = Folder::copy_of(ENCODER);
        package.edit("noulxp.json", |manifest| manifest["conformance"][count] = 500.into());
        gate!("check", package).exits(4).says(&format!("{count}, but the manifest says 500"));
    }
}

#[test]
fn a_run_that_broke_or_fell_back_is_not_a_reference() {
    let (folder, nan) = (Folder::new(), Folder::derived("nan-weight", ENCODER));
    let runs = [
        folder.save("fallback.json", 3, gate!("check", ENCODER, "--device", "AzureExecutionProvider")),
        folder.save("died.json", 5, gate!("check", ENCODER, "--command", replay("dies"))),
        folder.save("nan.json", 1, gate!("check", nan)),
    ];
    for run in runs {
        gate!("check", ENCODER, "--reference", run).exits(4).says("cannot be a reference");
    }
}

#[test]
fn a_valid_report_is_a_reference_even_if_it_failed_its_own_check() {
    let (folder, quantized) = (Folder::new(), Folder::derived("q8_0", CAUSAL));
    let approved = folder.save("approved.json", 1, gate!("check", quantized, "--tolerance", "1e-3"));
    let report = gate!("check", quantized, "--reference", approved).report(0);
    assert_eq!((&report["max_abs_dp"], &report["reference"]["kind"]), (&json!(0.0), &json!("run")));
}

#[test]
fn a_recording_that_failed_gives_no_advice_on_checking_against_it() {
    let quantized = Folder::derived("q8_0", CAUSAL);
    let record = || gate!("record", quantized, "--output", quantized.join("reference.json"));
    record().env("TMPDIR", quantized.join("missing")).exits(5).never_says("often fails");
    record().exits(0).says("often fails");
}

#[test]
fn a_run_of_format_version_1_opens_whole() {
    let path = format!("{ROOT}/fixtures/run-format-1.json");
    let report = gate!("check", ENCODER, "--reference", path).report(0);
    assert_eq!(
        (&report["cases"], &report["questions"], &report["reference"]["kind"]),
        (&json!(52), &json!(83), &json!("float32_run"))
    );
    assert_eq!(report["notes"], json!([]));
    let folder = Folder::new();
    let newer = folder.write("newer.json", read(path).replace("\"format_version\": 1", "\"format_version\": 2"));
    gate!("diff", newer, newer).exits(4).says("upgrade driftgate");
}

#[test]
fn a_reference_that_a_formatter_changed_is_reported_as_reformatted() {
    let folder = Folder::new();
    let requests = folder.write("requests.jsonl", r#"{"state": {"n": 1.0}, "questions": {"q": {"type": "noul"}}}"#);
    let text = read(folder.save("reference.json", 0, gate!("record", ENCODER, "--requests", requests)));
    let formatted = folder.write("formatted.json", text.replace(r#""n": 1.0"#, r#""n": 1"#));
    gate!("check", ENCODER, "--reference", formatted).exits(4).says("a formatter such as jq");
}
