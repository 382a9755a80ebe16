//! `diff`: compares saved runs with a reference, without running a model.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;

use super::arguments::{FleetArgs, Options, Outputs, PolicyArgs, RunArgs};
use super::config::Config;
use super::gates::ConfigArgs;
use super::layers::{Layer, Toggle};
use super::protected::Protected;
use crate::gate::{Comparison, GateKeys, GateSpec, RunFiles, compare_classes, compare_fleet};
use crate::model;
use crate::report::ReportFiles;
use crate::run::RunContext;
use crate::settings::{Device, Precision};
use crate::util::{Failure, Outcome, Result, notice_left_out};
use crate::verdict::{MaxAge, Policy};

#[derive(Args)]
pub struct Diff {
    /// The reference: a recorded run, a conformance file or a decision package. With --config, the references come from
    /// that file, and this is the first RUN
    reference: PathBuf,
    /// The runs to compare: reports from `check` or `noulxp check`, recorded runs, or folders of them
    #[arg(value_name = "RUN", required_unless_present = "config")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    fleet: FleetArgs,
    /// Fail any run that was not made on this device. gpu matches any hardware GPU, and cuda:all any NVIDIA GPU
    #[arg(long)]
    device: Option<Device>,
    /// Fail any run that was not made at this precision
    #[arg(long)]
    precision: Option<Precision>,
    /// Let a run on a GPU that is emulated on the CPU satisfy --device
    #[arg(long, action = clap::ArgAction::SetTrue)]
    allow_software_device: Toggle,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    outputs: Outputs,
}

/// The one file that all of a gate's runs are compared with.
fn reference_of(gate: &str, Options { model, against, .. }: &Options) -> Result<PathBuf> {
    let reference = against.reference.clone().or(model.clone().filter(|path| model::holds_own_reference(path)));
    let problem = match reference.filter(|path| !path.is_dir() || model::holds_own_reference(path)) {
        _ if against.case.is_some() || against.tag.is_some() => "runs only some of its reference's cases",
        Some(reference) if !against.against_float32.is_on() => return Ok(reference),
        _ => "does not have a single reference file",
    };
    Err(Failure::usage(
        format!("the gate {gate} {problem}, so diff cannot judge its runs"),
        "give it one model and one reference, without case or tag, or choose other gates with --gate",
    ))
}

impl Diff {
    pub fn run(&self) -> Result<Outcome> {
        let (fleet, policy, outputs) = (self.fleet.clone(), self.policy.clone(), self.outputs.clone());
        let mut typed = Options { fleet, policy, outputs, ..Options::default() };
        let target = &mut typed.run.target;
        (target.device, target.local.precision) = (self.device.clone(), self.precision);
        target.libraries.allow_software_device = self.allow_software_device;
        if let Some(config) = self.config.open(true)? {
            return self.run_gates(&typed, &config);
        }
        typed.run.target.libraries.warn_unless(self.device.is_some(), "has no effect without --device");
        typed.policy.warn_of_unused();
        let inputs = Vec::from_iter(policy_of(&typed).baseline_files().chain([self.reference.clone()]));
        let runs = self.find_runs(&typed, &self.runs, &inputs)?;
        let comparison = compare_fleet(&self.reference, &runs, self.fleet.expect_hosts.as_deref(), &policy_of(&typed));
        self.deliver(&typed, comparison.map(|comparison| vec![comparison]))
    }

