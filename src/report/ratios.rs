//! Each host and path against its baseline, as a table and as the rows of a chart.

use crate::gate::Comparison;
use crate::util::{Table, plain};
use crate::verdict::{DriftRatio, JudgedRun};

/// The chart's log scale runs from 1/4 to 16.
const OCTAVES: (f64, f64) = (-2.0, 4.0);
const WIDTH: f64 = 600.0;
const MOST_ROWS: usize = 60;

pub struct RatioRow {
    pub label: String,
    pub text: String,
    pub holds: bool,
    pub position: f64,
    pub limit: f64,
}

/// Those over their limit come first.
fn all(comparison: &Comparison) -> Vec<(&JudgedRun, String, &DriftRatio)> {
    let mut all = Vec::new();
    for host in &comparison.hosts {
        for ratio in host.verdict().scores.baseline.iter().flat_map(|baseline| &baseline.ratios) {
            all.push((
                host,
                ratio.part.as_ref().map_or(ratio.path.to_string(), |part| format!("{}, {part}", ratio.path)),
                ratio,
            ));
        }
    }
    all.sort_by_key(|(.., ratio)| ratio.holds());
    all.truncate(MOST_ROWS);
    all
}

/// One host's paths are among its facts already.
pub fn table(comparison: &Comparison) -> Table {
    let shown = all(comparison)
        .into_iter()
        .filter(|(host, _, ratio)| comparison.hosts.len() > 1 || (ratio.part.is_some() && !host.verdict().passed));
    let rows = shown.map(|(host, path, it)| {
        vec![
            host.run().label.clone(),
            path,
            it.questions.to_string(),
            format!("{:.2}×", it.ratio),
            format!("{:.2}×", it.limit),
            if it.holds() { "" } else { "over" }.into(),
        ]
    });
    Table::new("Against the approved drift", &["host", "path", "answers", "ratio", "limit", ""], rows)
}

pub fn chart(comparison: &Comparison) -> Vec<RatioRow> {
    let position =
        |ratio: f64| (WIDTH * (ratio.log2().clamp(OCTAVES.0, OCTAVES.1) - OCTAVES.0) / (OCTAVES.1 - OCTAVES.0)).round();
    let row = |(host, path, it): (&JudgedRun, String, &DriftRatio)| RatioRow {
        label: plain(&format!("{}: {path}", host.run().label)),
        text: format!("{:.2}×", it.ratio),
        holds: it.holds(),
        position: position(it.ratio),
        limit: position(it.limit),
    };
    all(comparison).into_iter().map(row).collect()
}
