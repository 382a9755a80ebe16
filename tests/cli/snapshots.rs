//! What a pass and a failure of each task look like. After a change, `INSTA_UPDATE=always` rewrites the snapshots.

use insta::{Settings, assert_snapshot};
use serde_json::{Value, json};

use crate::release::{TASKS, stored};
use crate::small_models::{change, model};
use crate::support::*;

/// What differs from one host or run to the next.
const OF_THE_HOST: [(&str, &str); 8] = [
    (r"\d\.\d+e[-+]\d+", "[drift]"),
    (r"\d+(\.\d+)? percentage points?", "[size]"),
    (r"(drift is|by up to) \d+(\.\d+)?%([.,;])", "$1 [size]$3"),
    (r"-?\d+\.\d{4,}", "[number]"),
    (r"\d+\.\d+ s\b", "[time]"),
    (r"cpu \([^\n]*\),", "cpu ([processor]),"),
    (r"/\S*libonnxruntime\S*", "[library]"),
    (r"(?m)(largest drift is in) .*$", "$1 [by chance, in a pass]"),
];

/// A report with the first item of each long list, so that a snapshot shows every key and stays short.
fn abridge(value: &mut Value) {
    match value {
        Value::Array(items) => {
            if items.first().is_some_and(|item| !item.is_string()) {
                items.truncate(1);
            }
            items.iter_mut().for_each(abridge);
        }
        Value::Object(members) => {
            if members.keys().all(|key| key.parse::<u32>().is_ok()) {
                *members = members.clone().into_iter().take(1).collect();
            }
            members.values_mut().for_each(abridge);
        }
        _ => {}
    }
}

fn mask_floats(value: &mut Value) {
    match value {
        Value::Number(number) if number.is_f64() => *value = "[float]".into(),
        Value::Array(items) => items.iter_mut().for_each(mask_floats),
        Value::Object(members) => members.values_mut().for_each(mask_floats),
        _ => {}
    }
}

/// Stored runs have the same numbers on every host, so nothing is masked but the last digits of a float.
#[test]
fn stored_runs_side_by_side() {
    for task in TASKS {
        let (folder, mut settings) = (Folder::new(), Settings::clone_current());
        settings.add_filter(r"(\d\.\d{9})\d+", "$1");
        let _filters = settings.bind_to_scope();
        let diff = gate!("diff", "reference.json", "runs/fail.json", "runs/pass.json").inside(stored(task));
        let printed = diff.args(&["--markdown"]).arg(&folder.join("md")).arg("--report").arg(&folder.join("json"));
        assert_snapshot!(format!("{task}_diff_terminal"), printed.exits(1).stdout);
        assert_snapshot!(format!("{task}_diff_markdown"), read(folder.join("md")));
        let mut report = read_json(folder.join("json"));
        abridge(&mut report);
        assert_snapshot!(format!("{task}_diff_json"), format!("{report:#}"));
    }
}

/// A folder that holds the task's `model` and its `reference.json`.
fn deployment(task: &str, is_faulty: bool) -> Folder {
    let folder = Folder::new();
    let copy = match (task, is_faulty) {
        ("decision", false) => Folder::copy_of(ENCODER),
        ("decision", true) => Folder::derived("noisy-weights", ENCODER),
        _ => Folder::copy_of(model(task)),
    };
    if is_faulty && task != "decision" {
        change("changed-tensor", copy.join(if task == "embed" { "onnx/model.onnx" } else { "model.onnx" }));
    }
    std::fs::rename(&*copy, folder.join("model")).unwrap();
    folder.write("reference.json", read(stored(task).join("reference.json")));
    folder.edit("reference.json", |reference| {
        // This host may differ from that one, and in a pass the order of the tags' drifts is chance.
        reference["machine"] = json!({});
        reference["results"].as_array_mut().unwrap().iter_mut().for_each(|result| result["tags"] = json!([]));
    });
    folder
}

fn snapshot_check(task: &str, name: &str, code: i32) {
    let (folder, mut settings) = (deployment(task, code != 0), Settings::clone_current());
    OF_THE_HOST.into_iter().for_each(|(pattern, mask)| settings.add_filter(pattern, mask));
    let _filters = settings.bind_to_scope();
    let check = gate!("check", "model", "--reference", "reference.json", "--label", "web-1", "--threads", "2");
    let printed = check.args(&["--markdown", "md", "--report", "json"]).inside(&*folder).exits(code);
    assert_snapshot!(format!("{task}_{name}_terminal"), printed.stdout);
    assert_snapshot!(format!("{task}_{name}_markdown"), read(folder.join("md")));

    let mut report = read_json(folder.join("json"));
    abridge(&mut report);
    mask_floats(&mut report);
    for of_the_host in ["/checked_at", "/machine", "/runtime/address", "/placement/nodes"] {
        *report.pointer_mut(of_the_host).unwrap() = "[of the host]".into();
    }
    assert_snapshot!(format!("{task}_{name}_json"), format!("{report:#}"));
}

#[test]
fn a_check_that_passes() {
    TASKS.into_iter().for_each(|task| snapshot_check(task, "pass", 0));
}

#[test]
fn a_check_that_fails() {
    TASKS.into_iter().for_each(|task| snapshot_check(task, "fail", 1));
}
