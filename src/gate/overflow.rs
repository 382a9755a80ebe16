//! Finds out whether a graph that computes in float16 failed because a value overflowed.

use super::Gate;
use crate::model::Weights;
use crate::run::Overflow;
use crate::runner::Local;
use crate::util::Result;
use crate::verdict::JudgedRun;

/// These only move values, or write the infinities of a mask on purpose.
const NOT_ARITHMETIC: [&str; 8] = ["Cast", "CastLike", "ConstantOfShape", "Expand", "Log", "Pad", "Trilu", "Where"];

/// Runs the worst case again with every node's output exposed.
pub fn look_for_overflow(gate: &Gate, host: JudgedRun) -> JudgedRun {
    let is_half = |weights: &Weights| matches!(weights, Weights::Onnx { graph, .. } if graph.computes_in_float16);
    let is_suspect = gate.model.is_some_and(|model| model.arrays().is_some() && is_half(&model.weights));
    let worst = host.verdict().scores.failures.first().filter(|_| is_suspect && host.verdict().problems.is_empty());
    match worst.and_then(|case| trace(gate, &case.id).ok().flatten()) {
        Some(overflow) => host.again(Some(gate.reference), |run| run.overflow = Some(overflow)),
        None => host,
    }
}

fn trace(gate: &Gate, case: &str) -> Result<Option<Overflow>> {
    let request = gate.reference.run.results.iter().find(|result| result.id == case).and_then(|it| it.request.as_ref());
    let (Some(options), Some(model), Some(request)) = (gate.target.local(), gate.model, request) else {
        return Ok(None);
    };
    let local = Local::load(options, model, Some(&gate.reference.run), gate.target.timeout)?;
    let (pass, mut found) =
        (local.pass_to_trace(request, None)?, Overflow { case: case.into(), node: None, largest: 0.0 });
    let (mut start, mut is_masked) = (0, false);
    loop {
        let nodes = local.trace(&pass, start..usize::MAX, &|_| ())?.nodes;
        for (node, sketch) in &nodes {
            let [negative, positive] = sketch.infinities;
            if positive > 0 || (negative > 0 && !is_masked && !NOT_ARITHMETIC.contains(&node.op.as_str())) {
                return Ok(Some(Overflow { node: Some(format!("{} ({})", node.name, node.op)), ..found }));
            }
            is_masked |= negative > 0;
            found.largest = found.largest.max(sketch.largest_float16.into());
        }
        if nodes.is_empty() {
            return Ok(Some(found));
        }
        start += nodes.len();
    }
}
