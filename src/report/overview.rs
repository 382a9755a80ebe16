//! The top of a report of several gates or models: the verdict, the date, what failed, and a grid of gates by hosts.

use indexmap::{IndexMap, IndexSet};
use jiff::Timestamp;

use super::facts::{Facts, Label};
use super::{summary, wording};
use crate::gate::Comparison;
use crate::util::{Outcome, ProblemKind, Table, count, plain, some_of};
use crate::verdict::JudgedRun;

const MOST_FAILURES: usize = 5;
/// For the terminal and Markdown.
const MOST_ROWS: usize = 40;

pub struct Overview {
    pub outcome: Outcome,
    pub headline: String,
    pub date: Option<String>,
    pub failures: Vec<Trouble>,
    pub more_failures: usize,
    /// The first is the heading of the rows' names.
    pub columns: Vec<String>,
    /// Those with a failure come first.
    pub rows: Vec<(String, Vec<Option<Cell>>)>,
}

pub struct Trouble {
    pub place: String,
    pub what: String,
    pub next: String,
    pub anchor: String,
}

#[derive(Clone)]
pub struct Cell {
    pub outcome: Outcome,
    pub text: &'static str,
    pub anchor: String,
}

/// The id of a run's details on the page.
pub fn anchor(section: usize, host: usize) -> String {
    format!("run-{}-{}", section + 1, host + 1)
}

/// Failures first, so that the top of a report never shows a pass for a gate that failed.
pub fn in_report_order(comparisons: &[Comparison]) -> Vec<&Comparison> {
    let mut ordered = Vec::from_iter(comparisons);
    ordered.sort_by_key(|comparison| comparison.outcome() == Outcome::Passed);
    ordered
}

/// When the runs were made, to the minute.
pub fn date<'a>(hosts: impl Iterator<Item = &'a JudgedRun>) -> Option<String> {
    let times = Vec::from_iter(hosts.filter_map(|host| host.run().checked_at.parse::<Timestamp>().ok()));
    let [first, last] = [times.iter().min()?, times.iter().max()?].map(|it| it.strftime("%F %R").to_string());
    Some(if first == last { format!("Checked on {last} UTC") } else { format!("Checked from {first} to {last} UTC") })
}

/// `1 of 3 gates passed; failed: embed, rerank`.
pub fn tally(comparisons: &[Comparison]) -> String {
    let names = |test: fn(&&Comparison) -> bool| {
        IndexSet::<&str>::from_iter(comparisons.iter().filter(test).map(Comparison::name))
    };
    let (all, failed) = (names(|_| true), names(|it| it.outcome() != Outcome::Passed));
    let which = if failed.is_empty() { String::new() } else { format!("; failed: {}", some_of(&failed, 10)) };
    format!("{} of {} passed{which}", all.len() - failed.len(), count(all.len(), noun(comparisons)))
}

fn noun(comparisons: &[Comparison]) -> &'static str {
    let is_a_gate = |it: &Comparison| it.gate.is_some() || it.hosts.iter().any(|host| host.run().gate.is_some());
    if comparisons.iter().any(is_a_gate) { "gate" } else { "model" }
}

fn cell_text(host: &JudgedRun) -> &'static str {
    let verdict = host.verdict();
    match verdict.outcome {
        Outcome::Passed if verdict.caveats.is_empty() => "PASS",
        Outcome::Passed => "PASS, with caveats",
        _ if verdict.problems.iter().any(|it| it.kind == ProblemKind::MissingRun) => "FAIL: no run",
        Outcome::Differs => "FAIL: answers differ",
        Outcome::CouldNotRun => "FAIL: could not run",
        Outcome::NotAsAsked => "FAIL: not run as asked",
        Outcome::Invalid => "FAIL: invalid input",
        Outcome::Usage => "FAIL: wrong usage",
    }
}

