//! Judges the outputs of a graph other than the one that the answers come from, since a client may read any of them.

use super::baseline::Baseline;
use super::budget::Budget;
use super::case::CaseVerdict;
use super::elements::{OutputVerdict, totals_by_output};
use super::policy::Policy;
use crate::run::{CaseResult, Caveat, CaveatKind, OutputRole, PathName, Run};
use crate::task::{Answer, value_of};
use crate::util::{scientific, some_of};

/// How far one case's output is from one thing that it should equal.
struct Gap {
    drift: f64,
    from: &'static str,
}

/// Fails each case whose output is wrong. Under `--quantile`, each output has a budget of its own.
pub fn judge_outputs(judged: &mut [CaseVerdict], run: &Run, reference: &Run, policy: &Policy) -> Vec<OutputVerdict> {
    if run.task.takes_tensors() {
        return totals_by_output(judged, run, reference, policy);
    }
    let (expected, observed, mut verdicts) = (reference.by_id(), run.by_id(), Vec::new());
    let others = |run: &Run| {
        Vec::from_iter(
            run.package.outputs.iter().filter(|(_, role)| **role != OutputRole::Main).map(|(name, _)| name.clone()),
        )
    };
    // Only a graph has outputs, so a GGUF or a server lacks none.
    let is_gone = |name: &String| !run.package.outputs.is_empty() && !run.package.outputs.contains_key(name);
    for name in others(run).into_iter().chain(others(reference).into_iter().filter(is_gone)) {
        let (mut drifts, mut wrong) = (Vec::new(), Vec::new());
        let approved = policy.baseline.as_ref().and_then(|baseline| baseline.outputs.get(&name));
        let tolerance = policy
            .max_abs_dp
            .max(approved.map_or(0.0, |&drift| Baseline::largest_allowed(drift, policy.max_drift_ratio)));
        for case in judged.iter_mut().filter(|case| !case.questions.is_empty()) {
            let gaps = gaps(&name, run, [expected[case.id.as_str()], observed[case.id.as_str()]], case);
            drifts.extend(gaps.iter().filter(|gap| gap.from != UNPADDED).map(|gap| gap.drift));
            let fault = match gaps.into_iter().find(|gap| gap.drift > tolerance) {
                _ if is_gone(&name) => "is gone".to_owned(),
                Some(Gap { drift: f64::MAX, from }) => format!("has a different size from {from}"),
                Some(Gap { drift, from }) => format!("is {} away from {from}", scientific(drift)),
                None => continue,
            };
            wrong.push((case, fault));
        }
        let cases = observed.values().filter(|result| !result.answers.is_empty()).count();
        let passed = wrong.len() <= Budget::new(policy, [cases; 2]).over_tolerance.allowed
            && !is_gone(&name)
            && !drifts.contains(&f64::MAX);
        for (case, fault) in wrong.into_iter().filter(|(case, _)| !passed && case.ok) {
            (case.ok, case.reason) = (false, Some(format!("the graph's output {name} {fault}")));
        }
        verdicts.push(OutputVerdict { name, passed, max_drift: drifts.into_iter().reduce(f64::max), totals: None });
    }
    verdicts
}

const UNPADDED: &str = "itself in the batch path";

fn gaps(name: &str, run: &Run, [expected, observed]: [&CaseResult; 2], case: &CaseVerdict) -> Vec<Gap> {
    let Some(values) = observed.outputs.peek().get(name).map(Answer::numbers) else { return Vec::new() };
    let (outputs, answers) = (expected.outputs.peek(), expected.answers.peek());
    // An index of the top label changes with it, and that change has been judged.
    let follows_a_flip = case.questions.each().any(|it| it.flipped()) && values.iter().all(|it| it.fract() == 0.0);
    let other_name = || outputs.get("token_embeddings").filter(|_| name == "last_hidden_state");
    let own = outputs.get(name).or_else(other_name).filter(|_| !follows_a_flip);
    let own = own.map(|was| Gap { drift: distance(&was.numbers(), &values, 1.0), from: "the reference's" });
    let answer = answers.first().filter(|_| run.package.outputs.get(name) == Some(&OutputRole::Answer));
    let answer = answer.map(|(_, answer)| answer.numbers()).map(|answer| Gap {
        drift: distance(&answer, &finished(&values, &answer, run), f64::MIN_POSITIVE),
        from: "the reference's answer",
    });
    // An output that grows with the padding has a token axis under another name.
    let batched = observed.paths.get(&PathName::Batch).and_then(|path| path.outputs.get(name)).map(Answer::numbers);
    let padded = batched
        .filter(|it| it.len() <= values.len())
        .map(|it| Gap { drift: distance(&values, &it, 1.0), from: UNPADDED });
    [answer, own, padded].into_iter().flatten().collect()
}

/// The graph's pooled output as a server returns it. Either of the two may be the one that normalizes.
fn finished(values: &[f64], answer: &[f64], run: &Run) -> Vec<f64> {
    let is_normalized = value_of(&run.preprocessing.normalize) == Some(true) || (norm(values) - 1.0).abs() < 0.005;
    let kept = &values[..value_of(&run.preprocessing.truncate_dim).unwrap_or(usize::MAX).min(values.len())];
    let scale = if is_normalized && norm(kept) > 0.0 { norm(answer) / norm(kept) } else { 1.0 };
    kept.iter().map(|value| value * scale).collect()
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Relative to the norm of `was`, or to `least` if that is larger. The largest number if the two differ in size.
fn distance(was: &[f64], now: &[f64], least: f64) -> f64 {
    let difference = Vec::from_iter(was.iter().zip(now).map(|(was, now)| was - now));
    if was.len() == now.len() { (norm(&difference) / norm(was).max(least)).min(f32::MAX.into()) } else { f64::MAX }
}

pub fn uncompared_outputs(outputs: &[OutputVerdict]) -> Option<Caveat> {
    let names = Vec::from_iter(outputs.iter().filter(|it| it.passed && it.max_drift.is_none()).map(|it| &it.name));
    let message = format!(
        "the reference has no values for these outputs of the graph, so they were checked at most for NaN: {}",
        some_of(&names, 8)
    );
    (!names.is_empty()).then(|| CaveatKind::UncomparedOutputs.because(message))
}
