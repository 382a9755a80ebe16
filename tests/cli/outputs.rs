//! The reports: valid, inert, private on request, and never stale.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::json;

use crate::support::*;

const FORMATS: [(&str, &str); 4] =
    [("--report", "out.json"), ("--junit", "out.xml"), ("--markdown", "out.md"), ("--html", "out.html")];

/// What the terminal got, then each format's file.
fn every_output(invocation: Invocation, folder: &Folder, code: i32) -> Vec<String> {
    let printed = FORMATS
        .iter()
        .fold(invocation, |invocation, (flag, name)| invocation.arg(flag).arg(&folder.join(name)))
        .exits(code);
    [printed.stdout + &printed.stderr].into_iter().chain(FORMATS.map(|(_, name)| read(folder.join(name)))).collect()
}

fn python(script: &str, paths: &[PathBuf]) -> String {
    succeed(tool("python").args(["-c", script]).args(paths))
}

/// A reference for one request that the encoder is sure to miss.
fn wrong_reference(folder: &Folder, id: &str, text: &str) -> PathBuf {
    let request = json!({"state": text, "questions": {id: {"type": "choice", "instructions": text, "criteria": {text: text, "other": null}}}});
    let expected = json!({id: {"type": "choice", "probabilities": {text: 0.0, "other": 1.0}}});
    folder.write("wrong.jsonl", json!({"id": id, "tags": [id], "request": request, "expected": expected}).to_string())
}

#[test]
fn every_report_is_valid_under_the_standard_s_schema_and_ours() {
    let (folder, noisy) = (Folder::new(), Folder::derived("noisy-weights", CAUSAL));
    let paths = [
        folder.write("schema.json", gate!("schema").exits(0).stdout),
        folder.save("0.json", 0, gate!("check", ENCODER)),
        folder.save("1.json", 1, gate!("explain", noisy)),
        folder.save("3.json", 3, gate!("check", ENCODER, "--device", "cuda")),
        folder.save("4.json", 4, gate!("check", "/missing")),
        folder.save("5.json", 5, gate!("check", ENCODER, "--command", "false")),
    ];
    let script = "import json, jsonschema, sys; from noulxp import schemas\n\
                  ours, *reports = [json.load(open(path)) for path in sys.argv[1:]]\n\
                  for report in reports: jsonschema.validate(report, ours); print(schemas.errors(report, 'check-report'))";
    assert_eq!(python(script, &paths), "[]\n".repeat(5));
    assert!(
        read(&paths[0]) == read(format!("{ROOT}/docs/run.schema.json")),
        "run `driftgate schema > docs/run.schema.json`"
    );
}

#[test]
fn a_failure_replaces_every_earlier_pass() {
    let folder = Folder::new();
    every_output(gate!("check", ENCODER), &folder, 0);
    for output in every_output(gate!("check", "/missing"), &folder, 4) {
        assert!(output.contains("cannot read /missing") && !output.contains("PASS"), "{output}");
    }
}

#[test]
fn junit_keeps_failed_and_could_not_run_apart() {
    let (folder, noisy) = (Folder::new(), Folder::derived("noisy-weights", ENCODER));
    let counts = |invocation, code| {
        every_output(invocation, &folder, code);
        let script = "import sys, xml.etree.ElementTree as T; r = T.parse(sys.argv[1]); print(*(len(r.findall('.//' + t)) for t in ('testcase', 'failure', 'error')))";
        python(script, &[folder.join("out.xml")])
    };
    assert_eq!(counts(gate!("check", ENCODER), 0), "51 0 0\n");
    let failed = 51.0 - number(&gate!("check", noisy).report(1)["cases_passed"]);
    assert_eq!(counts(gate!("check", noisy), 1), format!("51 {failed} 0\n"));
    assert_eq!(counts(gate!("check", ENCODER, "--ort-lib", "/missing.so"), 5), "1 0 1\n");
}

