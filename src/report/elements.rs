//! How reports show outputs that are compared element by element.

use serde_json::Value;

use crate::gate::Comparison;
use crate::task::arrays::{BIN_EDGES, Histogram};
use crate::util::{Table, scientific, shorten};
use crate::verdict::{ElementTotals, OutputVerdict, WorstElement};

pub const MOST_OUTPUTS: usize = 24;

pub fn value(value: &Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(float) if float == 0.0 || (1e-3..1e7).contains(&float.abs()) => {
            format!("{:.6e}", float).parse::<f64>().unwrap_or(float).to_string()
        }
        Some(float) => format!("{float:.6e}"),
        None => shorten(&value.to_string(), 28),
    }
}

/// On a log scale, so that one element among a million still shows.
pub fn bar_heights(histogram: &Histogram) -> [f64; BIN_EDGES.len() + 1] {
    let tallest = (histogram.iter().fold(1, |most, &count| most.max(count)) as f64).ln() + 1.0;
    histogram.map(|count| if count == 0 { 0.0 } else { ((count as f64).ln() + 1.0) / tallest })
}

fn sparkline(histogram: &Histogram) -> String {
    const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    bar_heights(histogram).iter().map(|height| BARS[(height * 8.0).ceil() as usize]).collect()
}

/// Each output's drift and worst element, with those that fail first.
pub fn table(comparison: &Comparison) -> Table {
    let all = comparison.hosts.iter().flat_map(|host| host.verdict().scores.outputs.iter().map(move |it| (host, it)));
    let mut outputs = Vec::from_iter(all.filter_map(|(host, output)| Some((host, output, output.totals.as_ref()?))));
    outputs.sort_by_key(|(_, output, _)| output.passed);
    let skip = usize::from(comparison.hosts.len() == 1);
    let row = |OutputVerdict { name, passed, max_drift, .. }: &OutputVerdict, totals: &ElementTotals| {
        let (drift, limit, histogram) = match totals.tolerance {
            Some(tolerance) => {
                (scientific(max_drift.unwrap_or(0.0)), tolerance.to_string(), sparkline(&totals.histogram))
            }
            None => (format!("{} of {} differ", totals.changed, totals.elements), "equal".into(), "-".into()),
        };
        let worst = totals.worst.as_ref().map_or(
            ["-"; 3].map(String::from),
            |WorstElement { case, index, expected, observed }| {
                [format!("{} {index:?}", shorten(case, 28)), value(expected), value(observed)]
            },
        );
        [&[shorten(name, 28), if *passed { "PASS" } else { "FAIL" }.into(), drift, limit][..], &worst, &[histogram]]
            .concat()
    };
    let rows = outputs
        .iter()
        .take(MOST_OUTPUTS)
        .map(|(host, output, totals)| [vec![host.run().label.clone()], row(output, totals)].concat().split_off(skip));
    let header =
        ["host", "output", "result", "max drift", "tolerance", "worst element", "reference", "observed", "1e-8 … >1"];
    let title = if outputs.len() > MOST_OUTPUTS {
        format!("Outputs: {MOST_OUTPUTS} of {}", outputs.len())
    } else {
        "Outputs".into()
    };
    Table::new(title, &header[skip..], rows)
        .with_results(2 - skip, outputs.iter().take(MOST_OUTPUTS).map(|it| Some(it.1.passed)))
}
