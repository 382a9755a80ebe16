//! `check` and `explain`, which load the same inputs and differ only in what they then run.

use std::path::{Path, PathBuf};

use clap::Args;

use super::arguments::{CheckArgs, Options, Outputs, PolicyArgs, ReferenceArgs, RunArgs};
use super::gates::{ConfigArgs, Merged, Purpose};
use super::resolve::Subjects;
use crate::diagnose::explain::explain;
use crate::diagnose::trace;
use crate::gate::{
    Comparison, Explanation, Gate, Job, NewRequests, Selection, Sources, check_invariance, look_for_overflow,
};
use crate::model;
use crate::model::{Found, Located, Model, OpenOptions, StoredModel};
use crate::report::ReportFiles;
use crate::run::RunContext;
use crate::runner::Depth;
use crate::settings::{Device, Precision};
use crate::util::{Failure, Outcome, Result, notice_left_out, warn};
use crate::verdict::JudgedRun;

#[derive(Args)]
pub struct Check {
    /// The model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package. A folder of models checks them
    /// all [default: the gates in driftgate.toml]
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,
    #[command(flatten)]
    check: CheckArgs,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Args)]
pub struct Explain {
    /// The model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package
    #[arg(value_name = "MODEL")]
    model: Option<PathBuf>,
    /// Start from the JSON report of the failed check instead of running the check again
    #[arg(long, value_name = "REPORT")]
    from: Option<PathBuf>,
    /// Compare the worst case with float32 node by node, and find the node where the error starts
    #[arg(long)]
    layers: bool,
    /// The model that this one was derived from. Lists the tensors that differ, and --layers compares with it
    #[arg(long = "against", value_name = "ORIGINAL")]
    original: Option<PathBuf>,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Clone, Args)]
struct GateArgs {
    #[command(flatten)]
    against: ReferenceArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    outputs: Outputs,
}

impl GateArgs {
    fn merge(&self, model: Option<&PathBuf>, check: CheckArgs, purpose: Purpose) -> Result<Vec<Merged>> {
        let Self { against, run, policy, config, outputs } = self.clone();
        let typed = Options { model: model.cloned(), against, check, run, policy, outputs, ..Options::default() };
        config.merge(typed, purpose)
    }
}

impl Check {
    pub fn run(&self) -> Result<Outcome> {
        let mut plans = Vec::new();
        for merged in self.gate.merge(self.models.first(), self.check.clone(), Purpose::Check)? {
            let paths = if self.models.is_empty() { merged.options.model.as_slice() } else { &self.models };
            let Found { packages, left_out, several } = model::discover(paths);
            notice_left_out(&left_out, "since no model was found there");
            plans.push(Plan::new(merged, packages, several, None));
        }
        run(&plans, &self.gate.config)
    }
}

impl Explain {
    pub fn run(&self) -> Result<Outcome> {
        let merged = self.gate.merge(self.model.as_ref(), CheckArgs::default(), Purpose::Explain)?.remove(0);
        let Options { model, run: RunArgs { target, .. }, .. } = &merged.options;
        if target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("explain runs on one GPU", "select the one that failed with --device cuda:N"));
        }
        if target.is_remote() && (self.layers || self.original.is_some()) {
            return Err(Failure::usage("--layers and --against cannot be used with --url or --command", "see --help"));
        }
        if self.gate.outputs.verbose.is_on() {
            warn("--verbose has no effect, since explain always prints everything");
        }
        let located = model.clone().map(|path| Located { name: model::model_name(&path), path });
        run(&[Plan::new(merged, Vec::from_iter(located), false, Some(self))], &self.gate.config)
    }

    fn explain(&self, gate: &Gate, options: &OpenOptions) -> Result<(JudgedRun, Explanation)> {
        let original = self.original.as_ref().map(|path| Self::open_original(path, gate, options)).transpose()?;
        let first =
            self.from.as_ref().map_or_else(|| Ok(look_for_overflow(gate, gate.run())), |path| gate.load_run(path))?;
        let mut explanation = explain(gate, &first, original.as_ref(), options);
        if self.layers {
            explanation.layers = trace(gate, &first, original.as_ref(), &explanation);
        }
        Ok((first, explanation))
    }

    fn open_original(path: &Path, gate: &Gate, options: &OpenOptions) -> Result<Model> {
        let stored = StoredModel::open(path, &OpenOptions { weights: None, ..options.clone() })?;
        let engine = gate.model.map(|model| model.weights.engine());
        if Some(stored.engine()) != engine || stored.task() != gate.context.task {
            let message = format!("--against {} has a different format or task from this model", path.display());
            return Err(Failure::invalid(message, "give the model that this one was derived from, in the same format"));
        }
        stored.model(Some(&gate.reference.run))
    }
}

