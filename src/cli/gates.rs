//! Selects gates from `driftgate.toml`, and merges the command line's options over theirs.

use std::path::{Path, PathBuf};

use clap::Args;

use super::arguments::{DestinationArgs, Options, Outputs, PolicyArgs, ReferenceArgs, TargetArgs, TrafficArgs};
use super::config::{Config, FILE_NAME};
use super::layers::Layer;
use super::protected::Protected;
use crate::gate::{Comparison, NewRequests, Sources};
use crate::settings::Assignments;
use crate::util::{Failure, Result, files, notice, some_of};

#[derive(Clone, Default, Args)]
#[command(next_help_heading = "Gates")]
pub struct ConfigArgs {
    /// The config file that defines the gates [default: driftgate.toml, if no model is given]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Apply the settings of [host.CLASS] in the config file
    #[arg(long, value_name = "CLASS")]
    pub host: Option<String>,
    /// Use only this gate from the config file (repeatable)
    #[arg(long, value_name = "NAME")]
    pub gate: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Check,
    Explain,
    Record,
    Renew { accept: bool },
}

/// A command's final options: for one gate, or from the command line alone.
pub struct Merged {
    pub options: Options,
    pub gate: Option<String>,
    pub host_class: Option<String>,
    /// Whether the requests file is only the gate's, and not from the command line.
    has_own_requests: bool,
    /// What the run must save for `diff --config`.
    pub gate_keys: Option<Assignments>,
    /// The flags that select the gate, then the user's other flags. `None` if these are not enough to rerun it.
    short_form: Option<[Vec<String>; 2]>,
}

impl ConfigArgs {
    /// `is_complete` means that the command line itself says what to run, so the default file is not read.
    pub fn open(&self, is_complete: bool) -> Result<Option<Config>> {
        let here = Some(PathBuf::from(FILE_NAME)).filter(|path| !is_complete && path.symlink_metadata().is_ok());
        match self.config.clone().or(here) {
            Some(path) => Config::read(&path).map(Some),
            None if self.host.is_some() || !self.gate.is_empty() => Err(Failure::usage(
                "--host and --gate need a config file, but none is in use",
                "pass --config FILE, or run this in the folder of driftgate.toml without giving a model",
            )),
            None => Ok(None),
        }
    }

    pub fn merge(&self, typed: Options, purpose: Purpose) -> Result<Vec<Merged>> {
        let (is_remote, reference) = (typed.run.target.is_remote(), typed.reference_for(purpose).is_some());
        let Some(config) = self.open(typed.model.is_some() || (is_remote && reference))? else {
            if typed.model.is_none() && !is_remote {
                let next = "give a model, or set up a gate with `driftgate init MODEL`";
                return Err(Failure::usage("no model was given, and this folder has no driftgate.toml", next));
            }
            if purpose == Purpose::Check && Path::new(FILE_NAME).symlink_metadata().is_ok() {
                notice("note: driftgate.toml is not used; to check its gates, leave out the model or pass --config");
            }
            typed.validate(purpose)?;
            typed.outputs.honour_redact();
            return Ok(vec![Merged {
                options: typed,
                gate: None,
                host_class: None,
                has_own_requests: false,
                gate_keys: None,
                short_form: None,
            }]);
        };
        self.merge_with(&config, typed, purpose)
    }

