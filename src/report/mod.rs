//! One result, written for a terminal and as JSON, JUnit, Markdown and HTML.

mod charts;
mod elements;
mod experiments;
mod facts;
mod failing;
mod html;
pub mod json;
mod junit;
mod layers;
mod markdown;
mod naming;
mod overview;

use std::path::Path;

use crate::gate::Comparison;
use crate::util::{Result, files};

mod metrics;
mod pictures;
mod ranking;
mod ratios;
mod summary;
pub mod sweep;
mod tables;
pub mod terminal;
mod wording;

pub use wording::outcome;

#[derive(Clone, Copy, PartialEq)]
pub enum ReportFiles {
    /// `--report` is one run's file.
    OneRun,
    /// `--report` is a folder, with a file for each model.
    ByModel,
    /// The same, with a file for each model and GPU.
    ByGpu,
    /// `--report` is one file of verdicts on saved runs.
    Diff,
}

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Junit,
    Markdown,
    Html,
}

impl Format {
    pub fn of_flag(flag: &str) -> Option<Self> {
        let all = [("report", Self::Json), ("junit", Self::Junit), ("markdown", Self::Markdown), ("html", Self::Html)];
        all.into_iter().find_map(|(name, format)| (name == flag).then_some(format))
    }

    /// Whether the file starts like a passing report of this or an earlier release.
    pub fn holds_a_pass(self, path: &Path) -> bool {
        let start = files::start_of(path);
        match self {
            Self::Json => start.starts_with("{\n  \"passed\": true"),
            Self::Junit => start
                .lines()
                .take(2)
                .any(|line| line.contains(r#"name="driftgate""#) && line.contains(r#"failures="0" errors="0""#)),
            Self::Markdown => start.starts_with("## PASS: "),
            Self::Html => start.contains("<title>PASS: "),
        }
    }

    /// For a check, the JSON file holds only the first run.
    pub fn write(self, path: &Path, comparisons: &[Comparison], kind: ReportFiles) -> Result<()> {
        match self {
            Self::Json if kind == ReportFiles::Diff => files::write_json(path, &json::diff(comparisons)),
            Self::Json => files::write_json(path, &json::check(&comparisons[0], &comparisons[0].hosts[0])),
            Self::Junit => files::write_text(path, &junit::render(comparisons)),
            Self::Markdown => files::write_text(path, &markdown::render(comparisons)),
            Self::Html => files::write_text(path, &html::render(comparisons)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::{Run, read_run};
    use crate::task::Values;
    use crate::verdict::{JudgedRun, Policy, Reference};

    #[test]
    fn judging_and_reporting_hold_only_the_cases_that_are_shown() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/release-1f3c0be/next-token/reference.json");
        let mut recorded = read_run(Path::new(path)).unwrap();
        let mut first = recorded.results[0].clone();
        first.answers.truncate(2);
        first.answers.spool();
        let copy = |number: usize| crate::run::CaseResult { id: number.to_string(), ..first.clone() };
        recorded.results = (0..400).map(copy).collect();
        let mut run = recorded.clone();
        for result in &mut run.results {
            result
                .answers
                .values_mut()
                .for_each(|answer| answer.values = Values::Top([(7, 1.0)].into_iter().collect()));
            result.answers.spool();
        }
        let reference = Reference::new(recorded, "reference".into(), false).unwrap();
        let hosts = Vec::from(
            [Policy::default(), Policy { quantile: 0.5, ..Policy::default() }]
                .map(|policy| JudgedRun::new(run.clone(), Some(&reference), &policy)),
        );
        let comparisons = [Comparison { reference: Some(reference), hosts, ..Comparison::default() }];
        for format in [Format::Json, Format::Junit, Format::Markdown, Format::Html] {
            format.write(tempfile::NamedTempFile::new().unwrap().path(), &comparisons, ReportFiles::Diff).unwrap();
        }
        let held = |run: &Run| run.results.iter().filter(|result| result.answers.held().is_some()).count();
        assert!(held(&comparisons[0].reference.as_ref().unwrap().run) < 200);
        for host in &comparisons[0].hosts {
            let scores = &host.verdict().scores;
            let verdicts = scores.judged.iter().chain(&scores.failures).filter(|case| case.questions.held().is_some());
            assert!(scores.failures.len() == 400 && held(host.run()) < 200 && verdicts.count() < 200);
        }
    }
}
