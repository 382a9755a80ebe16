//! The groups of flags, which are the keys of `driftgate.toml` too. An option that is not given has no value here.

use std::path::PathBuf;

use clap::ArgAction::SetTrue;

use super::layers::{Layer, Toggle, options};
use super::values::{Age, Assignment, Count, Name, Seconds, Sha256, Share, ShellCommand};
use crate::settings::{Api, BatchCache, Device, Optimization, Precision};
use crate::task::{Pooling, Task};
use crate::util::Result;
use crate::util::limits::SEQUENCE_TOKENS;
use crate::verdict::Threshold;

options! {
    #[command(next_help_heading = "Libraries and providers")]
    pub struct LibraryArgs {
        /// ONNX Runtime's library, in place of the one that is found
        #[arg(long, value_name = "FILE")]
        pub ort_lib: Option<PathBuf>,
        /// The folder of llama.cpp's backends, in place of the bundle's
        #[arg(long, value_name = "FOLDER")]
        pub backends: Option<PathBuf>,
        /// One of the bundle's CPU variants, such as haswell, to see how an older CPU would answer
        #[arg(long, value_name = "NAME")]
        pub cpu_variant: Option<String>,
        /// ONNX: an option for the device's provider, such as device_type=GPU (repeatable)
        #[arg(long, value_name = "KEY=VALUE")]
        pub provider_option: Option<Vec<Assignment>>,
        /// ONNX: the library of a plugin provider
        #[arg(long, value_name = "FILE")]
        pub provider_lib: Option<PathBuf>,
        /// Accept a "GPU" that is a program on the CPU, such as Mesa's llvmpipe. A pass is then marked as limited
        #[arg(long, action = SetTrue)]
        pub allow_software_device: Toggle,
    }

    pub struct LocalArgs {
        /// How to compute [default: fast; for record, float32]
        #[arg(long)]
        pub precision: Option<Precision>,
        /// One setting that changes the numbers, such as flash_attention=disabled (docs/precision.md)
        #[arg(long, value_name = "KEY=VALUE")]
        pub set: Option<Vec<Assignment>>,
        /// Threads [default: the cores that this process may use]
        #[arg(long, value_name = "N")]
        pub threads: Option<Count<1, 512>>,
        /// ONNX: the graph optimization level
        #[arg(long, value_name = "LEVEL")]
        pub optimization: Option<Optimization>,
        /// GGUF: decode this many rows together, as a batching server does
        #[arg(long, value_name = "N")]
        pub batch_rows: Option<Count<1, 255>>,
        /// GGUF: one cache for a batch, or one for each row
        #[arg(long, value_name = "KIND")]
        pub batch_cache: Option<BatchCache>,
    }

    pub struct ServerArgs {
        /// The server's API [default: told from its own answers]
        #[arg(long)]
        pub api: Option<Api>,
        /// Wait this long for a server that is still starting or loading
        #[arg(long, value_name = "SECONDS")]
        pub wait: Option<Seconds>,
        /// The most positions of a text to ask a server that takes a request for each [default: 64]
        #[arg(long, value_name = "N")]
        pub positions: Option<Count<2>>,
        /// The model to name in each request to the server
        #[arg(long = "model", value_name = "ID")]
        pub server_model: Option<String>,
        /// Requests in flight to the server [default: 1]
        #[arg(long, value_name = "N")]
        pub jobs: Option<Count<1, 256>>,
        /// The variable that holds the server's bearer token [default: DRIFTGATE_TOKEN]
        #[arg(long, value_name = "NAME")]
        pub token_env: Option<String>,
    }

    #[command(next_help_heading = "Target")]
    pub struct TargetArgs {
        #[arg(long, value_name = "D", help = format!("{} [default: cpu]", Device::CHOICES))]
        pub device: Option<Device>,
        #[command(flatten)]
        pub local: LocalArgs,
        /// Ask this server in place of the local runtime
        #[arg(long)]
        pub url: Option<String>,
        #[command(flatten)]
        pub server: ServerArgs,
        /// Ask this shell command, a JSON request and reply a line, in place of the local runtime
        #[arg(long, value_name = "CMD")]
        pub command: Option<ShellCommand>,
        /// The longest wait with no progress [default: 600]
        #[arg(long, value_name = "SECONDS")]
        pub timeout: Option<Seconds>,
        /// The run's name in reports [default: the host's name]
        #[arg(long, value_name = "NAME")]
        pub label: Option<Name>,
        #[command(flatten)]
        pub libraries: LibraryArgs,
    }

    #[command(next_help_heading = "Model")]
    pub struct ModelArgs {
        /// With no manifest: what the model does [default: as its files say]
        #[arg(long)]
        pub task: Option<Task>,
        /// embed: how the tokens' vectors become one [default: as its files say]
        #[arg(long)]
        pub pooling: Option<Pooling>,
        /// embed: scale each vector to length 1 [default: as its files say, else as the reference has it]
        #[arg(long, value_name = "BOOL")]
        pub normalize: Option<bool>,
        /// With no manifest: cut each text to this many tokens [default: as its files say]
        #[arg(long, value_name = "N")]
        pub max_length: Option<Count<1, { SEQUENCE_TOKENS.most }>>,
        /// Do not verify a package's hashes
        #[arg(long, action = SetTrue)]
        pub no_hashes: Toggle,
        /// The tokenizer.json for a folder that has none
        #[arg(long, value_name = "FILE")]
        pub tokenizer: Option<PathBuf>,
        /// A package with these weights in place of its own, such as another quantization. A pass is then marked as limited
        #[arg(long, value_name = "FILE")]
        pub weights: Option<PathBuf>,
    }

    #[command(next_help_heading = "Requests")]
    pub struct TrafficArgs {
        /// Your own requests: CSV, TSV, JSON, JSON Lines or plain text; gzip too, and - is stdin [default: the model's own, or a built-in set]
        #[arg(long, value_name = "FILE")]
        pub requests: Option<PathBuf>,
        /// The column or the key that holds each text
        #[arg(long, value_name = "NAME")]
        pub field: Option<String>,
        /// For a decision model: a JSON file of the questions to ask of each text
        #[arg(long, value_name = "FILE")]
        pub questions: Option<PathBuf>,
    }

    #[command(next_help_heading = "Policy")]
    pub struct PolicyArgs {
        /// The most that any probability may move [default: 0.01]
        #[arg(long, value_name = "DP")]
        pub tolerance: Option<Share>,
        /// Forgive a flip between options this close in the reference; 0 forgives none [default: 0.001]
        #[arg(long, value_name = "DP")]
        pub tie_margin: Option<Share>,
        /// Fail a probability that crosses P: any, or those of one question or label (repeatable)
        #[arg(long, value_name = "[QUESTION=]P")]
        pub threshold: Option<Vec<Threshold>>,
        /// Hold only this share of the questions to the tolerance. A pass is then marked as limited [default: 1]
        #[arg(long, value_name = "Q")]
        pub quantile: Option<Share>,
        /// Let this share of the decisions flip or cross a threshold. A pass is then marked as limited [default: 0]
        #[arg(long, value_name = "R")]
        pub max_flip_rate: Option<Share>,
        /// Let this operator run on the CPU in a GPU run (repeatable)
        #[arg(long, value_name = "OP")]
        pub allow_cpu_op: Option<Vec<String>>,
        /// Fail unless the manifest has this SHA-256
        #[arg(long, value_name = "HASH")]
        pub expect_sha256: Option<Sha256>,
    }

    pub struct CheckArgs {
        /// Ask the riskiest cases first, and stop at a failure
        #[arg(long, action = SetTrue)]
        pub fail_fast: Toggle,
        /// Also ask each question again, alone, and among others, and fail if its answer moves
        #[arg(long, action = SetTrue)]
        pub invariance: Toggle,
    }

    pub struct ReferenceArgs {
        /// A run or a conformance file, in place of the package's own. A folder of NAME.json, for several packages
        #[arg(long, value_name = "FILE")]
        pub reference: Option<PathBuf>,
        /// Record a float32 reference on this host's CPU first. It cannot show a faulty export
        #[arg(long, action = SetTrue)]
        pub against_float32: Toggle,
        /// Only this case (repeatable)
        #[arg(long, value_name = "ID")]
        pub case: Option<Vec<String>>,
        /// Only the cases with this tag (repeatable)
        #[arg(long)]
        pub tag: Option<Vec<String>>,
    }

    pub struct DestinationArgs {
        /// The run to write; - is stdout
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        /// Write the package's conformance file. Only from a --command that states its provenance
        #[arg(long, action = SetTrue)]
        pub into_package: Toggle,
        /// Replace a reference that is already there
        #[arg(long, action = SetTrue)]
        pub force: Toggle,
    }

    pub struct RefusalArgs {
        /// Keep a server's refusals as expected ones. It may refuse a request for its dialect alone
        #[arg(long, action = SetTrue)]
        pub allow_refusals: Toggle,
    }

    pub struct KeepArgs {
        /// Keep only the N cases that tell most: the closest calls, and a spread of lengths, labels and alphabets
        #[arg(long, value_name = "N")]
        pub keep: Option<Count<1>>,
    }

    pub struct FleetArgs {
        /// Fail unless there is a run for each label in this file, one a line
        #[arg(long, value_name = "FILE")]
        pub expect_hosts: Option<PathBuf>,
        /// Fail a run that is older than this, such as 90m, 24h or 7d
        #[arg(long, value_name = "AGE")]
        pub max_age: Option<Age>,
        /// Fail a report that failed its own check, even if it passes this one
        #[arg(long, action = SetTrue)]
        pub keep_failures: Toggle,
    }

    #[command(next_help_heading = "Outputs (- is stdout)")]
    pub struct Outputs {
        /// JSON: the run with its verdict. A folder, for several packages or cards
        #[arg(long, value_name = "FILE")]
        pub report: Option<PathBuf>,
        /// JUnit XML
        #[arg(long, value_name = "FILE")]
        pub junit: Option<PathBuf>,
        /// Markdown, for a pull request or a job summary
        #[arg(long, value_name = "FILE")]
        pub markdown: Option<PathBuf>,
        /// One self-contained HTML page
        #[arg(long, value_name = "FILE")]
        pub html: Option<PathBuf>,
        /// Leave the requests' text out of every output
        #[arg(long, action = SetTrue)]
        pub redact: Toggle,
    }

    // What every command that runs a model takes.
    pub struct RunArgs {
        #[command(flatten)]
        pub traffic: TrafficArgs,
        #[command(flatten)]
        pub target: TargetArgs,
        #[command(flatten)]
        pub files: ModelArgs,
    }

    // One layer: a table of driftgate.toml, or a command line. No command takes all of it.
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
