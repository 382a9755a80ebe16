//! Turns saved runs into a baseline, and refuses those that are not merely noisy.

use super::baseline::{Approval, ApprovedRun, Baseline, Errors, mixes_requests};
use super::judge::JudgedRun;
use super::policy::Policy;
use super::ratio::MOST_LOSS;
use super::reference::Reference;
use super::thresholds::QuestionRef;
use crate::run::{CaveatKind, PathName, Run};
use crate::util::{Failure, Result, count, scientific};

const NEXT: &str = "approve a healthy host again with `driftgate approve`, or pass another run";
/// The largest share of an output's integers or strings that may change in a baseline.
const MOST_CHANGES: f64 = 0.25;

/// Accepts any drift, but no NaN, fallback or other tokenization.
pub fn any_drift(policy: &Policy) -> Policy {
    Policy { max_abs_dp: f64::MAX, max_flip_rate: 1.0, ..policy.only_allowances() }
}

/// Each run comes with its name.
pub fn baseline_of(runs: Vec<(String, Run)>, reference: &Reference, policy: &Policy) -> Result<Baseline> {
    let mut baseline = Baseline::default();
    for (name, run) in runs {
        let refuse = |why: String| Failure::invalid(format!("{name} cannot be a baseline: {why}"), NEXT);
        if run.approved_for.as_ref().is_some_and(|it| *it != reference.run.recording_id()) {
            return Err(refuse("it is stale, since the reference has been recorded again".into()));
        }
        let host = JudgedRun::new(run, Some(reference), &any_drift(policy));
        let (run, verdict) = (host.run(), host.verdict());
        let fault = verdict
            .scores
            .failures
            .first()
            .map(|case| format!("case '{}': {}", case.id, case.reason.as_deref().unwrap_or("it fails")));
        let summary_only = run.summary.as_ref().map(|_| "it has no answers".to_owned());
        summary_only
            .or(verdict.problems.first().map(|it| it.message.clone()))
            .or(fault)
            .map_or(Ok(()), |why| Err(refuse(why)))?;
        if let Some(path) = verdict.scores.paths.iter().find(|path| path.mean_loss > MOST_LOSS) {
            let (name, measure, loss) = (path.path.name, run.task.loss_name(), scientific(path.mean_loss));
            return Err(refuse(format!(
                "its mean {measure} in the {name} path is {loss}, and rounding explains at most {MOST_LOSS}"
            )));
        }
        if reference.has_other_weights(run) {
            let message =
                "the baseline has other weights than the reference, so the loss from quantizing them can hide a fault";
            baseline.caveats.push(CaveatKind::BaselineOfOtherWeights.because(message));
        }
        baseline.widest_flip = verdict.scores.questions().map(|it| it.flip_gap).fold(baseline.widest_flip, f64::max);
        for output in &verdict.scores.outputs {
            let most = baseline.outputs.entry(output.name.clone()).or_default();
            *most = most.max(output.max_drift.unwrap_or(0.0));
            let Some(totals) = output.totals.as_ref().filter(|totals| totals.changed > 0) else { continue };
            let (name, share) = (&output.name, totals.changed as f64 / totals.elements as f64);
            if share > MOST_CHANGES {
                return Err(refuse(format!(
                    "{} of {} of the output {name} changed, which is more than rounding explains",
                    totals.changed,
                    count(totals.elements, "element")
                )));
            }
            let [overall, in_one_case] = baseline.changes.entry(name.clone()).or_default();
            (*overall, *in_one_case) = (overall.max(share), in_one_case.max(totals.most_changed));
        }
        baseline.runs.push(errors_of(&host, reference));
    }
    Ok(baseline)
}

fn errors_of(host: &JudgedRun, reference: &Reference) -> ApprovedRun {
    let (run, verdict) = (host.run(), host.verdict());
    let (rules, expected, observed) = (reference.rules(run, &verdict.policy), reference.run.by_id(), run.by_id());
    let (mut alone, mut in_a_batch) = (Errors::default(), Errors::default());
    for case in &verdict.scores.judged {
        case.questions
            .peek()
            .iter()
            .filter(|(_, it)| it.has_an_error())
            .for_each(|(id, question)| alone.add(&case.id, id, question.error.root));
        let (expected, observed) = (expected[case.id.as_str()], observed[case.id.as_str()]);
        let batched = observed.paths.get(&PathName::Batch).filter(|_| run.package.quantizes_activations);
        for (id, answer) in
            batched.iter().flat_map(|path| &path.answers).filter(|(id, _)| case.questions.contains_key(*id))
        {
            let question = rules.judge_question(QuestionRef::of(expected, id), &expected.answers[id], answer);
            question
                .filter(|it| it.has_an_error())
                .inspect(|question| in_a_batch.add(&case.id, id, question.error.root));
        }
    }
    let Run { label, checked_at, runtime, .. } = run.with_results(Vec::new());
    let approval = Approval { label, checked_at, device: runtime.device, backend: runtime.backend };
    ApprovedRun { approval, alone, in_a_batch, mixes_requests: mixes_requests(run) }
}
