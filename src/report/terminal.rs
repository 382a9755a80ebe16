//! The result as an operator reads it: the verdict first, the next command last.

use std::io;
use std::io::Write;
use std::path::Path;

use comfy_table::{ContentArrangement, presets};
use console::Style;

use super::naming::Names;
use super::wording::badge;
use super::{experiments, plain_words, readings, sweep, tables};
use crate::diagnose::{Examination, Sweep};
use crate::gate::Comparison;
use crate::run::Run;
use crate::util::{Failure, Outcome, Result, Table, count, files, notice, plain, plain_lines, some_of};

const WORST_SHOWN: usize = 8;
const LABEL_WIDTH: usize = 11;

/// Every piece of text passes through `plain` on its way in.
pub struct Screen {
    text: String,
    colour: bool,
    width: Option<u16>,
}

impl Screen {
    fn new(on_stderr: bool) -> Self {
        let (colour, terminal) = if on_stderr {
            (console::colors_enabled_stderr(), console::Term::stderr())
        } else {
            (console::colors_enabled(), console::Term::stdout())
        };
        Self {
            text: String::new(),
            colour,
            width: terminal.size_checked().filter(|_| terminal.is_term()).map(|(_, columns)| columns),
        }
    }

    /// On stdout, unless a report is going there. A reader that has left changes no outcome.
    pub fn show(on_stderr: bool, draw: impl FnOnce(&mut Self)) -> Result<()> {
        let mut screen = Self::new(on_stderr);
        draw(&mut screen);
        let text = screen.text;
        match if on_stderr { io::stderr().write_all(text.as_bytes()) } else { io::stdout().write_all(text.as_bytes()) }
        {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(files::unwritable(Path::new("the result"), &error))
            }
            _ => Ok(()),
        }
    }

    fn paint(&self, style: Style, text: &str) -> String {
        style.force_styling(self.colour).apply_to(text).to_string()
    }

    fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    fn heading(&mut self, word: &str, outcome: Outcome, text: &str) {
        let style = if outcome == Outcome::Passed { Style::new().green() } else { Style::new().red() };
        self.gap();
        self.text +=
            &format!("{}  {}\n", self.paint(style.bold(), word), self.paint(Style::new().bold(), &plain(text)));
    }

    fn line(&mut self, text: &str) {
        self.text += &format!("  {}\n", plain(text));
    }

    fn labelled(&mut self, label: &str, text: &str, width: usize) {
        let style = match label {
            "error" => Style::new().red().bold(),
            "warning" | "note" | "narrowed" => Style::new().yellow(),
            "next" | "cause" | "cure" | "first node" => Style::new().bold(),
            _ => Style::new().dim(),
        };
        let text = text.replace('\n', &format!("\n  {:width$} ", ""));
        self.text += &format!("  {} {text}\n", self.paint(style, &format!("{label:width$}")));
    }

    fn facts(&mut self, facts: Vec<(&str, String)>) {
        facts.iter().for_each(|(label, text)| self.labelled(label, &plain(text), LABEL_WIDTH));
    }

    pub fn failure(&mut self, failure: &Failure, host: Option<&str>) {
        let place = host.map_or(String::new(), |host| format!("{host}: "));
        self.labelled("error", &plain(&format!("{place}{}", failure.message)), LABEL_WIDTH);
        failure.detail.iter().for_each(|detail| self.labelled("it said", &plain_lines(detail), LABEL_WIDTH));
        self.labelled("next", &plain(&failure.next), LABEL_WIDTH);
    }

    pub fn table(&mut self, table: &Table) {
        if table.rows.is_empty() {
            return;
        }
        let mut grid = comfy_table::Table::new();
        grid.load_style(presets::NOTHING).set_header(table.header.iter().map(|cell| plain(cell)));
        grid.add_rows(table.rows.iter().map(|row| row.iter().map(|cell| plain(cell)).collect::<Vec<_>>()));
        if let Some(width) = self.width {
            grid.set_content_arrangement(ContentArrangement::Dynamic).set_width(width.saturating_sub(2));
        }
        self.gap();
        self.text += &format!("  {}\n", self.paint(Style::new().bold(), &plain(&table.title)));
        for (index, line) in grid.lines().enumerate() {
            self.text += &format!(
                " {}\n",
                self.paint(if index == 0 { Style::new().dim() } else { Style::new() }, line.trim_end())
            );
        }
    }

    pub fn comparisons(&mut self, comparisons: &[Comparison]) {
        comparisons.iter().for_each(|comparison| self.comparison(comparison));
        if comparisons.len() > 1 && comparisons[0].renewal.is_none() {
            let outcome = super::wording::outcome(comparisons);
            let failed: Vec<&String> =
                comparisons.iter().filter(|each| each.outcome() != Outcome::Passed).map(|each| &each.title).collect();
            let names = if failed.is_empty() { String::new() } else { format!("; failed: {}", some_of(&failed, 10)) };
            let has_gates = comparisons.iter().flat_map(|each| &each.hosts).any(|host| host.run().gate.is_some());
            let noun = if has_gates { "gate" } else { "package" };
            let (passed, all) = (comparisons.len() - failed.len(), count(comparisons.len(), noun));
            self.heading(badge(outcome), outcome, &format!("{passed} of {all} passed{names}"));
        }
    }

    fn comparison(&mut self, comparison: &Comparison) {
        self.heading(
            comparison.badge(),
            comparison.outcome(),
            &format!("{}: {}", comparison.title, comparison.headline()),
        );
        plain_words::lines(comparison).iter().for_each(|line| self.line(line));
        self.gap();
        let alone = comparison.hosts.len() == 1;
        if let ([host], true) = (
            &comparison.hosts[..],
            comparison
                .hosts
                .iter()
                .any(|host| host.verdict().scores.cases_passed + host.verdict().scores.failures.len() > 0),
        ) {
            self.line(&host.verdict().scores.summary());
            tables::drift_line(host, &Names::of(comparison))
                .iter()
                .flat_map(|lines| lines.lines())
                .for_each(|line| self.line(line));
            self.gap();
        }
        self.facts(tables::facts(comparison));
        for (_, warning) in tables::warnings(comparison) {
            notice(format_args!("warning: {}: {warning}", comparison.title));
        }
        self.facts(tables::notes(comparison));
        tables::inferred(comparison).iter().for_each(|table| self.table(table));
        if !alone {
            self.table(&tables::hosts(comparison));
            self.table(&tables::pairs(comparison));
        }
        if !alone || comparison.arguments.is_empty() {
            self.table(&tables::differences(comparison));
        }
        self.table(&tables::worst(comparison, WORST_SHOWN));
        self.table(&readings::changes(comparison, WORST_SHOWN));
        experiments::tables(comparison).iter().for_each(|table| self.table(table));
        for host in &comparison.hosts {
            for problem in &host.verdict().problems {
                self.gap();
                self.failure(problem, (!alone).then_some(&host.run().label));
            }
        }
        let (findings, next) = (experiments::findings(comparison), comparison.next_step());
        if !findings.is_empty() || next.is_some() {
            self.gap();
        }
        for (label, text) in findings {
            self.labelled(label, &plain(&text), LABEL_WIDTH);
        }
        for (label, lines) in experiments::serve_with(comparison) {
            self.labelled(label, &plain_lines(&lines), LABEL_WIDTH);
        }
        if let Some(step) = next {
            self.labelled("next", &plain(&step), LABEL_WIDTH);
        }
    }

    pub fn sweep(&mut self, result: &Sweep) {
        let passes = result.variants.iter().any(|variant| variant.passed);
        self.heading("SWEEP", if passes { Outcome::Passed } else { Outcome::Differs }, &sweep::headline(result));
        self.facts(sweep::facts(result));
        self.table(&sweep::table(result));
        self.gap();
        sweep::text_plot(result).iter().for_each(|line| self.line(line));
    }

    pub fn recording(&mut self, run: &Run, destination: &str) {
        let questions = count(run.results.iter().map(|result| result.answers.len()).sum(), "question");
        self.heading(
            "RECORDED",
            Outcome::Passed,
            &format!("{}, {questions}, in {destination}", count(run.results.len(), "case")),
        );
        let kept = |all| {
            ("kept", format!("of {all} requests: the closest calls, and a spread of lengths, labels and alphabets"))
        };
        self.facts(run.kept_from.map(kept).into_iter().chain(tables::run_facts(run)).collect());
        self.facts(run.caveats.iter().map(|caveat| ("narrowed", caveat.to_string())).collect());
        self.table(&run.package.table_of_inferred());
    }

    pub fn done(&mut self, word: &str, what: &str, next: &str) {
        self.text.push('\n');
        self.heading(word, Outcome::Passed, what);
        self.labelled("next", &plain(next), LABEL_WIDTH);
    }

    pub fn examination(&mut self, examination: &Examination) {
        let outcome = examination.outcome();
        let word = if outcome == Outcome::Passed { "OK" } else { "FAIL" };
        let why = if outcome == Outcome::Passed {
            String::new()
        } else {
            format!(": {} (exit {})", outcome.describe(), outcome.exit_code())
        };
        self.heading(word, outcome, &format!("{}{why}", examination.subject));
        let width = examination.facts.keys().map(String::len).fold(LABEL_WIDTH, usize::max);
        examination.facts.iter().for_each(|(label, text)| self.labelled(label, &plain(text), width));
        for table in &examination.tables {
            if table.rows.is_empty() { self.line(&table.title) } else { self.table(table) }
        }
        self.gap();
        self.facts(examination.warnings.iter().map(|warning| ("warning", warning.clone())).collect());
        examination.problems.iter().for_each(|problem| self.failure(problem, None));
    }
}
