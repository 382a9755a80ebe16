//! `explain --layers`: compares the worst forward pass with float32, to find the first node whose error exceeds noise.

use std::collections::HashMap;
use std::ops::Range;

use crate::engine::trace::{Outputs, Sketch, TracedPass};
use crate::gate::{CauseKind, Explanation, Gate, Layers, TracedNode};
use crate::model::Model;
use crate::model::weights::{Node, NodeChoice};
use crate::run::PathName;
use crate::runner::{Local, LocalOptions, Progress};
use crate::settings::{EXACT_ERROR, Engine, Key};
use crate::task::Request;
use crate::util::{Result, count, notice};
use crate::verdict::{CaseVerdict, JudgedRun};

/// An error rarely grows a hundredfold on its way to the output, so a smaller one is noise or an unrelated fault.
const GROWTH: f64 = 100.0;
/// If a traced run keeps less than this fraction of the drift, tracing has disabled the fusion that causes it.
const KEPT_DRIFT: f64 = 0.25;
const MOST_HALVINGS: usize = 48;
/// Past this many tokens, an ONNX graph's attention tensors would each need a forward pass of their own.
const LONGEST_FULL_TRACE: usize = 512;

/// Every node of one forward pass. A node has no sketch if exposing its output makes the drift disappear.
#[derive(Default)]
struct Traced {
    nodes: Vec<(Node, Option<Sketch>)>,
    /// The model's output when no node is exposed.
    outputs: Outputs,
}

struct Traces {
    run: Traced,
    /// At float32, on the same weights as `run`.
    own: Traced,
    original: Option<Traced>,
}

impl Traces {
    fn merge(&mut self, more: Self) {
        let originals = self.original.as_mut().zip(more.original);
        for (traced, more) in [(&mut self.run, more.run), (&mut self.own, more.own)].into_iter().chain(originals) {
            traced.nodes.extend(more.nodes);
            traced.nodes.sort_by_key(|(node, _)| node.position);
        }
    }
}

struct Search<'a, 'model> {
    model: Local<'model>,
    pass: &'a TracedPass,
    traced: Traced,
    /// The float32 output, and the smallest error against it that still counts as the drift.
    drift: Option<(&'a Outputs, f64)>,
    halvings: usize,
    progress: Progress,
}

impl Search<'_, '_> {
    /// Exposing a tensor disables any fusion around it. If the drift then disappears, bisect to find the fused nodes.
    fn expose(&mut self, mut nodes: Range<usize>) -> Result<()> {
        while !nodes.is_empty() {
            let reach = |share| self.progress.reach(nodes.start as f64 + share * nodes.len() as f64);
            reach(0.0);
            let trace = self.model.trace(self.pass, nodes.clone(), &reach)?;
            let group = nodes.start..nodes.start + trace.nodes.len();
            let drifts = self.drift.is_none_or(|(float32, least)| trace.outputs.error(float32) >= Some(least));
            if !drifts && group.len() > 1 && self.halvings < MOST_HALVINGS {
                self.halvings += 1;
                let middle = group.start.midpoint(group.end);
                self.expose(group.start..middle)?;
                self.expose(middle..group.end)?;
            } else {
                self.traced.nodes.extend(trace.nodes.into_iter().map(|(node, it)| (node, drifts.then_some(it))));
            }
            nodes.start = if group.is_empty() { nodes.end } else { group.end };
        }
        Ok(())
    }
}

/// `side` says which of the compared models this is.
fn trace_all(model: Local, pass: &TracedPass, float32: Option<&Outputs>, side: &str) -> Result<Traced> {
    let progress = Progress::new(format!("the untraced pass {side}"), 1);
    let plain = model.trace(pass, 0..0, &|share| progress.reach(share))?;
    drop(progress);
    let drift =
        float32.and_then(|float32| Some((float32, plain.outputs.error(float32).filter(|&it| it > EXACT_ERROR)?)));
    let drift = drift.map(|(float32, error)| (float32, KEPT_DRIFT * error));
    let traced = Traced { nodes: Vec::new(), outputs: plain.outputs };
    let progress = Progress::new(format!("the trace of {} {side}", count(plain.total, "node")), plain.total);
    let mut search = Search { model, pass, traced, drift, halvings: 0, progress };
    search.expose(0..plain.total)?;
    Ok(search.traced)
}

/// The case with the largest drift, and the hash of the sequence that drifted.
fn worst<'a>(gate: &'a Gate, first: &'a JudgedRun) -> Option<(&'a str, &'a Request, Option<&'a String>)> {
    let (expected, observed) = (gate.reference.run.by_id(), first.run().by_id());
    let answered = first.verdict().scores.judged.iter().filter(|case| observed[case.id.as_str()].refusal.is_none());
    // A long prompt costs far more to trace.
    let size = |case: &&CaseVerdict| {
        (!case.ok, !observed[case.id.as_str()].is_long(), case.max_dp, observed[case.id.as_str()].characters)
    };
    let case = answered.max_by(|a, b| size(a).partial_cmp(&size(b)).unwrap_or(std::cmp::Ordering::Equal))?;
    let question = case.questions.iter().max_by(|a, b| a.1.dp.total_cmp(&b.1.dp));
    let token_hash = question.and_then(|(id, question)| {
        let document = question.option.parse().ok().filter(|_| question.figures.ranks_changed.is_some());
        observed[case.id.as_str()].answers[id].token_hashes.get::<usize>(document.unwrap_or(0))
    });
    Some((&case.id, expected[case.id.as_str()].request.as_ref()?, token_hash))
}

