//! Each task's drift and prediction, and answers that must never pass.

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

/// `diff` of two files of answers to the same requests.
fn compare(request: Value, was: &[Value], now: &[Value], flags: &[&str], code: i32) -> Value {
    let folder = Folder::new();
    let line =
        |(id, answer): (usize, &Value)| format!("{}\n", json!({"id": id, "request": request, "expected": answer}));
    let file = |name, answers: &[Value]| folder.write(name, answers.iter().enumerate().map(line).collect::<String>());
    gate!("diff", file("was", was), file("now", now)).args(flags).report(code)["hosts"][0].take()
}

fn of_text(was: Value, now: Value, code: i32) -> Value {
    compare(json!({"text": "a"}), &[was], &[now], &[], code)
}

#[track_caller]
fn assert_close(value: &Value, expected: f64) {
    assert!((number(value) - expected).abs() < 1e-6, "{value} is not {expected}");
}

#[test]
fn labels_are_matched_by_name_and_a_sigmoids_prediction_is_its_side_of_one_half() {
    let labels = |a: f64, b: f64| json!({"probabilities": {"a": a, "b": b}});
    of_text(labels(0.7001, 0.2999), json!({"probabilities": {"b": 0.2999, "a": 0.7001}}), 0);
    of_text(labels(0.7001, 0.2999), json!({"probabilities": {"a": 0.7001, "c": 0.2999}}), 1);
    of_text(labels(0.9011, 0.9031), labels(0.9031, 0.9011), 0);
    let flipped = of_text(labels(0.9001, 0.5031), labels(0.9001, 0.4981), 1);
    assert_eq!(flipped["failures"][0]["questions"]["label"]["observed_argmax"], "[a]");
    assert_eq!(of_text(labels(0.9001, 0.5005), labels(0.9001, 0.4981), 0)["ties_forgiven"], 1);
}

#[test]
fn a_rerankers_drift_covers_each_sigmoid_and_the_softmax() {
    let scores = |was: [f64; 2], now: [f64; 2], code| {
        compare(
            json!({"query": "q", "documents": ["a", "b"]}),
            &[json!({"scores": was})],
            &[json!({"scores": now})],
            &[],
            code,
        )
    };
    // The same gap, so only the sigmoids move.
    assert_close(&scores([0.0, -5.0], [1.0, -4.0], 1)["max_abs_dp"], 0.231_058_6);
    // Both sigmoids are 0, so only the softmax moves.
    assert_close(&scores([-20.0, -21.0], [-20.0, -22.0], 1)["max_abs_dp"], 0.149_738_5);
    let flipped = scores([-20.0, -20.01], [-20.01, -20.0], 1);
    assert!(number(&flipped["max_abs_dp"]) < 0.01 && flipped["drift"]["rankings_changed"] == 1);
}

