//! The groups of flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;

use crate::failure::{Failure, Result};
use crate::limits::ROW_TOKENS;
use crate::model::OpenOptions;
use crate::settings::{Api, Assignments, Baseline, Device, Engine, Key, Precision, is_temperature};
use crate::target::{LocalOptions, Place, Server, Target};
use crate::task::{Pooling, Task};
use crate::text::notice;
use crate::traffic::Traffic;
use crate::verdict::{Policy, STANDARD_TIE_MARGIN, STANDARD_TOLERANCE, Threshold};

const TOKEN_VARIABLE: &str = "DRIFTGATE_TOKEN";
const POSITIONS: usize = 64;
/// Flags that a server or a command would never see, so a pass must not seem to cover them.
const LOCAL_ONLY: [&str; 12] = [
    "precision",
    "set",
    "threads",
    "optimization",
    "batch_rows",
    "batch_cache",
    "ort_lib",
    "backends",
    "cpu_variant",
    "provider_option",
    "provider_lib",
    "allow_software_device",
];

fn share(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("give a number from 0 to 1, such as 0.01 for 1%")
}

pub fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|&value| value > 0.0 && value < 1e8)
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds above 0")
}

fn assignment(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

fn sha256(text: &str) -> std::result::Result<String, &'static str> {
    hex::decode(text).ok().filter(|bytes| bytes.len() == 32).map(hex::encode).ok_or("give 64 hexadecimal digits")
}

#[derive(Args)]
#[command(next_help_heading = "Libraries and providers")]
pub struct LibraryArgs {
    /// ONNX Runtime's library, in place of the one that is found
    #[arg(long, value_name = "FILE")]
    ort_lib: Option<PathBuf>,
    /// The folder of llama.cpp's backends, in place of the bundle's
    #[arg(long, value_name = "FOLDER")]
    backends: Option<PathBuf>,
    /// One of the bundle's CPU variants, such as haswell, to see how an older CPU would answer
    #[arg(long, value_name = "NAME")]
    cpu_variant: Option<String>,
    /// ONNX: an option for the device's provider, such as device_type=GPU (repeatable)
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    provider_option: Vec<(String, String)>,
    /// ONNX: the library of a plugin provider
    #[arg(long, value_name = "FILE")]
    provider_lib: Option<PathBuf>,
    /// Accept a "GPU" that is a program on the CPU, such as Mesa's llvmpipe. A pass is then marked as limited
    #[arg(long)]
    allow_software_device: bool,
}

