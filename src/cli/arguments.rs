//! The groups of flags, which are also the keys of `driftgate.toml`. Defaults are applied later, in `resolve`.

use std::path::PathBuf;

use clap::ArgAction::SetTrue;

use super::layers::{Layer, Toggle, options};
use super::values::{Age, Assignment, Count, InputShape, Name, Ratio, Seconds, Sha256, Share, ShellCommand};
use crate::run::PathName;
use crate::settings::{Api, BatchCache, Device, Optimization, Precision};
use crate::task::{Pooling, Task};
use crate::util::Result;
use crate::util::limits::SEQUENCE_TOKENS;
use crate::verdict::{BaselineSource, Threshold, Tolerance};

options! {
    #[command(next_help_heading = "Libraries and providers")]
    pub struct LibraryArgs {
        /// Load this ONNX Runtime library, or the one in this wheel's folder, instead of searching for one
        #[arg(long, value_name = "FILE")]
        pub ort_lib: Option<PathBuf>,
        /// Load llama.cpp's backends from this folder instead of the bundled ones
        #[arg(long, value_name = "FOLDER")]
        pub backends: Option<PathBuf>,
        /// GGUF: use this llama.cpp CPU variant, such as haswell, to see how an older CPU would answer
        #[arg(long, value_name = "NAME")]
        pub cpu_variant: Option<String>,
        /// ONNX: pass an option to the execution provider, such as device_type=GPU (repeatable)
        #[arg(long, value_name = "KEY=VALUE")]
        pub provider_option: Option<Vec<Assignment>>,
        /// ONNX: load a plugin execution provider from this library
        #[arg(long, value_name = "FILE")]
        pub provider_lib: Option<PathBuf>,
        /// Accept a GPU that is emulated on the CPU, such as Mesa's llvmpipe. Adds a caveat to the result
        #[arg(long, action = SetTrue)]
        pub allow_software_device: Toggle,
    }

    pub struct LocalArgs {
        /// The arithmetic precision to run at [default: fast, or float32 when recording a reference]
        #[arg(long)]
        pub precision: Option<Precision>,
        /// Change one runtime setting, such as flash_attention=disabled (repeatable; see docs/precision.md)
        #[arg(long, value_name = "KEY=VALUE")]
        pub set: Option<Vec<Assignment>>,
        /// The number of CPU threads [default: the cores available to this process]
        #[arg(long, value_name = "N")]
        pub threads: Option<Count<1, 512>>,
        /// ONNX: the graph optimization level
        #[arg(long, value_name = "LEVEL")]
        pub optimization: Option<Optimization>,
        /// GGUF: decode this many sequences in one batch, as a batching server does
        #[arg(long, value_name = "N")]
        pub batch_rows: Option<Count<1, 255>>,
        /// GGUF: whether the sequences in a batch share one KV cache or each have their own
        #[arg(long, value_name = "KIND")]
        pub batch_cache: Option<BatchCache>,
    }

    pub struct CheckpointArgs {
        /// The Python that runs a checkpoint [default: that of driftgate's environment, or else of the active one]
        #[arg(long, value_name = "FILE")]
        pub python: Option<PathBuf>,
        /// Let a checkpoint run Python code of its own
        #[arg(long, action = SetTrue)]
        pub trust_remote_code: Toggle,
    }

    pub struct ServerArgs {
        /// The server's API [default: detected from its responses]
        #[arg(long)]
        pub api: Option<Api>,
        /// Wait up to this long for a server that is still starting or loading its model
        #[arg(long, value_name = "SECONDS")]
        pub wait: Option<Seconds>,
        /// Check at most this many positions of each prompt, if the server needs a request for each [default: 64]
        #[arg(long, value_name = "N")]
        pub positions: Option<Count<2>>,
        /// The model name to send in each request to the server
        #[arg(long = "model", value_name = "ID")]
        pub server_model: Option<String>,
        /// The number of concurrent requests to send to the server [default: 1]
        #[arg(long, value_name = "N")]
        pub jobs: Option<Count<1, 256>>,
        /// The environment variable that holds the server's bearer token [default: DRIFTGATE_TOKEN]
        #[arg(long, value_name = "NAME")]
        pub token_env: Option<String>,
    }

    #[command(next_help_heading = "Target")]
    pub struct TargetArgs {
        #[arg(long, help = format!("The device to run on: {} [default: cpu]", Device::CHOICES))]
        pub device: Option<Device>,
        #[command(flatten)]
        pub local: LocalArgs,
        /// Do not run this execution path. Adds a caveat to the result (repeatable)
        #[arg(long, value_name = "NAME")]
        pub skip_path: Option<Vec<PathName>>,
        /// Send the requests to the server at this URL instead of running the model locally
        #[arg(long)]
        pub url: Option<String>,
        #[command(flatten)]
        pub server: ServerArgs,
        /// Use this shell command as the model. It reads JSON Lines requests on stdin and answers on stdout
        #[arg(long, value_name = "CMD")]
        pub command: Option<ShellCommand>,
        /// Fail after this many seconds without progress [default: 600]
        #[arg(long, value_name = "SECONDS")]
        pub timeout: Option<Seconds>,
        /// The name of this run in reports [default: the hostname]
        #[arg(long, value_name = "NAME")]
        pub label: Option<Name>,
        #[command(flatten)]
        pub checkpoint: CheckpointArgs,
        #[command(flatten)]
        pub libraries: LibraryArgs,
    }

    #[command(next_help_heading = "Model")]
    pub struct ModelArgs {
        /// The model's task. Not for decision packages [default: detected from the model's files]
        #[arg(long)]
        pub task: Option<Task>,
        /// Embedding models: how to pool the token vectors [default: detected from the model's files]
        #[arg(long)]
        pub pooling: Option<Pooling>,
        /// Embedding models: L2-normalize each vector [default: from the model's files, or else as in the reference]
        #[arg(long, value_name = "BOOL")]
        pub normalize: Option<bool>,
        /// Truncate each text to this many tokens. Not for decision packages [default: from the model's files]
        #[arg(long, value_name = "N")]
        pub max_length: Option<Count<1, { SEQUENCE_TOKENS.most }>>,
        /// Do not verify the file hashes in a decision package's manifest. Adds a caveat to the result
        #[arg(long, action = SetTrue)]
        pub no_hashes: Toggle,
        /// The tokenizer.json to use if the model's folder has none
        #[arg(long, value_name = "FILE")]
        pub tokenizer: Option<PathBuf>,
        /// Run a decision package with other weights, such as another quantization. Adds a caveat to the result
        #[arg(long, value_name = "FILE")]
        pub weights: Option<PathBuf>,
        /// For a graph with no requests: the shape of a random input, such as image=1x3x224x224 (repeatable)
        #[arg(long, value_name = "NAME=SHAPE")]
        pub shape: Option<Vec<InputShape>>,
        /// State a step of the image transform, such as size=224 or mean=0.5 (repeatable; see docs/images.md)
        /// [default: from the model's files, or else as in the reference]
        #[arg(long, value_name = "KEY=VALUE")]
        pub image: Option<Vec<Assignment>>,
        /// Detectors: the score that a detection must exceed [default: as in the reference, or else 0.25]
        #[arg(long, value_name = "P")]
        pub min_score: Option<Share>,
    }

    #[command(next_help_heading = "Requests")]
    pub struct TrafficArgs {
        /// Use your own requests: a CSV, TSV, JSON, JSON Lines or text file, optionally gzipped, or - for stdin.
        /// For a graph of arrays: a CSV, an .npz, .npy or .safetensors file, or a folder of those.
        /// For a vision model: a folder of images, or a list of their paths
        /// [default: the model's own requests, or a built-in set]
        #[arg(long, value_name = "FILE")]
        pub requests: Option<PathBuf>,
        /// The column or JSON key of --requests that holds the text
        #[arg(long, value_name = "NAME")]
        pub field: Option<String>,
        /// The column or JSON key of --requests that names each case [default: request-1, request-2 and so on]
        #[arg(long, value_name = "NAME")]
        pub id_field: Option<String>,
        /// Decision models: a JSON file of the questions to ask about each text
        #[arg(long, value_name = "FILE")]
        pub questions: Option<PathBuf>,
        /// Each row of the first axis of the arrays in --requests is one request
        #[arg(long, action = SetTrue)]
        pub split: Toggle,
    }

    #[command(next_help_heading = "Policy")]
    pub struct PolicyArgs {
        /// The largest drift allowed: the change in any probability, or the relative error of an embedding or of an
        /// output's element. With NAME=, this applies only to that output of a graph (repeatable) [default: 0.01]
        #[arg(long, value_name = "[NAME=]DRIFT")]
        pub tolerance: Option<Vec<Tolerance>>,
        /// Allow a flip between predictions that are this close in the reference; 0 allows none [default: 0.001]
        #[arg(long, value_name = "MARGIN")]
        pub tie_margin: Option<Share>,
        /// Fail if a probability crosses P. With NAME=, this applies only to that label or question (repeatable)
        #[arg(long, value_name = "[NAME=]P")]
        pub threshold: Option<Vec<Threshold>>,
        /// Require only this fraction of the answers to be within tolerance. Adds a caveat to the result [default: 1]
        #[arg(long, value_name = "FRACTION")]
        pub quantile: Option<Share>,
        /// Allow this fraction of predictions to flip or cross a threshold. Adds a caveat to the result [default: 0]
        #[arg(long, value_name = "FRACTION")]
        pub max_flip_rate: Option<Share>,
        /// Accept drift like that of this saved run, or with `cpu` of a run on this host's CPU (repeatable)
        #[arg(long, value_name = "RUN")]
        pub baseline: Option<Vec<BaselineSource>>,
        /// With a baseline: how many times its mean error a run may have [default: 1.3]
        #[arg(long, value_name = "R")]
        pub max_drift_ratio: Option<Ratio>,
        /// Allow this operator to fall back to the CPU in a GPU run (repeatable)
        #[arg(long, value_name = "OP")]
        pub allow_cpu_op: Option<Vec<String>>,
        /// Accept a server whose sampler or stop words change its greedy text. Adds a caveat to the result
        #[arg(long, action = SetTrue)]
        pub allow_sampler: Toggle,
        /// Accept a server that says it has other weights than the reference. Adds a caveat to the result
        #[arg(long, action = SetTrue)]
        pub allow_other_weights: Toggle,
        /// Fail unless the model has this SHA-256: the digest of its files, or of a decision package's manifest
        #[arg(long, value_name = "HASH")]
        pub expect_sha256: Option<Sha256>,
    }

    pub struct CheckArgs {
        /// Run the cases that are most likely to fail first, and stop at the first failure
        #[arg(long, action = SetTrue)]
        pub fail_fast: Toggle,
        /// Also run each case again, alone and in a padded batch, and fail if its answer changes
        #[arg(long, action = SetTrue)]
        pub invariance: Toggle,
    }

    pub struct ReferenceArgs {
        /// The reference to compare with: a recorded run, a conformance file, a PyTorch checkpoint to record first, or
        /// for several models a folder of NAME.json files
        /// [default: a decision package's conformance file, or the test data beside a graph]
        #[arg(long, value_name = "FILE")]
        pub reference: Option<PathBuf>,
        /// First record a float32 reference on this host's CPU, then compare with it. Cannot detect a faulty export
        #[arg(long, action = SetTrue)]
        pub against_float32: Toggle,
        /// Run only the case with this id (repeatable)
        #[arg(long, value_name = "ID")]
        pub case: Option<Vec<String>>,
        /// Run only the cases with this tag (repeatable)
        #[arg(long)]
        pub tag: Option<Vec<String>>,
    }

    pub struct DestinationArgs {
        /// Write the reference to this file, or - for stdout
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        /// Write the decision package's conformance file. Needs a --command that reports its provenance
        #[arg(long, action = SetTrue)]
        pub into_package: Toggle,
        /// Overwrite an existing reference
        #[arg(long, action = SetTrue)]
        pub force: Toggle,
    }

    pub struct RefusalArgs {
        /// Record a server's refusals as expected. By default they are left out, since they may be specific to its API
        #[arg(long, action = SetTrue)]
        pub allow_refusals: Toggle,
    }

    pub struct KeepArgs {
        /// Keep only the N most useful cases: the closest to a flip, and a mix of lengths, labels and writing systems
        #[arg(long, value_name = "N")]
        pub keep: Option<Count<1>>,
    }

    pub struct FleetArgs {
        /// Fail unless there is a run for every host listed in this file, one label per line
        #[arg(long, value_name = "FILE")]
        pub expect_hosts: Option<PathBuf>,
        /// Fail any run that is older than this, such as 90m, 24h or 7d
        #[arg(long, value_name = "AGE")]
        pub max_age: Option<Age>,
        /// Fail any report that failed its original check, even if it passes this comparison
        #[arg(long, action = SetTrue)]
        pub keep_failures: Toggle,
    }

    #[command(next_help_heading = "Outputs (use - for stdout)")]
    pub struct Outputs {
        /// Write the run and its verdict as JSON. For several models or GPUs, give a folder
        #[arg(long, value_name = "FILE")]
        pub report: Option<PathBuf>,
        /// Write a JUnit XML report
        #[arg(long, value_name = "FILE")]
        pub junit: Option<PathBuf>,
        /// Write a Markdown report, for a pull request or a job summary
        #[arg(long, value_name = "FILE")]
        pub markdown: Option<PathBuf>,
        /// Write a self-contained HTML report
        #[arg(long, value_name = "FILE")]
        pub html: Option<PathBuf>,
        /// Leave the text of the requests out of every output
        #[arg(long, action = SetTrue)]
        pub redact: Toggle,
        /// Print the statistics, libraries, placement and timing of a pass too
        #[arg(long, short, action = SetTrue)]
        pub verbose: Toggle,
    }

    // The flags of every command that runs a model.
    pub struct RunArgs {
        #[command(flatten)]
        pub traffic: TrafficArgs,
        #[command(flatten)]
        pub target: TargetArgs,
        #[command(flatten)]
        pub files: ModelArgs,
    }

    // One layer of options: a table in driftgate.toml, or a command line. No single command takes all of them.
    pub struct Options {
        pub model: Option<PathBuf>,
        #[command(flatten)]
        pub against: ReferenceArgs,
        #[command(flatten)]
        pub check: CheckArgs,
        #[command(flatten)]
        pub run: RunArgs,
        #[command(flatten)]
        pub policy: PolicyArgs,
        #[command(flatten)]
        pub outputs: Outputs,
        #[command(flatten)]
        pub destination: DestinationArgs,
        #[command(flatten)]
        pub refusals: RefusalArgs,
        #[command(flatten)]
        pub keep: KeepArgs,
        #[command(flatten)]
        pub fleet: FleetArgs,
    }
}
