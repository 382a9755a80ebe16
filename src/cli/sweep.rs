//! `sweep`: compares the variants of a model at each precision.

use std::cmp::Reverse;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::arguments::{Options, Outputs, PolicyArgs, RunArgs};
use super::layers::Toggle;
use super::protected::Protected;
use super::resolve::Subjects;
use crate::diagnose::Bench;
use crate::gate::{Sources, Subject};
use crate::model::{Located, StoredModel};
use crate::report::ReportFiles;
use crate::report::terminal::Screen;
use crate::settings::{Device, Precision};
use crate::util::{Failure, Outcome, Result, files, notice_left_out, warn};
use crate::verdict::{Policy, Reference};
use crate::{model, report};

#[derive(Args)]
pub struct Sweep {
    /// The variants of one model to compare: model files, model folders, or a folder of them
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// A recorded run or conformance file [default: the largest model's conformance file, or its float32 answers]
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write the results as a Markdown table
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write the results as an HTML page with a plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Leave the text of the requests out of every output
    #[arg(long, action = clap::ArgAction::SetTrue)]
    redact: Toggle,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

impl Sweep {
    pub fn run(&self) -> Result<Outcome> {
        self.run.validate()?;
        self.policy.warn_of_unused();
        let found = model::variants(&self.models);
        notice_left_out(&found.left_out, "since no model was found there");
        let open = |Located { path, name }| Ok((name, StoredModel::open(&path, &self.run.files.options())?));
        let variants: Vec<(String, StoredModel)> = found.packages.into_iter().map(open).collect::<Result<_>>()?;
        let outputs = self.outputs(&variants)?;

        let subjects = Subjects::of(variants.iter().map(|(_, stored)| Some(stored)), self.reference.as_ref());
        let target = self.run.target(Precision::Fast, &subjects)?;
        if self.run.target.label.is_some() {
            warn("--label has no effect, since sweep saves no run");
        }
        let options = target.local().filter(|options| options.device != Device::CudaAll).ok_or_else(|| {
            Failure::usage("sweep only runs locally, on one device", "leave out --url, --command and cuda:all")
        })?;
        let precisions =
            self.run.target.local.precision.as_ref().map_or(Precision::value_variants(), std::slice::from_ref);
        let (reference, policy) = &self.reference(&variants, &self.policy.policy())?;
        let mut sweep = Bench { target: &target, options, precisions, reference, policy }.sweep(&variants)?;
        for problem in sweep.variants.iter_mut().flat_map(|variant| &mut variant.problem) {
            problem.detail.take_if(|_| self.redact.is_on());
        }

        self.report.iter().try_for_each(|path| files::write_json(path, &sweep))?;
        self.markdown.iter().try_for_each(|path| files::write_text(path, &report::sweep::as_markdown(&sweep)))?;
        self.html.iter().try_for_each(|path| files::write_text(path, &report::sweep::as_html(&sweep)))?;
        Screen::show(outputs.takes_stdout(), |screen| screen.sweep(&sweep))?;
        Ok(sweep.outcome())
    }

    /// Checks before the run that the outputs can be written, and do not overwrite an input.
    fn outputs(&self, variants: &[(String, StoredModel)]) -> Result<Outputs> {
        let (report, markdown, html) = (self.report.clone(), self.markdown.clone(), self.html.clone());
        let outputs = Outputs { report, markdown, html, redact: self.redact, ..Outputs::default() };
        outputs.honour_redact();
        let paths = variants.iter().map(|(_, stored)| stored.path().to_owned()).chain(self.reference.clone());
        let given = Options { run: self.run.clone(), policy: self.policy.clone(), ..Options::default() };
        outputs.check(&[], ReportFiles::Diff, &Protected::of_gates(None).and(&given).and_paths(paths))?;
        outputs.paths().try_for_each(|path| files::check_writable(path))?;
        Ok(outputs)
    }

    fn reference(&self, variants: &[(String, StoredModel)], policy: &Policy) -> Result<(Reference, Policy)> {
        let size =
            |stored: &StoredModel| stored.files().iter().flat_map(std::fs::metadata).map(|it| it.len()).sum::<u64>();
        let (name, largest) = variants.iter().min_by_key(|(_, it)| Reverse(size(it))).expect("a model was named");
        let records = self.reference.is_none() && (self.run.traffic().is_some() || largest.conformance()?.is_none());
        let sources = self.run.sources(name.clone(), Some(largest.path().to_owned()), self.reference.clone());
        let sources = Sources { float32: records.then(|| self.run.float32_on_cpu()).or(sources.float32), ..sources };
        let Subject { mut reference, policy, .. } = sources.open(policy, None)?;
        if records {
            (reference.origin.name, reference.origin.of_own_files) = (format!("{name} at float32"), false);
        }
        Ok((reference, policy))
    }
}
