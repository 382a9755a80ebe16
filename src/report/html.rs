//! One self-contained page, with no script and no network use.

use askama::Template;

use super::charts::{HeatMap, Scatter, Spread};
use super::failing::FailingQuestion;
use super::layers::DepthChart;
use super::naming::Names;
use super::wording::badge;
use super::{charts, experiments, failing, layers, plain_words, readings, tables};
use crate::gate::Comparison;
use crate::run::IMPLEMENTATION;
use crate::task::Words;
use crate::util::{Outcome, Table, plain, plain_lines, scientific};
use crate::verdict::JudgedRun;

/// These keep the page small enough to open at once, however large the fleet.
const MOST_PLOTTED: usize = 12;
const MOST_DETAILED: usize = 8;
const MOST_QUESTIONS: usize = 150;
const MOST_CHANGES: usize = 50;

#[derive(Template)]
#[template(path = "page.html")]
struct Page {
    title: String,
    sections: Vec<Section>,
    implementation: &'static str,
}

pub(super) type Facts = Vec<(&'static str, String)>;

struct Section {
    passed: bool,
    badge: &'static str,
    title: String,
    headline: String,
    plain_words: Vec<String>,
    summary: Vec<String>,
    alerts: Facts,
    facts: Facts,
    next_step: Option<String>,
    hosts: Table,
    tables: Vec<Table>,
    depth_chart: Option<DepthChart>,
    scatters: Vec<Scatter>,
    spreads: Vec<Spread>,
    tolerance_position: f64,
    heat_map: Option<HeatMap>,
    questions: Vec<FailingQuestion>,
    failing_total: usize,
    /// What the task calls an option, and what a mark in the scatter plot is.
    option: &'static str,
    mark: &'static str,
    details: Vec<Detail>,
}

struct Detail {
    label: String,
    facts: Facts,
    tables: Vec<Table>,
}

pub(super) fn inert(table: Table) -> Table {
    let cells = |cells: Vec<String>| cells.iter().map(|cell| plain(cell)).collect();
    Table {
        title: plain(&table.title),
        header: cells(table.header),
        rows: table.rows.into_iter().map(cells).collect(),
        ..table
    }
}

fn shown(tables: impl IntoIterator<Item = Table>) -> Vec<Table> {
    tables.into_iter().filter(|table| !table.rows.is_empty()).map(inert).collect()
}

pub(super) fn inert_facts(facts: impl IntoIterator<Item = (&'static str, String)>) -> Facts {
    facts.into_iter().map(|(label, text)| (label, plain_lines(&text))).collect()
}

fn detail(host: &JudgedRun, names: &Names) -> Detail {
    let figures = [("summary", host.verdict().scores.summary())]
        .into_iter()
        .chain(tables::drift_line(host, names).map(|line| ("drift", line)));
    Detail {
        label: format!("{}: max |dp| {}", plain(&host.run().label), scientific(host.verdict().scores.max_abs_dp)),
        facts: inert_facts(
            figures.chain(tables::run_facts(host.run())).chain([("checked at", host.run().checked_at.clone())]),
        ),
        tables: shown([tables::breakdown(host), tables::nearest(host, names)]),
    }
}

fn section(comparison: &Comparison) -> Section {
    let (by_drift, failing, names) = (comparison.hosts_by_drift(), failing::all(comparison), Names::of(comparison));
    let measured: Vec<&JudgedRun> =
        comparison.hosts.iter().filter(|host| host.verdict().scores.drift.is_some()).collect();
    let plotted = if measured.len() > MOST_PLOTTED { &by_drift[..MOST_PLOTTED] } else { &measured };
    let policy = measured.first().map(|host| host.verdict().policy.clone()).unwrap_or_default();
    let reference = comparison.reference.as_ref().filter(|_| !measured.is_empty() || !failing.is_empty());
    let (expected, reach) = (reference.map(|it| it.run.by_id()).unwrap_or_default(), charts::reach(plotted, &policy));
    let problems = comparison.hosts.iter().flat_map(|host| {
        host.verdict()
            .problems
            .iter()
            .map(|problem| ("error", format!("{}: {}\nNext: {}", host.run().label, problem.message, problem.next)))
    });
    let alone = measured.first().filter(|_| comparison.hosts.len() == 1);
    // The page has no other place for the failures in another tool's report.
    let unplotted = comparison
        .hosts
        .iter()
        .any(|host| host.verdict().scores.judged.is_empty() && !host.verdict().scores.failures.is_empty())
        .then(|| tables::worst(comparison, 30));
    let Words { option, mark, .. } = names.task.words();
    Section {
        passed: comparison.outcome() == Outcome::Passed,
        badge: comparison.badge(),
        title: plain(&comparison.title),
        headline: comparison.headline(),
        plain_words: plain_words::lines(comparison).iter().map(|line| plain(line)).collect(),
        summary: alone
            .into_iter()
            .flat_map(|host| {
                let flips = host.verdict().scores.drift.as_ref().map(|drift| tables::flip_sentence(drift, names.task));
                [host.verdict().scores.summary()].into_iter().chain(flips).chain(readings::lines(host, &names))
            })
            .map(|line| plain(&line))
            .collect(),
        alerts: inert_facts(
            problems.chain(experiments::findings(comparison)).chain(experiments::serve_with(comparison)),
        ),
        facts: inert_facts(
            [tables::facts(comparison), tables::notes(comparison), tables::warnings(comparison)].concat(),
        ),
        next_step: comparison.next_step().filter(|_| !comparison.arguments.is_empty()).map(|step| plain(&step)),
        hosts: inert(tables::hosts(comparison)),
        tables: shown(
            experiments::tables(comparison)
                .into_iter()
                .chain([
                    readings::changes(comparison, MOST_CHANGES),
                    tables::differences(comparison),
                    tables::pairs(comparison),
                ])
                .chain(tables::inferred(comparison))
                .chain(unplotted),
        ),
        depth_chart: comparison.explanation.as_ref().and_then(|it| layers::chart(it.layers.as_ref()?)),
        scatters: reference
            .iter()
            .flat_map(|reference| plotted.iter().map(|host| charts::scatter(host, reference, reach)))
            .collect(),
        spreads: measured.iter().map(|host| charts::spread(host)).collect(),
        tolerance_position: charts::log_position(policy.max_abs_dp),
        heat_map: reference.map(|reference| charts::heat_map(&comparison.hosts, &reference.run)),
        questions: failing
            .iter()
            .take(MOST_QUESTIONS)
            .map(|((case, question), failures)| {
                failing::question(expected[case], *question, failures, comparison.neighbours(), &names)
            })
            .collect(),
        failing_total: failing.len(),
        option,
        mark,
        details: by_drift.into_iter().take(MOST_DETAILED).map(|host| detail(host, &names)).collect(),
    }
}

pub fn render(comparisons: &[Comparison]) -> String {
    let titles: Vec<&str> = comparisons.iter().map(|comparison| comparison.title.as_str()).collect();
    let title = plain(&format!("{}: {}", badge(super::wording::outcome(comparisons)), titles.join(", ")));
    // Failures first, so that the top of the page never shows a pass for a gate that failed.
    let mut sections: Vec<Section> = comparisons.iter().map(section).collect();
    sections.sort_by_key(|section| section.passed);
    Page { title, sections, implementation: IMPLEMENTATION }.render().expect("a page in memory is written whole")
}
