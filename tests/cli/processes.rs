//! Workers that die or hang, and interrupting the parent process.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::*;

#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

fn signal(name: &str, process: u32) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]));
}

fn child_of(parent: u32) -> Option<u32> {
    let is_child = |process: &u32| {
        fs::read_to_string(format!("/proc/{process}/status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{parent}\n")))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_child)
}

fn has_ended(process: u32) -> Option<()> {
    fs::read_to_string(format!("/proc/{process}/status")).map_or(true, |status| status.contains("zombie")).then_some(())
}

/// A driftgate process whose worker has loaded its model, and will be busy for seconds.
fn busy(invocation: Invocation, temporary: &Path) -> (Child, u32) {
    let mut invocation =
        invocation.args(&["--set", "ubatch=1", "--set", "reading=alone", "--threads", "1"]).env("TMPDIR", temporary);
    let gate = invocation.0.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let worker = eventually(|| child_of(gate.id()));
    let has_weights = |maps: String| maps.contains(".gguf") || maps.contains("(deleted)");
    eventually(|| fs::read_to_string(format!("/proc/{worker}/maps")).is_ok_and(has_weights).then_some(()));
    (gate, worker)
}

#[test]
fn a_killed_or_hung_worker_is_exit_5() {
    for (name, words) in
        [("KILL", "the worker was killed"), ("ABRT", "the worker crashed"), ("STOP", "the worker timed out")]
    {
        let folder = Folder::new();
        let (gate, worker) = busy(gate!("check", CAUSAL, "--timeout", "5"), &folder);
        signal(name, worker);
        let output = gate.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(5));
        assert!(String::from_utf8_lossy(&output.stdout).contains(words));
        eventually(|| has_ended(worker));
    }
}

#[test]
fn an_interrupted_check_leaves_no_process_no_file_and_no_stale_pass() {
    let (upcast, reports) = (Folder::derived("bf16", CAUSAL), Folder::new());
    for (name, number) in [("INT", 2), ("TERM", 15), ("KILL", 9)] {
        let (temporary, report) = (Folder::new(), reports.save("report.json", 0, gate!("check", ENCODER)));
        let (mut gate, worker) = busy(gate!("check", upcast, "--precision", "float32", "--report", report), &temporary);
        signal(name, gate.id());
        assert_eq!(gate.wait().unwrap().signal(), Some(number));
        eventually(|| has_ended(worker));
        assert_eq!(fs::read_dir(&*temporary).unwrap().count(), 0);
        assert_eq!(read_json(&report)["passed"], false);
    }
}

#[test]
fn ctrl_c_or_a_kill_ends_a_command_and_what_it_started() {
    for name in ["INT", "KILL"] {
        let mut gate = gate!("check", ENCODER, "--command", "sleep 0.5; sleep 600; true").0.spawn().unwrap();
        let shell = eventually(|| child_of(gate.id()));
        let is_long = |sleeper: &u32| {
            fs::read_to_string(format!("/proc/{sleeper}/cmdline"))
                .is_ok_and(|it| it.contains("600") && it.starts_with("sleep"))
        };
        let sleeper = eventually(|| child_of(shell).filter(is_long));
        signal(name, gate.id());
        gate.wait().unwrap();
        eventually(|| has_ended(shell).and(has_ended(sleeper)));
    }
}

#[test]
fn an_abort_as_when_memory_runs_out_is_exit_5() {
    let gate = gate!("check", ENCODER, "--command", "sleep 600").0.stderr(Stdio::piped()).spawn().unwrap();
    eventually(|| child_of(gate.id()));
    signal("ABRT", gate.id());
    let output = gate.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(5));
    assert!(String::from_utf8_lossy(&output.stderr).contains("out of memory"));
}

#[test]
fn killing_record_leaves_the_old_file_or_the_new_one() {
    let folder = Folder::new();
    let began = Instant::now();
    let path = folder.save("reference.json", 0, gate!("record", ENCODER, "--label", "old"));
    let whole = began.elapsed();
    for step in 1..=24 {
        let mut record = gate!("record", ENCODER, "--label", "new", "--force", "--output", path)
            .0
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        thread::sleep(whole * step / 20);
        record.kill().unwrap();
        record.wait().unwrap();
        assert_eq!(read_json(&path)["results"].as_array().unwrap().len(), 51);
    }
}
