//! `diff` on runs as fleets really leave them: renamed, packed, copied, edited, and made with other flags.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

/// The file contents of a small reference, a run that passes against it, and a run that fails.
static SAVED: LazyLock<[String; 3]> = LazyLock::new(|| {
    let reference = format!("{ROOT}/fixtures/release-0.1.0/reference.json");
    let (folder, noisy) = (Folder::new(), Folder::derived("noisy-weights", ENCODER));
    let healthy = folder.save("sound.json", 0, gate!("check", ENCODER, "--reference", reference, "--label", "web-1"));
    let failing = folder.save("failing.json", 1, gate!("check", noisy, "--reference", reference, "--label", "web-3"));
    [read(reference), read(healthy), read(failing)]
});

/// A reference, and beside it a folder with the healthy run.
struct Fleet {
    folder: Folder,
    reference: PathBuf,
    runs: PathBuf,
}

impl Fleet {
    fn new() -> Self {
        let folder = Folder::new();
        fs::create_dir(folder.join("runs")).unwrap();
        folder.write("runs/web-1.json", &SAVED[1]);
        Self { reference: folder.write("reference.json", &SAVED[0]), runs: folder.join("runs"), folder }
    }

    fn edited(change: impl FnOnce(&mut Value)) -> Self {
        let fleet = Self::new();
        fleet.folder.edit("runs/web-1.json", change);
        fleet
    }

