use serde_json::{Value, json};

use crate::support::*;

#[test]
fn saved_runs_are_judged_again_with_no_runtime() {
    let (folder, runs, quantized) = (Folder::new(), Folder::new(), Folder::derived("q8_0", CAUSAL));
    let reference = folder.save("reference.json", 0, gate!("record", CAUSAL));
    runs.save("a.json", 0, gate!("check", CAUSAL, "--label", "sound"));
    runs.save("b.json", 1, gate!("check", quantized, "--label", "quantized", "--tolerance", "1e-3"));
    let diff =
        |tolerance: &str| gate!("diff", reference, runs, "--tolerance", tolerance).env("ORT_DYLIB_PATH", "/missing.so");
    diff("0.1").exits(0).says("quantized: the weights differ");
    let report = diff("1e-3").report(1);
    assert_eq!([&report["hosts"][0]["passed"], &report["hosts"][1]["passed"]], [true, false]);
    assert_eq!(report["differences"]["weight types"], json!(["F32", "Q8_0"]));
    assert_eq!(report["pairs"][0]["max_abs_dp"], report["hosts"][1]["max_abs_dp"]);
    let drift = &report["hosts"][1]["drift"];
    for grouping in ["by_type", "by_option_count", "by_length"] {
        assert_eq!(
            drift[grouping].as_array().unwrap().iter().map(|group| number(&group["questions"])).sum::<f64>(),
            83.0
        );
    }
    assert!(
        number(&drift["p50"]) < number(&drift["p90"]) && drift["nearest_to_flipping"].as_array().unwrap().len() == 5
    );
}

#[test]
fn token_hashes_distinguish_different_tokenization_from_different_arithmetic() {
    let (folder, reworded) = (Folder::new(), Folder::copy_of(ENCODER));
    reworded.edit_hashed("template.json", |template| template["head"] = "{instructions}".into());
    let (before, after) = (
        folder.save("before.json", 0, gate!("record", ENCODER)),
        folder.save("after.json", 0, gate!("record", reworded)),
    );
    gate!("diff", before, after).exits(1).says("83 questions had different token ids").says("template");
}

#[test]
fn runs_of_different_requests_are_exit_4() {
    let folder = Folder::new();
    let (all, some) = (
        folder.save("all.json", 0, gate!("record", ENCODER)),
        folder.save("some.json", 0, gate!("check", ENCODER, "--tag", "lang:en")),
    );
    gate!("diff", all, some).exits(4).says("different requests").never_says("cases 0/");
    gate!("diff", some, all).exits(4).says("different requests");
    let package = Folder::copy_of(ENCODER);
    package.edit_first_case(|case| case["request"]["state"] = "another".into());
    gate!("diff", package, all).exits(4).says("1 case");
}

#[test]
fn a_run_s_own_3_or_5_is_kept_and_so_is_a_lack_of_evidence() {
    let folder = Folder::new();
    gate!("diff", ENCODER, folder.save("fell.json", 3, gate!("check", ENCODER, "--device", "AzureExecutionProvider")))
        .exits(3);
    gate!("diff", ENCODER, folder.save("died.json", 5, gate!("check", ENCODER, "--command", replay("dies")))).exits(5);
    let run = folder.save("run.json", 0, gate!("check", ENCODER, "--tag", "lang:de"));
    folder.write("blind.json", read(&run));
    let reference = folder.save("reference.json", 0, gate!("check", ENCODER, "--tag", "lang:de"));
    gate!("diff", reference, folder.edit("blind.json", |run| run["placement"] = Value::Null))
        .exits(3)
        .says("no evidence");
    gate!("diff", reference, run, folder.write("cut.json", &read(&run)[..500])).exits(4).says("1 of 2 runs failed");
}

