//! `renew`: shows what a new version of the model changes, and replaces the reference only if that is accepted.

use std::path::{Path, PathBuf};

use clap::Args;

use super::arguments::{Options, Outputs, PolicyArgs, ReferenceArgs, RefusalArgs, RunArgs};
use super::gates::{ConfigArgs, Merged, Purpose};
use super::resolve::Subjects;
use crate::cli::layers::Layer;
use crate::gate::{Comparison, NewRequests, Recorder, Recording, Sources};
use crate::model;
use crate::report::ReportFiles;
use crate::report::terminal::Screen;
use crate::run::{Run, RunContext, TargetKind};
use crate::task::Case;
use crate::util::{Failure, Outcome, Result, Table, count, drafts, files, notice, warn};
use crate::verdict::JudgedRun;

#[derive(Args)]
pub struct Renew {
    /// The new version of the model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package
    #[arg(value_name = "MODEL")]
    model: Option<PathBuf>,
    /// The old version's reference. Its requests are run again on the new version
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    /// Replace the reference with the new answers
    #[arg(long)]
    accept: bool,
    #[command(flatten)]
    refusals: RefusalArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    outputs: Outputs,
}

impl Renew {
    pub fn run(self) -> Result<Outcome> {
        let Self { model, reference, accept, refusals, run, policy, config, outputs } = self;
        let against = ReferenceArgs { reference, ..ReferenceArgs::default() };
        let typed = Options { model, against, refusals, run, policy, outputs, ..Options::default() };
        let all = config.merge(typed, Purpose::Renew { accept })?;
        // The gates share their reports, so if one gate is redacted, they all are.
        let outputs =
            all.iter().map(|it| &it.options.outputs).max_by_key(|it| it.redact.is_on()).expect("there is a gate");
        let kind = if all.len() > 1 { ReportFiles::ByModel } else { ReportFiles::OneRun };
        let sources = |merged: &Merged| {
            let Merged { options: Options { model, against, run, .. }, gate, .. } = merged;
            let title = gate.clone().or(model.as_deref().map(model::model_name)).unwrap_or_default();
            Sources {
                float32: None,
                new_requests: merged.new_requests(NewRequests::Record),
                ..run.sources(title, model.clone(), against.reference.clone())
            }
        };
        let sources: Vec<Sources> = all.iter().map(sources).collect();
        let pending =
            |it: &Sources| Comparison::unfinished(it.title.clone(), RunContext::now(None), &Default::default());
        let pending: Vec<Comparison> = sources.iter().map(pending).collect();
        let protected = config.protected(&Vec::from_iter(&all));
        outputs.check(&pending, kind, &protected)?;
        outputs.reserve(&pending, kind)?;
        let each = all.iter().zip(&sources).map(|(merged, sources)| compare(merged, sources, accept));
        let (comparisons, recordings): (Vec<Comparison>, Vec<Option<Recording>>) = each.collect::<Result<_>>()?;
        let outcome = outputs.deliver(comparisons, kind)?;
        if !accept {
            return Ok(outcome);
        }
        let (refusals, new): (Vec<Table>, Vec<_>) =
            recordings.into_iter().flatten().map(|it| (it.refusals, it.reference)).unzip();
        Screen::show(outputs.takes_stdout(), |screen| refusals.iter().for_each(|table| screen.table(table)))?;
        // Replace all references or none, so that they never mix two versions.
        let new = new.into_iter().collect::<Result<Vec<Run>>>();
        let new = new.and_then(|new| {
            (outcome <= Outcome::Differs).then_some(new).ok_or(Failure::new(
                outcome,
                "the run failed",
                "fix the failures above",
            ))
        });
        let new = new.map_err(|failure| Failure {
            outcome: outcome.max(failure.outcome),
            ..failure.at("no reference was replaced")
        })?;
        let paths = || sources.iter().flat_map(|sources| &sources.reference);
        let drafts = paths().zip(&new).map(|(path, run)| run.drafts(path, true));
        drafts::install_all(drafts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())?;
        for path in paths() {
            let what = format!("{} now holds the new version's answers", path.display());
            let next = match config.has_baseline_of(path) {
                true => "its baseline is now stale: run `driftgate approve`, also for each host class that has its own",
                false => "keep it with the model, and check each host against it",
            };
            Screen::show(outputs.takes_stdout(), |screen| screen.done("RENEWED", &what, next))?;
        }
        Ok(Outcome::Passed)
    }
}

