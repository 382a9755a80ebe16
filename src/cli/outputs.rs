//! Writes the reports, without overwriting an input or leaving a stale pass behind.

use std::fs;
use std::path::{Path, PathBuf};

use super::arguments::Outputs;
use super::protected::{Protected, would_overwrite};
use crate::gate::Comparison;
use crate::report;
use crate::report::terminal::Screen;
use crate::report::{Format, ReportFiles, json};
use crate::util::{Failure, Outcome, Result, files, start_redacting};

impl Outputs {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.report, &self.junit, &self.markdown, &self.html].into_iter().flatten()
    }

    /// The path of each JSON report, with the indices of its comparison and its host.
    fn report_files(&self, comparisons: &[Comparison], kind: ReportFiles) -> Vec<(PathBuf, usize, usize)> {
        let Some(report) = &self.report else { return Vec::new() };
        if matches!(kind, ReportFiles::OneRun | ReportFiles::Diff) {
            return vec![(report.clone(), 0, 0)];
        }
        let mut paths = Vec::new();
        for (index, Comparison { title, hosts, .. }) in comparisons.iter().enumerate() {
            for gpu in 0..hosts.len() {
                let suffix = if kind == ReportFiles::ByGpu { format!(".cuda{gpu}") } else { String::new() };
                paths.push((report.join(format!("{title}{suffix}.json")), index, gpu));
            }
        }
        paths
    }

    /// Fails if an output would overwrite an input or another output.
    pub fn check(&self, pending: &[Comparison], kind: ReportFiles, protected: &Protected) -> Result<()> {
        let needs_folder = matches!(kind, ReportFiles::ByModel | ReportFiles::ByGpu);
        if needs_folder && self.report.as_deref().is_some_and(files::is_stdout) {
            let message = "with several models or GPUs, --report must be a folder";
            return Err(Failure::usage(message, "give a folder instead of -"));
        }
        let reports = self.report_files(pending, kind).into_iter().map(|(path, ..)| path);
        let outputs: Vec<PathBuf> =
            reports.chain([&self.junit, &self.markdown, &self.html].into_iter().flatten().cloned()).collect();
        for (index, output) in outputs.iter().enumerate() {
            protected.check_report(output)?;
            if outputs[..index].iter().any(|other| files::same_file(output, other)) && output != Path::new("/dev/null")
            {
                return Err(would_overwrite(output, "another output", "write each report to a separate file"));
            }
        }
        Ok(())
    }

    /// Writes placeholder reports that say the run did not finish, so that a killed process leaves no old pass behind.
    pub fn reserve(&self, pending: &[Comparison], kind: ReportFiles) -> Result<()> {
        if let (ReportFiles::ByGpu, Some(folder)) = (kind, &self.report) {
            // A GPU that has disappeared must not keep its old passing report.
            for comparison in pending {
                let later_gpus = (1..).map(|gpu| folder.join(format!("{}.cuda{gpu}.json", comparison.title)));
                for path in later_gpus.take_while(|path| path.exists()) {
                    files::write_json(&path, &json::check(comparison, &comparison.hosts[0]))?;
                }
            }
        }
        self.write_where(pending, kind, |path| path.is_dir() || !files::is_stream(path))
    }

    /// Tries to write every `wanted` file, and returns the first failure.
    fn write_where(&self, comparisons: &[Comparison], kind: ReportFiles, wanted: fn(&Path) -> bool) -> Result<()> {
        let texts = [(&self.junit, Format::Junit), (&self.markdown, Format::Markdown), (&self.html, Format::Html)];
        let mut results = Vec::new();
        for (path, format) in texts {
            if let Some(path) = path.clone().filter(|path| wanted(path)) {
                results.push((format.write(&path, comparisons, kind), path));
            }
        }
        for (path, index, gpu) in self.report_files(comparisons, kind).into_iter().filter(|(path, ..)| wanted(path)) {
            let written = match kind {
                ReportFiles::Diff => files::write_json(&path, &json::diff(comparisons)),
                _ => files::write_json(&path, &json::check(&comparisons[index], &comparisons[index].hosts[gpu])),
            };
            results.push((written, path));
        }
        // On a full disk the old report is still there, and it may be a pass.
        for (_, path) in results.iter().filter(|(written, path)| written.is_err() && !files::is_stream(path)) {
            let _ = fs::remove_file(files::link_target(path));
        }
        results.into_iter().try_for_each(|(written, _)| written)
    }

    /// Call this before any request is read.
    pub fn honour_redact(&self) {
        if self.redact.is_on() {
            start_redacting();
        }
    }

    pub fn takes_stdout(&self) -> bool {
        self.paths().any(|path| files::is_stdout(path))
    }

    pub fn without_files(self) -> Self {
        Self { report: None, junit: None, markdown: None, html: None, ..self }
    }

    /// Writes the reports and prints the result. If a report cannot be written, the command and the other reports fail.
    pub fn deliver(&self, mut comparisons: Vec<Comparison>, kind: ReportFiles) -> Result<Outcome> {
        if self.redact.is_on() {
            comparisons = comparisons.into_iter().map(Comparison::redacted).collect();
        }
        if let Err(failure) = self.write_where(&comparisons, kind, |_| true) {
            comparisons = comparisons.into_iter().map(|comparison| comparison.with_failure(&failure)).collect();
            let _ = self.reserve(&comparisons, kind);
        }
        let shown = Screen::show(self.takes_stdout(), |screen| screen.comparisons(&comparisons, self.verbose.is_on()));
        let outcome = report::outcome(&comparisons);
        shown.map(|()| outcome).or_else(|failure| if outcome > failure.outcome { Ok(outcome) } else { Err(failure) })
    }
}
