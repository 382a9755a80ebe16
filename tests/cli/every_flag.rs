//! Walks clap's list of flags. With each command and each runner, a flag has an effect, is refused or gets a warning.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::mock_server::{respond, serve};
use crate::small_models::model;
use crate::support::*;

/// For each flag, a value that would show if it were read, and any arguments that it needs in order to show.
const SAMPLES: &[(&str, &str, &str)] = &[
    ("accept", "", ""),
    ("against", "missing", ""),
    ("against-float32", "", ""),
    ("allow-cpu-op", "Gather", ""),
    ("allow-other-weights", "", ""),
    ("allow-refusals", "", ""),
    ("allow-sampler", "", ""),
    ("allow-software-device", "", ""),
    ("api", "tei", ""),
    ("backends", "missing", ""),
    ("baseline", "missing", ""),
    ("batch-cache", "per-row", ""),
    ("batch-rows", "2", ""),
    ("case", "request-1", ""),
    ("command", "false", ""),
    ("config", "other.toml", ""),
    ("cpu-variant", "none", ""),
    ("device", "cuda", ""),
    ("expect-hosts", "texts.txt", ""),
    ("expect-sha256", "0000000000000000000000000000000000000000000000000000000000000000", ""),
    ("fail-fast", "", "--reference wrong.json"),
    ("field", "body", ""),
    ("force", "", ""),
    ("from", "missing", ""),
    ("gate", "other", ""),
    ("host", "a40", ""),
    ("html", "out/r.html", ""),
    ("id-field", "id", ""),
    ("image", "size=8", ""),
    ("into-package", "", ""),
    ("invariance", "", ""),
    ("jobs", "3", ""),
    ("junit", "out/r.xml", ""),
    ("keep", "1", ""),
    ("keep-failures", "", "failed.json"),
    ("label", "web-1", ""),
    ("layers", "", ""),
    ("markdown", "out/r.md", ""),
    ("max-age", "1ms", ""),
    ("max-drift-ratio", "2", ""),
    ("max-flip-rate", "0.5", ""),
    ("max-length", "6", ""),
    ("min-score", "0.5", ""),
    ("model", "v2", ""),
    ("no-hashes", "", ""),
    ("normalize", "false", ""),
    ("optimization", "basic", ""),
    ("ort-lib", "missing.so", ""),
    ("output", "out/other.json", ""),
    ("pooling", "cls", ""),
    ("positions", "4", ""),
    ("precision", "exact", ""),
    ("provider-lib", "missing.so", ""),
    ("provider-option", "a=b", ""),
    ("python", "missing", ""),
    ("quantile", "0.5", ""),
    ("questions", "texts.txt", ""),
    ("redact", "", ""),
    ("reference", "missing", ""),
    ("report", "out/other.json", ""),
    ("requests", "other.txt", ""),
    ("set", "batch=request", ""),
    ("shape", "x=1", ""),
    ("skip-path", "batch", ""),
    ("split", "", ""),
    ("tag", "none", ""),
    ("task", "classify", ""),
    ("threads", "3", ""),
    ("threshold", "0.5", ""),
    ("tie-margin", "0.5", ""),
    ("timeout", "0.000001", ""),
    ("token-env", "UNSET", ""),
    ("tokenizer", "missing.json", ""),
    ("tolerance", "0.5", ""),
    ("trust-remote-code", "", ""),
    ("url", "(server)/elsewhere", ""),
    ("verbose", "", ""),
    ("wait", "5", ""),
    ("weights", "missing.onnx", ""),
];
const VOLATILE_KEYS: [&str; 6] =
    ["checked_at", "latency_ms", "cases_per_second", "speed_spread", "memory_bytes", "fastest"];
const COMMAND: &str = r#"while read line; do echo '{"embedding": [0.6, 0.8]}'; done"#;

/// Everything that a command did that a user or a server could see, without its timings.
#[derive(Debug, PartialEq)]
struct Observation {
    exit_code: i32,
    printed: String,
    files: Vec<(String, String)>,
    received: Vec<String>,
}

struct Bench {
    inputs: Folder,
    url: String,
    received: Arc<Mutex<Vec<String>>>,
    model: &'static str,
    /// The flag that selects a server or a command.
    remote: Vec<String>,
}