#[test]
fn an_embeddings_drift_is_relative_and_its_prediction_is_its_nearest_neighbour() {
    let vectors = |all: &[[f64; 2]]| all.iter().map(|it| json!({"embedding": it})).collect::<Vec<_>>();
    let judge = |was: &[[f64; 2]], now: &[[f64; 2]], flags: &[&str], code| {
        compare(json!({"text": "a"}), &vectors(was), &vectors(now), flags, code)
    };
    assert_close(&judge(&[[30.0, 40.0]], &[[30.0, 40.25]], &[], 0)["max_abs_dp"], 0.005);
    judge(&[[0.0, 0.0]], &[[0.0, 1e-9]], &[], 1);
    let (was, now) = ([[1.0, 0.004], [1.0, 1.0], [1.0, -1.0]], [[1.0, -0.004], [1.0, 1.0], [1.0, -1.0]]);
    let question = &judge(&was, &now, &[], 1)["failures"][0]["questions"]["embedding"];
    assert_eq!(
        [&question["expected_argmax"], &question["observed_argmax"], &question["over_tolerance"]],
        [&json!("1"), &json!("2"), &json!(false)]
    );
    judge(&was, &now, &["--tie-margin", "0.01"], 0);
    let (was, now) = ([[1.0, 0.004], [1.0, 1.0]], [[1.0, -0.004], [1.0, 1.0]]);
    judge(&was, &now, &[], 0);
    judge(&was, &now, &["--threshold", "0.7071"], 1);
    assert!(
        of_text(json!({"embedding": [1, 0]}), json!({"embedding": [1, 0, 0]}), 1)["failures"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("3 values, expected 2")
    );
}

#[test]
fn neighbours_come_from_the_whole_reference_whichever_cases_are_run() {
    let nearest = |report: Value| {
        let all = report["drift"]["nearest_to_flipping"].as_array().unwrap().clone();
        (all[0]["case"].clone(), all[0]["decision"].clone())
    };
    let (case, neighbour) = nearest(check(&model("embed"), "embed").report(0));
    let alone = check(&model("embed"), "embed").args(&["--case", case.as_str().unwrap()]).report(0);
    assert_eq!(nearest(alone), (case, neighbour));
}

#[test]
fn a_token_missing_from_one_top_k_is_taken_at_that_lists_lowest_probability() {
    let top = |list: Value| json!({"tokens": [5], "top": [list]});
    let reference = || top(json!({"1": 0.6, "2": 0.395, "3": 0.004}));
    assert_eq!(of_text(reference(), top(json!({"1": 0.6, "2": 0.395, "4": 0.0041})), 0)["narrowed"], json!([]));
    assert_close(&of_text(reference(), top(json!({"1": 0.6, "3": 0.004, "4": 0.003})), 1)["max_abs_dp"], 0.392);
    let capped = of_text(reference(), top(json!({"1": 0.6})), 0);
    assert!(capped["narrowed"][0].as_str().unwrap().contains("may have drifted 4.00e-01"), "{capped}");
    of_text(top(json!({"1": 0.9})), top(json!({"2": 0.9})), 1);
    // 0.5 ln(0.5 / 0.25) + 0.5 ln(0.5 / 0.75), with the rest as one.
    assert_close(
        &of_text(top(json!({"1": 0.5})), top(json!({"1": 0.25})), 1)["drift"]["mean_kl_divergence"],
        0.143_841,
    );
}

#[test]
fn no_damaged_reply_passes() {
    for (name, statement, words) in [
        ("embed", "answer['embedding'][3] = float('nan')", "not a finite number"),
        ("embed", "answer['embedding'][3] = 1e300", "not finite"),
        ("embed", "answer['embedding'] = []", "missing"),
        ("classify", "answer['probabilities'] = {}", "outside 0 to 1"),
        ("classify", "answer['probabilities'] = dict.fromkeys(answer['probabilities'], 0)", "over tolerance"),
        ("multi-label", "answer['probabilities'].popitem()", "option order"),
        ("tag", "answer['probabilities'].pop()", "there is no answer for"),
        ("tag", "answer['probabilities'] += answer['probabilities'][:1]", "truncated or tokenized differently"),
        ("tag", "answer['probabilities'] = []", "refused"),
        ("rerank", "answer['scores'].pop()", "scores for"),
        ("rerank", "answer['scores'][0] = float('inf')", "not a finite number"),
        ("next-token", "answer['top'].pop()", "needs one after each"),
        ("next-token", "answer['top'][0] = {}", "are missing"),
        ("next-token", "answer['tokens'][-1] += 1", "tokenized differently"),
        ("next-token", "answer['top'] = [dict.fromkeys(it, 0.5) for it in answer['top']]", "sum to over 1"),
    ] {
        gate!("check", "--reference", reference(name), "--command", answering(name, statement)).exits(1).says(words);
    }
    for statement in ["answer.clear()", "answer['error'] = 'out of memory'"] {
        gate!("check", "--reference", reference("embed"), "--command", answering("embed", statement)).exits(5);
    }
}

#[test]
fn a_damaged_reference_is_refused_with_its_line() {
    let folder = Folder::new();
    let changed = |change: fn(&mut Value)| {
        let second = changed_reference(&folder, "embed", |case| {
            if case["id"] == "blank" {
                change(case)
            }
        });
        gate!("check", model("embed"), "--reference", second).exits(4).says("line 2")
    };
    changed(|case| case["expected"]["embedding"][0] = json!(null)).says("not a finite number");
    changed(|case| case["expected"] = json!({"scores": [1]})).says("does not match the first line's task");
    changed(|case| case["request"] = json!({"input": "a"})).says("missing field `text`");
    let constant = changed_reference(&folder, "embed", |case| case["expected"]["embedding"] = json!([1, 0]));
    let command = answering("embed", "answer['embedding'] = [1, 0]");
    gate!("check", "--reference", constant, "--command", command).exits(0).says("the reference is weak");
}
