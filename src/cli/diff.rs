//! `diff`.

use std::path::PathBuf;

use clap::Args;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

use super::arguments::PolicyArgs;
use super::deliver::deliver;
use crate::failure::{Outcome, Result};
use crate::gate::{Comparison, Fleet, RunFiles};
use crate::model;
use crate::report::{Outputs, ReportFiles};
use crate::run::Run;
use crate::settings::{Device, Precision};
use crate::text::notice_left_out;
use crate::verdict::{MaxAge, Policy};

#[derive(Args)]
pub struct Diff {
    /// A run, a conformance file, or a package for its own
    reference: PathBuf,
    /// Reports of `check` or `noulxp check`, recorded runs, or folders of them
    #[arg(value_name = "RUN", required = true)]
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

impl Diff {
    pub fn run(self) -> Result<Outcome> {
        let not_runs: Vec<PathBuf> = [self.reference.clone()].into_iter().chain(self.expect_hosts.clone()).collect();
        let runs = RunFiles::find(&self.runs, &not_runs);
        notice_left_out(&runs.left_out, "as no run of a host");
        let fleet = Fleet { reference: self.reference, runs, expected_hosts: self.expect_hosts };
        let max_age = self.max_age.map(|most| MaxAge { most, now: Timestamp::now() });
        let policy = Policy {
            max_age,
            device: self.device,
            precision: self.precision,
            allow_software_device: self.allow_software_device,
            keep_failures: self.keep_failures,
            ..self.policy.policy()
        };
        let title = fleet.reference.display().to_string();
        let pending = [Comparison::unfinished(title.clone(), Run::named("diff"), &policy)];
        // The report too must stay out of a folder of runs, or the next diff would read it as one.
        let in_folders =
            self.runs.iter().filter_map(|folder| Some(folder.join(self.outputs.report.as_ref()?.file_name()?)));
        let named = [fleet.reference.clone()]
            .into_iter()
            .chain(fleet.expected_hosts.clone())
            .chain(model::files_of(&fleet.reference));
        self.outputs.check(
            &pending,
            ReportFiles::Diff,
            &named.chain(fleet.runs.runs.clone()).chain(in_folders).collect::<Vec<_>>(),
        )?;
        // A report that cannot be written shows again at the end.
        let _ = self.outputs.reserve(&pending, ReportFiles::Diff);
        let failed = |failure| Comparison::failed(title, Run::named("diff"), failure, &policy);
        deliver(vec![fleet.compare(&policy).unwrap_or_else(failed)], &self.outputs, ReportFiles::Diff)
    }
}
