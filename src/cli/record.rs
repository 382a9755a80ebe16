//! `record`. It writes nothing unless the whole run is valid, so a failure never destroys an old reference.

use std::path::PathBuf;

use clap::Args;

use super::arguments::{DestinationArgs, KeepArgs, Options, Outputs, PolicyArgs, RefusalArgs, RunArgs};
use super::gates::{ConfigArgs, Merged, Purpose};
use super::layers::Toggle;
use crate::gate::{Recorder, Recording};
use crate::model::StoredModel;
use crate::report::terminal::Screen;
use crate::run::RunContext;
use crate::settings::Precision;
use crate::util::{Failure, Outcome, Result, files, notice, some_of};
use crate::verdict::{Policy, Threshold, mostly_refusals, weakness};
use crate::{input, model};

#[derive(Args)]
pub struct Record {
    /// The model: a Hugging Face folder, an .onnx or .gguf file, or a decision package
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
        for Merged { options, .. } in config.merge(typed, Purpose::Record)? {
            let keeps_detail = !options.outputs.redact.is_on();
            record(&options)
                .map_err(|failure| Failure { detail: failure.detail.filter(|_| keeps_detail), ..failure })?;
        }
        Ok(Outcome::Passed)
    }
}

pub fn record(options: &Options) -> Result<()> {
    let (arguments, DestinationArgs { output, into_package, force }) = (&options.run, &options.destination);
    let stored = options.model.as_ref().map(|path| StoredModel::open(path, &arguments.files.options())).transpose()?;
    let target = arguments.recording_target(stored.as_ref().map(StoredModel::engine))?;
    let task = stored.as_ref().map(StoredModel::task).or(arguments.files.task).unwrap_or_default();
    let mut cases = match (arguments.traffic(), &stored) {
        (Some(traffic), _) => traffic.cases(task)?,
        (None, Some(stored)) => stored.usual_cases()?,
        (None, None) => input::builtin_cases(task, false),
    };
    let destination = destination(options, stored.as_ref())?;
    let malformed = cases.extract_if(.., |case| into_package.is_on() && !case.request.is_well_formed());
    let ids = Vec::from_iter(malformed.map(|case| case.id));
    if !ids.is_empty() {
        notice(format!("leaving out malformed requests that would stop `noulxp check`: {}", some_of(ids, 5)));
    }
    let model = stored.as_ref().filter(|_| target.uses_model(task)).map(|it| it.model(None)).transpose()?;
    let thresholds = options.policy.threshold.as_deref().unwrap_or_default();
    let recorder = Recorder {
        allow_refusals: options.refusals.allow_refusals.is_on(),
        keep: options.keep.keep.map(|most| (most.0, Policy::with_thresholds(thresholds))),
        redact: options.outputs.redact.is_on(),
        will_save: true,
        ..Recorder::new(&target, model.as_ref())
    };
    let run = recorder.run(stored.as_ref(), &cases, RunContext { task, ..arguments.context() });
    for line in run.runtime.log.iter().filter(|_| !recorder.redact).flat_map(|log| log.lines()) {
        notice(format_args!("the command's stderr: {line}"));
    }
    let Recording { refusals, reference } = recorder.make_reference(run);
    let on_stderr = output.as_deref().is_some_and(files::is_stdout);
    Screen::show(on_stderr, |screen| screen.table(&refusals))?;
    let run = reference?;
    if model.is_some_and(|model| model.weights.is_quantized()) && run.runtime.precision == Some(Precision::Float32) {
        notice(
            "note: at --precision fast, a quantized model often fails against its own float32 answers; \
             if it does, `driftgate explain` shows your options",
        );
    }
    for weakness in weakness(&run, &Policy::default()).map(|it| it.message).into_iter().chain(mostly_refusals(&run)) {
        notice(format_args!("warning: {weakness}"));
    }
    match (output, &stored) {
        (Some(path), _) if force.is_on() => files::write_json(path, &run)?,
        (Some(path), _) => files::create_json(path, &run)?,
        (None, stored) => stored.iter().try_for_each(|stored| stored.store_conformance(&run))?,
    }
    Screen::show(on_stderr, |screen| screen.recording(&run, &destination.display().to_string()))
}

/// Returns the output path, after checking that it can be written, so that a bad path fails before the run.
fn destination(options: &Options, stored: Option<&StoredModel>) -> Result<PathBuf> {
    let path = match (&options.destination.output, stored) {
        (Some(path), _) => path.clone(),
        (None, Some(stored)) => stored.path().join(stored.conformance_name()?),
        (None, None) => unreachable!("--into-package needs a model"),
    };
    let traffic = options.run.traffic().into_iter().flat_map(|traffic| traffic.files());
    let model_files = options.model.iter().flat_map(|it| model::files_of(it));
    let mut inputs = model_files.chain(traffic).chain(options.run.files.options().files());
    let is_file = !files::is_stream(&path);
    if is_file && options.destination.output.is_some() && inputs.any(|input| files::same_file(&input, &path)) {
        let message = format!("{} is an input, and would be overwritten", path.display());
        return Err(Failure::usage(message, "choose a different output file"));
    }
    if is_file && path.exists() && !options.destination.force.is_on() {
        return Err(files::already_exists(&path));
    }
    files::check_writable(&path).map(|()| path)
}
