//! `diff`.

use std::path::PathBuf;

use clap::{Args, FromArgMatches};
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

use super::arguments::PolicyArgs;
use super::config::{Config, Flags, MODEL, is_on};
use super::deliver::deliver;
use super::gates::{ConfigArgs, Typed};
use crate::failure::{Failure, Outcome, Result};
use crate::gate::{Comparison, Demand, Fleet, RunFiles, compare_classes};
use crate::model;
use crate::report::{Outputs, ReportFiles};
use crate::run::RunContext;
use crate::settings::{Device, Precision};
use crate::text::notice_left_out;
use crate::verdict::{MaxAge, Policy};

#[derive(Args)]
pub struct Diff {
    /// A run, a conformance file, or a package for its own. With --config, which names those, it is one more RUN
    reference: PathBuf,
    /// Reports of `check` or `noulxp check`, recorded runs, or folders of them
    #[arg(value_name = "RUN", required_unless_present = "config")]
    runs: Vec<PathBuf>,
    /// Fail unless there is a run for each label in this file, one a line
    #[arg(long, value_name = "FILE")]
    expect_hosts: Option<PathBuf>,
    /// Fail a run that is older than this, such as 90m, 24h or 7d
    #[arg(long, value_name = "AGE", value_parser = age)]
    max_age: Option<SignedDuration>,
    /// Fail a run that was not made on this device; gpu is any real one, and cuda:all any NVIDIA card
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// Fail a run that was not made at this precision
    #[arg(long)]
    precision: Option<Precision>,
    /// Let a run on a software device satisfy --device
    #[arg(long)]
    allow_software_device: bool,
    /// Fail a report that failed its own check, even if it passes this one
    #[arg(long)]
    keep_failures: bool,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    outputs: Outputs,
}

fn age(text: &str) -> std::result::Result<SignedDuration, &'static str> {
    let duration = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    duration
        .ok()
        .filter(SignedDuration::is_positive)
        .ok_or("give a length of time with its unit, such as 90m, 24h or 7d")
}

/// The one file that all of a gate's runs are compared with.
fn reference_of(gate: &str, flags: &Flags) -> Result<PathBuf> {
    let own = flags.get(MODEL).filter(|paths| model::is_package(paths[0].as_ref()));
    let reference = flags.get("reference").or(own).map(|paths| PathBuf::from(&paths[0]));
    let problem = match reference.filter(|path| !path.is_dir() || model::is_package(path)) {
        _ if ["case", "tag"].iter().any(|key| flags.contains_key(*key)) => "asks only some of its reference's cases",
        Some(reference) if !is_on(flags, "against-float32") => return Ok(reference),
        _ => "has no one reference file",
    };
    Err(Failure::usage(
        format!("the gate {gate} {problem}, so diff cannot judge its runs"),
        "give it one model and a reference that it asks in full, or choose other gates with --gate",
    ))
}

impl Diff {
    pub fn run(&self) -> Result<Outcome> {
        let runs = self.find_runs(&self.runs, std::slice::from_ref(&self.reference))?;
        let fleet = Fleet { reference: self.reference.clone(), runs, expected_hosts: self.expect_hosts.clone() };
        self.deliver(fleet.compare(&self.policy()).map(|comparison| vec![comparison]))
    }

    /// Each run is held to what its own gate and class of host ask for.
    pub fn run_gates(typed: &Typed, config: &Config) -> Result<Outcome> {
        let (gates, mut demands, mut all) = (typed.chosen_gates(config)?, Vec::new(), Vec::new());
        for &gate in &gates {
            for class in [None].into_iter().chain(config.classes().into_iter().map(Some)) {
                let (class, name) = (class.cloned(), class.map(String::as_str));
                let (flags, matches) = (config.flags(gate, name)?, typed.expand(config, gate, name)?.matches);
                let diff = Self::from_arg_matches(matches.subcommand_matches("diff").expect("it is this command"));
                let diff = diff.map_err(anyhow::Error::from)?;
                demands.push(Demand {
                    gate: gate.clone(),
                    class,
                    reference: reference_of(gate, &flags)?,
                    policy: diff.policy(),
                    invariance: is_on(&flags, "invariance"),
                });
                all.push(diff);
            }
        }
        // The gates share their reports, so one that is private makes them all so.
        let diff = all.iter().max_by_key(|diff| diff.outputs.redact).expect("there is a gate");
        if all.iter().any(|other| other.expect_hosts != diff.expect_hosts) {
            let next = "give the same in every gate and no class, or give --expect-hosts on the command line";
            return Err(Failure::usage(format!("{}: its tables differ in expect-hosts", config.path.display()), next));
        }
        if diff.config.host.is_some() {
            return Err(Failure::usage(
                "diff takes each run's class from the run",
                "leave out --host; --expect-hosts takes LABEL = CLASS",
            ));
        }
        let references: Vec<PathBuf> =
            demands.iter().map(|demand| demand.reference.clone()).chain([config.path.clone()]).collect();
        let runs = diff.find_runs(&[std::slice::from_ref(&diff.reference), &diff.runs].concat(), &references)?;
        let others: Vec<&String> = config.gates(&[])?.into_iter().filter(|gate| !gates.contains(gate)).collect();
        diff.deliver(compare_classes(&demands, &others, &runs, diff.expect_hosts.as_deref()))
    }

    fn policy(&self) -> Policy {
        Policy {
            max_age: self.max_age.map(|most| MaxAge { most, now: Timestamp::now() }),
            device: self.device.clone(),
            precision: self.precision,
            allow_software_device: self.allow_software_device,
            keep_failures: self.keep_failures,
            ..self.policy.policy()
        }
    }

    /// Also reserves the reports, once it is known that they replace no input.
    fn find_runs(&self, paths: &[PathBuf], references: &[PathBuf]) -> Result<RunFiles> {
        let not_runs: Vec<PathBuf> = references.iter().cloned().chain(self.expect_hosts.clone()).collect();
        let runs = RunFiles::find(paths, &not_runs);
        notice_left_out(&runs.left_out, "as no run of a host");
        let pending =
            [Comparison::unfinished(self.reference.display().to_string(), RunContext::named("diff"), &self.policy())];
        // The report too must stay out of a folder of runs, or the next diff would read it as one.
        let in_folders =
            paths.iter().filter_map(|folder| Some(folder.join(self.outputs.report.as_ref()?.file_name()?)));
        let named = references.iter().flat_map(|path| model::files_of(path)).chain(not_runs.clone());
        self.outputs.check(
            &pending,
            ReportFiles::Diff,
            &named.chain(runs.runs.clone()).chain(in_folders).collect::<Vec<_>>(),
        )?;
        // A report that cannot be written shows again at the end.
        let _ = self.outputs.reserve(&pending, ReportFiles::Diff);
        Ok(runs)
    }

    fn deliver(&self, comparisons: Result<Vec<Comparison>>) -> Result<Outcome> {
        let title = self.reference.display().to_string();
        let failed = |failure| vec![Comparison::failed(title, RunContext::named("diff"), failure, &self.policy())];
        deliver(comparisons.unwrap_or_else(failed), &self.outputs, ReportFiles::Diff)
    }
}
