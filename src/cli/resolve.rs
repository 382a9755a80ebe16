//! Converts merged options into the values that the rest of the program uses, and applies the defaults.

use std::path::PathBuf;
use std::time::Duration;

use super::arguments::{LibraryArgs, LocalArgs, ModelArgs, PolicyArgs, RunArgs, ServerArgs, TargetArgs, TrafficArgs};
use super::layers::Layer;
use super::values::{Assignment, Share};
use crate::gate::{Selection, Sources};
use crate::input::Traffic;
use crate::model::{OpenOptions, StoredModel};
use crate::run::RunContext;
use crate::runner::{LocalOptions, Place, Server, Target};
use crate::settings::{Assignments, Baseline, Device, Engine, Key, Precision};
use crate::util::{Failure, Result, notice};
use crate::verdict::Policy;

const TOKEN_VARIABLE: &str = "DRIFTGATE_TOKEN";
const POSITIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(600);

fn pairs(list: &Option<Vec<Assignment>>) -> impl Iterator<Item = (String, String)> {
    list.iter().flatten().map(|assignment| assignment.0.clone())
}

impl LibraryArgs {
    /// `engines` lists the engines of the given models, if any. A flag that would have no effect is rejected.
    pub fn options(&self, device: Device, engines: &[Engine]) -> Result<LocalOptions> {
        let missing = |engine| !engines.is_empty() && !engines.contains(&engine);
        if self.cpu_variant.is_some() && missing(Engine::Llama) {
            let message = "--cpu-variant applies only to GGUF models; ONNX Runtime chooses its own kernels";
            return Err(Failure::usage(message, "leave it out"));
        }
        let provider_options: Assignments = pairs(&self.provider_option).collect();
        let on_cuda = device.is_cuda() || device == Device::CudaAll;
        let names_provider = on_cuda || (device != Device::Cpu && device.onnx_provider().is_some());
        if (self.provider_lib.is_some() || !provider_options.is_empty()) && (missing(Engine::Onnx) || !names_provider) {
            let message = "--provider-option and --provider-lib need an ONNX model and a provider set by --device";
            return Err(Failure::usage(message, "select one, such as --device webgpu, or leave these flags out"));
        }
        if on_cuda && provider_options.contains_key("device_id") {
            return Err(Failure::usage("--provider-option device_id conflicts with --device", "use --device cuda:N"));
        }
        Ok(LocalOptions {
            device,
            ort_lib: self.ort_lib.clone(),
            backends: self.backends.clone(),
            cpu_variant: self.cpu_variant.clone(),
            provider_options,
            provider_lib: self.provider_lib.clone(),
            allow_software_device: self.allow_software_device.is_on(),
            ..LocalOptions::default()
        })
    }
}

impl RunArgs {
    /// Checks which flags may be combined. This runs after merging, since the rules also apply to config keys.
    pub fn validate(&self) -> Result<()> {
        let TargetArgs { local, url, server, command, libraries, .. } = &self.target;
        self.traffic.only_if(
            self.traffic.requests.is_some(),
            "needs --requests",
            "name the file of requests, or remove it",
        )?;
        if let Err(unused) = server.only_if(url.is_some(), "needs --url", "name the server, or remove it") {
            // Released command lines and gates may have these beside a local flag or --command.
            if command.is_none() && local.entries().is_empty() && libraries.entries().is_empty() {
                return Err(unused);
            }
            notice(format_args!("warning: {unused}, and has no effect here"));
        }
        if url.is_some() && command.is_some() {
            return Err(Failure::usage("--url cannot be used with --command", "give one or the other"));
        }
        // A server or a command never sees the local settings, so a pass must not appear to cover them.
        let (is_local, problem) = (!self.target.is_remote(), "cannot be used with --url or --command");
        let next = "remove it: a server or a command runs with its own settings";
        local.only_if(is_local, problem, next).and(libraries.only_if(is_local, problem, next))
    }

    pub fn traffic(&self) -> Option<Traffic> {
        let TrafficArgs { requests, field, questions } = self.traffic.clone();
        Some(Traffic { path: requests?, field, questions })
    }

    /// The inputs for checking a model against all of a reference's cases.
    pub fn sources(&self, title: String, model: Option<PathBuf>, reference: Option<PathBuf>) -> Sources {
        let (options, requests) = (self.files.options(), self.traffic());
        let stored = model.map(|path| (path.clone(), StoredModel::open(&path, &options)));
        Sources { title, stored, reference, float32: None, requests, options, selection: Selection::default() }
    }

    pub fn context(&self) -> RunContext {
        RunContext::now(self.target.label.as_ref().map(|label| label.0.as_str()))
    }

    /// `engines` lists the engines of the given models, to catch settings that none of them has.
    pub fn target(&self, default: Precision, engines: &[Engine]) -> Result<Target> {
        let (arguments, device) = (&self.target, self.target.device.clone());
        if self.files.weights.is_some() && arguments.is_remote() {
            return Err(Failure::usage("--weights cannot be used with --url or --command", "leave it out"));
        }
        let place = match (&arguments.url, &arguments.command) {
            (Some(url), _) => Place::Url(arguments.server.server(url, &self.files.options())?, device),
            (_, Some(command)) => Place::Command(command.0.clone(), device),
            _ => Place::Local(arguments.local(default, engines)?),
        };
        Ok(Target { place, timeout: arguments.timeout.as_ref().map_or(TIMEOUT, |it| it.0) })
    }