/// `found` holds the results of the experiments. Returns `None` if the run has no answers.
pub fn trace(gate: &Gate, first: &JudgedRun, original: Option<&Model>, found: &Explanation) -> Option<Layers> {
    let ((options, model), (case, request, token_hash)) = (gate.target.local().zip(gate.model)?, worst(gate, first)?);
    let scores = &first.verdict().scores;
    let on_path =
        scores.failing_paths().into_iter().find(|&name| ![PathName::LongContext, PathName::Repeat].contains(&name));
    let on_path = scores
        .paths
        .iter()
        .find(|it| Some(it.path.name) == on_path)
        .and_then(|it| Some((it.path.name, it.first_failure.as_ref()?)));
    let case = on_path.map_or(case, |(_, failure)| &failure.case);
    notice(format_args!("tracing case '{case}', node by node"));
    let start =
        |options: &LocalOptions, model| Local::load(options, model, Some(&gate.reference.run), gate.target.timeout);
    // A different micro-batch size would change the tensors' shapes.
    let shapes = [Key::Ubatch, Key::LogitRows].map(|key| first.run().runtime.settings.get_key_value(key.name()));
    let assignments = shapes.into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
    let float32 = LocalOptions { assignments, ..options.float32_on_cpu() };
    let compare = || {
        let [pass, plain] = match on_path {
            Some((name, failure)) => start(options, model)?.path_to_trace(first.run(), name, failure)?,
            None => start(options, model)?.pass_to_trace(request, token_hash).map(|pass| [pass.clone(), pass])?,
        };
        // Only one model is in memory at a time.
        let trace_each = |choice: NodeChoice| -> Result<Traces> {
            let [pass, plain] = [&pass, &plain].map(|it| TracedPass { choice: choice.clone(), ..it.clone() });
            let own = trace_all(start(&float32, model)?, &plain, None, "at float32")?;
            let run = trace_all(start(options, model)?, &pass, Some(&own.outputs), "with the run's settings")?;
            let original = original.map(|it| trace_all(start(&float32, it)?, &plain, None, "on the original"));
            Ok(Traces { run, own, original: original.transpose()? })
        };
        let is_long = plain.sequences.iter().any(|it| it.ids.len() > LONGEST_FULL_TRACE);
        if model.weights.engine() != Engine::Onnx || !is_long {
            return trace_each(NodeChoice::All).map(|traces| judge(&traces, found, on_path.is_some()));
        }
        let mut traces = trace_each(NodeChoice::Main)?;
        if let Some(TracedNode { name, .. }) = judge(&traces, found, on_path.is_some()).first {
            notice(format_args!("the error shows at {name}; tracing the nodes that feed it"));
            traces.merge(trace_each(NodeChoice::Feeding(name))?);
        }
        Ok(Layers { is_partial: true, ..judge(&traces, found, on_path.is_some()) })
    };
    let layers = compare().unwrap_or_else(|failure| Layers { problem: Some(failure), ..Layers::default() });
    let position =
        on_path.filter(|(name, _)| *name == PathName::Decode).and_then(|(_, failure)| failure.answer.parse().ok());
    Some(Layers { case: case.to_owned(), path: on_path.map(|(name, _)| name), position, ..layers })
}

