//! The geometry of the HTML report's charts. The template draws it.

use std::collections::{BTreeSet, HashMap};

use super::elements::{MOST_OUTPUTS, bar_heights};
use crate::run::Run;
use crate::task::arrays::BIN_EDGES;
use crate::task::{Move, Values};
use crate::util::{plain, scientific};
use crate::verdict::{CaseVerdict, JudgedRun, OutputVerdict, Policy, Reference};

/// The side of the square plot, and half the height of the difference plot under it.
const SIDE: f64 = 200.0;
const HALF: f64 = 45.0;
/// The histogram's axis runs from 1e-8 to 1, in quarters of a decade.
const DECADES: f64 = 8.0;
const BINS: usize = 32;
const SPREAD_WIDTH: f64 = 640.0;
const SPREAD_HEIGHT: f64 = 30.0;
const HEAT_CASES: usize = 64;

/// Plot markers as one SVG path. Overlapping markers are drawn once.
#[derive(Default)]
struct Marks(BTreeSet<(i32, i32)>);

impl Marks {
    fn add(&mut self, x: f64, y: f64) {
        self.0.insert((x.round() as i32, y.round() as i32));
    }

    fn path(&self, glyph: &str) -> String {
        self.0.iter().map(|(x, y)| format!("M{x} {y}{glyph}")).collect()
    }
}

pub struct Plot {
    pub dots: String,
    pub crosses: String,
}

/// One host's observed values against the reference, and their difference on a magnified scale.
pub struct Scatter {
    pub label: String,
    pub passed: bool,
    pub square: Plot,
    pub difference: Plot,
    /// The tolerance in each plot's units.
    pub square_band: f64,
    pub difference_band: f64,
    pub reach: String,
    pub thresholds: Vec<f64>,
}

/// A round axis limit that covers every host's max drift, so that all panels share a scale.
pub fn reach(hosts: &[&JudgedRun], policy: &Policy) -> f64 {
    let needed =
        hosts.iter().map(|host| host.verdict().scores.max_abs_dp).fold((1.2 * policy.max_abs_dp).max(1e-9), f64::max);
    let decade = 10f64.powf(needed.log10().floor());
    [1.0, 2.0, 3.0, 5.0, 8.0]
        .into_iter()
        .map(|step| step * decade)
        .find(|&round| round >= needed)
        .unwrap_or(10.0 * decade)
}

pub fn scatter(host: &JudgedRun, reference: &Reference, reach: f64) -> Scatter {
    let (policy, expected, observed) = (&host.verdict().policy, reference.run.by_id(), host.run().by_id());
    let numbers =
        reference.run.answers().filter(|it| matches!(it.values, Values::Numbers(_))).flat_map(|it| it.numbers());
    let range = numbers.fold(None, |range, it| {
        range.or(Some((0.0, 1.0))).map(|(least, most): (f64, f64)| (least.min(it), most.max(it)))
    });
    let mut marks: [[Marks; 2]; 2] = Default::default();
    for case in &host.verdict().scores.judged {
        let [before, after] = [&expected, &observed].map(|results| results[case.id.as_str()].answers.peek());
        for (id, question) in case.questions.peek().iter() {
            let Some(pairing) = reference.neighbours.pair([&case.id, id], &before[id], &after[id]) else { continue };
            for &Move { name: ref option, was, now } in pairing.gauged() {
                // A regression model's numbers are drawn as shares of the reference's range.
                let [was, now] = [was, now]
                    .map(|value| range.map_or(value, |(least, most)| ((value - least) / (most - least)).min(1.0)));
                let moved = question.over_tolerance
                    && ((now - was).abs() > policy.max_abs_dp || (range.is_some() && *option == question.option));
                let flipped = !question.argmax_ok && *option == question.observed_argmax;
                let [square, difference] = &mut marks[usize::from(
                    ((moved || flipped) && !question.within_baseline)
                        || question.crossed.iter().any(|crossing| crossing.option == *option),
                )];
                square.add(was.max(0.0) * SIDE, (1.0 - now.max(0.0)) * SIDE);
                difference.add(was.max(0.0) * SIDE, ((was - now) / reach).clamp(-1.0, 1.0) * HALF);
            }
        }
    }
    let plot =
        |index: usize| Plot { dots: marks[0][index].path("h0"), crosses: marks[1][index].path("m-2 -2l4 4m0 -4l-4 4") };
    Scatter {
        label: plain(&host.run().label),
        passed: host.verdict().passed,
        square: plot(0),
        difference: plot(1),
        square_band: (policy.max_abs_dp * SIDE * std::f64::consts::SQRT_2).max(1.0),
        difference_band: (policy.max_abs_dp / reach * HALF).min(HALF),
        reach: if reach >= 1e-3 {
            format!("{reach:.3}").trim_end_matches('0').trim_end_matches('.').to_owned()
        } else {
            format!("{reach:.0e}")
        },
        thresholds: policy.thresholds.iter().map(|threshold| threshold * SIDE).collect(),
    }
}

fn log_position(dp: f64) -> f64 {
    ((dp.log10() / DECADES + 1.0).clamp(0.0, 1.0) * SPREAD_WIDTH).round()
}

/// A histogram of one host's drift.
pub struct Spread {
    pub label: String,
    pub within: String,
    pub over: String,
    pub largest: String,
    pub tolerance_position: f64,
}

