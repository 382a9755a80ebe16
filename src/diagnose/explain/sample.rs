//! Chooses the worst cases to experiment on, so that all the experiments together cost less than one check.

use crate::gate::Gate;
use crate::run::{CaseResult, Run};
use crate::settings::{Engine, Key, Reading};
use crate::task::{Answers, Sequence, prefixes};
use crate::verdict::Verdict;

/// The fraction of a plain check's tokens to spend. The rest is left for reloading the model for each experiment.
const BUDGET: f64 = 0.5;
const MOST_CASES: usize = 24;

/// The failing cases whose tokens match the reference, worst first.
pub fn choose(gate: &Gate, first: &Run, verdict: &Verdict, experiments: usize) -> Vec<CaseResult> {
    let expected = gate.reference.run.by_id();
    // A question can be run without the rest of its request only if questions never share a forward pass.
    let separable =
        gate.model.is_some_and(|model| model.weights.engine() == Engine::Llama && model.profile().is_some())
            && first.runtime.setting(Key::BatchRows) == Some(1)
            && first.runtime.setting(Key::Reading).is_some_and(|reading: Reading| reading != Reading::Shared);
    let failures = verdict.scores.failures.iter();
    let comparable = failures
        .filter(|case| !case.tokenized_differently && case.questions.each().all(|question| !question.tokens_differ));
    let candidates = comparable.map(|case| {
        let (whole, worst) =
            (expected[case.id.as_str()], case.failing().max_by(|a, b| a.1.gravity().total_cmp(&b.1.gravity())));
        worst.filter(|_| separable).and_then(|(id, _)| only_question(whole, &id)).unwrap_or_else(|| whole.clone())
    });

    let cost = |results: &[CaseResult]| cost(gate, results, first.runtime.shares_prefixes);
    let all = &gate.reference.run.results;
    let measured = &all[..all.len().min(200)];
    let mut left = BUDGET * cost(measured) * (all.len() as f64 / measured.len() as f64) / experiments as f64;
    let (mut chosen, mut too_costly) = (Vec::new(), Vec::new());
    for case in candidates.take(4 * MOST_CASES) {
        let price = cost(std::slice::from_ref(&case));
        if price <= left && chosen.len() < MOST_CASES {
            left -= price;
            chosen.push(case);
        } else {
            too_costly.push((price, case));
        }
    }
    let cheapest = too_costly.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, case)| case);
    if chosen.is_empty() { Vec::from_iter(cheapest) } else { chosen }
}

fn only_question(whole: &CaseResult, id: &str) -> Option<CaseResult> {
    let request = whole.request.as_ref()?;
    let request = request.with_questions(&[request.questions().swap_remove_entry(id)?].into()).ok()?;
    let answers = Answers::from([(id.to_owned(), whole.answers.get(id)?.clone())]).into();
    Some(CaseResult { request_sha256: request.sha256().to_owned(), request: Some(request), answers, ..whole.clone() })
}

/// The cost in tokens for a local decision package, in characters for other local models, or else in requests.
fn cost(gate: &Gate, results: &[CaseResult], shares_prefixes: bool) -> f64 {
    let Some(model) = gate.model else { return results.len() as f64 };
    let Some(profile) = model.profile() else { return results.iter().map(|it| 1.0 + it.characters as f64).sum() };
    let plans = results.iter().filter_map(|result| profile.plan(result.request.as_ref()?).ok());
    let sequences: Vec<Sequence> = plans.flat_map(|plan| plan.sequences).collect();
    let mut sorted: Vec<&Sequence> = sequences.iter().collect();
    sorted.sort();
    (if shares_prefixes { prefixes::cost(&sorted) } else { sorted.iter().map(|it| it.ids.len()).sum() }) as f64
}