fn without_volatile(value: &mut Value) {
    if let Some(members) = value.as_object_mut() {
        members.retain(|key, _| !VOLATILE_KEYS.contains(&key.as_str()));
        members.values_mut().for_each(without_volatile);
    }
    value.as_array_mut().into_iter().flatten().for_each(without_volatile);
}

fn files_in(folder: &Path, root: &Path) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| !path.is_symlink()) {
        if path.is_dir() {
            files.extend(files_in(&path, root));
            continue;
        }
        let mut contents = serde_json::from_str(&read(&path)).unwrap_or_else(|_| Value::from(read(&path)));
        without_volatile(&mut contents);
        files.push((path.strip_prefix(root).unwrap().display().to_string(), contents.to_string()));
    }
    files.sort();
    files
}

impl Bench {
    fn new(runner: &str) -> Self {
        let (received, in_flight) = (Arc::new(Mutex::new(Vec::new())), AtomicUsize::new(0));
        let log = Arc::clone(&received);
        let url = serve(move |incoming| {
            let overlaps = in_flight.fetch_add(1, SeqCst) > 0;
            std::thread::sleep(Duration::from_millis(if incoming.body.is_empty() { 0 } else { 40 }));
            in_flight.fetch_sub(1, SeqCst);
            log.lock().unwrap().push(format!("{} {} {overlaps}", incoming.path, incoming.body));
            match incoming.path.as_str() {
                "/v1/embeddings" if incoming.body.contains("Refuse") => respond("400 Bad Request", ""),
                "/v1/embeddings" => {
                    let texts =
                        serde_json::from_str::<Value>(&incoming.body).unwrap()["input"].as_array().unwrap().len();
                    let data = Vec::from_iter((0..texts).map(|index| json!({"index": index, "embedding": [0.6, 0.8]})));
                    respond("200 OK", json!({"data": data}))
                }
                _ => respond("404 Not Found", ""),
            }
        });
        let remote = match runner {
            "server" => vec!["--url".to_owned(), url.clone()],
            "command" => vec!["--command".to_owned(), COMMAND.to_owned()],
            _ => Vec::new(),
        };
        let inputs = Folder::new();
        inputs
            .write("texts.txt", "The parcel is late again, and nobody answers\nThank you\nWhere is it?\nRefuse this\n");
        inputs.write("other.txt", "A text that is in no reference\n");
        inputs.write("headless.csv", "1,A private text\n2,Another one\n");
        let bench =
            Self { inputs, url, received, model: if runner == "gguf" { "embed.gguf" } else { "embed" }, remote };
        let run = |words: &str| bench.inputs.run(words).arg(&model(bench.model)).args(&bench.remote());
        run("record --requests texts.txt --output reference.json").exits(0);
        run("check --reference reference.json --report run.json").exits(0);
        for copy in ["wrong.json", "failed.json"] {
            bench.inputs.write(copy, read(bench.inputs.join("run.json")));
        }
        bench.inputs.edit("failed.json", |run| run["outcome"] = "differs".into());
        bench.inputs.edit("wrong.json", |run| {
            for result in run["results"].as_array_mut().unwrap() {
                result["answers"]["embedding"]["embedding"][0] = 9.into();
            }
        });
        bench
    }

    fn remote(&self) -> Vec<&str> {
        self.remote.iter().map(String::as_str).collect()
    }

    /// The arguments with which `command` passes, or `None` if it cannot use this runner.
    fn arguments(&self, command: &str) -> Option<Vec<String>> {
        let (model, is_local) = (self.model, self.remote.is_empty());
        let optional_model = if is_local { model } else { "" };
        let words = match command {
            "check" | "explain" => format!("{optional_model} --reference reference.json --report out/r.json"),
            "record" => {
                format!("{} --requests texts.txt --output out/r.json", if is_local { model } else { "--task embed" })
            }
            "renew" => format!("{model} --reference reference.json --report out/r.json"),
            "init" => format!("{model} --requests texts.txt"),
            "sweep" if is_local => format!("{model} --reference reference.json --precision fast --report out/r.json"),
            "validate" if is_local => format!("{model} --report out/r.json"),
            // These two use no runner, so once is enough.
            "diff" if is_local && model == "embed" => "reference.json run.json --report out/r.json".to_owned(),
            "doctor" if is_local && model == "embed" => "--report out/r.json".to_owned(),
            // Its flags only choose gates, and baselines.rs tests them.
            "sweep" | "validate" | "diff" | "doctor" | "approve" => return None,
            _ => panic!("the command {command} has flags, and needs its arguments here"),
        };
        Some(words.split_whitespace().map(str::to_owned).chain(self.remote.clone()).collect())
    }

