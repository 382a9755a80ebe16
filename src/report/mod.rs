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
