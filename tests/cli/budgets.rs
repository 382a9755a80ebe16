//! `--quantile`, `--max-flip-rate`, thresholds by name, and `--weights`.

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

/// A folder with `requests.jsonl`: 20 distinct texts, each at 0.6 for "yes", and then `copies` of the first.
fn reference_of(copies: usize) -> (Folder, std::path::PathBuf) {
    let line = |id: usize| {
        let text = if id < 20 { id } else { 0 }.to_string();
        format!(
            "{}\n",
            json!({"id": id, "request": {"text": text}, "expected": {"probabilities": {"yes": 0.600123456, "no": 0.399876544}}})
        )
    };
    let folder = Folder::new();
    let file = folder.write("reference.jsonl", (0..20 + copies).map(line).collect::<String>());
    (folder, file)
}

/// A check of a command whose probability of "yes" for the text `n` is a Python expression.
fn answering(reference: &std::path::Path, yes: &str) -> Invocation {
    let script = format!(
        "import sys, json\nfor line in sys.stdin:\n n = int(json.loads(line)['text']); same = 0.600123456; p = {yes}\n \
         print(json.dumps({{'probabilities': {{'yes': p, 'no': 1 - p}}}} if p is not None else {{'error': {{'type': 'request_refused'}}}}), flush=True)"
    );
    gate!("check", "--reference", reference, "--command", shlex::try_join(["python3", "-c", &script]).unwrap())
}

#[test]
fn a_budget_is_a_caveat_and_its_limit_is_exact() {
    let (_folder, reference) = reference_of(0);
    let moved =
        |count: usize| answering(&reference, &format!("same + 0.1 * (n < {count})")).args(&["--quantile", "0.9"]);
    let report = moved(2).report(0);
    assert_eq!(report["budget"]["over_tolerance"], json!({"spent": 2, "allowed": 2}));
    assert!(report["narrowed"].to_string().contains("--quantile 0.9") && report["compatible"] == false);
    moved(3).exits(1).says("3 past the tolerance (2 allowed)");

    let flipped = |count: usize| answering(&reference, &format!("same - 0.2 * (n < {count})"));
    let both = ["--quantile", "0.5", "--max-flip-rate", "0.05"];
    assert_eq!(flipped(1).args(&both).report(0)["drift"]["flips"], 1);
    flipped(2).args(&both).exits(1);
    flipped(1).args(&both[..2]).exits(1);
    flipped(1).args(&both[2..]).exits(1);
    moved(2).args(&["--threshold", "0.65", "--max-flip-rate", "0.1"]).exits(0);
    moved(2).args(&["--threshold", "0.65", "--max-flip-rate", "0.09"]).exits(1);
}

#[test]
fn copies_of_a_request_neither_spend_a_budget_nor_grow_it() {
    let (_folder, reference) = reference_of(40);
    answering(&reference, "same + 0.1 * (n < 2)").args(&["--quantile", "0.9"]).exits(0);
    answering(&reference, "same + 0.1 * (0 < n < 4)").args(&["--quantile", "0.9"]).exits(1);
}

#[test]
fn no_budget_covers_a_nan_a_wrong_refusal_a_fallback_or_padding() {
    let ((folder, reference), all) = (reference_of(0), ["--quantile", "0.01", "--max-flip-rate", "1"]);
    answering(&reference, "float('nan') if n == 3 else same").args(&all).exits(1).says("NaN");
    answering(&reference, "None if n == 3 else same").args(&all).exits(1).says("refused");
    gate!("check", Folder::derived("ignores-mask", ENCODER)).args(&all).exits(1).says("in a padded batch");
    folder.save("run.json", 0, gate!("check", ENCODER));
    let run =
        folder.write("run.json", read(folder.join("run.json")).replace(r#""device": "cpu""#, r#""device": "cuda:0""#));
    gate!("diff", ENCODER, run).args(&all).exits(3);
}

#[test]
fn fail_fast_stops_only_once_a_budget_is_spent() {
    let (_folder, reference) = reference_of(0);
    let flags = ["--quantile", "0.9", "--fail-fast"];
    assert_eq!(answering(&reference, "same + 0.1 * (n < 2)").args(&flags).report(0)["cases_not_asked"], 0);
    let report = answering(&reference, "same + 0.1").args(&flags).report(1);
    assert!(number(&report["cases_not_asked"]) > 0.0 && number(&report["questions"]) > 2.0);
}

#[test]
fn a_threshold_holds_for_its_own_question_or_label_even_when_redacted() {
    let (_folder, reference) = reference_of(0);
    let at = |threshold: &str| answering(&reference, "same + 0.008").args(&["--threshold", threshold]);
    at("yes=0.604").exits(1).says("yes crossed 0.604");
    at("no=0.604").exits(0);
    at("Yes=0.604").exits(2).says("matches no question or label").says("no, yes");

    let flatter = ["--set", "temperature.choice=3", "--set", "temperature.noul=3"];
    let crossings = |threshold: &str, more: &[&str]| -> Value {
        let check = gate!("check", ENCODER, "--threshold", threshold).args(&flatter).args(more);
        check.report(1)["drift"]["threshold_crossings"].take()
    };
    let [all, team, billing] = ["0.9", "team=0.9", "billing=0.9"].map(|it| number(&crossings(it, &[])));
    assert!(all > team && team > 0.0 && billing > 0.0, "{all} {team} {billing}");
    assert_eq!(crossings("billing=0.9", &["--redact"]), billing);
}

#[test]
fn other_weights_are_tried_with_no_manifest_to_edit() {
    let (q8, int8) = (Folder::derived("q8_0", CAUSAL), Folder::derived("int8-weights", ENCODER));
    for (package, derived, name) in [(CAUSAL, &q8, "model.gguf"), (ENCODER, &int8, "model.onnx")] {
        let loose = ["--tolerance", "0.1", "--tie-margin", "0.1"];
        let (tried, whole) = (gate!("check", package, "--weights", derived.join(name)), gate!("check", derived));
        let [tried, whole] = [tried, whole].map(|check| check.args(&loose).report(0));
        assert_eq!((&tried["results"], &tried["package"]["files"]), (&whole["results"], &whole["package"]["files"]));
        assert!(tried["narrowed"][0].as_str().unwrap().starts_with("--weights model."));
    }
    gate!("check", ENCODER, "--weights", q8.join("model.gguf")).exits(4).says("is in the wrong format");
    check(&model("embed"), "embed").arg("--weights").arg(&int8.join("model.onnx")).exits(2).says("has no manifest");
    gate!("check", ENCODER, "--weights", int8.join("model.onnx"), "--command", "true").exits(2);
}

#[test]
fn a_tag_that_fails_whole_inside_the_budget_is_named() {
    let (folder, reference) = reference_of(0);
    let tagged = |(id, line): (usize, &str)| {
        line.replacen('{', &format!("{{\"tags\": [\"lang:{}\"], ", if id < 2 { "de" } else { "en" }), 1) + "\n"
    };
    let reference = folder.write("tagged.jsonl", read(reference).lines().enumerate().map(tagged).collect::<String>());
    let moved =
        |which: &str| answering(&reference, &format!("same + 0.1 * (n in {which})")).args(&["--quantile", "0.9"]);
    moved("(0, 1)").exits(0).says("all 2 cases tagged lang:de fail");
    moved("(1, 2)").exits(0).never_says("cases tagged");
}