    /// The target for recording a reference, which must be a single run.
    pub fn recording_target(&self, engine: Option<Engine>) -> Result<Target> {
        if self.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("cannot record on cuda:all", "select one GPU with --device cuda:N"));
        }
        self.target(Precision::Float32, engine.as_slice())
    }

    /// A reference is recorded at float32 on the CPU with the model's own weights, wherever its gate runs later.
    pub fn for_recording(&self) -> Self {
        let TargetArgs { local, timeout, libraries: LibraryArgs { ort_lib, backends, .. }, .. } = self.target.clone();
        let local = LocalArgs { threads: local.threads, ..LocalArgs::default() };
        let libraries = LibraryArgs { ort_lib, backends, ..LibraryArgs::default() };
        let target = TargetArgs { local, timeout, libraries, ..TargetArgs::default() };
        Self { traffic: self.traffic.clone(), target, files: ModelArgs { weights: None, ..self.files.clone() } }
    }

    pub fn float32_on_cpu(&self) -> Target {
        self.for_recording().recording_target(None).expect("the remaining options are always valid")
    }
}

impl ServerArgs {
    fn server(&self, url: &str, model: &OpenOptions) -> Result<Server> {
        let name = self.token_env.as_deref().unwrap_or(TOKEN_VARIABLE);
        let token = std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        if token.is_none() && self.token_env.is_some() {
            // Do not print the name: it may be the token itself, passed by mistake.
            let message = "the environment variable named by --token-env is not set";
            return Err(Failure::usage(message, "give the variable's name, not its value"));
        }
        let mut server = Server::at(url, token)?;
        (server.api, server.model, server.wait) =
            (self.api, self.server_model.clone(), self.wait.as_ref().map(|it| it.0));
        (server.jobs, server.positions) = (self.jobs.map_or(1, |it| it.0), self.positions.map_or(POSITIONS, |it| it.0));
        (server.max_length, server.normalize) = (model.max_length, model.normalize);
        Ok(server)
    }
}

impl TargetArgs {
    pub fn is_remote(&self) -> bool {
        self.url.is_some() || self.command.is_some()
    }

    fn local(&self, default: Precision, engines: &[Engine]) -> Result<LocalOptions> {
        let LocalArgs { precision, set, threads, optimization, batch_rows, batch_cache } = &self.local;
        let shorthands = [
            (Key::Optimization, optimization.map(|level| level.to_string())),
            (Key::BatchRows, batch_rows.map(|rows| rows.0.to_string())),
            (Key::BatchCache, batch_cache.map(|kind| kind.to_string())),
        ];
        let shorthands = shorthands.into_iter().filter_map(|(key, value)| Some((key.name().to_owned(), value?)));
        let options = LocalOptions {
            precision: precision.unwrap_or(default),
            assignments: shorthands.chain(pairs(set)).collect(),
            threads: threads.map(|it| it.0),
            ..self.libraries.options(self.device.clone().unwrap_or_default(), engines)?
        };
        options.settings(Baseline::default(), &options.device)?;
        let applies = |key: Key| engines.is_empty() || engines.iter().any(|engine| engine.keys().contains(&key));
        for key in options.assignments.keys().filter(|key| Key::named(key).is_some_and(|key| !applies(key))) {
            let engine = engines[0];
            if pairs(set).any(|(set, _)| set == *key) {
                let next = format!("its settings are {}", Key::list(engine.keys()));
                return Err(Failure::usage(format!("--set {key} is not a setting of {}", engine.name()), next));
            }
            // Scripts written for `noulxp check` pass these flags whatever the model, so they are not an error.
            notice(format_args!("warning: --{} has no effect in {}", key.replace('_', "-"), engine.name()));
        }
        Ok(options)
    }
}

impl PolicyArgs {
    pub fn policy(&self) -> Policy {
        let standard = Policy::with_thresholds(self.threshold.as_deref().unwrap_or_default());
        let or = |share: &Option<Share>, default| share.as_ref().map_or(default, |it| it.0);
        Policy {
            max_abs_dp: or(&self.tolerance, standard.max_abs_dp),
            tie_margin: or(&self.tie_margin, standard.tie_margin),
            quantile: or(&self.quantile, standard.quantile),
            max_flip_rate: or(&self.max_flip_rate, standard.max_flip_rate),
            allowed_cpu_ops: self.allow_cpu_op.clone().unwrap_or_default(),
            expected_sha256: self.expect_sha256.clone().map(|hash| hash.0),
            ..standard
        }
    }
}

impl ModelArgs {
    pub fn options(&self) -> OpenOptions {
        let Self { task, pooling, normalize, max_length, no_hashes, tokenizer, weights } = self.clone();
        let (skip_hashes, max_length) = (no_hashes.is_on(), max_length.map(|it| it.0));
        OpenOptions { skip_hashes, tokenizer, weights, task, pooling, normalize, max_length }
    }
}
