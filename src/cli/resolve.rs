//! Converts merged options into the values that the rest of the program uses, and applies the defaults.
//!
//! The code that acts on an option takes it out of a copy. Whatever is left would have no effect, and is refused.

use std::mem::{replace, take};
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexSet;

use super::arguments::{
    CheckpointArgs, LibraryArgs, LocalArgs, ModelArgs, PolicyArgs, RunArgs, ServerArgs, TargetArgs, TrafficArgs,
};
use super::layers::Layer;
use super::values::{Assignment, Share};
use crate::gate::{NewRequests, Selection, Sources};
use crate::input::Traffic;
use crate::model;
use crate::model::{OpenOptions, StoredModel};
use crate::run::{PathName, RunContext};
use crate::runner::{LocalOptions, PathChoice, Place, Server, Target, Tracked};
use crate::settings::{Assignments, Device, Engine, Key, ModelDefaults, Precision};
use crate::util::{Failure, Result, some_of, warn};
use crate::verdict::Policy;

const TOKEN_VARIABLE: &str = "DRIFTGATE_TOKEN";
const TIMEOUT: Duration = Duration::from_secs(600);

fn pairs(list: &Option<Vec<Assignment>>) -> impl Iterator<Item = (String, String)> {
    list.iter().flatten().map(|assignment| assignment.0.clone())
}

/// What decides which options can have an effect.
#[derive(Default)]
pub struct Subjects {
    /// Empty if no model could be opened. Every option then counts as read, and the model's own error is reported.
    engines: Vec<Engine>,
    has_model: bool,
    has_no_manifest: bool,
    records_a_checkpoint: bool,
}

impl Subjects {
    /// `models` has `None` for one that could not be opened.
    pub fn of<'a>(models: impl IntoIterator<Item = Option<&'a StoredModel>>, reference: Option<&PathBuf>) -> Self {
        let models = Vec::from_iter(models);
        let is_bare = |model: &Option<&StoredModel>| model.is_some_and(|it| !it.task().has_questions());
        Self {
            engines: models.iter().flatten().map(|model| model.engine()).collect(),
            has_model: !models.is_empty(),
            has_no_manifest: models.iter().all(is_bare) && !reference.is_some_and(|path| model::is_package(path)),
            records_a_checkpoint: reference.is_some_and(|path| model::names_a_checkpoint(path)),
        }
    }

    pub fn of_sources(all: &[Sources]) -> Self {
        Self::of(all.iter().filter(|it| it.stored.is_some()).map(Sources::opened), all[0].reference.as_ref())
    }

    fn use_engine(&self, engine: Engine) -> bool {
        self.engines.is_empty() || self.engines.contains(&engine)
    }
}

impl LibraryArgs {
    /// For `doctor`, which tries every engine.
    pub fn options(&self, device: Device) -> Result<LocalOptions> {
        let mut unread = RunArgs::default();
        unread.target.libraries = self.clone();
        let options = unread.target.libraries.take(device, &Subjects::default())?;
        unread.refuse(&format!("on {}", options.device), false).map(|()| options)
    }

