//! What the releases 140cd8f and 1f3c0be wrote still opens whole, and today's reports still have all of their keys.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::docs::{parse_sh_blocks, run_console_blocks};
use crate::small_models::model;
use crate::support::*;

pub const TASKS: [&str; 6] = ["decision", "classify", "tag", "rerank", "embed", "next-token"];

/// A folder of what 1f3c0be wrote.
pub fn stored(name: &str) -> PathBuf {
    Path::new(ROOT).join("fixtures/release-1f3c0be").join(name)
}

fn model_of(task: &str) -> PathBuf {
    if task == "decision" { ENCODER.into() } else { model(task) }
}

/// A file that 140cd8f wrote.
fn released(name: &str) -> String {
    format!("{ROOT}/fixtures/release-0.1.0/{name}")
}

/// Every member of `old` is in `new`, and `same` holds for each pair of plain values.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, place: &str, same: fn(&Value, &Value) -> bool) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{place}.{key} is gone"));
                assert_kept(old, new, &format!("{place}.{key}"), same);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            assert!(new.len() >= old.len(), "{place} is shorter");
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, &format!("{place}[]"), same));
        }
        _ => assert!(same(old, new), "{place} was {old}, and is {new}"),
    }
}

fn same_type(old: &Value, new: &Value) -> bool {
    std::mem::discriminant(old) == std::mem::discriminant(new)
}

/// The release did not count a forgiven tie as a flip.
fn drop_miscounted_flips(report: &mut Value) {
    if number(&report["ties_forgiven"]) > 0.0 {
        report.as_object_mut().unwrap().remove("drift");
    }
}

/// Leaves `new` with the experiments that the release ran too, so that they pair up.
fn pair_experiments(old: &mut Value, new: &mut Value) {
    let Some(Value::Array(experiments)) = old.get_mut("experiments") else { return };
    new["experiments"].as_array_mut().unwrap().retain(|new| experiments.iter().any(|old| old["args"] == new["args"]));
    // The release gave one cold pass as a speed. The key could always be null, and now is unless the setting was timed.
    experiments.iter_mut().for_each(|experiment| experiment["relative_speed"] = Value::Null);
}

/// Messages may be reworded, and a hash that nothing verified is now labelled as unverified.
fn same_figure(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Number(_), Value::Number(_)) => (number(old) - number(new)).abs() < 1e-9,
        (Value::String(old), Value::String(new)) => old == new.trim_end_matches(" (unverified)") || old.contains(' '),
        _ => old == new,
    }
}

#[test]
fn its_runs_get_the_verdicts_and_figures_that_it_gave_them() {
    let mut diff = gate!("diff", "reference.json", "runs");
    diff.0.current_dir(released(""));
    let (mut old, new) = (read_json(released("diff.json")), diff.report(3));
    for host in old["hosts"].as_array_mut().unwrap() {
        // Settings that cannot apply to a device are no longer listed as facts of it.
        host["facts"].as_object_mut().unwrap().remove("tf32");
        drop_miscounted_flips(host);
    }
    assert_kept(&old, &new, "diff", same_figure);
}

#[test]
fn its_references_and_reports_can_be_checked_against() {
    for name in ["reference.json", "runs/sound.json", "runs/invariance.json", "runs/command.json"] {
        assert_eq!(gate!("check", ENCODER, "--reference", released(name)).report(0)["cases_passed"], 5, "{name}");
    }
    gate!("diff", released("reference.json"), released("redacted.json")).exits(0);
    gate!("check", ENCODER, "--reference", released("redacted.json"), "--requests", released("reference.json"))
        .exits(0);
}

#[test]
fn reports_keep_its_keys_and_their_types() {
    let (noisy, faithful) = (Folder::derived("noisy-weights", ENCODER), replay("faithful"));
    let runs = [
        ("sound", gate!("check", ENCODER)),
        ("differs", gate!("check", noisy, "--threshold", "0.9")),
        ("fallback", gate!("check", ENCODER, "--device", "AzureExecutionProvider")),
        ("loose", gate!("check", ENCODER, "--no-hashes", "--precision", "exact")),
        ("invariance", gate!("check", ENCODER, "--invariance")),
        ("command", gate!("check", ENCODER, "--command", faithful)),
        ("died", gate!("check", ENCODER, "--command", "false")),
        ("fail-fast", gate!("check", noisy, "--fail-fast")),
        ("explained", gate!("explain", noisy)),
        ("no-cuda", gate!("check", ENCODER, "--device", "cuda")),
    ];
    for (name, invocation) in runs {
        let mut old = read_json(released(&format!("runs/{name}.json")));
        drop_miscounted_flips(&mut old);
        // The release also listed int8 options for a float32 model.
        old["runtime"]["server_settings"].as_array_mut().unwrap().retain(|line| !line.to_string().contains("session."));
        // This CPU may have fewer flags than the one that the release ran on.
        old["machine"]["cpu_flags"].as_array_mut().unwrap().truncate(1);
        let mut new =
            invocation.args(&["--reference", &released("reference.json")]).report(number(&old["exit_code"]) as i32);
        pair_experiments(&mut old, &mut new);
        assert_kept(&old, &new, name, same_type);
    }
    assert_kept(&read_json(released("validate.json")), &gate!("validate", ENCODER).report(0), "validate", same_type);
}

