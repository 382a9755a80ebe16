//! `renew`: what a new version of the model changes, and a new reference only when that is accepted.

use std::path::PathBuf;

use clap::Args;

use super::arguments::{PackageArgs, PolicyArgs, TargetArgs, TrafficArgs};
use super::deliver::deliver;
use super::gates::ConfigArgs;
use super::given::Given;
use crate::failure::{Failure, Outcome, Result};
use crate::gate::{Comparison, Recorder, Recording, Selection, Sources};
use crate::model::Package;
use crate::report::terminal::Screen;
use crate::report::{Outputs, ReportFiles};
use crate::run::{Run, RunContext, TargetKind};
use crate::settings::{Device, Precision};
use crate::text::Table;
use crate::verdict::JudgedRun;
use crate::{files, model};

#[derive(Args)]
pub struct Renew {
    /// The new version: a model's folder, an .onnx or .gguf file, or a package's manifest
    #[arg(value_name = "MODEL")]
    package: PathBuf,
    /// The old version's reference, whose requests are asked again
    #[arg(long, value_name = "FILE")]
    reference: PathBuf,
    /// Replace the reference with the new answers
    #[arg(long)]
    accept: bool,
    /// Keep a server's new refusals as expected ones
    #[arg(long)]
    allow_refusals: bool,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    _config: ConfigArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    files: PackageArgs,
    #[command(flatten)]
    outputs: Outputs,
}

pub fn run(all: &[(&Renew, &Given)]) -> Result<Outcome> {
    // The gates share their reports, so one that is private makes them all so.
    let outputs = all.iter().map(|(renew, _)| &renew.outputs).max_by_key(|it| it.redact).expect("there is a gate");
    let kind = if all.len() > 1 { ReportFiles::ByPackage } else { ReportFiles::OneRun };
    let sources: Vec<Sources> = all.iter().map(|(renew, given)| renew.sources(given)).collect();
    let pending =
        |sources: &Sources| Comparison::unfinished(sources.title.clone(), RunContext::now(None), &Default::default());
    let pending: Vec<Comparison> = sources.iter().map(pending).collect();
    outputs.check(&pending, kind, &sources.iter().flat_map(Sources::files).collect::<Vec<_>>())?;
    outputs.reserve(&pending, kind)?;

    let each = all.iter().zip(&sources).map(|((renew, given), sources)| renew.compare(sources, given));
    let (comparisons, new): (Vec<Comparison>, Vec<Option<Recording>>) = each.collect::<Result<_>>()?;
    let outcome = deliver(comparisons, outputs, kind)?;
    if !all[0].0.accept {
        return Ok(outcome);
    }
    // All or none, so that a team's references are never of two versions.
    let (refusals, new): (Vec<Table>, Vec<_>) =
        new.into_iter().flatten().map(|it| (it.refusals, it.reference.ok())).unzip();
    Screen::show(outputs.takes_stdout(), |screen| refusals.iter().for_each(|table| screen.table(table)))?;
    let Some(new) = new.into_iter().collect::<Option<Vec<Run>>>().filter(|_| outcome <= Outcome::Differs) else {
        let failure = Failure::new(
            outcome.max(Outcome::Differs),
            "the new answers are not sound, so no reference was replaced",
            "mend what failed above",
        );
        return Err(failure);
    };
    for ((renew, _), run) in all.iter().zip(new) {
        files::write_json(&renew.reference, &run)?;
        let what = format!("{} now holds the new version's answers", renew.reference.display());
        Screen::show(outputs.takes_stdout(), |screen| {
            screen.done("RENEWED", &what, "keep it with the model, and check each host against it")
        })?;
    }
    Ok(Outcome::Passed)
}

impl Renew {
    fn sources(&self, given: &Given) -> Sources {
        Sources {
            title: given.gate.clone().unwrap_or_else(|| model::model_name(&self.package)),
            package: Some((self.package.clone(), Package::open(&self.package, &self.files.options()))),
            reference: Some(self.reference.clone()),
            float32: None,
            requests: self.traffic.traffic(),
            options: self.files.options(),
            selection: Selection::default(),
        }
    }

    /// With the new reference, if the run is fit to be one.
    fn compare(&self, sources: &Sources, given: &Given) -> Result<(Comparison, Option<Recording>)> {
        if self.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("a reference is one run", "name one card, as --device cuda:N"));
        }
        let (target, policy) =
            (&self.target.target(Precision::Float32, sources.engine().as_slice(), &self.files)?, &self.policy.policy());
        let subject = sources.open(policy, Some(target))?;
        let (reference, model) = (&subject.reference, subject.model.as_ref());
        if self.accept {
            self.check_kind(&reference.run, target.kind())?;
        }
        let recorder = Recorder {
            previous: Some(&reference.run),
            allow_refusals: self.allow_refusals,
            redact: subject.was_redacted,
            will_save: true,
            ..Recorder::new(target, model)
        };
        let context = RunContext { task: reference.run.task, ..RunContext::now(self.target.label.as_deref()) };
        let run = recorder.ask(sources.opened(), &reference.run.cases()?, context);
        let recording = self.accept.then(|| recorder.make_reference(run.clone()));
        let host = JudgedRun::new(run, Some(reference), policy);
        let comparison = Comparison {
            title: sources.title.clone(),
            reference: Some(subject.reference),
            hosts: vec![host],
            renewal: Some(self.accept),
            ..Comparison::default()
        };
        Ok((given.complete(sources, true, comparison), recording))
    }

    /// Only the model's own code shows a faulty export, so its answers must not give way to a weaker kind.
    fn check_kind(&self, old: &Run, new: TargetKind) -> Result<()> {
        if old.runtime.target == new && !model::is_package(&self.reference) {
            return files::check_writable(&self.reference);
        }
        let next = match old.runtime.target {
            TargetKind::Command => "give the --command that recorded it",
            TargetKind::Url => "give the --url that recorded it",
            TargetKind::Local => "leave out --url and --command",
            TargetKind::Imported => "write it again with the tool that made it, or `driftgate record` a new file",
        };
        Err(Failure::usage(
            format!("{} was recorded in another way, so this run cannot replace it", self.reference.display()),
            next,
        ))
    }
}
