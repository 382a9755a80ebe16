//! What `explain --layers` found, as raw text and as the geometry of its chart.

use super::facts::{Facts, Label};
use crate::gate::{CauseKind, ChangedTensor, Layers, TracedNode};
use crate::util::{Table, count, plain, scientific, some_of};

/// Errors are drawn on a log scale, from 1e-8 to 1.
const DECADES: f64 = 8.0;
const BAR: usize = 32;
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 200.0;
const MOST_TENSORS: usize = 20;

fn share_of_scale(error: f64) -> f64 {
    (error.log10() / DECADES + 1.0).clamp(0.0, 1.0)
}

fn place_of(node: &TracedNode) -> String {
    let layer = node.layer.map_or("outside the layers".to_owned(), |layer| format!("in layer {layer}"));
    format!("{} ({}), {layer}", node.name, node.op)
}

/// The node's error, of the same kind that was used to find `first`.
fn error_of(layers: &Layers, node: &TracedNode) -> Option<f64> {
    match layers.cause {
        Some(CauseKind::Weights) => node.weights_error,
        Some(_) => node.arithmetic_error,
        None => node.error,
    }
}

fn compared(layers: &Layers) -> &'static str {
    match (layers.cause, layers.against_original) {
        (Some(CauseKind::Weights), _) => "these weights against the original's, both at float32",
        (Some(CauseKind::Path), _) => "the failing path against float32",
        (None, true) => "this run against the original at float32",
        _ => "this run against float32 on the same weights",
    }
}

pub fn findings(layers: &Layers) -> Facts {
    let text = match (&layers.problem, &layers.first) {
        (Some(problem), _) => {
            let said = problem.detail.as_ref().map_or(String::new(), |detail| format!(" ({detail})"));
            format!("not found, since the forward pass could not be traced: {problem}{said}")
        }
        (_, Some(node)) => {
            let reads = Some(some_of(&node.weights, 3)).filter(|weights| !weights.is_empty());
            format!(
                "{}{}: its error is {}, above a noise floor of {}",
                place_of(node),
                reads.map_or(String::new(), |weights| format!(", which uses {weights}")),
                scientific(error_of(layers, node).unwrap_or_default()),
                scientific(layers.noise)
            )
        }
        _ if layers.against_original || layers.path.is_some() => {
            "none: no node's error is above the noise floor".to_owned()
        }
        _ => "none: precision is not at fault in this forward pass. To compare weights, add --against ORIGINAL"
            .to_owned(),
    };
    let fused = (!layers.fused.is_empty()).then(|| {
        (
            Label::Plain("fused with"),
            format!("{}; the drift disappears when one of these is made a graph output", some_of(&layers.fused, 4)),
        )
    });
    let step = layers.position.map_or(String::new(), |position| format!(", the step at position {position}"));
    let traced =
        layers.path.map(|path| (Label::Plain("traced"), format!("case '{}' in the {path} path{step}", layers.case)));
    let chosen = "the nodes that use weights, and those that feed the first to diverge, since the pass is long";
    let compared = layers.is_partial.then(|| (Label::Plain("compared"), chosen.to_owned()));
    traced.into_iter().chain(compared).chain([(Label::Plain("first node"), text)]).chain(fused).collect()
}

/// Groups the nodes by layer. A node outside the layers joins the group before it, or else the output's.
fn depths(layers: &Layers) -> Vec<(String, &[TracedNode])> {
    let (nodes, mut starts, mut current) = (&layers.nodes, vec![("input".to_owned(), 0)], None);
    for (place, node) in nodes.iter().enumerate() {
        if let Some(layer) = node.layer.filter(|&layer| current != Some(layer)) {
            starts.push((format!("layer {layer}"), place));
            current = Some(layer);
        }
    }
    match nodes.iter().rposition(|node| node.layer.is_some()) {
        Some(last) => starts.push(("output".to_owned(), last + 1)),
        None => {
            let tenths = (0..nodes.len()).step_by(nodes.len().div_ceil(10).max(1));
            starts = tenths.map(|place| (format!("from node {place}"), place)).collect();
        }
    }
    let ends = starts.iter().skip(1).map(|(_, place)| *place).chain([nodes.len()]);
    let runs = starts.iter().zip(ends).map(|((name, start), end)| (name.clone(), &nodes[*start..end]));
    runs.filter(|(_, nodes)| !nodes.is_empty()).collect()
}

