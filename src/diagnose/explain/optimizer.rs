//! Finds the ONNX Runtime optimizer passes that are at fault, by disabling them.

use super::experimenter::{Experimenter, Trial};
use super::trials::Change;
use crate::gate::{Cause, CauseKind, Explanation};
use crate::settings::{Engine, Key, Optimization, Passes};
use crate::util::{Outcome, notice};
use crate::verdict::{JudgedRun, Reference};

/// If more passes than this are at fault, a lower optimization level is better advice.
const MOST_PASSES: usize = 3;

/// The fewest passes to disable, on top of `base`, so that a run of `sample` is `good`.
pub fn find_passes(
    lab: &mut Experimenter,
    sample: &Reference,
    base: &Change,
    good: fn(&JudgedRun) -> bool,
) -> Option<Trial> {
    let given = lab.gate.target.local()?.assignments.get(Key::DisabledPasses.name());
    let Passes(mut found) = given.and_then(|passes| passes.parse().ok()).unwrap_or_default();
    let without = |passes: Vec<String>| base.clone().and(&Change::set(Key::DisabledPasses, Passes(passes)).assignments);
    let mut suspects: Vec<String> = Passes::known().collect();
    notice(format_args!("bisecting the optimizer's {} passes", suspects.len()));
    for _ in 0..MOST_PASSES {
        let is_enough = |count: usize| good(&lab.try_quietly(sample, &without([&found, &suspects[..count]].concat())));
        // The shortest prefix of the list that is enough must end with a pass that is at fault.
        let last = Vec::from_iter(1..=suspects.len()).partition_point(|&count| !is_enough(count));
        found.push(suspects.get(last)?.clone());
        suspects.truncate(last);
        if good(&lab.try_quietly(sample, &without(found.clone()))) {
            return Some(lab.try_on(sample, without(found)));
        }
    }
    None
}

/// Explains a graph that loads only with the optimizer disabled.
pub fn explain_loading(lab: &mut Experimenter, first: &JudgedRun) -> Option<Explanation> {
    let (gate, run) = (lab.gate, first.run());
    let broke =
        run.error.as_ref().is_some_and(|error| matches!(error.outcome, Outcome::CouldNotRun | Outcome::Invalid));
    let optimized =
        run.runtime.setting(Key::Optimization).is_some_and(|level: Optimization| level != Optimization::Disable);
    if !broke || !optimized || gate.model?.weights.engine() != Engine::Onnx || !run.results.is_empty() {
        return None;
    }
    let answered = gate.reference.run.results.iter().filter(|result| !result.answers.is_empty());
    let shortest = gate.reference.with_results(vec![answered.min_by_key(|result| result.characters)?.clone()]);
    let runs: fn(&JudgedRun) -> bool = |host| host.run().error.is_none();
    let unoptimized = lab.try_on(&shortest, Change::set(Key::Optimization, Optimization::Disable));
    if !runs(&unoptimized.host) {
        return None;
    }
    let change = find_passes(lab, &shortest, &Change::default(), runs).unwrap_or(unoptimized).change;
    let (args, trial) = (change.args().join(" "), lab.try_on_all(change));
    let culprit = trial.change.assignments.get(Key::DisabledPasses.name());
    let culprit = culprit.map_or("optimizer".to_owned(), |passes| format!("optimizer pass {passes}"));
    let fix = trial.host.verdict().passed.then(|| trial.as_fix());
    let next = match fix {
        Some(_) => "serve with the settings of the fix, or with another version of ONNX Runtime".to_owned(),
        None => format!("the graph then loads, but its answers differ: add {args}, and run explain again"),
    };
    let evidence = format!("{}'s {culprit} breaks this graph, which runs with {args}", run.runtime.backend);
    let causes = vec![Cause::new(CauseKind::Loading, evidence, &next).confirmed()];
    Some(Explanation { causes, fix, ..Explanation::default() })
}