#[test]
fn a_missing_or_stale_host_is_a_failing_row() {
    let folder = Folder::new();
    let run = folder.save("a.json", 0, gate!("check", ENCODER, "--label", "a"));
    for hosts in ways_to_save("# the fleet\na\n") {
        gate!("diff", ENCODER, run, "--expect-hosts", folder.write("hosts", hosts), "--max-age", "1h").exits(0);
    }
    let report = gate!("diff", ENCODER, run, "--expect-hosts", folder.write("hosts", "a\nb\n")).report(5);
    assert_eq!((&report["hosts"][1]["label"], &report["hosts"][1]["passed"]), (&json!("b"), &json!(false)));
    gate!("diff", ENCODER, Folder::new(), "--expect-hosts", folder.join("hosts")).exits(5).says("2 of 2 runs failed");
    gate!("diff", ENCODER, Folder::new()).exits(4);
    for (date, words) in [("2020-01-01T00:00:00Z", "stale"), ("2999-01-01T00:00:00Z", "in the future")] {
        let dated =
            folder.write("dated.json", read(&run).replace(read_json(&run)["checked_at"].as_str().unwrap(), date));
        gate!("diff", ENCODER, dated, "--max-age", "7d").exits(5).says(words);
    }
}

#[test]
fn a_report_of_noulxp_gets_a_row_with_its_own_verdict() {
    let folder = Folder::new();
    let (ours, theirs) = (folder.save("ours.json", 0, gate!("check", ENCODER)), folder.join("theirs.json"));
    succeed(tool("noulxp").args(["check", ENCODER, "--threads", "1", "--report"]).arg(&theirs));
    gate!("diff", ENCODER, ours, theirs).exits(0).says("all 2 runs passed").says("noulxp 0.5.0's own verdict");
    gate!("diff", theirs, theirs).exits(0);
    gate!("diff", ENCODER, theirs, "--tolerance", "1e-9").exits(1);
    gate!("diff", ENCODER, theirs, "--threshold", "0.9").exits(5).says("cannot be checked");
    gate!("diff", CAUSAL, theirs).exits(4).says("a different conformance file");
    gate!("diff", ENCODER, folder.edit("theirs.json", |report| report["passed"] = false.into())).exits(1);
}

#[test]
fn decision_index_rows_are_requests_and_its_results_are_runs() {
    let folder = Folder::new();
    let payload = json!({"state": "The lamp arrived broken.", "questions": {"team": {"type": "choice", "criteria": {"returns": "Damage", "billing": "Payments"}}}});
    let row = json!({"id": "t1", "state": payload["state"], "questions": payload["questions"], "expected": {"team": "returns"}, "_evaluation": {"run_id": "0:demo:t1"}});
    let rows = folder.write("rows.jsonl", row.to_string());
    let run = folder.save("run.json", 0, gate!("record", ENCODER, "--requests", rows));
    let mut answers = read_json(&run)["results"][0]["answers"].clone();
    answers.sort_all_objects();
    let hash = sha256(
        json!({"model": "jev-1.13.0", "state": payload["state"], "questions": payload["questions"]}).to_string(),
    );
    let failed = json!({"run_id": "0:demo:t1", "status": "error", "error": "out of memory"});
    let mut done = json!({"run_id": "0:demo:t1", "payload_sha256": hash, "status": "ok", "payload": payload, "response": {"answers": answers}});

    let resumed = folder.write("results.jsonl", format!("{failed}\n{done}\n{{\"run_id\": \"0:de"));
    gate!("check", ENCODER, "--reference", resumed).exits(0);
    gate!("diff", run, resumed, "--tolerance", "0").exits(0);
    gate!("diff", run, folder.write("failed.jsonl", format!("{done}\n{failed}\n"))).exits(5).says("out of memory");
    done.as_object_mut().unwrap().remove("payload");
    let compact = folder.write("compact.jsonl", format!("{done}\n"));
    gate!("diff", run, compact).exits(0);
    gate!("check", ENCODER, "--reference", compact).exits(4).says("--requests");
    gate!("check", ENCODER, "--reference", compact, "--requests", rows).exits(0);
}

#[test]
fn an_expected_host_needs_a_run_for_each_of_its_gpus() {
    let (runs, lists) = (Folder::new(), Folder::new());
    let save = |card: usize| {
        let (name, label) = (format!("{card}.json"), format!("gpu-1/cuda:{card}"));
        let text = read(runs.save(&name, 0, gate!("check", ENCODER, "--label", label)));
        runs.write(&name, text.replace("\"cards\": null", "\"cards\": 2"));
    };
    let diff = || gate!("diff", ENCODER, runs, "--expect-hosts", lists.write("hosts", "gpu-1"));
    save(0);
    diff().exits(5).says("gpu-1/cuda:1: no run was found");
    save(1);
    diff().exits(0);
}