pub fn by_depth(layers: &Layers) -> Table {
    let row = |(depth, nodes): (String, &[TracedNode])| {
        let measured = nodes.iter().filter_map(|node| Some((error_of(layers, node)?, node)));
        let (error, worst) = measured.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let filled = (share_of_scale(error) * BAR as f64).round() as usize;
        let holds_first = layers.first.as_ref().is_some_and(|first| nodes.iter().any(|node| node.name == first.name));
        let bar = format!("{}{}", "█".repeat(filled), "·".repeat(BAR - filled));
        let name = if error > 0.0 { worst.name.clone() } else { String::new() };
        Some(vec![depth, scientific(error), bar, name, if holds_first { "← starts here" } else { "" }.to_owned()])
    };
    let title = format!("Error by depth, in case '{}': {}", layers.case, compared(layers));
    let header = ["depth", "largest error", &format!("{:<1$}1", "1e-8", BAR - 1), "at", ""];
    Table::new(title, &header, depths(layers).into_iter().filter_map(row))
}

pub fn changed_tensors(changed: &[ChangedTensor]) -> Table {
    let row = |tensor: &ChangedTensor| {
        let how = match (&tensor.was, &tensor.is) {
            (Some(was), Some(is)) if was == is => format!("different {is} values"),
            (Some(was), Some(is)) => format!("{was} → {is}"),
            (None, _) => "new".to_owned(),
            (_, None) => "gone".to_owned(),
        };
        vec![tensor.name.clone(), tensor.layer.map_or("-".to_owned(), |layer| layer.to_string()), how]
    };
    let shown =
        if changed.len() > MOST_TENSORS { format!(", of which the first {MOST_TENSORS}") } else { String::new() };
    let title = format!("{} changed{shown}", count(changed.len(), "tensor"));
    Table::new(title, &["tensor", "layer", "how"], changed.iter().take(MOST_TENSORS).map(row))
}

pub struct DepthChart {
    pub caption: String,
    /// SVG paths of dots.
    pub quiet: String,
    pub loud: String,
    pub noise: f64,
    /// Where each layer starts, with a label if there is room.
    pub depths: Vec<(f64, String)>,
    pub first: Option<(f64, f64, String)>,
}

pub fn chart(layers: &Layers) -> Option<DepthChart> {
    let x = |place: usize| ((place as f64 + 0.5) / layers.nodes.len() as f64 * WIDTH).round();
    let y = |error: f64| ((1.0 - share_of_scale(error)) * HEIGHT).round();
    let points = || layers.nodes.iter().enumerate().filter_map(|(place, node)| Some((place, error_of(layers, node)?)));
    let is_loud = |error: f64| layers.first.is_some() && error > layers.noise;
    let dots = |loud: bool| {
        points()
            .filter(|it| is_loud(it.1) == loud)
            .map(|(place, error)| format!("M{} {}h0", x(place), y(error)))
            .collect()
    };
    let mut start = 0;
    let depths = depths(layers).into_iter().map(|(name, nodes)| {
        let (left, width) = (x(start), x(nodes.len()));
        start += nodes.len();
        let short = name.rsplit(' ').next().unwrap_or_default();
        (left, [&name, short, ""].into_iter().find(|it| it.len() as f64 * 6.5 < width).unwrap_or_default().to_owned())
    });
    let first = points().find(|it| is_loud(it.1)).zip(layers.first.as_ref());
    (!layers.nodes.is_empty()).then(|| DepthChart {
        caption: plain(&format!("Case '{}': {}", layers.case, compared(layers))),
        quiet: dots(false),
        loud: dots(true),
        noise: y(layers.noise),
        depths: depths.collect(),
        first: first.map(|((place, error), node)| (x(place), y(error), plain(&place_of(node)))),
    })
}
