//! libFuzzer's entry into the parsers; `scripts/fuzz` runs it.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use driftgate::parsers::decision::{Calibration, OpenJevXConfig, Profile};
use driftgate::parsers::*;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());
static INPUT: LazyLock<tempfile::NamedTempFile> = LazyLock::new(|| tempfile::NamedTempFile::new().unwrap());
static CASES: LazyLock<Vec<case::Case>> = LazyLock::new(|| builtin_cases(Task::Decision, false));
static PROFILES: LazyLock<[Profile; 2]> = LazyLock::new(|| {
    let open = |name| StoredModel::open(&example(name), &OpenOptions::default()).unwrap();
    ["encoder", "causal"].map(|name| open(name).model(None).unwrap().profile().unwrap().clone())
});

fn example(name: &str) -> PathBuf {
    format!("{}/packages/triage-{name}", env!("CARGO_MANIFEST_DIR")).into()
}

fn tokens() -> Tokens {
    Tokens::parse(&fs::read_to_string(example("causal").join("tokenizer.json")).unwrap()).unwrap()
}

fn answer(profile: &Profile, request: &case::Request) {
    let Ok(plan) = profile.plan(request) else { return };
    let logits: Vec<Vec<f32>> =
        plan.sequences.iter().map(|row| vec![0.5; row.markers().len() + row.labels().len()]).collect();
    if let Reply::Answers(answers) = plan.reply(&logits) {
        assert!(answers.keys().eq(request.outline().keys()));
    }
}

fn cases(path: &Path) {
    let traffic = Traffic { path: path.to_owned(), ..Default::default() };
    for case in traffic.cases(Task::Decision, Default::default()).into_iter().flatten().take(2) {
        PROFILES.iter().for_each(|profile| answer(profile, &case.request));
    }
    if let Ok(mut run) = read_saved(path) {
        let reference = Reference::new(run.clone(), String::new(), false).ok();
        let policy = Policy { allowed_cpu_ops: run.allowed_cpu_ops.clone(), ..Policy::default() };
        let judged = JudgedRun::new(run.clone(), reference.as_ref(), &policy);
        assert!(run.summary.is_some() || judged.verdict().passed == reference.is_some());
        assert!(!judged.verdict().passed || judged.verdict().scores.questions > 0);
        run.redact();
    }
}

/// The input holds both sides: `{"request": ..., "expected": ANSWERS}`.
fn reply(bytes: &[u8]) -> Option<()> {
    let pair: serde_json::Value = serde_json::from_slice(bytes).ok()?;
    let request = serde_json::from_str(&pair["request"].to_string()).ok()?;
    if let Reply::Answers(answers) = decision::read_reply(&request, &serde_json::json!({"answers": pair["expected"]}))?
    {
        assert!(answers.keys().eq(request.outline().keys()));
        assert!(answers.values().all(|answer| (answer.probabilities().sum::<f64>() - 1.0).abs() < 0.26));
    }
    Some(())
}

/// The input is tried as each of a package's JSON files.
fn package(path: &Path, text: &str) {
    let _ = StoredModel::open(path, &OpenOptions::default());
    let [encoder, causal] = &*PROFILES;
    let encoder_tokens =
        || Tokens::parse(&fs::read_to_string(example("encoder").join("tokenizer.json")).unwrap()).unwrap();
    let calibration = || encoder.calibration.clone();
    let profiles = [
        files::parse_json(text)
            .and_then(|template| Profile::encoder(template, encoder_tokens(), encoder.limits, calibration())),
        files::parse_json(text).and_then(|prompt| Profile::causal(prompt, tokens(), causal.limits, calibration())),
        files::parse_json::<OpenJevXConfig>(text).map(|config| Profile::openjevx(&config, tokens(), calibration())),
    ];
    let request = &CASES[text.len() % CASES.len()].request;
    profiles.iter().flatten().for_each(|profile| answer(profile, request));
    if let Ok(calibration) = files::parse_json(text).and_then(Calibration::checked) {
        let mut profile = encoder.clone();
        profile.calibration = calibration;
        answer(&profile, request);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = INPUT.path();
    fs::write(path, bytes).unwrap();
    match PARSER.as_str() {
        "cases" => cases(path),
        "reply" => _ = reply(bytes),
        "package" => package(path, &String::from_utf8_lossy(bytes)),
        "gguf" => _ = weights::Gguf::read(path).map(|gguf| (gguf.upcast_size(), gguf.vocabulary_size())),
        "onnx" => {
            _ = weights::Graph::read(path).map(|graph| {
                let signature = graph
                    .output(&["logits"], 2)
                    .map(|output| weights::Signature::of_text(&graph, output, [Some(2), None]));
                (
                    signature,
                    weights::Signature::of_decisions(&graph, weights::STANDARD_NAMES),
                    graph.check_external(path, &[]),
                )
            })
        }
        other => panic!("no parser is called {other}"),
    }
});
