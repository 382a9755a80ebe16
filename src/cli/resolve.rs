//! From merged options to the values that the rest of the program takes. The defaults are here.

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
    /// `engines` are those of the packages at hand, if any. A flag that would change nothing is refused.
    pub fn options(&self, device: Device, engines: &[Engine]) -> Result<LocalOptions> {
        let lacks = |engine| !engines.is_empty() && !engines.contains(&engine);
        if self.cpu_variant.is_some() && lacks(Engine::Llama) {
            return Err(Failure::usage(
                "--cpu-variant is for GGUF packages: ONNX Runtime chooses its own kernels",
                "leave it out",
            ));
        }
        let provider_options: Assignments = pairs(&self.provider_option).collect();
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
            allow_software_device: self.allow_software_device.is_on(),
            ..LocalOptions::default()
        })
    }
}

impl RunArgs {
    /// The rules between flags hold for keys too, so they are checked once the layers are merged.
    pub fn validate(&self) -> Result<()> {
        let TargetArgs { local, url, server, command, libraries, .. } = &self.target;
        self.traffic.only_if(self.traffic.requests.is_some(), "needs --requests")?;
        server.only_if(url.is_some(), "needs --url")?;
        if url.is_some() && command.is_some() {
            return Err(Failure::usage("--url cannot be used with --command", "give one or the other"));
        }
        // A pass must not seem to cover what a server or a command never saw.
        let (is_local, problem) = (!self.target.is_remote(), "cannot be used with --url or --command");
        local.only_if(is_local, problem).and(libraries.only_if(is_local, problem))
    }

    pub fn traffic(&self) -> Option<Traffic> {
        let TrafficArgs { requests, field, questions } = self.traffic.clone();
        Some(Traffic { path: requests?, field, questions })
    }

    /// A model against a reference, on all of its cases.
    pub fn sources(&self, title: String, model: Option<PathBuf>, reference: Option<PathBuf>) -> Sources {
        let (options, requests) = (self.files.options(), self.traffic());
        let package = model.map(|path| (path.clone(), StoredModel::open(&path, &options)));
        Sources { title, package, reference, float32: None, requests, options, selection: Selection::default() }
    }

    pub fn context(&self) -> RunContext {
        RunContext::now(self.target.label.as_ref().map(|label| label.0.as_str()))
    }

    /// `engines` are those of the models at hand: a key that none of them has would change nothing.
    pub fn target(&self, default: Precision, engines: &[Engine]) -> Result<Target> {
        let (arguments, device) = (&self.target, self.target.device.clone());
        if self.files.weights.is_some() && arguments.is_remote() {
            return Err(Failure::usage("a server or a command would never see --weights", "leave it out"));
        }
        let place = match (&arguments.url, &arguments.command) {
            (Some(url), _) => Place::Url(arguments.server.server(url, &self.files.options())?, device),
            (_, Some(command)) => Place::Command(command.0.clone(), device),
            _ => Place::Local(arguments.local(default, engines)?),
        };
        Ok(Target { place, timeout: arguments.timeout.as_ref().map_or(TIMEOUT, |it| it.0) })
    }

    /// For a reference, which is one run.
    pub fn recording_target(&self, engine: Option<Engine>) -> Result<Target> {
        if self.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("a reference is one run", "name one card, as --device cuda:N"));
        }
        self.target(Precision::Float32, engine.as_slice())
    }

    /// A reference is the model's own answers at float32 on a CPU, wherever its gate then runs.
    pub fn for_recording(&self) -> Self {
        let TargetArgs { local, timeout, libraries: LibraryArgs { ort_lib, backends, .. }, .. } = self.target.clone();
        let local = LocalArgs { threads: local.threads, ..LocalArgs::default() };
        let libraries = LibraryArgs { ort_lib, backends, ..LibraryArgs::default() };
        let target = TargetArgs { local, timeout, libraries, ..TargetArgs::default() };
        Self { traffic: self.traffic.clone(), target, files: ModelArgs { weights: None, ..self.files.clone() } }
    }

    pub fn float32_on_cpu(&self) -> Target {
        self.for_recording().recording_target(None).expect("none of the options that are left can be refused")
    }
}

impl ServerArgs {
    fn server(&self, url: &str, model: &OpenOptions) -> Result<Server> {
        let name = self.token_env.as_deref().unwrap_or(TOKEN_VARIABLE);
        let token = std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        if token.is_none() && self.token_env.is_some() {
            // The name is not repeated: it may be the token itself, given by mistake.
            return Err(Failure::usage(
                "the variable that --token-env names is not set",
                "give the variable's name, not its value",
            ));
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
                let next = format!("its keys are {}", Key::list(engine.keys()));
                return Err(Failure::usage(format!("--set {key} is no setting of {}", engine.name()), next));
            }
            // Scripts written for `noulxp check` pass these flags whatever the model, so they are not an error.
            notice(format_args!("warning: --{} does nothing in {}", key.replace('_', "-"), engine.name()));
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