impl LibraryArgs {
    /// `engines` are those of the packages at hand, if any. A flag that would change nothing is refused.
    pub fn options(&self, device: Device, engines: &[Engine]) -> Result<LocalOptions> {
        let lacks = |engine| !engines.is_empty() && !engines.contains(&engine);
        if self.cpu_variant.is_some() && lacks(Engine::Llama) {
            return Err(Failure::usage(
                "--cpu-variant is for GGUF packages: ONNX Runtime chooses its own kernels",
                "leave it out",
            ));
        }
        let provider_options: Assignments = self.provider_option.iter().cloned().collect();
        let on_cuda = device.is_cuda() || device == Device::CudaAll;
        let names_provider = on_cuda || (device != Device::Cpu && device.onnx_provider().is_some());
        if (self.provider_lib.is_some() || !provider_options.is_empty()) && (lacks(Engine::Onnx) || !names_provider) {
            return Err(Failure::usage(
                "--provider-option and --provider-lib are for an ONNX package, on a provider that --device names",
                "name it, as in --device webgpu, or leave them out",
            ));
        }
        if on_cuda && provider_options.contains_key("device_id") {
            return Err(Failure::usage("--provider-option device_id would overrule --device", "use --device cuda:N"));
        }
        Ok(LocalOptions {
            device,
            ort_lib: self.ort_lib.clone(),
            backends: self.backends.clone(),
            cpu_variant: self.cpu_variant.clone(),
            provider_options,
            provider_lib: self.provider_lib.clone(),
            allow_software_device: self.allow_software_device,
            ..LocalOptions::default()
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct PackageArgs {
    /// With no manifest: what the model does [default: as its files say]
    #[arg(long)]
    pub task: Option<Task>,
    /// embed: how the tokens' vectors become one [default: as its files say]
    #[arg(long)]
    pooling: Option<Pooling>,
    /// embed: scale each vector to length 1 [default: as its files say, else as the reference has it]
    #[arg(long, value_name = "BOOL")]
    normalize: Option<bool>,
    /// With no manifest: cut each text to this many tokens [default: as its files say]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=ROW_TOKENS.most as u64))]
    max_length: Option<usize>,
    /// Do not verify a package's hashes
    #[arg(long)]
    no_hashes: bool,
    /// The tokenizer.json for a folder that has none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// A package with these weights in place of its own, such as another quantization. A pass is then marked as limited
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
}

impl PackageArgs {
    pub fn options(&self) -> OpenOptions {
        let Self { task, pooling, normalize, max_length, no_hashes, .. } = *self;
        let (tokenizer, weights) = (self.tokenizer.clone(), self.weights.clone());
        OpenOptions { skip_hashes: no_hashes, tokenizer, weights, task, pooling, normalize, max_length }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Requests")]
pub struct TrafficArgs {
    /// Your own requests: CSV, TSV, JSON, JSON Lines or plain text; gzip too, and - is stdin [default: the model's own, or a built-in set]
    #[arg(long, value_name = "FILE")]
    requests: Option<PathBuf>,
    /// The column or the key that holds each text
    #[arg(long, value_name = "NAME", requires = "requests")]
    field: Option<String>,
    /// For a decision model: a JSON file of the questions to ask of each text
    #[arg(long, value_name = "FILE", requires = "requests")]
    questions: Option<PathBuf>,
}

impl TrafficArgs {
    pub fn traffic(&self) -> Option<Traffic> {
        Some(Traffic { path: self.requests.clone()?, field: self.field.clone(), questions: self.questions.clone() })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    #[arg(long, value_name = "D", help = format!("{} [default: cpu]", Device::CHOICES))]
    pub device: Option<Device>,
    /// How to compute [default: fast; for record, float32]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// One setting that changes the numbers, such as flash_attention=disabled (docs/precision.md)
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Threads [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=512))]
    threads: Option<usize>,
    /// ONNX: the graph optimization level
    #[arg(long, value_name = "LEVEL", value_parser = ["disable", "basic", "extended", "all"])]
    optimization: Option<String>,
    /// GGUF: decode this many rows together, as a batching server does
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    batch_rows: Option<u8>,
    /// GGUF: one cache for a batch, or one for each row
    #[arg(long, value_name = "KIND", value_parser = ["shared", "per-row"])]
    batch_cache: Option<String>,
    /// Ask this server in place of the local runtime
    #[arg(long, conflicts_with = "command", conflicts_with_all = LOCAL_ONLY)]
    url: Option<String>,
    /// The server's API [default: told from its own answers]
    #[arg(long, requires = "url")]
    api: Option<Api>,
    /// Wait this long for a server that is still starting or loading
    #[arg(long, value_name = "SECONDS", requires = "url", value_parser = seconds)]
    wait: Option<Duration>,
    /// The most positions of a text to ask a server that takes a request for each [default: 64]
    #[arg(long, value_name = "N", requires = "url", value_parser = RangedU64ValueParser::<usize>::new().range(2..))]
    positions: Option<usize>,
    /// The model to name in each request to the server
    #[arg(long, value_name = "ID", requires = "url")]
    model: Option<String>,
    /// Requests in flight to the server [default: 1]
    #[arg(long, value_name = "N", requires = "url", value_parser = RangedU64ValueParser::<usize>::new().range(1..=256))]
    jobs: Option<usize>,
    /// The variable that holds the server's bearer token [default: DRIFTGATE_TOKEN]
    #[arg(long, value_name = "NAME", requires = "url")]
    token_env: Option<String>,
    /// Ask this shell command, a JSON request and reply a line, in place of the local runtime
    #[arg(long, value_name = "CMD", conflicts_with_all = LOCAL_ONLY)]
    command: Option<String>,
    /// The longest wait with no progress
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    timeout: Duration,
    /// The run's name in reports [default: the host's name]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub label: Option<String>,
    #[command(flatten)]
    libraries: LibraryArgs,
}

impl TargetArgs {
    /// `engines` are those of the packages at hand: a key that none of them has would change nothing.
    pub fn target(&self, default: Precision, engines: &[Engine], files: &PackageArgs) -> Result<Target> {
        if files.weights.is_some() && (self.url.is_some() || self.command.is_some()) {
            return Err(Failure::usage("a server or a command would never see --weights", "leave it out"));
        }
        let place = match (&self.url, &self.command) {
            (Some(url), _) => {
                let mut server = Server::at(url, self.token()?)?;
                (server.api, server.model, server.wait) = (self.api, self.model.clone(), self.wait);
                (server.jobs, server.positions) = (self.jobs.unwrap_or(1), self.positions.unwrap_or(POSITIONS));
                (server.max_length, server.normalize) = (files.max_length, files.normalize);
                Place::Url(server, self.device.clone())
            }
            (_, Some(command)) => Place::Command(command.clone(), self.device.clone()),
            _ => Place::Local(self.local(default, engines)?),
        };
        Ok(Target { place, timeout: self.timeout })
    }

    pub fn float32_on_cpu(&self) -> Target {
        let LibraryArgs { ort_lib, backends, .. } = &self.libraries;
        let (ort_lib, backends) = (ort_lib.clone(), backends.clone());
        let options = LocalOptions { threads: self.threads, ort_lib, backends, ..LocalOptions::default() };
        Target { place: Place::Local(options.float32_on_cpu()), timeout: self.timeout }
    }

    fn token(&self) -> Result<Option<String>> {
        let name = self.token_env.as_deref().unwrap_or(TOKEN_VARIABLE);
        match std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()) {
            // The name is not repeated: it may be the token itself, given by mistake.
            None if self.token_env.is_some() => Err(Failure::usage(
                "the variable that --token-env names is not set",
                "give the variable's name, not its value",
            )),
            token => Ok(token),
        }
    }

    fn local(&self, default: Precision, engines: &[Engine]) -> Result<LocalOptions> {
        let flags = [
            ("optimization", self.optimization.clone()),
            ("batch_rows", self.batch_rows.map(|rows| rows.to_string())),
            ("batch_cache", self.batch_cache.clone()),
        ];
        let flags = flags.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        let assignments: Assignments = flags.chain(self.set.iter().cloned()).collect();
        let libraries = self.libraries.options(self.device.clone().unwrap_or_default(), engines)?;
        let options = LocalOptions {
            precision: self.precision.unwrap_or(default),
            assignments,
            threads: self.threads,
            ..libraries
        };
        options.settings(Baseline::default(), &options.device)?;
        let applies = |key: &String| {
            engines.is_empty()
                || is_temperature(key)
                || engines.iter().any(|engine| Key::named(key).is_some_and(|key| engine.keys().contains(&key)))
        };
        // Scripts written for `noulxp check` pass these flags whatever the package, so they are no error.
        for key in options.assignments.keys().filter(|key| !applies(key) && self.set.iter().all(|(set, _)| set != *key))
        {
            notice(format_args!("warning: --{} does nothing in {}", key.replace('_', "-"), engines[0].name()));
        }
        match self.set.iter().find(|(key, _)| !applies(key)) {
            Some((key, _)) => Err(Failure::usage(
                format!("--set {key} is no setting of {}", engines[0].name()),
                format!("its keys are {}", Key::list(engines[0].keys())),
            )),
            None => Ok(options),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyArgs {
    /// The most that any probability may move
    #[arg(long, value_name = "DP", default_value_t = STANDARD_TOLERANCE, value_parser = share)]
    tolerance: f64,
    /// Forgive a flip between options this close in the reference; 0 forgives none
    #[arg(long, value_name = "DP", default_value_t = STANDARD_TIE_MARGIN, value_parser = share)]
    tie_margin: f64,
    /// Fail a probability that crosses P: any, or those of one question or label (repeatable)
    #[arg(long, value_name = "[QUESTION=]P")]
    threshold: Vec<Threshold>,
    /// Hold only this share of the questions to the tolerance. A pass is then marked as limited
    #[arg(long, value_name = "Q", default_value_t = 1.0, value_parser = share)]
    quantile: f64,
    /// Let this share of the decisions flip or cross a threshold. A pass is then marked as limited
    #[arg(long, value_name = "R", default_value_t = 0.0, value_parser = share)]
    max_flip_rate: f64,
    /// Let this operator run on the CPU in a GPU run (repeatable)
    #[arg(long, value_name = "OP")]
    allow_cpu_op: Vec<String>,
    /// Fail unless the manifest has this SHA-256
    #[arg(long, value_name = "HASH", value_parser = sha256)]
    expect_sha256: Option<String>,
}

impl PolicyArgs {
    pub fn policy(&self) -> Policy {
        Policy {
            max_abs_dp: self.tolerance,
            tie_margin: self.tie_margin,
            quantile: self.quantile,
            max_flip_rate: self.max_flip_rate,
            allowed_cpu_ops: self.allow_cpu_op.clone(),
            expected_sha256: self.expect_sha256.clone(),
            ..Policy::with_thresholds(&self.threshold)
        }
    }
}