pub fn spread(host: &JudgedRun) -> Spread {
    let width = SPREAD_WIDTH / BINS as f64;
    let mut bins = [[0_usize; 2]; BINS];
    for question in host.verdict().scores.questions() {
        let bin = (((question.dp.log10() / DECADES + 1.0) * BINS as f64).max(0.0) as usize).min(BINS - 1);
        bins[bin][usize::from(question.over_tolerance)] += 1;
    }
    let tallest = bins.iter().map(|[within, over]| within + over).fold(1, usize::max) as f64;
    // A bin with one answer among thousands must still be visible.
    let height = |count: usize| if count == 0 { 0.0 } else { (count as f64 / tallest * SPREAD_HEIGHT).max(2.0) };
    let bars = |over: bool| -> String {
        let bar = |(index, bin): (usize, &[usize; 2])| {
            let (base, count) = (SPREAD_HEIGHT - if over { height(bin[0]) } else { 0.0 }, bin[usize::from(over)]);
            (count > 0).then(|| {
                format!("M{} {base:.1}v-{:.1}h{}V{base:.1}z", index as f64 * width + 1.0, height(count), width - 2.0)
            })
        };
        bins.iter().enumerate().filter_map(bar).collect()
    };
    Spread {
        label: plain(&host.run().label),
        within: bars(false),
        over: bars(true),
        largest: scientific(host.verdict().scores.max_abs_dp),
        tolerance_position: log_position(host.verdict().policy.max_abs_dp),
    }
}

/// A histogram of the elements of each float output, by decade.
pub fn spread_of_each_output(host: &JudgedRun, names_host: bool) -> Vec<Spread> {
    let spread = |output: &OutputVerdict| {
        let totals = output.totals.as_ref()?;
        // The axis has no room outside its decades, so the first and the last bin join their neighbours.
        let (mut bins, tolerance) = (totals.histogram, totals.tolerance?);
        let last = bins.len() - 1;
        (bins[1], bins[last - 1], bins[0], bins[last]) = (bins[0] + bins[1], bins[last - 1] + bins[last], 0, 0);
        let bars = |over: bool| -> String {
            let decades =
                BIN_EDGES.windows(2).zip(bar_heights(&bins).into_iter().skip(1)).filter(|(_, height)| *height > 0.0);
            let bar = |(edges, height): (&[f64], f64)| {
                let [left, right] = [edges[0], edges[1]].map(log_position);
                let path = format!(
                    "M{} {SPREAD_HEIGHT}v-{:.1}H{}V{SPREAD_HEIGHT}z",
                    left + 1.0,
                    height * SPREAD_HEIGHT,
                    right - 1.0
                );
                ((edges[0] >= tolerance) == over).then_some(path)
            };
            decades.filter_map(bar).collect()
        };
        Some(Spread {
            label: plain(&if names_host {
                format!("{}: {}", host.run().label, output.name)
            } else {
                output.name.clone()
            }),
            within: bars(false),
            over: bars(true),
            largest: scientific(output.max_drift?),
            tolerance_position: log_position(tolerance),
        })
    };
    host.verdict().scores.outputs.iter().filter_map(spread).take(MOST_OUTPUTS).collect()
}

/// A shade for the size of the drift, and a glyph for a failure, so that colour is never the only cue.
pub struct Cell {
    pub class: &'static str,
    pub glyph: &'static str,
    pub note: String,
}

pub struct HeatMap {
    pub cases: Vec<String>,
    pub total: usize,
    pub rows: Vec<(String, Vec<Cell>)>,
}

fn cell(case: Option<&CaseVerdict>, tolerance: f64) -> Cell {
    let Some(case) = case else { return Cell { class: "unasked", glyph: "?", note: "not run".into() } };
    let (class, glyph) = match case.max_dp / tolerance {
        _ if case.reason.is_some() => ("flip", "!"),
        _ if case.failing().any(|(_, question)| !question.argmax_ok) => ("flip", "F"),
        _ if !case.ok => ("over", "×"),
        0.5.. => ("h3", ""),
        0.1.. => ("h2", ""),
        0.01.. => ("h1", ""),
        _ => ("h0", ""),
    };
    Cell { class, glyph, note: scientific(case.max_dp) }
}

pub fn heat_map(hosts: &[JudgedRun], reference: &Run) -> HeatMap {
    let mut judged: Vec<(&JudgedRun, HashMap<&str, &CaseVerdict>)> = Vec::new();
    for (host, scores) in hosts.iter().map(|host| (host, &host.verdict().scores)) {
        // Another tool's report has no cases to show; a host that never ran still gets a row.
        if !scores.judged.is_empty() || scores.questions == 0 {
            judged.push((host, scores.judged.iter().map(|case| (case.id.as_str(), case)).collect()));
        }
    }
    let gravity = |case: &&CaseVerdict| case.max_dp + f64::from(u8::from(!case.ok));
    let weight = |id: &str| judged.iter().filter_map(|(_, cases)| cases.get(id)).map(gravity).sum::<f64>();
    let mut cases = Vec::from_iter(reference.results.iter().map(|result| (weight(&result.id), result.id.as_str())));
    cases.sort_by(|a, b| b.0.total_cmp(&a.0));
    cases.truncate(HEAT_CASES);
    let rows = judged.iter().map(|(host, verdicts)| {
        let cells = cases.iter().map(|(_, id)| cell(verdicts.get(id).copied(), host.verdict().policy.max_abs_dp));
        (plain(&host.run().label), cells.collect())
    });
    let names = cases.iter().map(|(_, id)| plain(id)).collect();
    HeatMap { rows: rows.collect(), cases: names, total: reference.results.len() }
}