    fn observe(&self, command: &str, arguments: &[String], outputs_are_taken: bool) -> Observation {
        let folder = Folder::copy_of(&*self.inputs);
        std::os::unix::fs::symlink(model(self.model), folder.join(self.model)).unwrap();
        for taken in ["out/r.json", "references/embed.json"].into_iter().filter(|_| outputs_are_taken) {
            fs::create_dir(folder.join(taken).parent().unwrap()).unwrap();
            folder.write(taken, "{}");
        }
        self.received.lock().unwrap().clear();
        let output = folder.run(command).0.args(arguments).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{command} {arguments:?}: {stderr}");
        // A sweep's table is all timings. A suggested command repeats flags, whether or not they were read.
        let lines = stdout.lines().filter(|_| command != "sweep").chain(stderr.lines());
        let lines =
            lines.filter(|line| !["took", "timing", "next"].iter().any(|word| line.trim_start().starts_with(word)));
        let printed = lines.collect::<Vec<_>>().join("\n").replace(folder.to_str().unwrap(), "");
        let files = files_in(&folder, &folder)
            .into_iter()
            .map(|(name, text)| (name, text.replace(folder.to_str().unwrap(), "")))
            .collect();
        Observation {
            exit_code: output.status.code().unwrap(),
            printed,
            files,
            received: self.received.lock().unwrap().clone(),
        }
    }

    /// The flags of `command` that change nothing that can be observed.
    fn ignored_flags(&self, command: &clap::Command) -> Vec<String> {
        let name = command.get_name();
        let Some(base) = self.arguments(name) else { return Vec::new() };
        let plain = self.observe(name, &base, false);
        assert_eq!(plain.exit_code, 0, "{name} {base:?}: {}", plain.printed);
        assert_eq!(plain, self.observe(name, &base, false), "noise would pass for an effect");
        let mut ignored = Vec::new();
        for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
            let sample = SAMPLES.iter().find(|(known, ..)| *known == flag);
            let (_, value, needs) = sample.unwrap_or_else(|| panic!("--{flag} needs a sample"));
            let is_taken = flag == "force";

            let needs = match (flag, name) {
                ("force", _) => "",
                ("redact", "diff") => "wrong.json",
                ("redact", _) => "--requests headless.csv",
                (_, _) => needs,
            };
            let without = with(&base, needs);
            let given = with(&without, &format!("--{flag} {}", value.replace("(server)", &self.url)));
            let special = (without != base || is_taken).then(|| self.observe(name, &without, is_taken));
            if self.observe(name, &given, is_taken) == *special.as_ref().unwrap_or(&plain) {
                ignored.push(format!("{name} --{flag}"));
            }
        }
        ignored
    }
}

/// `arguments` with `words` added. A flag among them replaces its earlier value, which would get a warning.
fn with(arguments: &[String], words: &str) -> Vec<String> {
    let (mut arguments, words) = (arguments.to_vec(), Vec::from_iter(words.split_whitespace().map(str::to_owned)));
    if let Some(place) = arguments.iter().position(|word| Some(word) == words.first()) {
        arguments.drain(place..place + 2);
    }
    [arguments, words].concat()
}

fn no_flag_is_ignored(runner: &str) {
    let (bench, definition) = (Bench::new(runner), driftgate::command());
    let has_flags = |command: &&clap::Command| command.get_arguments().any(|argument| argument.get_long().is_some());
    let ignored = definition.get_subcommands().filter(has_flags).flat_map(|command| bench.ignored_flags(command));
    assert_eq!(Vec::from_iter(ignored), [""; 0]);
}

#[test]
fn no_flag_is_ignored_with_an_onnx_graph() {
    no_flag_is_ignored("onnx");
}

#[test]
fn no_flag_is_ignored_with_a_gguf() {
    no_flag_is_ignored("gguf");
}

#[test]
fn no_flag_is_ignored_with_a_command() {
    no_flag_is_ignored("command");
}

#[test]
fn no_flag_is_ignored_with_a_server() {
    no_flag_is_ignored("server");
}
