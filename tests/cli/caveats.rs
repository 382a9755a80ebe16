//! A pass that proves less than it seems to must carry a caveat.

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::mock_server::{respond, serve};
use crate::support::*;

fn caveats_of(invocation: Invocation) -> String {
    invocation.report(0)["narrowed"].to_string()
}

/// A server that gives every yes-or-no question the probability that `answer` chooses for the request.
fn noul_server(answer: impl Fn(&Value) -> f64 + Send + Sync + 'static) -> String {
    serve(move |incoming| match serde_json::from_str::<Value>(&incoming.body) {
        Ok(request) => respond("200 OK", json!({"answers": {"q": {"noul": answer(&request)}}})),
        Err(_) => respond("404 Missing", ""),
    })
}

fn noul_request(state: &str) -> String {
    json!({"state": state, "questions": {"q": {"type": "noul"}}}).to_string() + "\n"
}

#[test]
fn a_references_caveat_is_inherited_once_and_passed_on() {
    let folder = Folder::new();
    let first = folder.save("first.json", 0, gate!("check", ENCODER, "--case", "forum-spam", "--tolerance", "0.5"));
    let second = folder.save("second.json", 0, gate!("check", ENCODER, "--reference", first));
    let inherited = json!(["from the reference, --case forum-spam: 1 of 51 cases"]);
    assert_eq!(read_json(&second)["narrowed"], inherited);
    assert_eq!(gate!("diff", first, second).report(0)["hosts"][0]["narrowed"], inherited);
    assert_eq!(gate!("check", ENCODER, "--reference", second).report(0)["narrowed"], inherited);
    gate!("check", ENCODER, "--reference", first).exits(0).never_says("the answers match");
}

#[test]
fn auto_rounding_and_unverified_weights_are_caveats() {
    assert!(caveats_of(gate!("check", ENCODER, "--device", "auto")).contains("--device auto"));
    let (junk, runs) = (Folder::copy_of(ENCODER), Folder::new());
    junk.write("model.onnx", "junk");
    let run = runs.save("run.json", 0, gate!("check", junk, "--command", replay("faithful")));
    assert!(read_json(&run)["narrowed"].to_string().contains("hashes are unverified"));
    let facts = &gate!("diff", ENCODER, run).report(0)["hosts"][0]["facts"];
    assert!(facts["weights file"].as_str().unwrap().ends_with("(unverified)"));

    let (url, requests) = (noul_server(|_| 0.25), runs.write("requests.jsonl", noul_request("a")));
    let reference = runs.save("reference.json", 0, gate!("record", "--url", url, "--requests", requests));
    assert!(caveats_of(gate!("check", "--url", url, "--reference", reference)).contains("answers are rounded"));
}

#[test]
fn a_reference_that_a_constant_would_pass_or_that_mostly_refuses_is_called_weak() {
    let (folder, url) = (Folder::new(), noul_server(|_| 0.712_345_678));
    let requests = folder.write("requests.jsonl", ["a", "b", "c"].map(noul_request).concat());
    let reference = folder.join("reference.json");
    gate!("record", "--url", url, "--requests", requests, "-o", reference)
        .exits(0)
        .says("warning: the reference is weak");
    assert!(caveats_of(gate!("check", "--url", url, "--reference", reference)).contains("the reference is weak"));
    assert_eq!(caveats_of(gate!("check", ENCODER, "--tolerance", "0.001")), "[]");

    let refused = folder.write("refused.jsonl", noul_request("a") + &"{\"questions\": {}}\n".repeat(99));
    let reference = folder.join("refusals.json");
    gate!("record", ENCODER, "--requests", refused, "-o", reference).exits(0).says("99 of the reference's 100");
    gate!("check", ENCODER, "--reference", reference).exits(0).says("99 of the reference's 100");
}