    fn take(&mut self, device: Device, subjects: &Subjects) -> Result<LocalOptions> {
        let (onnx, llama) = (subjects.use_engine(Engine::Onnx), subjects.use_engine(Engine::Llama));
        let on_cuda = device.is_cuda() || device == Device::CudaAll;
        let has_provider = onnx && (on_cuda || (device != Device::Cpu && device.onnx_provider().is_some()));
        let provider_options: Assignments = pairs(&self.provider_option.take_if(|_| has_provider)).collect();
        if on_cuda && provider_options.contains_key("device_id") {
            return Err(Failure::usage("--provider-option device_id conflicts with --device", "use --device cuda:N"));
        }
        Ok(LocalOptions {
            ort_lib: self.ort_lib.take_if(|_| onnx),
            backends: self.backends.take_if(|_| llama && cfg!(feature = "dynamic-backends")),
            cpu_variant: self.cpu_variant.take_if(|_| llama),
            provider_options,
            provider_lib: self.provider_lib.take_if(|_| has_provider),
            allow_software_device: device != Device::Cpu && take(&mut self.allow_software_device).is_on(),
            device,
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
        server.only_if(self.target.is_remote(), "needs --url", "name the server, or remove it")?;
        if self.traffic.requests.is_some() {
            self.files.options().refuse_shapes("--requests gives real ones")?;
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
        let TrafficArgs { requests, field, id_field, questions, split } = self.traffic.clone();
        Some(Traffic { path: requests?, field, id_field, questions, split: split.is_on() })
    }

    /// The inputs for checking a model against all of a reference's cases.
    pub fn sources(&self, title: String, model: Option<PathBuf>, reference: Option<PathBuf>) -> Sources {
        let (options, requests) = (self.files.options(), self.traffic());
        let stored = model.map(|path| (path.clone(), StoredModel::open(&path, &options)));
        let float32 = reference.as_deref().is_some_and(model::names_a_checkpoint).then(|| self.float32_on_cpu());
        Sources {
            title,
            stored,
            reference,
            float32,
            requests,
            new_requests: NewRequests::Refuse,
            options,
            selection: Selection::default(),
        }
    }

    pub fn context(&self) -> RunContext {
        RunContext::now(self.target.label.as_ref().map(|label| label.0.as_str()))
    }

    pub fn target(&self, default: Precision, subjects: &Subjects) -> Result<Target> {
        // `sources` reads the requests, and `context` the label.
        let mut unread = Self { traffic: TrafficArgs::default(), ..self.clone() };
        unread.target.label = None;
        let Self { target, files, .. } = &mut unread;
        let (device, timeout) = (target.device.take(), target.timeout.take().map_or(TIMEOUT, |it| it.0));
        files.task.take();
        if subjects.has_model {
            (files.shape, files.image, files.min_score) = (None, None, None);
        }
        if !subjects.has_no_manifest {
            take(&mut files.no_hashes);
        }
        let is_local = !target.is_remote();
        let runs_python = subjects.records_a_checkpoint || (is_local && subjects.use_engine(Engine::Torch));
        let CheckpointArgs { python, trust_remote_code } =
            if runs_python { take(&mut target.checkpoint) } else { Default::default() };
        let (place, situation) = match (target.url.take(), target.command.take()) {
            (Some(url), _) => {
                let mut server = target.server.take(&url, files, subjects)?;
                server.paths = target.take_paths();
                (Place::Url(server, device), "on a server".into())
            }
            (_, Some(command)) => (Place::Command(command.0, device), "on a command".into()),
            (None, None) => {
                // A local run opens the model with these, and its format refuses those that do not fit it.
                *files = ModelArgs { no_hashes: files.no_hashes, ..ModelArgs::default() };
                let options = target.take_local(device.unwrap_or_default(), default, subjects)?;
                let engines = some_of(IndexSet::<_>::from_iter(subjects.engines.iter().map(|it| it.name())), 2);
                let situation =
                    format!("on {} with {}", options.device, if engines.is_empty() { "this model" } else { &engines });
                (Place::Local(LocalOptions { python, trusts_code: trust_remote_code.is_on(), ..options }), situation)
            }
        };
        unread.refuse(&situation, subjects.has_model).map(|()| Target { place, timeout })
    }

    /// `self` holds the options that nothing read. One that cannot change what is checked only gets a warning.
    fn refuse(mut self, situation: &str, has_model: bool) -> Result<()> {
        let mut harmless = Self::default();
        let (from, to) = (&mut self.target, &mut harmless.target);
        (to.server, to.checkpoint) = (from.server.take_harmless(), take(&mut from.checkpoint));
        (to.libraries.ort_lib, to.libraries.backends) = (from.libraries.ort_lib.take(), from.libraries.backends.take());
        to.libraries.allow_software_device = take(&mut from.libraries.allow_software_device);
        harmless.files.no_hashes = take(&mut self.files.no_hashes);
        // These describe the model's files, and a gate may run those on one class of host and a server on another.
        if has_model {
            let weights = self.files.weights.take();
            harmless.files =
                harmless.files.over(replace(&mut self.files, ModelArgs { weights, ..ModelArgs::default() }));
        }
        let problem = format!("has no effect {situation}");
        self.only_if(false, &problem, "remove it, or choose a model and a --device that it applies to (see --help)")?;
        harmless.warn_unless(false, &problem);
        Ok(())
    }

    /// The target for recording a reference, which must be a single run.
    pub fn recording_target(&self, subjects: &Subjects) -> Result<Target> {
        if self.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("cannot record on cuda:all", "select one GPU with --device cuda:N"));
        }
        if self.target.skip_path.iter().flatten().any(|&name| name != PathName::LongContext) {
            return Err(Failure::usage(
                "a recording runs each request alone, so it has no such path to skip",
                "remove --skip-path",
            ));
        }
        self.target(Precision::Float32, subjects)
    }

    /// A reference is recorded at float32 on the CPU with the model's own weights, wherever its gate runs later.
    pub fn for_recording(&self) -> Self {
        let TargetArgs { local, timeout, checkpoint, libraries: LibraryArgs { ort_lib, backends, .. }, .. } =
            self.target.clone();
        let local = LocalArgs { threads: local.threads, ..LocalArgs::default() };
        let libraries = LibraryArgs { ort_lib, backends, ..LibraryArgs::default() };
        let target = TargetArgs { local, timeout, checkpoint, libraries, ..TargetArgs::default() };
        Self { traffic: self.traffic.clone(), target, files: ModelArgs { weights: None, ..self.files.clone() } }
    }

    pub fn float32_on_cpu(&self) -> Target {
        let mut arguments = Self { files: ModelArgs::default(), ..self.for_recording() };
        let skipped = self.target.skip_path.iter().flatten().copied();
        arguments.target.skip_path = Some(skipped.filter(|&name| name == PathName::LongContext).collect());
        arguments.recording_target(&Subjects::default()).expect("the remaining options are always valid")
    }
}

impl ServerArgs {
    /// Leaves only the options that say what is checked.
    pub fn take_harmless(&mut self) -> Self {
        let (api, server_model) = (self.api.take(), self.server_model.take());
        replace(self, Self { api, server_model, ..Self::default() })
    }