fn compare(merged: &Merged, sources: &Sources, accept: bool) -> Result<(Comparison, Option<Recording>)> {
    let Options { run: arguments, policy, refusals, outputs, keep, .. } = &merged.options;
    let (target, policy) =
        (arguments.recording_target(&Subjects::of_sources(std::slice::from_ref(sources)))?, policy.policy());
    refusals.warn_unless(accept && target.kind() == TargetKind::Url, "has no effect without --url and --accept");
    if arguments.target.skip_path.is_some() {
        return Err(Failure::usage(
            "renew runs every case of the reference, so it has no path to skip",
            "remove --skip-path",
        ));
    }
    let subject = sources.open(&policy, Some(&target))?;
    let previous = &subject.reference.run;
    sources.reference.iter().filter(|_| accept).try_for_each(|path| check_kind(path, previous, target.kind()))?;
    let recorder = Recorder {
        previous: Some(previous),
        allow_refusals: refusals.allow_refusals.is_on(),
        redact: subject.was_redacted || outputs.redact.is_on(),
        will_save: true,
        ..Recorder::new(&target, subject.model.as_ref())
    };
    let context = || RunContext { task: previous.task, ..arguments.context() };
    let ask = |cases: &[Case], previous| {
        Recorder { previous, ..Recorder::new(&target, subject.model.as_ref()) }.run(sources.opened(), cases, context())
    };
    let run = ask(&previous.cases()?, Some(previous));
    let recording = match (&subject.new_cases, accept) {
        // The comparison was fed the old version's continuations, and the new one has its own.
        (None, true) if previous.task.is_causal() && target.local().is_some() => {
            Some(recorder.make_reference(Run { kept_from: run.kept_from, ..ask(&previous.cases()?, None) }))
        }
        (None, _) => accept.then(|| recorder.make_reference(run.clone())),
        (Some(cases), true) => {
            notice(format_args!("recording {} from --requests, in place of the old ones", count(cases.len(), "case")));
            merged
                .gate
                .iter()
                .for_each(|gate| warn(format_args!("set `requests` in the gate {gate} to this file too")));
            let run = Run { kept_from: None, ..ask(cases, Some(previous).filter(|_| target.local().is_none())) };
            Some(Recorder { keep: keep.keep.map(|most| (most.0, policy.clone())), ..recorder }.make_reference(run))
        }
        (Some(_), false) => {
            warn("the new requests in --requests have no old answers to compare with; --accept records them");
            None
        }
    };
    let (title, hosts) = (sources.title.clone(), vec![JudgedRun::new(run, Some(&subject.reference), &policy)]);
    let comparison =
        Comparison { title, reference: Some(subject.reference), hosts, renewal: Some(accept), ..Comparison::default() };
    Ok((merged.with_suggestions(sources, true, comparison), recording))
}

/// Only answers from the model's original code can reveal a faulty export, so a reference must be renewed the same way
/// that it was recorded.
fn check_kind(path: &Path, old: &Run, new: TargetKind) -> Result<()> {
    if old.runtime.target == new && !model::holds_own_reference(path) {
        return files::check_writable(path);
    }
    let next = match old.runtime.target {
        TargetKind::Command => "pass the --command that recorded it",
        TargetKind::Url => "pass the --url that recorded it",
        TargetKind::Local => "leave out --url and --command",
        TargetKind::Imported => "regenerate it with the tool that made it, or use `driftgate record` for a new file",
    };
    Err(Failure::usage(format!("{} was recorded differently, so this run cannot replace it", path.display()), next))
}