    pub fn merge_with(&self, config: &Config, typed: Options, purpose: Purpose) -> Result<Vec<Merged>> {
        let gates = config.gates(&self.gate)?;
        let overrides_gate = typed.model.is_some() || typed.reference_for(purpose).is_some();
        let is_for_one = overrides_gate || typed.run.target.is_remote() || typed.run.files.weights.is_some();
        if gates.len() > 1 && (is_for_one || purpose == Purpose::Explain) {
            let message = format!("this command takes one gate, but {} has several", config.path.display());
            return Err(Failure::usage(message, format!("choose with --gate: {}", some_of(gates, 20))));
        }
        let mut all: Vec<Merged> = Vec::new();
        for gate in gates {
            let mut keys = config.options(gate, self.host.as_deref())?;
            // A gate may keep keys such as `wait` for a `--url`, where a local option shows that no server was meant.
            let TargetArgs { local, libraries, url, .. } = typed.run.target.clone().over(keys.run.target.clone());
            if url.is_none() && !(local.entries().is_empty() && libraries.entries().is_empty()) {
                keys.run.target.server.take_harmless().warn_unless(false, "needs --url, and has no effect here");
            }
            keys.destination.warn_unless(false, &format!("has no effect as a key in {}", config.path.display()));
            let options = typed.clone().over(keys.used_by(purpose, &typed));
            options.validate(purpose).map_err(config.at_gate(gate))?;
            options.outputs.honour_redact();

            // Gates may share a reference, such as a model and its quantized copy. The last one would overwrite it.
            let writes = matches!(purpose, Purpose::Record | Purpose::Renew { accept: true });
            for earlier in all.iter().filter(|_| writes) {
                if let Some(path) = options.reference_for(purpose)
                    && earlier.options.reference_for(purpose).is_some_and(|other| files::same_file(path, other))
                    && let Some(other) = &earlier.gate
                {
                    let message = format!("the gates {other} and {gate} would both write {}", path.display());
                    return Err(Failure::usage(message, "use --gate to choose the one with the original model"));
                }
            }
            let short_form = (!overrides_gate).then(|| [self.selection_flags(gate), typed.flags_to_repeat()]);
            let (has_own_requests, gate_keys) =
                (typed.run.traffic.requests.is_none(), Some(config.effective_keys(&options)));
            all.push(Merged {
                options,
                gate: Some(gate.clone()),
                host_class: self.host.clone(),
                has_own_requests,
                gate_keys,
                short_form,
            });
        }
        Ok(all)
    }

    /// Whether a gate with this reference has a baseline, on any class of host.
    pub fn has_baseline_of(&self, reference: &Path) -> bool {
        let Ok(Some(config)) = self.open(false) else { return false };
        let classes = || [None].into_iter().chain(config.classes().into_iter().map(|class| Some(class.as_str())));
        let gates = config.gates(&[]).unwrap_or_default();
        let mut all = gates.iter().flat_map(|gate| classes().flat_map(|class| config.options(gate, class)));
        all.any(|it| {
            it.policy.baseline.is_some() && it.against.reference.is_some_and(|file| files::same_file(&file, reference))
        })
    }

    pub fn protected(&self, all: &[&Merged]) -> Protected {
        all.iter().fold(Protected::of_gates(self.config.as_deref()), |protected, merged| protected.and(&merged.options))
    }

    fn selection_flags(&self, gate: &str) -> Vec<String> {
        let config = self.config.as_ref().map(|path| path.display().to_string());
        let pairs = [("--config", config), ("--gate", Some(gate.to_owned())), ("--host", self.host.clone())];
        pairs.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten().collect()
    }
}

impl Options {
    fn reference_for(&self, purpose: Purpose) -> Option<&PathBuf> {
        if purpose == Purpose::Record { self.destination.output.as_ref() } else { self.against.reference.as_ref() }
    }

