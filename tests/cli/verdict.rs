//! Each rule of the verdict, with its fault planted.

use serde_json::{Value, json};

use crate::support::*;

/// Judges a saved run whose one answer is `observed`, against a reference that has `expected`.
fn judge(expected: f64, observed: f64, flags: &[&str], code: i32) -> Value {
    let folder = Folder::new();
    let file = |name, p: f64| {
        let answer = json!({"type": "noul", "probabilities": {"false": 1.0 - p, "true": p}});
        folder.write(
            name,
            json!({"id": "a", "request": {"questions": {"q": {"type": "noul"}}}, "expected": {"q": answer}})
                .to_string(),
        )
    };
    gate!("diff", file("reference.jsonl", expected), file("run.jsonl", observed)).args(flags).report(code)["hosts"][0]
        .clone()
}

#[test]
fn both_example_packages_match_pytorch() {
    for package in [ENCODER, CAUSAL] {
        for precision in ["fast", "exact", "float32"] {
            let report = gate!("check", package, "--precision", precision).report(0);
            assert!(number(&report["max_abs_dp"]) < 2e-5);
            assert_eq!(
                (&report["compatible"], &report["questions"], &report["errors"]["matched"]),
                (&json!(true), &json!(83), &json!(2))
            );
        }
    }
}

#[test]
fn the_summary_line_is_that_of_noulxp() {
    gate!("check", ENCODER)
        .exits(0)
        .says("cases 51/51 passed, questions 83, max |dp| ")
        .says("e-07, argmax 83/83, errors matched 2/2");
}

#[test]
fn other_weights_fail_and_the_next_command_is_explain() {
    for package in [ENCODER, CAUSAL] {
        let noisy = Folder::derived("noisy-weights", package);
        let next = format!("driftgate explain {} --threads 1", noisy.display());
        gate!("check", noisy, "--threads", "1").exits(1).says("over tolerance").says("flipped from").says(&next);
    }
}

#[test]
fn the_tolerance_is_one_in_a_hundred() {
    judge(0.8, 0.8099, &[], 0);
    judge(0.8, 0.8101, &[], 1);
    judge(0.8, 0.8101, &["--tolerance", "0.02"], 0);
}

#[test]
fn a_flip_fails_within_the_tolerance_unless_it_is_a_tie() {
    assert_eq!(judge(0.502, 0.499, &[], 1)["drift"]["flips"], 1);
    assert_eq!(judge(0.5004, 0.499, &[], 0)["ties_forgiven"], 1);
    judge(0.5004, 0.499, &["--tie-margin", "0"], 1);
}

#[test]
fn a_crossed_threshold_fails_unless_the_reference_sits_on_it() {
    judge(0.903, 0.899, &[], 0);
    assert_eq!(
        judge(0.903, 0.899, &["--threshold", "0.5", "--threshold", "0.9"], 1)["drift"]["threshold_crossings"],
        1
    );
    judge(0.9005, 0.899, &["--threshold", "0.9"], 0);
}

#[test]
fn a_non_finite_logit_fails_by_name_at_any_tolerance() {
    for package in [ENCODER, CAUSAL] {
        gate!("check", Folder::derived("nan-weight", package), "--tolerance", "1", "--tie-margin", "1")
            .exits(1)
            .says("non-finite logit");
    }
}

#[test]
fn options_in_another_order_fail() {
    let package = Folder::copy_of(ENCODER);
    package.edit_first_case(|case| {
        let probabilities =
            &mut case["expected"].as_object_mut().unwrap().values_mut().next().unwrap()["probabilities"];
        *probabilities = probabilities.as_object().unwrap().clone().into_iter().rev().collect();
    });
    gate!("check", package).exits(1).says("option order");
}

#[test]
fn refusals_must_match_both_ways() {
    for (most, words) in [(20, "the reference refused this request"), (10, "refused, but the reference has an answer")]
    {
        let package = Folder::copy_of(ENCODER);
        package.edit("noulxp.json", |manifest| manifest["limits"]["max_options"] = most.into());
        gate!("check", package).exits(1).says(words);
    }
}

#[test]
fn a_malformed_request_is_a_valid_case_when_it_expects_a_refusal() {
    let folder = Folder::new();
    let malformed =
        [json!({}), json!({"questions": []}), json!({"questions": {"q": {"type": "choice", "criteria": ["one"]}}})];
    let lines = malformed
        .iter()
        .enumerate()
        .map(|(id, request)| format!("{}\n", json!({"id": id, "request": request, "error": {"message": "no"}})));
    let reference =
        folder.write("cases.jsonl", read(format!("{ENCODER}/conformance.jsonl")) + &lines.collect::<String>());
    gate!("check", ENCODER, "--reference", reference).exits(0).says("errors matched 5/5");
}

#[test]
fn a_package_cannot_loosen_the_tolerance() {
    let package = Folder::derived("noisy-weights", ENCODER);
    package.edit("noulxp.json", |manifest| {
        manifest["conformance"]["tolerance"] = json!({"max_abs_dp": 1, "tie_margin": 1})
    });
    assert_eq!(gate!("check", package).report(1)["tolerance"]["max_abs_dp"], 0.01);
}