/// Several gates share one exit code and one set of reports, as several models do.
fn run(plans: &[Plan], config: &ConfigArgs) -> Result<Outcome> {
    let all = plans.iter().map(|plan| &plan.merged.options.outputs);
    let outputs = all.max_by_key(|outputs| outputs.verbose.is_on()).expect("there is a gate");
    let shared = |it: &Outputs| ([&it.report, &it.junit, &it.markdown, &it.html].map(Option::clone), it.redact.is_on());
    if plans.iter().any(|plan| shared(&plan.merged.options.outputs) != shared(outputs)) {
        let next = "set them in a [host.CLASS] table or on the command line, or check one --gate at a time";
        return Err(Failure::usage("the gates are reported together, but their report or redact keys differ", next));
    }
    // Even a single gate accepts a folder, so that a script need not know how many gates there are.
    let is_folder = |path: &PathBuf| path.is_dir() || path.to_string_lossy().ends_with('/');
    let has_folder = plans[0].merged.gate.is_some() && outputs.report.as_ref().is_some_and(is_folder);
    let kind = match plans.iter().any(|plan| plan.merged.options.run.target.device == Some(Device::CudaAll)) {
        true => ReportFiles::ByGpu,
        false if plans.len() > 1 || plans[0].several || has_folder => ReportFiles::ByModel,
        false => ReportFiles::OneRun,
    };
    let pending: Vec<Comparison> = plans.iter().flat_map(Plan::pending).collect();
    let protected = config.protected(&Vec::from_iter(plans.iter().map(|plan| &plan.merged)));
    outputs.check(&pending, kind, &protected.and_paths(plans.iter().flat_map(Plan::input_files)))?;
    let reserved = outputs.reserve(&pending, kind);
    outputs.deliver(plans.iter().flat_map(|plan| plan.compare(reserved.clone())).collect(), kind)
}

/// The models of one command line or one gate, and the options to check them with.
struct Plan<'a> {
    merged: Merged,
    all: Vec<Sources>,
    several: bool,
    explain: Option<&'a Explain>,
}

impl<'a> Plan<'a> {
    /// With no model, this is a single check of a server or a command against `--reference`.
    fn new(merged: Merged, models: Vec<Located>, several: bool, explain: Option<&'a Explain>) -> Self {
        let Options { against, run, .. } = &merged.options;
        let sources = |name: String, path: Option<PathBuf>| {
            let reference = against.reference.clone().map(|it| {
                if several && !model::names_a_checkpoint(&it) { it.join(format!("{name}.json")) } else { it }
            });
            let title = match &merged.gate {
                Some(gate) if several => format!("{gate}/{name}"),
                gate => gate.clone().unwrap_or(name),
            };
            let [cases, tags] = [&against.case, &against.tag].map(|list| list.clone().unwrap_or_default());
            let sources = run.sources(title, path, reference);
            Sources {
                float32: against.against_float32.is_on().then(|| run.float32_on_cpu()).or(sources.float32),
                new_requests: merged.new_requests(NewRequests::Refuse),
                selection: Selection { cases, tags },
                ..sources
            }
        };
        let mut all = Vec::from_iter(models.into_iter().map(|Located { path, name }| sources(name, Some(path))));
        if all.is_empty() {
            let name = against.reference.as_deref().and_then(Path::file_name);
            all.push(sources(name.map_or("check".into(), |name| name.to_string_lossy().into_owned()), None));
        }
        Self { merged, all, several, explain }
    }

    fn context(&self) -> RunContext {
        let Merged { options, gate, host_class, gate_keys, .. } = &self.merged;
        let allowed_cpu_ops = options.policy.policy().allowed_cpu_ops;
        RunContext {
            allowed_cpu_ops,
            gate: gate.clone(),
            host_class: host_class.clone(),
            gate_keys: gate_keys.clone(),
            ..options.run.context()
        }
    }

    fn pending(&self) -> Vec<Comparison> {
        let (context, policy) = (self.context(), self.merged.options.policy.policy());
        self.all.iter().map(|sources| Comparison::unfinished(sources.title.clone(), context.clone(), &policy)).collect()
    }

    fn input_files(&self) -> Vec<PathBuf> {
        let explain_inputs = self.explain.iter().flat_map(|explain| explain.from.iter().chain(&explain.original));
        self.all.iter().flat_map(Sources::files).chain(explain_inputs.cloned()).collect()
    }

    fn compare(&self, reserved: Result<()>) -> Vec<Comparison> {
        let Options { against, check, run, policy, .. } = &self.merged.options;
        let one_file = against
            .reference
            .as_ref()
            .filter(|file| self.several && file.is_file() && !model::names_a_checkpoint(file))
            .map(|file| {
                let message = format!("--reference {} is a single file, but there are several models", file.display());
                Failure::invalid(message, "check one model, or give a folder with a NAME.json for each model")
            });
        let one_file = one_file.or((self.several && policy.baseline.is_some()).then(|| {
            Failure::usage(
                "a baseline is of one model, but there are several",
                "check one model, or give each its own gate",
            )
        }));
        let target = run.target(Precision::Fast, &Subjects::of_sources(&self.all));
        let target = target.map(|it| if check.invariance.is_on() { it.with_depth(Depth::Thorough) } else { it });
        let (target, policy) = (reserved.and(one_file.map_or(target, Err)), policy.policy());
        let run_gate = |gate: &Gate| match self.explain {
            Some(explain) => explain.explain(gate, &run.files.options()).map(|(first, found)| (first, Some(found))),
            None => {
                let host = look_for_overflow(
                    gate,
                    if check.fail_fast.is_on() { gate.run_until_failure() } else { gate.run() },
                );
                Ok((if check.invariance.is_on() { check_invariance(gate, host) } else { host }, None))
            }
        };
        let job = Job { target, policy, context: self.context(), run_gate: &run_gate };
        self.all.iter().map(|it| self.merged.with_suggestions(it, !self.several, job.compare(it))).collect()
    }
}