    fn take(&mut self, url: &str, files: &mut ModelArgs, subjects: &Subjects) -> Result<Server> {
        let variable = self.token_env.take();
        let name = variable.as_deref().unwrap_or(TOKEN_VARIABLE);
        let token = std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        if token.is_none() && variable.is_some() {
            // Do not print the name: it may be the token itself, passed by mistake.
            let message = "the environment variable named by --token-env is not set";
            return Err(Failure::usage(message, "give the variable's name, not its value"));
        }
        let mut server = Server::at(url, token)?;
        if server.model.is_some() && self.server_model.is_some() {
            return Err(Failure::usage("both --url and --model name the model", "remove --model"));
        }
        (server.api, server.model) = (self.api.take(), self.server_model.take().or(server.model));
        (server.wait, server.jobs) = (self.wait.take().map(|it| it.0), self.jobs.take().map_or(1, |it| it.0));
        // Whether these are read depends on the API, which is not known yet.
        server.positions = Tracked::new("--positions", self.positions.take().map(|it| it.0), true);
        server.max_length = Tracked::new("--max-length", files.max_length.take().map(|it| it.0), subjects.has_model);
        server.normalize = Tracked::new("--normalize", files.normalize.take(), subjects.has_model);
        Ok(server)
    }
}

impl TargetArgs {
    pub fn is_remote(&self) -> bool {
        self.url.is_some() || self.command.is_some()
    }

    fn take_paths(&mut self) -> PathChoice {
        PathChoice { skipped: self.skip_path.take().unwrap_or_default(), ..PathChoice::default() }
    }

    fn take_local(&mut self, device: Device, default: Precision, subjects: &Subjects) -> Result<LocalOptions> {
        let LocalArgs { precision, set, threads, optimization, batch_rows, batch_cache } = &take(&mut self.local);
        let engines = &subjects.engines;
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
            paths: self.take_paths(),
            ..self.libraries.take(device, subjects)?
        };
        if options.paths.skipped.contains(&PathName::Chat) {
            warn("--skip-path chat has no effect without --url");
        }
        options.settings(ModelDefaults::default(), &options.device)?;
        let applies = |key: Key| engines.is_empty() || engines.iter().any(|engine| engine.keys().contains(&key));
        for key in options.assignments.keys().filter(|key| Key::named(key).is_some_and(|key| !applies(key))) {
            let engine = engines[0];
            if pairs(set).any(|(set, _)| set == *key) {
                let next = format!("its settings are {}", Key::list(engine.keys()));
                return Err(Failure::usage(format!("--set {key} is not a setting of {}", engine.name()), next));
            }
            // Scripts written for `noulxp check` pass these flags whatever the model, so they are not an error.
            warn(format_args!("--{} has no effect in {}", key.replace('_', "-"), engine.name()));
        }
        Ok(options)
    }
}

impl PolicyArgs {
    pub fn warn_of_unused(&self) {
        if self.max_drift_ratio.is_some() && self.baseline.is_none() {
            warn("--max-drift-ratio has no effect without --baseline");
        }
    }

    pub fn policy(&self) -> Policy {
        let standard = Policy::with_thresholds(self.threshold.as_deref().unwrap_or_default());
        let or = |share: &Option<Share>, default| share.as_ref().map_or(default, |it| it.0);
        let tolerances = || self.tolerance.iter().flatten();
        Policy {
            max_abs_dp: tolerances().rfind(|it| it.output.is_none()).map_or(standard.max_abs_dp, |it| it.drift),
            by_output: tolerances().filter_map(|it| Some((it.output.clone()?, it.drift))).collect(),
            tie_margin: or(&self.tie_margin, standard.tie_margin),
            quantile: or(&self.quantile, standard.quantile),
            max_flip_rate: or(&self.max_flip_rate, standard.max_flip_rate),
            baseline_sources: self.baseline.clone().unwrap_or_default(),
            max_drift_ratio: self.max_drift_ratio.as_ref().map_or(standard.max_drift_ratio, |it| it.0),
            allowed_cpu_ops: self.allow_cpu_op.clone().unwrap_or_default(),
            allow_sampler: self.allow_sampler.is_on(),
            allow_other_weights: self.allow_other_weights.is_on(),
            expected_sha256: self.expect_sha256.clone().map(|hash| hash.0),
            ..standard
        }
    }
}

impl ModelArgs {
    pub fn options(&self) -> OpenOptions {
        let Self { task, pooling, normalize, max_length, no_hashes, tokenizer, weights, shape, image, min_score } =
            self.clone();
        let (image, min_score) = (pairs(&image).collect(), min_score.map(|it| it.0));
        let (skip_hashes, max_length) = (no_hashes.is_on(), max_length.map(|it| it.0));
        let shapes = shape.into_iter().flatten().map(|shape| shape.0).collect();
        OpenOptions { skip_hashes, tokenizer, weights, task, pooling, normalize, max_length, shapes, image, min_score }
    }
}