#[track_caller]
fn assert_same_verdicts(folder: &str, diff: Invocation) {
    let old = read_json(stored(folder).join("diff.json"));
    let new = diff.inside(stored(folder)).report(number(&old["exit_code"]) as i32);
    assert_kept(&old, &new, folder, same_figure);
    for (old, new) in old["hosts"].as_array().unwrap().iter().zip(new["hosts"].as_array().unwrap()) {
        for list in ["narrowed", "problems", "failures"] {
            let [was, is] = [old, new].map(|host| host[list].as_array().unwrap().len());
            assert_eq!(was, is, "{folder}: the {list} of {}", old["label"]);
        }
    }
}

#[test]
fn the_runs_of_each_task_get_the_verdicts_that_1f3c0be_gave_them() {
    for task in TASKS {
        assert_same_verdicts(task, gate!("diff", "reference.json", "runs"));
    }
}

#[test]
fn the_references_of_each_task_can_be_checked_against_and_the_reports_keep_their_keys() {
    for task in TASKS {
        let mut old = read_json(stored(task).join("runs/pass.json"));
        old["machine"]["cpu_flags"].as_array_mut().unwrap().truncate(1);
        // Other cases are padded now, and a reranker's have different numbers of documents.
        for padded in old.get_mut("padded").and_then(Value::as_array_mut).into_iter().flatten() {
            padded["probabilities"].as_array_mut().unwrap().truncate(1);
        }
        let new = gate!("check", model_of(task), "--reference", stored(task).join("reference.json")).report(0);
        assert_kept(&old, &new, task, same_type);
    }
}

#[test]
fn redacted_runs_of_1f3c0be_compare_with_each_other_and_with_new_ones() {
    for task in ["decision", "tag", "next-token"] {
        let (folder, diff) = (Folder::new(), |reference: &str| gate!("diff", reference).inside(stored(task)));
        let check = |reference: &str| gate!("check", model_of(task), "--reference", reference).inside(stored(task));
        let against_redacted = check("redacted-reference.json").args(&["--requests", "requests.jsonl", "--redact"]);
        let against_redacted = folder.save("against-redacted.json", 0, against_redacted);
        let against_plain = folder.save("against-plain.json", 0, check("reference.json").arg("--redact"));

        diff("redacted-reference.json").args(&["redacted-run.json", "runs/pass.json"]).arg(&against_redacted).exits(0);
        diff("reference.json").arg("redacted-run.json").arg(&against_plain).arg(&against_redacted).exits(0);
        diff("redacted-reference.json").arg("runs/fail.json").exits(1);
        // With no request at hand, ids that two releases encrypted cannot be matched.
        let is_decision = task == "decision";
        assert_eq!(
            [&against_redacted, &against_plain].map(|run| read_json(run)["format_version"].take()),
            if is_decision { [1, 1] } else { [2, 3] }
        );
        diff("redacted-reference.json").arg(&against_plain).exits(if is_decision { 0 } else { 4 });
        diff("redacted-reference.json").arg(&against_plain).arg("runs/pass.json").exits(0);
    }
}

#[test]
fn the_gates_that_1f3c0be_wrote_keep_their_meaning() {
    assert_same_verdicts("team", gate!("diff", "--config", "driftgate.toml", "runs", "--expect-hosts", "hosts.txt"));
    for (host, class) in [("web-1", &[][..]), ("web-2", &["--host", "strict"])] {
        for gate in ["triage", "search"] {
            let old = read_json(stored("team").join(format!("runs/{host}/{gate}.json")));
            let new = gate!("check", "--gate", gate).args(class).inside(stored("team")).report(0);
            let settings = old["runtime"]["settings"].as_object().unwrap().keys();
            let keys = ["/tolerance", "/runtime/precision", "/host_class", "/cases"].map(str::to_owned);
            for key in settings.map(|name| format!("/runtime/settings/{name}")).chain(keys) {
                assert_eq!(old.pointer(&key), new.pointer(&key), "{gate} on {host}: {key}");
            }
            // The strict hosts' `batch = "row"` leaves out the batch path, which is now a caveat.
            let skipped = new["caveats"].as_array().unwrap().iter().filter(|it| it["kind"] == "skipped_path").count();
            for (list, added) in [("narrowed", skipped), ("invariance", 0)] {
                let length = |report: &Value| report[list].as_array().map_or(0, Vec::len);
                assert_eq!(length(&old) + added, length(&new), "{gate}: {list}");
            }
        }
    }
}

#[test]
fn the_commands_that_1f3c0be_documented_give_their_exit_codes() {
    // The script that made their faulty models is a maintainer's tool, and has another name now.
    let page = |path| read(path).replace("scripts/derive/derive.py", "scripts/plant-fault");
    let pages: Vec<String> = std::fs::read_dir(stored("docs")).unwrap().map(|it| page(it.unwrap().path())).collect();
    run_console_blocks(&pages, false);
    parse_sh_blocks(&pages);
}

#[test]
fn caveats_and_problems_of_1f3c0be_get_their_kinds() {
    let report = gate!("diff", "reference.json", "runs/loose.json", "runs/fallback.json").inside(stored("decision"));
    let report = report.report(3);
    let kinds = |list: &Value| list.as_array().unwrap().iter().map(|it| it["kind"].clone()).collect::<Vec<_>>();
    // The policy's own caveats are gone, since this verdict uses a different policy.
    assert_eq!(kinds(&report["hosts"][0]["caveats"]), ["no_hashes", "temperature", "auto_device"]);
    assert_eq!(kinds(&report["hosts"][1]["problems"]), ["placement"]);
}