    /// Judges each run by the settings of its own gate and host class.
    fn run_gates(&self, typed: &Options, config: &Config) -> Result<Outcome> {
        let (gates, mut specs, mut all) = (config.gates(&self.config.gate)?, Vec::new(), Vec::new());
        for &gate in &gates {
            for class in [None].into_iter().chain(config.classes().into_iter().map(Some)) {
                let keys = config.options(gate, class.map(String::as_str))?;
                // The report paths in the config file belong to each host's check, so `diff` must not overwrite them.
                let mut options = typed.clone().over(Options { outputs: keys.outputs.without_files(), ..keys });
                let target = &mut options.run.target;
                if !target.is_remote() {
                    target.device.get_or_insert_default();
                    target.local.precision.get_or_insert(Precision::Fast);
                }
                specs.push(GateSpec {
                    gate: gate.clone(),
                    class: class.cloned(),
                    reference: reference_of(gate, &options)?,
                    policy: policy_of(&options),
                    invariance: options.check.invariance.is_on(),
                    keys: GateKeys {
                        keys: config.effective_keys(&options),
                        folder: config.folder(),
                        options: options.run.files.options(),
                        digest: Default::default(),
                    },
                });
                all.push(options);
            }
        }
        // The gates share their reports, so if one gate is redacted, they all are.
        let options = all.iter().max_by_key(|it| it.outputs.redact.is_on()).expect("there is a gate");
        if all.iter().any(|other| other.fleet.expect_hosts != options.fleet.expect_hosts) {
            let next = "use the same value in every gate and none in a host class, or pass --expect-hosts";
            return Err(Failure::usage(format!("{}: its tables differ in expect-hosts", config.path.display()), next));
        }
        if self.config.host.is_some() {
            let next = "leave out --host; to require a class, write LABEL = CLASS in the --expect-hosts file";
            return Err(Failure::usage("diff reads the host class from each run", next));
        }
        let references = Vec::from_iter(
            specs
                .iter()
                .flat_map(|it| it.policy.baseline_files().chain([it.reference.clone()]))
                .chain([config.path.clone()]),
        );
        let runs =
            self.find_runs(options, &[std::slice::from_ref(&self.reference), &self.runs].concat(), &references)?;
        let others: Vec<&String> = config.gates(&[])?.into_iter().filter(|gate| !gates.contains(gate)).collect();
        self.deliver(options, compare_classes(&specs, &others, &runs, options.fleet.expect_hosts.as_deref()))
    }

    /// Also reserves the report files, after checking that they do not overwrite an input.
    fn find_runs(&self, options: &Options, paths: &[PathBuf], references: &[PathBuf]) -> Result<RunFiles> {
        options.outputs.honour_redact();
        let not_runs: Vec<PathBuf> = references.iter().cloned().chain(options.fleet.expect_hosts.clone()).collect();
        let runs = RunFiles::find(paths, &not_runs);
        notice_left_out(&runs.left_out, "since no host's run was found there");
        let title = self.reference.display().to_string();
        let pending = [Comparison::unfinished(title, RunContext::named("diff"), &policy_of(options))];
        // The report must not be written into a folder of runs, or the next diff would read it as a run.
        let in_folders =
            paths.iter().filter_map(|folder| Some(folder.join(self.outputs.report.as_ref()?.file_name()?)));

        let inputs = not_runs.into_iter().chain(runs.runs.clone()).chain(in_folders);
        self.outputs.check(
            &pending,
            ReportFiles::Diff,
            &Protected::of_gates(self.config.config.as_deref()).and_paths(inputs),
        )?;
        // If a report cannot be written, `deliver` reports the error.
        let _ = self.outputs.reserve(&pending, ReportFiles::Diff);
        Ok(runs)
    }

    fn deliver(&self, options: &Options, comparisons: Result<Vec<Comparison>>) -> Result<Outcome> {
        let title = self.reference.display().to_string();
        let failed = |failure| vec![Comparison::failed(title, RunContext::named("diff"), failure, &policy_of(options))];
        options.outputs.deliver(comparisons.unwrap_or_else(failed), ReportFiles::Diff)
    }
}

fn policy_of(Options { fleet, policy, run: RunArgs { target, .. }, .. }: &Options) -> Policy {
    Policy {
        max_age: fleet.max_age.as_ref().map(|age| MaxAge { most: age.0, now: Timestamp::now() }),
        device: target.device.clone(),
        precision: target.local.precision,
        allow_software_device: target.libraries.allow_software_device.is_on(),
        keep_failures: fleet.keep_failures.is_on(),
        ..policy.policy()
    }
}