    fn diff(&self) -> Invocation {
        gate!("diff", self.reference, self.runs)
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_run_is_a_row_under_any_name_and_an_empty_folder_is_an_error() {
    for (name, content) in [
        ("b.json.gz", gzip(SAVED[2].as_bytes())),
        ("web-3", SAVED[2].clone().into()),
        ("web-3.txt", SAVED[2].clone().into()),
    ] {
        let fleet = Fleet::new();
        fs::write(fleet.runs.join(name), content).unwrap();
        fleet.diff().exits(1).says("1 of 2 runs failed");
    }
    let fleet = Fleet::new();
    fleet.folder.write("runs/README.md", "# Runs");
    fleet.diff().exits(0).says("left out").says("README.md");
    fleet.diff().arg(&Folder::new()).exits(4).says("contains no runs");
}

#[test]
fn the_reference_is_not_counted_as_a_run_or_a_host() {
    let fleet = Fleet::new();
    let (reference, run) = (&fleet.reference, fleet.runs.join("web-1.json"));
    gate!("diff", run, run).exits(4).says("besides the reference itself");
    assert_eq!(gate!("diff", reference, reference, run, run, run).report(0)["hosts"].as_array().unwrap().len(), 1);
    fleet.folder.write("runs/copy.json", &SAVED[0]);
    fleet.diff().exits(4).says("a copy of the reference");

    let runs = Folder::new();
    runs.write("web-1.json", read(format!("{ENCODER}/conformance.jsonl")));
    gate!("diff", ENCODER, runs, "--expect-hosts", fleet.folder.write("hosts", "web-1")).exits(4).says("a copy");
}

#[test]
fn a_fleet_must_match_the_requested_device_and_precision() {
    let fleet = Fleet::new();
    fleet.diff().args(&["--device", "cpu", "--precision", "fast"]).exits(0);
    for device in ["cuda", "cuda:all", "gpu"] {
        fleet.diff().args(&["--device", device]).exits(3).says("the run was made on cpu");
    }
    fleet.diff().args(&["--precision", "exact"]).exits(3).says("the run was made at fast");
}

/// The healthy run, as if it had been made on `device`, which its evidence calls `name`.
fn moved_to(run: &mut Value, device: &str, name: &str) {
    (run["runtime"]["device"], run["placement"]["expected"]) = (device.into(), name.into());
    run["placement"]["nodes"].as_array_mut().unwrap().iter_mut().for_each(|group| group["device"] = name.into());
}

#[test]
fn a_software_device_is_not_the_device_that_was_meant() {
    let fleet = Fleet::edited(|run| {
        moved_to(run, "webgpu", "WebGpu");
        run["runtime"]["hardware"] = "software".into();
    });
    fleet.diff().args(&["--device", "webgpu"]).exits(3).says("a software device");
    fleet.diff().args(&["--device", "webgpu", "--allow-software-device"]).exits(0);
}

#[test]
fn only_diff_s_own_flags_excuse_a_fallback() {
    let fell_back = |allowed: Value, error: Value| {
        Fleet::edited(|run| {
            moved_to(run, "cuda:0", "CUDA");
            run["placement"]["nodes"]
                .as_array_mut()
                .unwrap()
                .push(json!({"device": "CPU", "role": "work", "op": "MatMul", "count": 1}));
            (run["allowed_cpu_ops"], run["error"]) = (allowed, error);
        })
    };
    let error = json!({"outcome": "not_as_asked", "message": "work fell back from CUDA: 1 node", "next": ""});
    for fleet in [fell_back(json!(["MatMul"]), Value::Null), fell_back(json!([]), error)] {
        fleet.diff().exits(3).says("work fell back");
        fleet.diff().args(&["--allow-cpu-op", "MatMul"]).exits(0).says("may run on the CPU");
    }
}

#[test]
fn an_edited_run_does_not_pass_on_its_word() {
    type Edit = fn(&mut Value);
    let edits: [(Edit, i32, &str); 5] = [
        (|run| run["runtime"]["device"] = "cuda:0".into(), 3, "evidence shows CPU"),
        (|run| run["runtime"]["probe_error"] = 0.5.into(), 3, "failed the float32 matmul self-test"),
        (|run| run["runtime"]["decimals"] = 2.into(), 4, "never rounded"),
        (|run| (run["runtime"]["decimals"], run["runtime"]["target"]) = (2.into(), "url".into()), 4, "they have more"),
        (
            |run| {
                moved_to(run, "cuda:0", "CUDA");
                run["runtime"]["precision"] = "exact".into();
            },
            3,
            "has no self-test result",
        ),
    ];
    for (edit, code, words) in edits {
        let fleet = Fleet::edited(edit);
        fleet.diff().exits(code).says(words);
        gate!("check", ENCODER, "--reference", fleet.runs.join("web-1.json")).exits(4).says("cannot be a reference");
    }
}

#[test]
fn a_host_that_failed_only_its_own_policy_stays_red_on_request() {
    let runs = Folder::new();
    runs.save("strict.json", 1, gate!("check", ENCODER, "--tolerance", "0"));
    gate!("diff", ENCODER, runs).exits(0);
    gate!("diff", ENCODER, runs, "--keep-failures").exits(1).says("failed its original check");
}

#[test]
fn no_disturbance_lets_a_failing_fleet_pass() {
    let names = ["web-3", "web-3.JSON", ".web-3.json", "web-3.json.bak", "notes.md", "drift.html", "out.log"];
    let disturbances = prop::collection::vec((0..7_u8, prop::sample::select(names.to_vec()), 0..4000_usize), 1..5);
    let outcome = seeded(60).run(&disturbances, |disturbances| {
        let fleet = Fleet::new();
        let mut failing = fleet.folder.write("runs/web-3.json", &SAVED[2]);
        for (step, (kind, name, length)) in disturbances.into_iter().enumerate() {
            let content = fs::read(&failing).unwrap_or_default();
            let mut move_to = |path: PathBuf| {
                fs::create_dir_all(path.with_file_name("")).unwrap();
                fs::rename(&failing, &path).unwrap();
                failing = path;
            };
            match kind {
                0 => move_to(fleet.runs.join(format!("nested-{step}/web-3.json"))),
                1 => move_to(fleet.runs.join(name)),
                2 if !content.is_empty() => fs::write(&failing, gzip(&content)).unwrap(),
                3 if !content.is_empty() => fs::write(&failing, &content[..length.min(content.len() - 1)]).unwrap(),
                4 => _ = fleet.folder.write(&format!("runs/copy-{step}.json"), &SAVED[1]),
                5 => fs::remove_file(&failing).and_then(|()| std::os::unix::fs::symlink("/nowhere", &failing)).unwrap(),
                _ => _ = fleet.folder.write(&format!("runs/stranger-{step}.txt"), "hello"),
            }
        }
        let output = fleet.diff().0.output().unwrap();
        prop_assert!(matches!(output.status.code(), Some(1 | 4)), "{}", String::from_utf8_lossy(&output.stdout));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_stricter_policy_never_passes_more_and_diff_repeats_the_verdict_of_check() {
    let (fleet, drifting) = (Fleet::new(), Folder::derived("int8-dequantized", ENCODER));
    let amounts = || prop::sample::select(vec!["0", "0.0001", "0.001", "0.01", "0.3"]);
    let policies = (amounts(), amounts(), amounts(), amounts(), 0.0..1.0_f64);
    let outcome = seeded(12).run(&policies, |(a, b, c, d, threshold)| {
        let loose = ["--tolerance", a.max(b), "--tie-margin", c.max(d)];
        let strict = ["--tolerance", a.min(b), "--tie-margin", c.min(d), "--threshold", &threshold.to_string()];
        let (report, code) =
            (fleet.folder.join("report.json"), |mut gate: Invocation| gate.0.output().unwrap().status.code());
        let checked = code(gate!("check", drifting, "--reference", fleet.reference, "--report", report).args(&strict));
        let diff = |flags: &[&str]| code(gate!("diff", fleet.reference, report).args(flags));
        prop_assert!(matches!(checked, Some(0 | 1)));
        prop_assert_eq!(diff(&strict), checked);
        prop_assert!(diff(&loose) <= checked);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_report_of_several_gates_opens_with_the_verdict_and_a_grid() {
    let folder = Folder::with_models(&["classify", "embed"]);
    ["init classify", "init embed"].iter().for_each(|words| _ = folder.run(words).exits(0));
    // A class with a reference of its own must not count as another gate.
    folder.run("record embed --output other.json").exits(0);
    folder.write(
        "driftgate.toml",
        read(folder.join("driftgate.toml")) + "[gate.embed.host.b]\nreference = \"other.json\"\n",
    );
    folder.run("check --label web-1 --report runs/web-1").exits(0);
    folder.run("check --label web-2 --report runs/web-2 --host b").exits(0);
    crate::small_models::change("noisy-weights", folder.join("embed/onnx/model.onnx"));
    folder.run("check --label web-3 --report runs/web-3").exits(1);

    let printed = folder.run("diff --config driftgate.toml runs --markdown fleet.md").exits(1);
    let lines = Vec::from_iter(printed.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert_eq!(lines[0], "FAIL 2 gates on 3 hosts: 1 of 6 runs failed (exit 1)");
    assert!(lines[1].starts_with("Checked "), "{}", lines[1]);
    assert_eq!(
        lines[4..8],
        ["host classify embed", "web-3 PASS FAIL: answers differ", "web-1 PASS PASS", "web-2 PASS PASS"]
    );
    assert_eq!(lines[10], "next driftgate explain --gate embed # on web-3");
    assert_eq!(lines.last().unwrap(), "FAIL 1 of 2 gates passed; failed: embed");
    let markdown = read(folder.join("fleet.md"));
    assert!(markdown.starts_with("## FAIL: 2 gates on 3 hosts"), "{markdown}");
    assert!(markdown.find("## FAIL: embed").unwrap() < markdown.find("## PASS: classify").unwrap());
}
