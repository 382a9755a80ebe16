//! One self-contained page, with no script and no network use.

use std::cmp::Reverse;
use std::collections::HashMap;

use askama::Template;

use super::charts::{HeatMap, Scatter, Spread};
use super::facts::{Facts, Label};
use super::failing::FailingQuestion;
use super::layers::DepthChart;
use super::metrics::Change;
use super::naming::Names;
use super::overview::Overview;
use super::pictures::{Album, Picture};
use super::ratios::RatioRow;
use super::wording::badge;
use super::{charts, experiments, facts, failing, layers, metrics, overview, ratios, summary, tables};
use crate::gate::Comparison;
use crate::run::{CaseResult, IMPLEMENTATION};
use crate::task::Words;
use crate::util::{Outcome, Table, plain, plain_lines, scientific};
use crate::verdict::JudgedRun;

/// These limits keep the page small enough to open quickly, however large the fleet.
const MOST_PLOTTED: usize = 12;
const MOST_DETAILED: usize = 8;
const MOST_QUESTIONS: usize = 150;
const MOST_CHANGES: usize = 50;

#[derive(Template)]
#[template(path = "page.html")]
struct Page {
    title: String,
    overview: Option<Overview>,
    sections: Vec<Section>,
    implementation: &'static str,
}

struct Section {
    passed: bool,
    badge: &'static str,
    title: String,
    headline: String,
    date: Option<String>,
    plain_words: Vec<String>,
    summary: Vec<String>,
    alerts: Facts,
    facts: Facts,
    next_step: Option<String>,
    hosts: Table,
    tables: Vec<Table>,
    /// For images, this stands in for the table of changed predictions.
    gallery: Vec<Figure>,
    gallery_title: String,
    lacks_pictures: bool,
    depth_chart: Option<DepthChart>,
    ratios: Vec<RatioRow>,
    scatters: Vec<Scatter>,
    spreads: Vec<Spread>,
    /// The histograms count the elements of a graph's outputs.
    has_elements: bool,
    heat_map: Option<HeatMap>,
    questions: Vec<FailingQuestion>,
    failing_total: usize,
    words: &'static Words,
    details: Vec<Detail>,
}

struct Figure {
    picture: Option<Picture>,
    host: String,
    case: String,
    was: String,
    now: String,
}

struct Detail {
    anchor: String,
    label: String,
    facts: Facts,
    tables: Vec<Table>,
}

pub(super) fn inert(table: Table) -> Table {
    let cells = |cells: &Vec<String>| cells.iter().map(|cell| plain(cell)).collect();
    let rows = table.rows.iter().map(cells).collect();
    Table { title: plain(&table.title), header: cells(&table.header), rows, ..table }
}

fn shown(tables: impl IntoIterator<Item = Table>) -> Vec<Table> {
    tables.into_iter().filter(|table| !table.rows.is_empty()).map(inert).collect()
}

pub(super) fn inert_facts(facts: impl IntoIterator<Item = (Label, String)>) -> Facts {
    facts.into_iter().map(|(label, text)| (label, plain_lines(&text))).collect()
}

/// Only the worst few runs get tables.
fn detail(title: &str, host: &JudgedRun, anchor: String, names: &Names, has_tables: bool) -> Detail {
    let (verdict, run) = (host.verdict(), host.run());
    let problems = verdict.problems.iter().map(|it| (Label::Error, format!("{}. Next: {}", it.message, it.next)));
    let mut facts = Vec::from_iter(problems);
    facts.extend(verdict.scores.drift.as_ref().map(|_| (Label::Plain("summary"), host.summary())));
    facts.extend(tables::drift_line(host, names).map(|line| (Label::Plain("drift"), line)));
    facts.extend(facts::of_run(run));
    facts.extend(verdict.caveats.iter().map(|caveat| (Label::Caveat, caveat.to_string())));
    facts.extend((!run.checked_at.is_empty()).then(|| (Label::Plain("checked at"), run.checked_at.clone())));
    let figure = format!("max {} {}", names.words.drift, scientific(verdict.scores.max_abs_dp));
    let result = if verdict.scores.drift.is_some() { &figure } else { verdict.outcome.describe() };
    let tables = if has_tables { shown([tables::breakdown(host), tables::nearest(host, names)]) } else { Vec::new() };
    let label = plain(&format!("{} {title} on {}: {result}", badge(verdict.outcome), run.label));
    Detail { anchor, label, facts: inert_facts(facts), tables }
}

/// Failures first, then by drift.
fn details(comparison: &Comparison, section: usize, names: &Names) -> Vec<Detail> {
    let mut hosts = Vec::from_iter(comparison.hosts.iter().enumerate());
    hosts.sort_by_key(|(_, host)| (host.verdict().passed, Reverse(host.verdict().scores.max_abs_dp.to_bits())));
    let each = |(rank, (place, host))| {
        detail(&comparison.title, host, overview::anchor(section, place), names, rank < MOST_DETAILED)
    };
    hosts.into_iter().enumerate().map(each).collect()
}

