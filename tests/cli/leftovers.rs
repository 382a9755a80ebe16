//! What a command leaves behind, and what it must not: stale passes, lost references, leaked secrets.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn an_output_is_written_through_a_link_and_keeps_its_mode() {
    let folder = Folder::new();
    let (target, link) = (folder.save("run-1.json", 0, gate!("check", ENCODER)), folder.join("latest.json"));
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("run-1.json", &link).unwrap();
    gate!("check", "/missing", "--report", link).exits(4);
    assert_eq!(read_json(&target)["passed"], false);
    gate!("record", ENCODER, "--output", link, "--force").exits(0);
    assert!(link.is_symlink() && read_json(&target).get("passed").is_none());
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_report_does_not_replace_a_reference_or_requests() {
    let folder = Folder::new();
    let requests = folder.write("requests.jsonl", read(format!("{ROOT}/fixtures/requests.jsonl")));
    for path in [folder.save("reference.json", 0, gate!("record", ENCODER)), requests] {
        let before = read(&path);
        gate!("check", ENCODER, "--report", path).exits(2).says("use --reference");
        assert_eq!(read(&path), before);
    }
}

#[test]
fn of_two_recordings_at_once_only_one_creates_the_file() {
    let folder = Folder::new();
    let start =
        |_| gate!("record", ENCODER, "-o", folder.join("reference.json")).0.stdout(Stdio::null()).spawn().unwrap();
    let mut codes = [1, 2].map(start).map(|mut record| record.wait().unwrap().code());
    codes.sort();
    assert_eq!((codes, fs::read_dir(&*folder).unwrap().count()), ([Some(0), Some(2)], 1));
}

#[test]
fn dev_stdout_is_stdout_and_a_fifo_with_no_reader_is_an_error() {
    let recorded = gate!("record", ENCODER, "-o", "/dev/stdout").exits(0).stdout;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&recorded).unwrap()["format_version"], 1);
    let folder = Folder::new();
    succeed(Command::new("mkfifo").arg(folder.join("pipe")));
    gate!("record", ENCODER, "-o", folder.join("pipe")).exits(5).says("nothing is reading from it");
}

#[test]
fn wrong_usage_leaves_no_stale_pass_and_loses_no_input() {
    let folder = Folder::new();
    let names = [("--report", "out.json"), ("--junit", "out.xml"), ("--markdown", "out.md"), ("--html", "out.html")];
    let check =
        || names.iter().fold(gate!("check", ENCODER), |check, (flag, name)| check.arg(flag).arg(&folder.join(name)));
    for mistake in [["--tolerance", "NaN"], ["--set", "nothing=1"], ["--no-such", "flag"]] {
        check().exits(0);
        check().args(&mistake).exits(2);
        assert_eq!(read_json(folder.join("out.json"))["passed"], false);
        assert!(read(folder.join("out.xml")).contains("<error"));
        assert!(["out.md", "out.html"].iter().all(|name| !read(folder.join(name)).contains("PASS")));
    }
    let reports = Folder::new();
    gate!("check", ENCODER, CAUSAL, "--report", reports).exits(0);
    gate!("check", ENCODER, ENCODER, "--report", reports).exits(2);
    let [encoder, causal] = ["triage-encoder.json", "triage-causal.json"].map(|name| reports.join(name));
    assert_eq!([&encoder, &causal].map(|path| read_json(path)["passed"] == true), [false, true]);
    gate!("check", CAUSAL, "--reference", causal, "--report", causal).exits(2);
    gate!("diff", CAUSAL, reports, "--report", causal).exits(2);
    assert_eq!(read_json(&causal)["passed"], true);
}

#[test]
fn a_secret_in_a_command_is_in_no_output() {
    for command in [format!("API_KEY=s3cret {}", replay("noisy")), "API_KEY=s3cret sh -c 'echo $API_KEY >&2'".into()] {
        let folder = Folder::new();
        let names = ["report", "junit", "markdown", "html"];
        let outputs = names.map(|name| format!("--{name}={}", folder.join(name).display()));
        let output = gate!("check", ENCODER, "--command", command).0.args(outputs).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(printed.contains("API_KEY=(hidden)"));
        assert!(
            names.map(|name| read(folder.join(name))).iter().chain([&printed]).all(|text| !text.contains("s3cret"))
        );
    }
}

#[test]
fn a_flag_that_does_nothing_gets_a_warning() {
    gate!("check", CAUSAL, "--tag", "lang:de", "--optimization", "basic").exits(0).says("--optimization has no effect");
    gate!("check", ENCODER, "--device", "cuda", "--device", "cpu").exits(0).says("--device was given 2 values");
    gate!("check", ENCODER, "--tolerance", "1e-9", "--tolerance", "0.001")
        .exits(0)
        .says("--tolerance was given 2 values");
    gate!("check", ENCODER, "--threshold", "0.5", "--threshold", "0.9").exits(0).never_says("warning");
}

#[test]
fn the_next_command_works_when_pasted_whatever_the_names() {
    let (folder, noisy) = (Folder::new(), Folder::derived("noisy-weights", ENCODER));
    symlink(&*noisy, folder.join("-pkg")).unwrap();
    let in_folder = |mut invocation: Invocation| {
        invocation.0.current_dir(&*folder);
        invocation
    };
    let printed = in_folder(gate!("check", "--label=-x", "--", "-pkg")).exits(1).stdout;
    let next = shlex::split(printed.lines().last().unwrap().split_once("driftgate ").unwrap().1).unwrap();
    in_folder(gate!().args(&next.iter().map(String::as_str).collect::<Vec<_>>())).exits(1).says("cause");
}
