//! What a client reads is what is judged: every output of a graph, a regression's numbers, and a ranking's order.

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

fn with_faults(name: &str, faults: &[&str]) -> Folder {
    let folder = changed_folder(faults[0], name);
    let graph = folder.join(if name == "embed" { "onnx/model.onnx" } else { "model.onnx" });
    faults[1..].iter().for_each(|fault| change(fault, &graph));
    folder
}

#[test]
fn a_graph_s_own_pooled_output_is_judged_beside_its_token_vectors() {
    let report = check(&with_faults("embed", &["also-pools"]), "embed").report(0);
    assert!(report["outputs"][0]["name"] == "sentence_embedding" && number(&report["outputs"][0]["max_drift"]) < 1e-5);
    assert_eq!(report["caveats"], json!([]));

    let not_finite = with_faults("embed", &["also-pools", "nan-last-output"]);
    check(&not_finite, "embed").exits(1).says("output sentence_embedding has a non-finite number");
    gate!("record", not_finite, "-o", "-").exits(1);
    check(&with_faults("embed", &["also-pools", "shifted-last-output"]), "embed")
        .exits(1)
        .says("away from the reference's answer");
    check(&with_faults("embed", &["also-pools-padding"]), "embed").exits(1).says("in the batch path");
}

#[test]
fn any_other_output_is_held_to_the_reference_s_or_is_a_caveat() {
    let (healthy, work) = (with_faults("classify", &["also-probabilities"]), Folder::new());
    let recorded = work.save("reference.json", 0, gate!("record", healthy));
    let against = |folder: &Folder| gate!("check", folder, "--reference", recorded);
    against(&healthy).exits(0).says("probabilities too").never_says("caveat");
    check(&healthy, "classify").exits(0).says("checked at most for NaN: probabilities");

    let wrong = with_faults("classify", &["also-probabilities", "shifted-last-output"]);
    against(&wrong).args(&["--quantile", "0.5"]).exits(1).says("output probabilities is");
    gate!("diff", recorded, work.save("run.json", 1, against(&wrong))).exits(1);
    against(&Folder::copy_of(model("classify"))).exits(1).says("output probabilities is gone");
}

fn regressor(name: &str, faults: &[&str]) -> Folder {
    let folder = with_faults(name, faults);
    folder.edit("config.json", |config| config["problem_type"] = "regression".into());
    folder
}

#[test]
fn a_regression_score_is_compared_as_a_number() {
    for (name, flags) in [("rerank", &[][..]), ("rerank", &["--task", "classify"]), ("classify", &[])] {
        let (healthy, work) = (regressor(name, &["saturated"]), Folder::new());
        let recorded = work.save("reference.json", 0, gate!("record", healthy).args(flags));
        gate!("check", healthy, "--reference", recorded).args(flags).exits(0);
        let shifted = regressor(name, &["saturated", "shifted-last-output"]);
        let run = work.save("run.json", 1, gate!("check", shifted, "--reference", recorded).args(flags));
        assert!((number(&read_json(&run)["max_abs_dp"]) - 0.7 / 5.0).abs() < 0.02, "{name} {flags:?}");
        gate!("diff", recorded, run, "--html", work.join("page.html")).exits(1).says("%; the tolerance is 1%");
    }
}

#[test]
fn a_regression_model_s_reference_from_the_last_release_still_holds_it_to_its_numbers() {
    for flags in [&[][..], &["--task", "classify"]] {
        let work = Folder::new();
        // That release took no notice of `problem_type`, and saved no activation.
        work.save("reference.json", 0, gate!("record", with_faults("rerank", &["saturated"])).args(flags));
        let recorded =
            work.write("reference.json", read(work.join("reference.json")).replace("\"activation\"", "\"unknown\""));
        let (healthy, shifted) =
            (regressor("rerank", &["saturated"]), regressor("rerank", &["saturated", "shifted-last-output"]));
        gate!("check", healthy, "--reference", recorded).args(flags).exits(0);
        gate!("check", shifted, "--reference", recorded).args(flags).exits(1);
    }
}

#[test]
fn a_server_s_regression_scores_are_numbers_too() {
    let (folder, work) = (Folder::copy_of(model("classify")), Folder::new());
    folder.edit("config.json", |config| config["problem_type"] = "regression".into());
    let recorded = work.save("reference.json", 0, gate!("record", folder));
    for api in ["tei", "vllm"] {
        mock(api, "classify", 64, "").check(&recorded).args(&["--tag", "short", "--tolerance", "1e-4"]).exits(0);
    }
}

fn ranked(was: Value, now: Value) -> Invocation {
    let documents = vec!["a document"; was.as_array().unwrap().len()];
    let line =
        json!({"id": "search", "request": {"query": "a query", "documents": documents}, "expected": {"scores": was}});
    let script = format!(
        "printf '%s' '{line}' | \"$@\" --reference - --command \"read line; echo '{}'\"",
        json!({"scores": now}).to_string().replace('"', "\\\"")
    );
    gate!("check").under(&["sh", "-c", &script, "sh"])
}

#[test]
fn the_order_of_the_top_ten_is_a_decision_with_ties_judged_on_the_logits() {
    ranked(json!([9, -6, -8, -11]), json!([9, -11, -8, -6]))
        .exits(1)
        .says("document 3 overtook document 1, which had rank 2");
    ranked(json!([9, -8.0, -8.0005]), json!([9, -8.0005, -8.0])).exits(0).says("near tie");
    ranked(json!([9, -8.0, -8.01]), json!([9, -8.01, -8.0])).exits(1);

    let descending = Vec::from_iter((0..12).map(|rank| -8 - rank));
    let swapped = |rank: usize| {
        let mut scores = descending.clone();
        scores.swap(rank - 1, rank);
        // The softmax is over a clear winner, so only the order can tell.
        [descending.clone(), scores].map(|mut scores| {
            scores[0] = 9;
            json!(scores)
        })
    };
    for (rank, code) in [(9, 1), (10, 1), (11, 0)] {
        let [was, now] = swapped(rank);
        ranked(was, now).exits(code);
    }
}

#[test]
fn an_output_of_top_labels_is_no_false_alarm() {
    for name in ["classify", "tag"] {
        gate!("check", with_faults(name, &["also-label"]), "--against-float32").exits(0).says("label too");
    }
}
