//! The result as an operator reads it: the verdict first, the next command last.

use std::io;
use std::io::Write;
use std::path::Path;

use comfy_table::{ContentArrangement, presets};
use console::Style;

use super::facts::Label;
use super::naming::Names;
use super::overview::Overview;
use super::wording::badge;
use super::{experiments, facts, metrics, overview, summary, sweep, tables};
use crate::diagnose::{Examination, Sweep};
use crate::gate::Comparison;
use crate::run::Run;
use crate::task::detect::has_no_others;
use crate::util::{Failure, Outcome, Result, Table, count, files, is_redacting, plain, plain_lines, warn};

const WORST_SHOWN: usize = 8;
const LABEL_WIDTH: usize = 11;

/// All text is sanitized by `plain` as it is added.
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

    /// Prints to stdout, unless a report is being written there. A closed pipe does not change the outcome.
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

    fn labelled(&mut self, label: Label, text: &str) {
        let style = match label {
            Label::Error | Label::Failed => Style::new().red().bold(),
            Label::Warning | Label::Note | Label::Caveat => Style::new().yellow(),
            Label::Next | Label::Cause | Label::Fix => Style::new().bold(),
            _ => Style::new().dim(),
        };
        let text = text.replace('\n', &format!("\n  {:LABEL_WIDTH$} ", ""));
        self.text += &format!("  {} {text}\n", self.paint(style, &format!("{:LABEL_WIDTH$}", label.to_string())));
    }

    fn facts(&mut self, facts: impl IntoIterator<Item = (Label, String)>) {
        facts.into_iter().for_each(|(label, text)| self.labelled(label, &plain(&text)));
    }

    pub fn failure(&mut self, failure: &Failure, host: Option<&str>) {
        let place = host.map_or(String::new(), |host| format!("{host}: "));
        self.labelled(Label::Error, &plain(&format!("{place}{}", failure.message)));
        failure
            .detail
            .iter()
            .filter(|_| !is_redacting())
            .for_each(|detail| self.labelled(Label::Plain("details"), &plain_lines(detail)));
        self.labelled(Label::Next, &plain(&failure.next));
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

    pub fn comparisons(&mut self, comparisons: &[Comparison], verbose: bool) {
        let Some(overview) = Overview::of(comparisons) else {
            return comparisons.iter().for_each(|comparison| self.comparison(comparison, verbose));
        };
        self.heading(badge(overview.outcome), overview.outcome, &overview.headline);
        overview.date.iter().for_each(|date| self.line(date));
        self.table(&overview.table());
        self.gap();
        self.facts(overview.facts());
        overview::in_report_order(comparisons).into_iter().for_each(|comparison| self.comparison(comparison, verbose));
        // The top has scrolled away by now.
        self.heading(badge(overview.outcome), overview.outcome, &overview::tally(comparisons));
    }

    fn comparison(&mut self, comparison: &Comparison, verbose: bool) {
        let title = format!("{}: {}", comparison.title, comparison.headline());
        self.heading(comparison.badge(), comparison.outcome(), &title);
        summary::lines(comparison).iter().for_each(|line| self.line(line));
        self.gap();
        let in_full = verbose || comparison.outcome() != Outcome::Passed || comparison.explanation.is_some();
        let alone = comparison.hosts.len() == 1;
        if let [host] = &comparison.hosts[..]
            && host.verdict().scores.cases_passed + host.verdict().scores.failures.len() > 0
        {
            self.line(&host.summary());
            if in_full {
                tables::drift_line(host, &Names::of(comparison))
                    .iter()
                    .flat_map(|it| it.lines())
                    .for_each(|it| self.line(it));
                self.gap();
            }
        }
        self.facts(facts::of_comparison(comparison).into_iter().filter(|(label, _)| in_full || !label.is_detail()));
        // A folder may hold other weights files, so name the one that was checked.
        let weights = comparison.hosts.iter().filter_map(|host| host.run().package.inferred.get("weights"));
        let weights = weights.map(|it| (Label::Plain("weights"), format!("{} ({})", it.value, it.from)));
        self.facts(weights.filter(|_| alone && !in_full));
        for (_, warning) in facts::warnings(comparison) {
            warn(format_args!("{}: {warning}", comparison.title));
        }
        self.facts(facts::notes(comparison));
        let shown = [
            tables::inferred(comparison).filter(|_| in_full),
            (!alone).then(|| tables::hosts(comparison)),
            Some(super::ratios::table(comparison)),
            (!alone).then(|| tables::pairs(comparison)),
            (!alone || comparison.arguments.is_empty()).then(|| tables::differences(comparison)),
            in_full.then(|| super::elements::table(comparison)),
            Some(tables::worst(comparison, WORST_SHOWN)),
            (in_full || comparison.renewal.is_some()).then(|| metrics::changes(comparison, WORST_SHOWN)),
        ];
        shown.iter().flatten().chain(&experiments::tables(comparison)).for_each(|table| self.table(table));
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
        self.facts(findings);
        experiments::serve_with(comparison)
            .iter()
            .for_each(|(label, lines)| self.labelled(*label, &plain_lines(lines)));
        self.facts(next.map(|step| (Label::Next, step)));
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
        let questions =
            count(run.answers().filter(|it| it.is_asked() && !has_no_others(it, it)).count(), run.words().unit);
        self.heading(
            "RECORDED",
            Outcome::Passed,
            &format!("{}, {questions}, in {destination}", count(run.results.len(), "case")),
        );
        let of_recording =
            |(label, text)| (if label == Label::ServeWith { Label::Plain("settings") } else { label }, text);
        let kept = |all| {
            (
                Label::Plain("kept"),
                format!("from {all} requests: the closest calls, and a spread of lengths, labels and scripts"),
            )
        };
        self.facts(run.kept_from.map(kept).into_iter().chain(facts::of_run(run).into_iter().map(of_recording)));
        for (label, lines) in facts::of_servers(run).into_iter().filter(|_| run.runtime.api.is_none()) {
            self.labelled(label, &plain_lines(&lines));
        }
        self.facts(run.caveats.iter().map(|caveat| (Label::Caveat, caveat.to_string())));
        self.table(&run.package.table_of_inferred());
    }

    pub fn done(&mut self, word: &str, what: &str, next: &str) {
        self.text.push('\n');
        self.heading(word, Outcome::Passed, what);
        self.labelled(Label::Next, &plain(next));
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
        for (name, text) in &examination.facts {
            self.text += &format!("  {} {}\n", self.paint(Style::new().dim(), &format!("{name:width$}")), plain(text));
        }
        for table in &examination.tables {
            if table.rows.is_empty() { self.line(&table.title) } else { self.table(table) }
        }
        self.gap();
        self.facts(examination.warnings.iter().map(|warning| (Label::Warning, warning.clone())));
        examination.problems.iter().for_each(|problem| self.failure(problem, None));
    }
}