impl Traced {
    fn by_key(&self) -> HashMap<&str, &Sketch> {
        self.nodes.iter().filter_map(|(node, sketch)| Some((node.key.as_str(), sketch.as_ref()?))).collect()
    }
}

fn judge(Traces { run, own, original }: &Traces, found: &Explanation, is_on_path: bool) -> Layers {
    let original = original.as_ref();
    let (own_nodes, original_nodes) = (own.by_key(), original.map(Traced::by_key));
    let measure = |(node, sketch): &(Node, Option<Sketch>)| {
        let (own, key) = (own_nodes.get(node.key.as_str())?, node.key.as_str());
        let original = original_nodes.as_ref().map(|nodes| nodes.get(key).copied());
        let arithmetic_error = sketch.as_ref().and_then(|sketch| sketch.error(own));
        let error = original.map_or(arithmetic_error, |original| sketch.as_ref()?.error(original?));
        let Node { name, op, layer, weights, .. } = node.clone();
        let (weights_error, hides_drift) = (original.flatten().and_then(|it| own.error(it)), sketch.is_none());
        let node = TracedNode { name, op, layer, weights, error, arithmetic_error, weights_error, hides_drift };
        Some(node).filter(|node| node.error.is_some() || hides_drift)
    };
    let nodes: Vec<TracedNode> = run.nodes.iter().filter_map(measure).collect();

    let by_arithmetic = run.outputs.error(&own.outputs).unwrap_or(0.0);
    let by_weights = original.and_then(|original| own.outputs.error(&original.outputs)).unwrap_or(0.0);
    let blames_arithmetic = found.causes.iter().any(|cause| cause.kind == CauseKind::Arithmetic);
    let has_other_tensors = original.is_some() && found.changed_tensors.as_ref().is_some_and(|all| !all.is_empty());
    let cause = if is_on_path {
        Some(CauseKind::Path)
    } else if blames_arithmetic && by_arithmetic > EXACT_ERROR.max(4.0 * by_weights) {
        Some(CauseKind::Arithmetic)
    } else {
        (has_other_tensors || by_weights > EXACT_ERROR).then_some(CauseKind::Weights)
    };
    // Weights are compared in float32 on both sides, so the only noise is float32 rounding.
    let (noise, error): (f64, fn(&TracedNode) -> Option<f64>) = match cause {
        Some(CauseKind::Arithmetic | CauseKind::Path) => {
            (EXACT_ERROR.max(by_arithmetic / GROWTH), |node| node.arithmetic_error)
        }
        _ => (EXACT_ERROR, |node| node.weights_error),
    };
    let place = cause.and_then(|_| nodes.iter().position(|node| error(node) > Some(noise)));
    let hidden = nodes[..place.unwrap_or(0)].iter().filter(|node| node.hides_drift);
    Layers {
        first: place.map(|place| nodes[place].clone()),
        fused: hidden.map(|node| node.name.clone()).collect(),
        cause: place.and(cause),
        against_original: original.is_some(),
        output_error: run.outputs.error(&original.unwrap_or(own).outputs),
        noise,
        nodes,
        ..Layers::default()
    }
}
