//! `--command`.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_faithful_command_passes_with_no_weights_and_no_package() {
    let package = Folder::copy_of(ENCODER);
    fs::remove_file(package.join("model.onnx")).unwrap();
    assert_eq!(gate!("check", package, "--command", replay("faithful")).report(0)["compatible"], false);
    gate!("check", "--reference", package.join("conformance.jsonl"), "--command", replay("anonymous")).exits(0);
}

#[test]
fn a_faulty_command_never_passes_and_is_named() {
    let faults = [
        ("dies", 5, "out of memory"),
        ("hangs", 5, "the command timed out"),
        ("blank-lines", 5, "the command timed out"),
        ("floods", 5, "the command wrote a line that exceeds"),
        ("garbage", 5, "the command wrote a line that is not JSON"),
        ("extra", 5, "more lines than the number of requests"),
        ("crash-for-refusal", 5, "not a refusal"),
        ("error-too", 5, "both an error and answers"),
        ("fails-at-the-end", 5, "CUDA error at exit"),
        ("worst-choice", 1, "not its top option"),
        ("score-out-of-range", 1, "outside the range of its levels"),
        ("omits", 1, "is missing from the reply"),
        ("nan", 1, "is missing a probability"),
    ];
    for (mode, code, words) in faults {
        gate!("check", ENCODER, "--command", replay(mode), "--timeout", "5").exits(code).says(words);
    }
    gate!("check", ENCODER, "--command", "no-such-program").exits(5).says("not found");
}

#[test]
fn reduced_precision_or_partly_rounded_replies_are_compared_and_warnings_are_shown() {
    let check = |mode| gate!("check", ENCODER, "--command", replay(mode));
    for mode in ["bfloat16", "rounded-noul"] {
        let runs = Folder::new();
        gate!("diff", ENCODER, runs.save("run.json", 0, check(mode))).exits(0);
    }
    check("warns").exits(0).says("the command's stderr: Some weights were newly initialized");
    check("warns").arg("--redact").exits(0).never_says("newly initialized");
}

#[test]
fn a_device_must_be_claimed() {
    gate!("check", ENCODER, "--command", replay("faithful"), "--device", "cpu").exits(0).says("claims to run on cpu");
    gate!("check", ENCODER, "--command", replay("faithful"), "--device", "cuda").exits(3).says("runs on 'cpu'");
    gate!("check", ENCODER, "--command", replay("anonymous"), "--device", "cpu").exits(3).says("does not report");
}

#[test]
fn diff_shows_library_versions_that_differ() {
    let folder = Folder::new();
    let [new, old] =
        ["faithful", "older"].map(|mode| folder.save(mode, 0, gate!("record", ENCODER, "--command", replay(mode))));
    gate!("diff", new, old).exits(0).says("transformers").says("4.0").says("5.0");
}

#[test]
fn into_package_writes_both_files_or_neither() {
    let package = Folder::copy_of(ENCODER);
    let files = || {
        (
            read(package.join("noulxp.json")),
            read(package.join("conformance.jsonl")),
            fs::read_dir(&*package).unwrap().count(),
        )
    };
    let (before, record) = (files(), |mode| gate!("record", package, "--into-package", "--command", replay(mode)));
    gate!("record", package, "--into-package", "--force").exits(2);
    record("faithful").exits(2).says("--force");
    record("anonymous").arg("--force").exits(4).says("provenance");
    record("dies").arg("--force").exits(5);
    assert!(files() == before);

    let requests = Folder::new();
    let with_malformed = requests.write("requests.jsonl", before.1 + r#"{"id": "no-questions", "questions": {}}"#);
    record("older").arg("--force").arg("--requests").arg(&with_malformed).exits(0).says("malformed requests");
    assert_eq!(files().2, before.2);
    assert_eq!(read_json(package.join("noulxp.json"))["conformance"]["generated_by"]["transformers"], json!("4.0"));
    assert_eq!(gate!("check", package).report(0)["compatible"], true);
    succeed(tool("noulxp").arg("validate").arg(&package));
    succeed(tool("noulxp").args(["check", "--report", "/dev/null"]).arg(&package));
}