    /// Keeps only those keys of a gate that apply to this command.
    fn used_by(self, purpose: Purpose, typed: &Self) -> Self {
        let Self { model, mut against, check, mut run, policy, outputs, refusals, keep, .. } = self;
        // A reference on the command line replaces both the gate's `reference` and its `against-float32`.
        if typed.against.reference.is_some() || typed.against.against_float32.is_on() {
            (against.reference, against.against_float32) = Default::default();
        }
        // The requests file is read only to record, or if the gate's reference was saved without them.
        let has_own_reference = against.reference.is_some() && typed.model.is_none();
        let needs_traffic = has_own_reference
            || [against.against_float32, typed.against.against_float32, outputs.redact].iter().any(|it| it.is_on());
        if purpose != Purpose::Record && !needs_traffic && typed.run.traffic.requests.is_none() {
            run.traffic = TrafficArgs::default();
        }
        if matches!(purpose, Purpose::Check | Purpose::Explain) {
            return Self { model, against, check, run, policy, outputs, ..Self::default() };
        }
        let output =
            against.reference.clone().filter(|_| purpose == Purpose::Record && !typed.destination.into_package.is_on());
        Self {
            against: ReferenceArgs { reference: against.reference, ..ReferenceArgs::default() },
            run: run.for_recording(),
            policy: PolicyArgs {
                baseline: None,
                max_drift_ratio: None,
                quantile: None,
                max_flip_rate: None,
                allow_cpu_op: None,
                ..policy
            },
            outputs: outputs.without_files(),
            destination: DestinationArgs { output, ..DestinationArgs::default() },
            model,
            refusals,
            keep,
            ..Self::default()
        }
    }

    fn validate(&self, purpose: Purpose) -> Result<()> {
        self.run.validate()?;
        self.policy.warn_of_unused();
        let (has_model, has_reference) = (self.model.is_some(), self.reference_for(purpose).is_some());
        let (float32, into_package) = (self.against.against_float32.is_on(), self.destination.into_package.is_on());
        let problem = match purpose {
            Purpose::Renew { .. } if !has_model || !has_reference => "renew needs a MODEL and --reference",
            _ if !has_model && !self.run.target.is_remote() => "a MODEL, --url or --command is required",
            Purpose::Record if has_reference == into_package => "record needs either --output or --into-package",
            _ if into_package && !(has_model && self.run.target.command.is_some()) => {
                "--into-package needs a MODEL and --command"
            }
            _ if into_package && self.model.as_deref().is_some_and(crate::model::is_hub_id) => {
                "--into-package cannot write to the hub"
            }
            _ if into_package && self.outputs.redact.is_on() => "--into-package cannot be used with --redact",
            Purpose::Renew { .. } if self.policy.baseline.is_some() => {
                "renew runs at float32, so --baseline does not apply"
            }
            _ if float32 && has_reference => "--reference cannot be used with --against-float32",
            Purpose::Check | Purpose::Explain if self.run.traffic.requests.is_some() && !float32 && !has_reference => {
                "--requests needs --reference or --against-float32"
            }
            _ => return Ok(()),
        };
        Err(Failure::usage(problem, "see --help"))
    }

    /// The flags to repeat in a suggested command, which supplies its own model, reference and reports.
    fn flags_to_repeat(&self) -> Vec<String> {
        let Self { against, run, policy, outputs, refusals, .. } = self.clone();
        let (against, outputs) = (ReferenceArgs { reference: None, ..against }, outputs.without_files());
        Self { against, run, policy, outputs, refusals, ..Self::default() }.as_flags()
    }
}

impl Merged {
    pub fn new_requests(&self, if_typed: NewRequests) -> NewRequests {
        if self.has_own_requests { NewRequests::Leave } else { if_typed }
    }

    /// Adds the arguments for suggested commands. `is_alone` is false if the gate's model is a folder of models.
    pub fn with_suggestions(&self, sources: &Sources, is_alone: bool, comparison: Comparison) -> Comparison {
        let short_form = self.short_form.clone().filter(|_| is_alone);
        let long_form = || [sources.arguments(), self.options.flags_to_repeat()];
        let Options { mut run, policy, outputs, .. } = self.options.clone();
        run.target.local.precision = None;
        let policy = PolicyArgs { threshold: policy.threshold, ..PolicyArgs::default() };
        let outputs = Outputs { redact: outputs.redact, ..Outputs::default() };
        let for_record = Options { run, policy, outputs, ..Options::default() }.as_flags();
        Comparison {
            gate_arguments: short_form.clone().map(|[choice, _]| choice),
            arguments: short_form.unwrap_or_else(long_form).concat(),
            record_arguments: [sources.record_arguments(), for_record].concat(),
            ..comparison
        }
    }
}
