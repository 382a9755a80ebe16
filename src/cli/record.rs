//! `record`. It writes nothing unless the whole run is valid, so a failure never destroys an old reference.

use std::path::PathBuf;

use clap::Args;

use super::arguments::{DestinationArgs, KeepArgs, Options, Outputs, PolicyArgs, RefusalArgs, RunArgs};
use super::gates::{ConfigArgs, Purpose};
use super::layers::Toggle;
use super::protected::Protected;
use super::resolve::Subjects;
use crate::cli::layers::Layer;
use crate::gate::{Recorder, Recording, long_case};
use crate::input;
use crate::model::StoredModel;
use crate::report::terminal::Screen;
use crate::run::{Run, RunContext, TargetKind};
use crate::settings::Precision;
use crate::util::drafts::Draft;
use crate::util::{Failure, Outcome, Result, drafts, files, is_redacting, notice, some_of, warn};
use crate::verdict::{Policy, Threshold, mostly_refusals, weakness};

#[derive(Args)]
pub struct Record {
    /// The model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package
    #[arg(value_name = "MODEL")]
    model: Option<PathBuf>,
    #[command(flatten)]
    destination: DestinationArgs,
    #[command(flatten)]
    refusals: RefusalArgs,
    /// Leave the text of the requests out of the reference. Checking against it then needs --requests
    #[arg(long, action = clap::ArgAction::SetTrue)]
    redact: Toggle,
    #[command(flatten)]
    keep: KeepArgs,
    /// A probability threshold that your application uses, so that --keep prefers cases near it (repeatable)
    #[arg(long, value_name = "[NAME=]P")]
    threshold: Option<Vec<Threshold>>,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    config: ConfigArgs,
}

impl Record {
    pub fn run(self) -> Result<Outcome> {
        let Self { model, destination, refusals, redact, keep, threshold, run, config } = self;
        let (policy, outputs) =
            (PolicyArgs { threshold, ..Default::default() }, Outputs { redact, ..Default::default() });
        let typed = Options { model, destination, refusals, keep, run, policy, outputs, ..Options::default() };
        let all = config.merge(typed.clone(), Purpose::Record)?;
        typed.policy.warn_unless(all.iter().any(|it| it.options.keep.keep.is_some()), "has no effect without --keep");
        let protected = config.protected(&Vec::from_iter(&all));
        let recorded = all.iter().map(|merged| record(&merged.options, &protected));
        save(&recorded.collect::<Result<Vec<_>>>()?, None).map(|()| Outcome::Passed)
    }
}

/// A valid reference that is not saved yet.
pub struct Recorded {
    run: Run,
    path: PathBuf,
    may_replace: bool,
    /// For `--into-package`.
    package: Option<StoredModel>,
}

/// Saves the references, and `config` if there is one, together or not at all.
pub fn save(all: &[Recorded], config: Option<Draft>) -> Result<()> {
    let mut drafts = Vec::new();
    for Recorded { run, path, may_replace, package } in all {
        match package {
            Some(package) => package.store_conformance(run)?,
            None => drafts.extend(run.drafts(path, *may_replace)?),
        }
    }
    drafts::install_all(drafts.into_iter().chain(config).collect())?;
    all.iter().try_for_each(|Recorded { run, path, .. }| {
        Screen::show(files::is_stdout(path), |screen| screen.recording(run, &path.display().to_string()))
    })
}

pub fn record(options: &Options, protected: &Protected) -> Result<Recorded> {
    let (arguments, DestinationArgs { output, into_package, force }) = (&options.run, &options.destination);
    let stored = options.model.as_ref().map(|path| StoredModel::open(path, &arguments.files.options())).transpose()?;
    let target = arguments.recording_target(&Subjects::of(stored.iter().map(Some), None))?;
    options.refusals.warn_unless(target.kind() == TargetKind::Url, "has no effect without --url");
    let task = stored.as_ref().map(StoredModel::task).or(arguments.files.task).unwrap_or_default();
    let mut cases = match (arguments.traffic(), &stored) {
        (Some(traffic), _) => {
            traffic.cases(task, stored.as_ref().map(|it| it.request_form(None)).transpose()?.unwrap_or_default())?
        }
        (None, Some(stored)) => stored.usual_cases()?,
        (None, None) if task.definition().builtin_requests.is_empty() => {
            return Err(Failure::usage(
                format!("the task {task} has no built-in requests"),
                "pass --requests, or the model",
            ));
        }
        (None, None) => input::builtin_cases(task, false),
    };
    let destination = destination(options, stored.as_ref(), protected)?;
    let malformed = cases.extract_if(.., |case| into_package.is_on() && !case.request.is_well_formed());
    let ids = Vec::from_iter(malformed.map(|case| case.id));
    if !ids.is_empty() {
        notice(format!("leaving out malformed requests that would stop `noulxp check`: {}", some_of(ids, 5)));
    }
    let model = stored.as_ref().filter(|_| target.uses_model(task)).map(|it| it.model(None)).transpose()?;
    if let Some(stored) = stored.as_ref().filter(|_| arguments.traffic().is_none()) {
        cases.extend(long_case(stored, model.as_ref(), &target)?);
    }
    let thresholds = options.policy.threshold.as_deref().unwrap_or_default();
    let recorder = Recorder {
        allow_refusals: options.refusals.allow_refusals.is_on(),
        keep: options.keep.keep.map(|most| (most.0, Policy::with_thresholds(thresholds))),
        redact: options.outputs.redact.is_on(),
        will_save: true,
        ..Recorder::new(&target, model.as_ref())
    };
    let run = recorder.run(stored.as_ref(), &cases, RunContext { task, ..arguments.context() });
    for line in run.runtime.log.iter().filter(|_| !is_redacting()).flat_map(|log| log.lines()) {
        notice(format_args!("the command's stderr: {line}"));
    }
    let Recording { refusals, reference } = recorder.make_reference(run);
    let on_stderr = output.as_deref().is_some_and(files::is_stdout);
    Screen::show(on_stderr, |screen| screen.table(&refusals))?;
    let run = reference?;
    if model.as_ref().is_some_and(|model| model.weights.is_quantized())
        && run.runtime.precision == Some(Precision::Float32)
    {
        notice(
            "note: at --precision fast, a quantized model often fails against its own float32 answers; \
             if it does, `driftgate explain` shows your options",
        );
    }
    for weakness in weakness(&run, &Policy::default())
        .map(|it| it.message)
        .into_iter()
        .chain(mostly_refusals(&run))
        .chain(run.package.contradictions())
    {
        warn(format_args!("{weakness}"));
    }
    Ok(Recorded {
        run,
        path: destination,
        may_replace: force.is_on(),
        package: stored.filter(|_| into_package.is_on()),
    })
}

/// Returns the output path, after checking that it can be written, so that a bad path fails before the run.
fn destination(options: &Options, stored: Option<&StoredModel>, protected: &Protected) -> Result<PathBuf> {
    let path = match (&options.destination.output, stored) {
        (Some(path), _) => protected.check_reference(path).map(|()| path.clone())?,
        (None, Some(stored)) => stored.path().join(stored.conformance_name()?),
        (None, None) => unreachable!("--into-package needs a model"),
    };
    if !files::is_stream(&path) && path.exists() && !options.destination.force.is_on() {
        return Err(drafts::already_exists(&path));
    }
    files::check_writable(&path).map(|()| path)
}
