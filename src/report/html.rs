//! One self-contained page, with no script and no network use.

use askama::Template;
use indexmap::IndexMap;

use super::charts::{self, HeatMap, Scatter, Spread};
use super::wording::badge;
use super::{experiments, tables};
use crate::case::Json;
use crate::failure::Outcome;
use crate::gate::Comparison;
use crate::run::{CaseResult, IMPLEMENTATION};
use crate::task::{Move, Pairing};
use crate::text::{Table, plain, plain_lines, scientific, shorten};
use crate::verdict::{CaseVerdict, JudgedRun, Neighbours};

/// These keep the page small enough to open at once, however large the fleet.
const MOST_PLOTTED: usize = 12;
const MOST_DETAILED: usize = 8;
const MOST_QUESTIONS: usize = 150;
const HOSTS_PER_QUESTION: usize = 4;
const OPTIONS_PER_QUESTION: usize = 12;
const STATE_CHARACTERS: usize = 1500;

#[derive(Template)]
#[template(path = "page.html")]
struct Page {
    title: String,
    sections: Vec<Section>,
    implementation: &'static str,
}

type Facts = Vec<(&'static str, String)>;

struct Section {
    passed: bool,
    badge: &'static str,
    title: String,
    headline: String,
    summary: Vec<String>,
    alerts: Facts,
    facts: Facts,
    next_step: Option<String>,
    hosts: Table,
    tables: Vec<Table>,
    scatters: Vec<Scatter>,
    spreads: Vec<Spread>,
    tolerance_position: f64,
    heat_map: Option<HeatMap>,
    questions: Vec<FailingQuestion>,
    failing_total: usize,
    details: Vec<Detail>,
}

struct Detail {
    label: String,
    facts: Facts,
    tables: Vec<Table>,
}

struct FailingQuestion {
    name: String,
    state: String,
    instructions: String,
    /// Each failing host that is shown, and why it fails.
    hosts: Vec<(String, String)>,
    more_hosts: usize,
    options: Vec<OptionRow>,
    more_options: usize,
}

struct OptionRow {
    name: String,
    description: String,
    /// The reference first, then each host.
    bars: Vec<Bar>,
}

struct Bar {
    probability: f64,
    decided: bool,
    /// Empty for the reference.
    moved: String,
}

fn inert(table: Table) -> Table {
    let cells = |cells: Vec<String>| cells.iter().map(|cell| plain(cell)).collect();
    Table { title: plain(&table.title), header: cells(table.header), rows: table.rows.into_iter().map(cells).collect() }
}

fn shown(tables: impl IntoIterator<Item = Table>) -> Vec<Table> {
    tables.into_iter().filter(|table| !table.rows.is_empty()).map(inert).collect()
}

fn inert_facts(facts: impl IntoIterator<Item = (&'static str, String)>) -> Facts {
    facts.into_iter().map(|(label, text)| (label, plain_lines(&text))).collect()
}

/// A failing question's hosts, by case and question. A case that fails with no numbers has no question.
type Failing<'a> = IndexMap<(&'a str, Option<&'a str>), Vec<(&'a JudgedRun, &'a CaseVerdict)>>;

fn failing(comparison: &Comparison) -> Failing<'_> {
    let mut all = Vec::new();
    for host in comparison.hosts.iter().filter(|host| !host.verdict().scores.judged.is_empty()) {
        for case in &host.verdict().scores.failures {
            all.extend(case.reason.iter().map(|_| (f64::MAX, None, host, case)));
            all.extend(case.failing().map(|(id, question)| (question.gravity(), Some(id.as_str()), host, case)));
        }
    }
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut failing = Failing::new();
    all.into_iter()
        .for_each(|(_, question, host, case)| failing.entry((&case.id, question)).or_default().push((host, case)));
    failing
}

fn failing_question<'a>(
    expected: &'a CaseResult,
    question: Option<&str>,
    failures: &[(&'a JudgedRun, &CaseVerdict)],
    neighbours: &'a Neighbours,
) -> FailingQuestion {
    let (shown, more) = failures.split_at(failures.len().min(HOSTS_PER_QUESTION));
    let request = expected.request.as_ref().map(|request| request.json());
    let spec = request.as_ref().and_then(|request| request.get("questions")?.get(question?));
    let why = |case: &CaseVerdict| {
        question.map_or_else(|| case.reason.clone().unwrap_or_default(), |id| case.questions[id].why(str::to_owned))
    };
    let observed =
        shown.iter().filter_map(|(host, _)| host.run().results.iter().find(|result| result.id == expected.id));
    let pair = |observed: &'a CaseResult| {
        neighbours.pair(&expected.id, expected.answers.get(question?)?, observed.answers.get(question?)?)
    };
    let pairings: Vec<Pairing> = observed.filter_map(pair).collect();
    let mut options = option_rows(&pairings, spec.and_then(|spec| spec.get("criteria")));
    let more_options = options.split_off(options.len().min(OPTIONS_PER_QUESTION)).len();
    FailingQuestion {
        name: plain(&question.map_or(expected.id.clone(), |id| format!("{} · {id}", expected.id))),
        state: expected.request.as_ref().map_or("(the request's text was left out)".into(), |request| {
            plain_lines(&shorten(&request.state_text(), STATE_CHARACTERS))
        }),
        instructions: spec
            .and_then(|spec| spec.get("instructions"))
            .map_or(String::new(), |text| plain(&shorten(&text.to_text(), 400))),
        hosts: shown.iter().map(|(host, case)| (plain(&host.run().label), plain(&why(case)))).collect(),
        more_hosts: more.len(),
        options,
        more_options,
    }
}

/// `pairings` hold the reference's answer beside each host's.
fn option_rows(pairings: &[Pairing], criteria: Option<&Json>) -> Vec<OptionRow> {
    let Some(first) = pairings.first() else { return Vec::new() };
    let row = |(index, option): (usize, &Move)| {
        let name = &*option.name;
        let criterion = match criteria {
            Some(Json::Array(levels)) => levels.get(index).filter(|level| level.as_str() != Some(name)),
            other => other.and_then(|criteria| criteria.get(name)).filter(|criterion| !matches!(criterion, Json::Null)),
        };
        let decides = |pairing: &Pairing, in_reference: bool, probability: f64| match pairing.winners() {
            Some((was, now)) => name == if in_reference { was } else { now }.name,
            None => probability >= 0.5,
        };
        let reference =
            Bar { probability: option.was, decided: decides(first, true, option.was), moved: String::new() };
        let bar = |pairing: &Pairing| match pairing.gauged().iter().find(|other| other.name == name) {
            Some(&Move { was, now, .. }) => {
                Bar { probability: now, decided: decides(pairing, false, now), moved: format!("{:+.4}", now - was) }
            }
            None => Bar { probability: 0.0, decided: false, moved: "not listed".into() },
        };
        let description = criterion.map_or(String::new(), |criterion| plain(&shorten(&criterion.to_text(), 80)));
        let bars = [reference].into_iter().chain(pairings.iter().map(bar)).collect();
        OptionRow { name: plain(&shorten(name, 60)), description, bars }
    };
    let mut rows: Vec<OptionRow> = first.gauged().iter().enumerate().map(row).collect();
    if rows.len() > OPTIONS_PER_QUESTION {
        let weight = |row: &OptionRow| row.bars.iter().map(|bar| bar.probability).fold(0.0, f64::max);
        rows.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    }
    rows
}

fn detail(host: &JudgedRun) -> Detail {
    let figures = [("summary", host.verdict().scores.summary())]
        .into_iter()
        .chain(tables::drift_line(host).map(|line| ("drift", line)));
    Detail {
        label: format!("{}: max |dp| {}", plain(&host.run().label), scientific(host.verdict().scores.max_abs_dp)),
        facts: inert_facts(
            figures.chain(tables::run_facts(host.run())).chain([("checked at", host.run().checked_at.clone())]),
        ),
        tables: shown([tables::breakdown(host), tables::nearest(host)]),
    }
}

fn section(comparison: &Comparison) -> Section {
    let (by_drift, failing) = (comparison.hosts_by_drift(), failing(comparison));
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
    Section {
        passed: comparison.outcome() == Outcome::Passed,
        badge: badge(comparison.outcome()),
        title: plain(&comparison.title),
        headline: comparison.headline(),
        summary: alone
            .into_iter()
            .flat_map(|host| {
                [
                    Some(host.verdict().scores.summary()),
                    host.verdict().scores.drift.as_ref().map(|drift| drift.flip_sentence()),
                ]
            })
            .flatten()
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
                .chain([tables::differences(comparison), tables::pairs(comparison)])
                .chain(unplotted),
        ),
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
                failing_question(expected[case], *question, failures, comparison.neighbours())
            })
            .collect(),
        failing_total: failing.len(),
        details: by_drift.into_iter().take(MOST_DETAILED).map(detail).collect(),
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