fn gallery(comparison: &Comparison, expected: &HashMap<&str, &CaseResult>, album: &mut Album) -> Vec<Figure> {
    let figure = |Change { host, case, answer, cells }| {
        let observed = host.run().results.iter().filter(|result| result.id == case).map(|result| &*result.answers);
        let picture = album.picture(expected[case]).map(|it| it.with_boxes(&answer, &expected[case].answers, observed));
        let [case, was, now] = cells.map(|cell| plain(&cell));
        Figure { picture, host: plain(&host.run().label), case, was, now }
    };
    metrics::all_changes(comparison).into_iter().take(MOST_CHANGES).map(figure).collect()
}

fn section(comparison: &Comparison, place: usize, album: &mut Album) -> Section {
    let (by_drift, names) = (comparison.hosts_by_drift(), Names::of(comparison));
    let (failing, failing_total) = failing::worst(comparison, MOST_QUESTIONS);
    let measured = Vec::from_iter(comparison.hosts.iter().filter(|host| host.verdict().scores.drift.is_some()));
    let plotted = if measured.len() > MOST_PLOTTED { &by_drift[..MOST_PLOTTED] } else { &measured };
    let policy = measured.first().map(|host| host.verdict().policy.clone()).unwrap_or_default();
    let reference = comparison.reference.as_ref().filter(|_| !measured.is_empty() || !failing.is_empty());
    let (expected, reach) = (reference.map(|it| it.run.by_id()).unwrap_or_default(), charts::reach(plotted, &policy));
    let mut figures = Vec::new();
    if let ([host], 1) = (&measured[..], comparison.hosts.len()) {
        figures.push(host.summary());
        figures.extend(host.verdict().scores.drift.iter().filter_map(|drift| tables::flip_sentence(drift, names.task)));
        figures.extend(metrics::lines(host, &names));
    }
    let mut changes = metrics::changes(comparison, MOST_CHANGES);
    let has_pictures = reference.is_some_and(|it| it.run.takes_images() && !it.run.redacted);
    let gallery = if has_pictures { gallery(comparison, &expected, album) } else { Vec::new() };
    changes.rows.retain(|_| !has_pictures);
    let gallery_title = plain(&changes.title);
    let mut tables = experiments::tables(comparison);
    tables.extend([
        super::elements::table(comparison),
        changes,
        tables::differences(comparison),
        tables::pairs(comparison),
    ]);
    tables.extend(tables::inferred(comparison));
    // The page has no other place for the failures in another tool's report.
    let mut scores = comparison.hosts.iter().map(|host| &host.verdict().scores);
    tables.extend(
        scores.any(|it| it.judged.is_empty() && !it.failures.is_empty()).then(|| tables::worst(comparison, 30)),
    );
    let alerts = [facts::problems, experiments::findings, experiments::serve_with].map(|lines| lines(comparison));
    let facts = [facts::of_comparison, facts::notes, facts::warnings].map(|lines| lines(comparison));
    let questions = failing.iter().map(|((case, id), failures)| {
        failing::question(
            expected[case],
            id.as_deref().map(String::as_str),
            failures,
            comparison.neighbours(),
            &names,
            album,
        )
    });
    let questions = questions.collect();
    Section {
        gallery,
        gallery_title,
        lacks_pictures: has_pictures && album.is_full,
        passed: comparison.outcome() == Outcome::Passed,
        badge: comparison.badge(),
        title: plain(&comparison.title),
        headline: comparison.headline(),
        date: overview::date(comparison.hosts.iter()),
        plain_words: summary::lines(comparison).iter().map(|line| plain(line)).collect(),
        summary: figures.iter().map(|line| plain(line)).collect(),
        alerts: inert_facts(alerts.concat()),
        facts: inert_facts(facts.concat()),
        next_step: comparison.next_step().map(|step| plain(&step)),
        hosts: inert(tables::hosts(comparison)),
        tables: shown(tables),
        depth_chart: comparison.explanation.as_ref().and_then(|it| layers::chart(it.layers.as_ref()?)),
        ratios: ratios::chart(comparison),
        // Vectors and arrays are judged by a distance, which only the histograms show.
        scatters: plotted
            .iter()
            .filter(|_| !names.task.takes_tensors())
            .filter(|_| !names.task.gives_vectors())
            .filter_map(|host| Some(charts::scatter(host, reference?, reach)))
            .collect(),
        spreads: match names.task.takes_tensors() {
            true => plotted.iter().flat_map(|host| charts::spread_of_each_output(host, plotted.len() > 1)).collect(),
            false => measured.iter().map(|host| charts::spread(host)).collect(),
        },
        has_elements: names.task.takes_tensors(),
        heat_map: reference.map(|reference| charts::heat_map(&comparison.hosts, &reference.run)),
        questions,
        failing_total,
        words: names.words,
        details: details(comparison, place, &names),
    }
}

pub fn render(comparisons: &[Comparison]) -> String {
    let titles: Vec<&str> = comparisons.iter().map(|comparison| comparison.title.as_str()).collect();
    let title = plain(&format!("{}: {}", badge(super::wording::outcome(comparisons)), titles.join(", ")));
    let (ordered, mut album) = (overview::in_report_order(comparisons).into_iter().enumerate(), Album::default());
    let sections = ordered.map(|(place, comparison)| section(comparison, place, &mut album)).collect();
    Page { title, overview: Overview::of(comparisons), sections, implementation: IMPLEMENTATION }
        .render()
        .expect("a page in memory is written whole")
}