#[test]
fn every_caveat_is_reported_and_clears_compatible() {
    let first = read(format!("{ENCODER}/conformance.jsonl"))
        .lines()
        .next()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .unwrap();
    let narrowings: [&[&str]; 7] = [
        &["--no-hashes"],
        &["--tolerance", "0.02"],
        &["--tie-margin", "0.01"],
        &["--allow-cpu-op", "Sinh"],
        &["--tag", "lang:en"],
        &["--case", first["id"].as_str().unwrap()],
        &["--set", "temperature.noul=1", "--tolerance", "1"],
    ];
    for flags in narrowings {
        let report = gate!("check", ENCODER).args(flags).report(0);
        assert_eq!(report["compatible"], false);
        assert!(report["narrowed"].to_string().contains(flags[0]), "{flags:?}");
    }
    assert_eq!(
        gate!("check", ENCODER, "--reference", format!("{ENCODER}/conformance.jsonl")).report(0)["compatible"],
        false
    );
}

#[test]
fn thin_coverage_is_a_warning() {
    let package = Folder::copy_of(ENCODER);
    package.replace("conformance.jsonl", read(package.join("conformance.jsonl")).lines().next().unwrap());
    package.edit("noulxp.json", |manifest| {
        manifest["conformance"] =
            json!({"path": "conformance.jsonl", "sha256": manifest["conformance"]["sha256"], "cases": 1})
    });
    let report = gate!("check", package).report(0);
    assert_eq!(report["compatible"], false);
    assert!(gate!("check", package).exits(0).stderr.contains("it needs 40 cases"));
}

#[test]
fn a_provider_that_takes_no_node_fails_on_the_evidence_alone() {
    let azure = || gate!("check", ENCODER, "--device", "AzureExecutionProvider");
    azure().exits(3).says("cases 51/51 passed").says("nothing ran on Azure").says("MatMul ×").says("Softmax");
    let report = azure().report(3);
    let every_op = report["placement"]["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|group| ["--allow-cpu-op", group["op"].as_str().unwrap()]);
    azure().args(&every_op.collect::<Vec<_>>()).exits(3);
}

#[test]
fn hardware_that_cannot_be_observed_is_a_caveat() {
    let report = gate!("check", ENCODER, "--device", "AzureExecutionProvider").report(3);
    assert_eq!(report["runtime"]["hardware"], "unobserved");
    assert!(report["narrowed"][0].as_str().unwrap().contains("cannot be observed"));
}

#[test]
fn the_more_severe_exit_code_wins() {
    let (noisy, broken) = (Folder::derived("noisy-weights", ENCODER), Folder::copy_of(ENCODER));
    broken.write("template.json", "{}");
    gate!("check", noisy, "--device", "AzureExecutionProvider").exits(3);
    gate!("check", broken, "--device", "cuda", "--ort-lib", "/missing.so", "--html", "/dev/null/report.html").exits(4);
    gate!("check", noisy, CAUSAL, "--ort-lib", "/missing.so").exits(5);
    gate!("check", noisy, CAUSAL).exits(1).says("1 of 2 models passed");
}

#[test]
fn the_intended_package_is_identified_by_its_manifest() {
    let hash = sha256(read(format!("{ENCODER}/noulxp.json")));
    gate!("check", ENCODER, "--expect-sha256", hash).exits(0);
    gate!("check", CAUSAL, "--expect-sha256", hash).exits(4).says("not the expected model");
}

#[test]
fn the_version_flag_cannot_stand_in_for_a_check() {
    gate!("--version", "check", "/missing").exits(2).says("cannot be used with a command");
}

#[test]
fn wrong_usage_is_exit_2() {
    let mistakes: [(&[&str], &str); 12] = [
        (&["--tolerance", "NaN"], "from 0 to 1"),
        (&["--device", "cdua"], "cuda:N"),
        (&["--set", "use_tf32=0"], "unknown --set key 'use_tf32'"),
        (&["--set", "optimization=some"], "expected one of"),
        (&["--set", "kv_cache=f32"], "not a setting of ONNX Runtime"),
        (&["--set", "temperature.choise=1"], "has no such temperature"),
        (&["--provider-option", "a=b"], "has no effect on cpu"),
        (&["--device", "gpu", "--provider-lib", "plugin.so"], "has no effect on gpu"),
        (&["--device", "cuda", "--provider-option", "device_id=1"], "use --device cuda:N"),
        (&["--case", "nothing"], "matches no case"),
        (&["--tag", "nothing"], "matches no case"),
        (&["--url", "http://127.0.0.1:1", "--precision", "exact"], "cannot be used with"),
    ];
    for (flags, words) in mistakes {
        gate!("check", ENCODER).args(flags).exits(2).says(words);
    }
}

#[test]
fn fail_fast_stops_early_and_its_run_can_never_pass() {
    let (noisy, folder) = (Folder::derived("noisy-weights", CAUSAL), Folder::new());
    let run = folder.save("run.json", 1, gate!("check", noisy, "--fail-fast"));
    assert!(number(&read_json(&run)["cases_not_asked"]) > 40.0);
    gate!("diff", CAUSAL, run, "--tolerance", "1", "--tie-margin", "1").exits(5).says("were not run");
    assert_eq!(gate!("check", CAUSAL, "--fail-fast").report(0)["cases_passed"], 51);
}