/// Hosts that failed a gate in the same way share an entry.
fn troubles(ordered: &[&Comparison]) -> Vec<Trouble> {
    let mut found: IndexMap<_, (String, Vec<&str>)> = IndexMap::new();
    for (section, comparison) in ordered.iter().enumerate() {
        for (place, host) in comparison.hosts.iter().enumerate().filter(|(_, host)| !host.verdict().passed) {
            let (what, next) = match host.verdict().problems.iter().max_by_key(|problem| problem.outcome) {
                Some(problem) => (problem.message.clone(), problem.next.clone()),
                None => (summary::happened(host), comparison.next_step_on(host).unwrap_or_default()),
            };
            let entry = found.entry((comparison.name(), what, next)).or_insert((anchor(section, place), Vec::new()));
            entry.1.push(&host.run().label);
        }
    }
    let trouble = |((gate, what, next), (anchor, hosts)): ((&str, String, String), (String, Vec<&str>))| Trouble {
        place: plain(&format!("{gate} on {}", some_of(hosts, 4))),
        what: plain(&what),
        next: plain(&next),
        anchor,
    };
    found.into_iter().map(trouble).collect()
}

impl Overview {
    /// `None` for a single gate or model, whose own section opens with all of this.
    pub fn of(comparisons: &[Comparison]) -> Option<Self> {
        if comparisons.len() < 2 || comparisons[0].renewal.is_some() {
            return None;
        }
        let (ordered, runs) = (in_report_order(comparisons), || comparisons.iter().flat_map(|it| &it.hosts));
        let mut cells: IndexMap<[&str; 2], Cell> = IndexMap::new();
        for (section, comparison) in ordered.iter().enumerate() {
            for (place, host) in comparison.hosts.iter().enumerate() {
                let cell =
                    Cell { outcome: host.verdict().outcome, text: cell_text(host), anchor: anchor(section, place) };
                let key = [comparison.name(), &host.run().label];
                if cells.get(&key).is_none_or(|other| other.outcome < cell.outcome) {
                    cells.insert(key, cell);
                }
            }
        }
        let gates = IndexSet::<&str>::from_iter(comparisons.iter().map(Comparison::name));
        let hosts = IndexSet::<&str>::from_iter(runs().map(|host| host.run().label.as_str()));
        let (outcome, noun) = (wording::outcome(comparisons), noun(comparisons));
        let scope = format!("{} on {}", count(gates.len(), noun), count(hosts.len(), "host"));
        let headline = match runs().filter(|host| !host.verdict().passed).count() {
            0 if runs().any(|host| !host.verdict().caveats.is_empty()) => format!("{scope}: passed with caveats"),
            0 => format!("{scope}: every run passed"),
            failed => {
                format!("{scope}: {failed} of {} failed (exit {})", count(runs().count(), "run"), outcome.exit_code())
            }
        };
        // The longer side runs down the page.
        let is_by_host = hosts.len() > gates.len();
        let (heading, names, columns) = if is_by_host { ("host", hosts, gates) } else { (noun, gates, hosts) };
        let row = |name: &str| {
            let cell = |&column| cells.get(&if is_by_host { [column, name] } else { [name, column] }).cloned();
            (plain(name), Vec::from_iter(columns.iter().map(cell)))
        };
        let mut rows = Vec::from_iter(names.into_iter().map(row));
        rows.sort_by_key(|(_, cells)| cells.iter().flatten().all(Cell::passed));
        let mut failures = troubles(&ordered);
        let more_failures = failures.split_off(failures.len().min(MOST_FAILURES)).len();
        let columns = [heading].into_iter().chain(columns.iter().copied()).map(plain).collect();
        Some(Self { outcome, headline, date: date(runs()), failures, more_failures, columns, rows })
    }

    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Passed
    }

    pub fn table(&self) -> Table {
        let text = |cell: &Option<Cell>| cell.as_ref().map_or("-", |cell| cell.text).to_owned();
        let rows =
            self.rows.iter().map(|(name, cells)| [name.clone()].into_iter().chain(cells.iter().map(text)).collect());
        let which = if self.rows.len() > MOST_ROWS {
            format!(", the first {MOST_ROWS} of {}", self.rows.len())
        } else {
            String::new()
        };
        Table::new(
            format!("Results{which}"),
            &Vec::from_iter(self.columns.iter().map(String::as_str)),
            rows.take(MOST_ROWS),
        )
    }

    pub fn facts(&self) -> Facts {
        let lines =
            |it: &Trouble| [(Label::Failed, format!("{}: {}", it.place, it.what)), (Label::Next, it.next.clone())];
        let more = (self.more_failures > 0).then(|| (Label::Failed, format!("and {} more, below", self.more_failures)));
        self.failures.iter().flat_map(lines).chain(more).collect()
    }
}

impl Cell {
    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Passed
    }
}
