//! `record`. It writes nothing unless the whole run is sound, so an old reference is never lost to a failure.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args};

use super::arguments::{PackageArgs, TargetArgs, TrafficArgs};
use super::gates::ConfigArgs;
use crate::case::Case;
use crate::failure::{Failure, Outcome, Result};
use crate::gate::{Recorder, Recording};
use crate::model::Package;
use crate::report::terminal::Screen;
use crate::run::RunContext;
use crate::settings::{Device, Precision};
use crate::task::Task;
use crate::text::{notice, some_of};
use crate::verdict::{Policy, Threshold, mostly_refusals, weakness};
use crate::{files, model, traffic};

#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true))]
pub struct Record {
    /// A model's folder, an .onnx or .gguf file, or a package's manifest
    #[arg(value_name = "MODEL", required_unless_present_any = ["url", "command"])]
    package: Option<PathBuf>,
    /// The run to write; - is stdout
    #[arg(long, short, value_name = "FILE", group = "destination")]
    output: Option<PathBuf>,
    /// Write the package's conformance file. Only from a --command that states its provenance
    #[arg(long, group = "destination", requires_all = ["command", "package"], conflicts_with = "redact")]
    into_package: bool,
    /// Replace a reference that is already there
    #[arg(long)]
    force: bool,
    /// Keep a server's refusals as expected ones. It may refuse a request for its dialect alone
    #[arg(long)]
    allow_refusals: bool,
    /// Leave the requests' text out. Checking against such a run needs --requests
    #[arg(long)]
    redact: bool,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    keep: KeepArgs,
    /// A probability that you act on: --keep keeps the cases nearest to it (repeatable)
    #[arg(long, value_name = "[QUESTION=]P")]
    threshold: Vec<Threshold>,
    #[command(flatten)]
    _config: ConfigArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    files: PackageArgs,
}

#[derive(Args)]
pub struct KeepArgs {
    /// Keep only the N cases that tell most: the closest calls, and a spread of lengths, labels and alphabets
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    keep: Option<usize>,
}

impl Record {
    pub fn run(&self) -> Result<Outcome> {
        self.record().map_err(|failure| Failure { detail: failure.detail.filter(|_| !self.redact), ..failure })
    }

    fn record(&self) -> Result<Outcome> {
        if self.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("a reference is one run", "name one card, as --device cuda:N"));
        }
        let package = self.package.as_ref().map(|path| Package::open(path, &self.files.options())).transpose()?;
        let target =
            self.target.target(Precision::Float32, package.as_ref().map(Package::engine).as_slice(), &self.files)?;
        let task = package.as_ref().map(Package::task).or(self.files.task).unwrap_or_default();
        let mut cases = self.cases(package.as_ref(), task)?;
        if self.into_package && task.is_decision() {
            let malformed: Vec<String> =
                cases.extract_if(.., |case| !case.request.is_well_formed()).map(|case| case.id).collect();
            if !malformed.is_empty() {
                notice(format_args!(
                    "leaving out malformed requests, on which `noulxp check` would stop: {}",
                    some_of(malformed, 5)
                ));
            }
        }
        let destination = self.destination(package.as_ref())?;
        let model = package.as_ref().filter(|_| target.uses_model(task)).map(|it| it.model(None)).transpose()?;
        let keep = self.keep.keep.map(|most| (most, Policy::with_thresholds(&self.threshold)));
        let Self { allow_refusals, redact, .. } = *self;
        let recorder =
            Recorder { allow_refusals, keep, redact, will_save: true, ..Recorder::new(&target, model.as_ref()) };
        let run = recorder.ask(
            package.as_ref(),
            &cases,
            RunContext { task, ..RunContext::now(self.target.label.as_deref()) },
        );
        for line in run.runtime.log.iter().filter(|_| !redact).flat_map(|log| log.lines()) {
            notice(format_args!("the command said: {line}"));
        }
        let Recording { refusals, reference } = recorder.make_reference(run);
        let on_stderr = self.output.as_deref().is_some_and(files::is_stdout);
        Screen::show(on_stderr, |screen| screen.table(&refusals))?;
        let run = reference?;
        if model.is_some_and(|model| model.weights.is_quantized()) && run.runtime.precision == Some(Precision::Float32)
        {
            notice(
                "note: at `fast`, a quantized model often fails against its own float32 answers; `driftgate explain` then shows the choices",
            );
        }
        let constant = weakness(&run, &Policy::default()).map(|caveat| caveat.message);
        constant
            .into_iter()
            .chain(mostly_refusals(&run))
            .for_each(|weakness| notice(format_args!("warning: {weakness}")));
        match (&self.output, &package) {
            (Some(path), _) if self.force => files::write_json(path, &run)?,
            (Some(path), _) => files::create_json(path, &run)?,
            (None, package) => package.iter().try_for_each(|package| package.store_conformance(&run))?,
        }
        Screen::show(on_stderr, |screen| screen.recording(&run, &destination))?;
        Ok(Outcome::Passed)
    }

    fn cases(&self, package: Option<&Package>, task: Task) -> Result<Vec<Case>> {
        match (self.traffic.traffic(), package) {
            (Some(traffic), _) => traffic.cases(task),
            (None, Some(package)) => package.usual_cases(),
            (None, None) => Ok(traffic::builtin_cases(task, false)),
        }
    }

    /// Finds out before the work starts that the result can be kept.
    fn destination(&self, package: Option<&Package>) -> Result<String> {
        let path = match (&self.output, package) {
            (Some(path), _) => self.own_file(path)?,
            (None, Some(package)) => package.path().join(package.conformance_name()?),
            (None, None) => unreachable!("--into-package requires a package"),
        };
        if !files::is_stream(&path) && path.exists() && !self.force {
            return Err(files::already_exists(&path));
        }
        files::check_writable(&path)?;
        Ok(path.display().to_string())
    }

    fn own_file(&self, path: &Path) -> Result<PathBuf> {
        let mut inputs = self
            .package
            .iter()
            .flat_map(|package| model::files_of(package))
            .chain(self.traffic.traffic().into_iter().flat_map(|traffic| traffic.files()))
            .chain(self.files.options().files());
        if !files::is_stream(path) && inputs.any(|input| files::same_file(&input, path)) {
            return Err(Failure::usage(
                format!("{} is an input, and would be replaced", path.display()),
                "record to a file of its own",
            ));
        }
        Ok(path.to_owned())
    }
}
