//! A sweep's table and plot, for a terminal, Markdown and HTML.

use askama::Template;
use indicatif::HumanBytes;

use super::facts::{Facts, Label};
use super::html::{inert, inert_facts};
use super::markdown;
use crate::diagnose::{Sweep, Variant};
use crate::run::IMPLEMENTATION;
use crate::util::{Table, count, plain, scientific};

const COLUMNS: usize = 60;
const LEAST_LINES: usize = 8;
/// A drift of 0 is drawn here.
const LEAST_DRIFT: f64 = 1e-8;

/// The letter that marks a variant in the plot.
fn mark(place: usize) -> char {
    ('a'..='z').chain('A'..='Z').nth(place).unwrap_or('+')
}

fn name(variant: &Variant) -> String {
    format!("{} at {}", variant.model, variant.precision)
}

fn speed(cases_per_second: f64) -> String {
    let decimals = (2.0 - cases_per_second.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{cases_per_second:.decimals$}")
}

pub fn headline(sweep: &Sweep) -> String {
    let Some(best) = sweep.variants.iter().find(|variant| variant.fastest) else {
        return format!("none of {} passes", count(sweep.variants.len(), "variant"));
    };
    let slowest = |it: &Variant| it.cases_per_second.zip(it.speed_spread).map(|(speed, spread)| speed * (1.0 - spread));
    let as_fast = sweep.variants.iter().filter(|it| it.passed && !it.fastest && it.cases_per_second >= slowest(best));
    match as_fast.count() {
        0 => format!("the fastest that passes is {}", name(best)),
        others => {
            format!("the fastest that passes is {}, and {others} more are as fast within the timing noise", name(best))
        }
    }
}

pub fn table(sweep: &Sweep) -> Table {
    let row = |(place, variant): (usize, &Variant)| {
        let measured = |text: String| if variant.questions > 0 { text } else { "-".to_owned() };
        let result = match (variant.passed, variant.fastest) {
            (true, true) => "PASS, the fastest",
            (true, false) => "PASS",
            (false, _) => "FAIL",
        };
        vec![
            mark(place).to_string(),
            variant.model.clone(),
            variant.precision.to_string(),
            result.to_owned(),
            measured(scientific(variant.max_abs_dp)),
            measured(format!("{}/{}", variant.flips, variant.questions)),
            variant.cases_per_second.map_or("-".to_owned(), speed),
            variant.speed_spread.map_or("-".to_owned(), |spread| format!("{:.0}%", (100.0 * spread).ceil())),
            variant.memory_bytes.map_or("-".to_owned(), |bytes| HumanBytes(bytes).to_string()),
            Some(variant.size_bytes).filter(|&bytes| bytes > 0).map_or("-".to_owned(), |it| HumanBytes(it).to_string()),
        ]
    };
    let header = ["", "model", "precision", "result", "max drift", "flips", "cases/s", "spread", "memory", "size"];
    Table::new("Each variant", &header, sweep.variants.iter().enumerate().map(row))
        .with_results(3, sweep.variants.iter().map(|it| Some(it.passed)))
}

pub fn facts(sweep: &Sweep) -> Facts {
    let timed = format!(
        "{} of {} on {}, warm, in several processes",
        sweep.timed_cases,
        count(sweep.cases, "case"),
        sweep.device
    );
    let caveats: indexmap::IndexSet<String> =
        sweep.variants.iter().flat_map(|variant| variant.caveats.iter()).map(ToString::to_string).collect();
    let problems = sweep.variants.iter().enumerate().filter_map(|(place, variant)| {
        let problem = variant.problem.as_ref()?;
        Some((Label::Error, format!("{}: {problem}. Next: {}", mark(place), problem.next)))
    });
    let reference = format!("{}: {}", sweep.reference.name, sweep.reference.trust);
    [
        (Label::Reference, reference),
        (Label::Plain("tolerance"), sweep.policy.max_abs_dp.to_string()),
        (Label::Plain("timed"), timed),
    ]
    .into_iter()
    .chain(caveats.into_iter().map(|text| (Label::Caveat, text)))
    .chain(problems)
    .collect()
}

/// Coordinates run from 0 to 1: left to right, and top to bottom.
struct Plot {
    points: Vec<Point>,
    tolerance: f64,
    drifts: Vec<(f64, String)>,
    speeds: Vec<(f64, String)>,
}

struct Point {
    mark: char,
    name: String,
    x: f64,
    y: f64,
    /// The spread of the timings, which only extends towards slower times.
    reach: f64,
    label_y: i32,
    passed: bool,
    fastest: bool,
}

fn plot(sweep: &Sweep) -> Option<Plot> {
    let timed = || sweep.variants.iter().enumerate().filter_map(|(place, it)| Some((place, it, it.cases_per_second?)));
    let fastest = timed().map(|(.., speed)| speed).reduce(f64::max)?;
    let decade = 10f64.powf((fastest / 4.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0].map(|it| it * decade).into_iter().find(|step| step * 6.0 > 1.08 * fastest)?;
    let steps = (1.08 * fastest / step).ceil();
    let exponent = |drift: f64| drift.max(LEAST_DRIFT).log10();
    let exponents = || timed().map(|(_, it, _)| it.max_abs_dp).chain([sweep.policy.max_abs_dp]).map(exponent);
    let (low, high) = (exponents().fold(0.0, f64::min).floor(), (exponents().fold(-9.0, f64::max) + 0.2).ceil());
    let y = |drift: f64| (high - exponent(drift)) / (high - low);

    let mut points: Vec<Point> = Vec::new();
    for (place, variant, speed) in timed() {
        let (x, y) = (speed / (step * steps), y(variant.max_abs_dp));
        let crowd = points.iter().filter(|it| (it.x - x).abs() < 0.016 && (it.y - y).abs() < 0.04).count() as i32;
        let label_y = if crowd % 2 == 0 { -12 - 6 * crowd } else { 14 + 6 * crowd };
        let (reach, &Variant { passed, fastest, .. }) = (x * variant.speed_spread.unwrap_or(0.0), variant);
        points.push(Point { mark: mark(place), name: plain(&name(variant)), x, y, reach, label_y, passed, fastest });
    }
    let drift_tick = |power| {
        (y(10f64.powi(power)), format!("{}1e{power}", if 10f64.powi(power) < 2.0 * LEAST_DRIFT { "≤" } else { "" }))
    };
    Some(Plot {
        points,
        tolerance: y(sweep.policy.max_abs_dp),
        drifts: (low as i32..=high as i32).map(drift_tick).collect(),
        speeds: (0..=steps as u32).map(f64::from).map(|it| (it / steps, format!("{}", (it * step) as f32))).collect(),
    })
}

/// Marks that would overlap are drawn side by side.
pub fn text_plot(sweep: &Sweep) -> Vec<String> {
    let Some(plot) = plot(sweep) else { return Vec::new() };
    let lines = LEAST_LINES.next_multiple_of(2 * (plot.drifts.len() - 1));
    let (line, column) = (|y: f64| (y * lines as f64).round() as usize, |x: f64| (x * COLUMNS as f64).round() as usize);
    let mut grid = vec![vec![' '; COLUMNS + plot.points.len()]; lines + 1];
    grid[line(plot.tolerance)][..COLUMNS].fill('┄');
    for point in &plot.points {
        let free = grid[line(point.y)][column(point.x)..].iter_mut().find(|cell| [' ', '┄'].contains(cell));
        free.into_iter().for_each(|cell| *cell = point.mark);
    }
    let label = |at: usize| plot.drifts.iter().find(|(y, _)| line(*y) == at).map_or("", |(_, label)| label);
    let rows =
        grid.iter().enumerate().map(|(at, cells)| format!("{:>5} │{}", label(at), String::from_iter(cells).trim_end()));
    let ticks = plot.speeds.iter().fold(String::new(), |ticks, (x, label)| format!("{ticks:<0$}{label}", column(*x)));
    let title = "max drift against cases per second; ┄ is the tolerance".to_owned();
    [title]
        .into_iter()
        .chain(rows)
        .chain([format!("      └{}", "─".repeat(COLUMNS)), format!("       {ticks}")])
        .collect()
}

pub fn as_markdown(sweep: &Sweep) -> String {
    let title = format!("## Sweep: {}\n", markdown::escape(&headline(sweep)));
    let plot = Some(text_plot(sweep).join("\n")).filter(|it| !it.is_empty()).map(|it| format!("```text\n{it}\n```\n"));
    let blocks = [Some(title), markdown::table(&table(sweep)), markdown::list(facts(sweep)), plot];
    blocks.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

#[derive(Template)]
#[template(path = "sweep.html")]
struct Page {
    headline: String,
    table: Table,
    facts: Facts,
    plot: Option<Plot>,
    implementation: &'static str,
}

pub fn as_html(sweep: &Sweep) -> String {
    let (headline, table, facts) = (plain(&headline(sweep)), inert(table(sweep)), inert_facts(facts(sweep)));
    let page = Page { headline, table, facts, plot: plot(sweep), implementation: IMPLEMENTATION };
    page.render().expect("a page in memory is written whole")
}