#[test]
fn the_built_in_set_catches_a_cache_that_ignores_the_state() {
    let (package, folder) = (Folder::copy_of(ENCODER), Folder::new());
    package.edit("noulxp.json", |manifest| manifest["conformance"] = Value::Null);
    let reference = folder.save("reference.json", 0, gate!("record", package));
    let (results, cache) = (read_json(&reference)["results"].clone(), Mutex::new(HashMap::new()));
    let url = serve(move |incoming| {
        let request: Value = serde_json::from_str(&incoming.body).unwrap_or_default();
        let result = results.as_array().unwrap().iter().find(|result| result["request"] == request);
        let Some(answers) = result.and_then(|result| result.get("answers")) else { return respond("422 Refused", "") };
        let answers = cache.lock().unwrap().entry(request["questions"].to_string()).or_insert(answers.clone()).clone();
        respond("200 OK", json!({"answers": answers}))
    });
    gate!("check", "--url", url, "--reference", reference).exits(1).says("other-state");
}

#[test]
fn copies_of_a_request_count_once_and_a_forgiven_flip_still_counts() {
    let folder = Folder::new();
    let requests = folder.write("requests.jsonl", noul_request("same").repeat(200));
    let url = noul_server(|_| 0.501_234_567);
    let reference = folder.save("reference.json", 0, gate!("record", "--url", url, "--requests", requests));
    gate!("check", "--url", url, "--reference", reference).arg("-v").exits(0).says("0 of 1 decision changed");
    let flipped = noul_server(|_| 0.498_765_432);
    gate!("check", "--url", flipped, "--reference", reference, "--tie-margin", "0.05")
        .arg("-v")
        .exits(0)
        .says("1 of 1 decision changed");
}

#[test]
fn invariance_fails_on_a_lost_answer_and_says_what_it_did_not_exercise() {
    let url = serve(|incoming| {
        let request: Value = serde_json::from_str(&incoming.body).unwrap_or_default();
        let crowded = request["questions"].as_object().is_some_and(|questions| questions.len() > 1);
        let p = if crowded && request["state"] == "b" { "NaN" } else { "0.712345678" };
        respond("200 OK", format!(r#"{{"answers": {{"q": {{"noul": {p}}}, "driftgate-companion": {{"noul": {p}}}}}}}"#))
    });
    let folder = Folder::new();
    let requests = folder.write("requests.jsonl", ["a", "b"].map(noul_request).concat());
    let reference = folder.save("reference.json", 0, gate!("record", "--url", url, "--requests", requests));
    gate!("check", "--url", url, "--reference", reference, "--invariance").exits(1).says("request-2, q: no answer");

    let causal = || gate!("check", CAUSAL, "--tag", "lang:de", "--invariance");
    causal().exits(0).says("not measured");
    causal().args(&["--batch-rows", "4"]).exits(0).never_says("not measured");
}

#[test]
fn a_saved_caveat_counts_by_its_kind_and_none_is_lost_by_an_edit() {
    let folder = Folder::new();
    let run = folder.save("run.json", 0, gate!("check", ENCODER, "--no-hashes", "--tolerance", "0.1"));
    let saved = read(&run);
    let kinds_after = |from: &str, to: &str| {
        assert!(saved.contains(from));
        let report = gate!("diff", ENCODER, folder.write("run.json", saved.replace(from, to))).report(0);
        report["hosts"][0]["caveats"].as_array().unwrap().iter().map(|it| it["kind"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(kinds_after("--tolerance 0.1", "in other words"), ["no_hashes"]);
    assert_eq!(kinds_after("--no-hashes", "--tolerance 0.1"), ["no_hashes"]);
    assert_eq!(kinds_after("\"caveats\"", "\"unread\""), ["no_hashes"]);
    assert_eq!(kinds_after("\"no_hashes\"", "\"of_a_later_release\""), ["no_hashes"]);
}

#[test]
fn a_run_that_cannot_start_keeps_the_caveats_of_its_flags() {
    let report = gate!("check", ENCODER, "--device", "metal", "--set", "temperature.choice=2").report(3);
    assert_eq!(report["caveats"][0]["kind"], "temperature");
}