#[test]
fn users_text_stays_text_in_every_output() {
    let (folder, hostile) = (Folder::new(), "</script><b>|&\u{1b}[2J\u{7}\n`*");
    let reference = wrong_reference(&folder, hostile, hostile);
    let outputs = every_output(gate!("check", ENCODER, "--reference", reference, "--label", hostile), &folder, 1);
    let [terminal, json, junit, markdown, html] = &outputs[..] else { unreachable!() };
    assert!(outputs.iter().all(|output| !output.contains(['\u{1b}', '\u{7}'])));
    assert!([junit, markdown, html].iter().all(|output| !output.contains("</script>")));
    assert!(terminal.contains(r"</script><b>|&\u{1b}[2J") && markdown.contains(r"&lt;/script&gt;&lt;b&gt;\|&amp;"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(json).unwrap()["results"][0]["id"], hostile);
    let script = "import sys, xml.etree.ElementTree as T; print(T.parse(sys.argv[1]).find('.//testcase').get('name'))";
    assert!(python(script, &[folder.join("out.xml")]).starts_with("</script><b>|&"));
}

#[test]
fn redact_leaves_request_text_out_and_runs_still_compare() {
    let (folder, again) = (Folder::new(), Folder::new());
    let reference = wrong_reference(&folder, "case", "confidential");
    let check = || gate!("check", ENCODER, "--reference", reference);
    assert!(every_output(check(), &folder, 1)[4].contains("confidential"));
    let clear = folder.write("clear.json", read(folder.join("out.json")));
    let mut outputs = every_output(check().arg("--redact"), &folder, 1);
    outputs.extend(every_output(gate!("diff", reference, clear, "--redact"), &again, 1));
    outputs.extend(every_output(gate!("explain", ENCODER, "--reference", reference, "--redact"), &again, 1));
    outputs.extend(every_output(
        gate!("check", "--reference", reference, "--command", "cat >&2 & sleep 0.2", "--redact"),
        &again,
        5,
    ));
    assert!(outputs.iter().all(|output| !output.contains("confidential")));

    let redacted = folder.join("out.json");
    gate!("diff", clear, redacted, "--tolerance", "0").exits(0);
    gate!("diff", redacted, clear, "--tolerance", "0").exits(0);
    gate!("diff", reference, redacted).exits(1);
    gate!("check", ENCODER, "--reference", redacted).exits(4).says("--requests");
    gate!("check", ENCODER, "--reference", redacted, "--requests", reference, "--tolerance", "0").exits(0);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "it needs /dev/full")]
fn an_output_that_cannot_be_written_is_exit_5_and_the_others_report_it() {
    let folder = Folder::new();
    gate!("check", ENCODER, "--html", "/dev/null/report.html").exits(5).says("cannot write").never_says("cases 51");
    gate!("check", ENCODER, "--html", "/dev/full", "--report", folder.join("out.json")).exits(5).says("No space left");
    assert_eq!(read_json(folder.join("out.json"))["passed"], false);
    gate!("record", ENCODER, "--output", "/dev/full").exits(5).says("No space left");
    let mut full = gate!("check", ENCODER);
    full.0.stdout(File::create("/dev/full").unwrap());
    full.exits(5);
    gate!("check", ENCODER, "--report", "-", "--html", "-").exits(2);
}

#[test]
fn a_closed_pipe_ends_cleanly() {
    for (flags, code) in [(&[][..], 0), (&["--report", "-"], 5)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut check = gate!("check", ENCODER).args(flags);
        check.0.stdout(Stdio::from(writer));
        check.exits(code);
    }
}

#[test]
fn every_report_opens_in_plain_words_and_shows_a_flipped_case_with_its_text() {
    let (noisy, folder) = (Folder::derived("noisy-weights", ENCODER), Folder::new());
    let (page, markdown) = (folder.join("a.html"), folder.join("a.md"));
    let printed =
        gate!("check", noisy, "--html", page, "--markdown", markdown, "--report", folder.join("a.json")).exits(1);
    let report = read_json(folder.join("a.json"));
    let changed = format!("{} of 83 decisions changed", 83.0 - number(&report["argmax_agreement"]["agree"]));
    let flipped = report["results"].as_array().unwrap().iter().find(|it| it["id"] == report["failures"][0]["id"]);
    let words: String = flipped.unwrap()["request"]["state"].as_str().unwrap().chars().take(8).collect();
    assert!(printed.stdout.lines().nth(1).unwrap().contains(&changed));
    for text in [printed.stdout, read(page), read(markdown)] {
        let place = |part: &str| text.find(part).unwrap_or_else(|| panic!("no {part:?} in {text}"));
        assert!(place(&changed).max(place("percentage points")).max(place("Do not deploy")) < place("max |dp|"));
        assert!(place("Decisions that changed") > 0 && place(&words) > 0);
    }
    gate!("check", ENCODER).exits(0).says("None of 83 decisions changed.").never_says("Do not deploy");
    gate!("check", ENCODER, "--device", "cuda").exits(3).says("did not run on the device");
}

#[test]
fn a_pass_is_short_but_shows_its_caveats_and_how_it_ran() {
    let check = || gate!("check", ENCODER, "--precision", "exact", "--tolerance", "0.05");
    let short = check().exits(0).says("caveat      --tolerance 0.05").says("ran on      cpu").says("serve with");
    let short = short.says("one sequence at a time").never_says("placement").never_says("session.");
    assert!(short.stdout.lines().count() <= 10, "{}", short.stdout);
    check().arg("--verbose").exits(0).says("placement").says("policy").says("p99");
}
