//! The causes that the evidence excludes.

use super::evidence::Evidence;
use crate::gate::{Cause, CauseKind, Gate, RuledOut};
use crate::util::count;
use crate::verdict::JudgedRun;

pub fn list(gate: &Gate, first: &JudgedRun, evidence: &Evidence, causes: &[Cause]) -> Vec<RuledOut> {
    let has_questions = gate.reference.run.task.has_questions();
    let float32 = evidence.float32.as_ref().map(|host| {
        let how = if host.verdict().passed { "passes" } else { "fails too, on" };
        let temperature = if evidence.fits.is_empty() { "" } else { ", at the fitted temperature" };
        (
            host.verdict().passed,
            format!("float32 on the CPU {how} {}{temperature}", count(host.verdict().scores.cases, "case")),
        )
    });
    let at_float32 = |passed: bool| float32.clone().filter(|it| it.0 == passed).map(|(_, text)| text);
    let no_fit = || at_float32(false).map(|_| "no temperature makes float32 pass".to_owned());
    let reasons = [
        (CauseKind::Tokens, has_the_same_tokens(gate, first).then(|| "the token ids are the reference's".to_owned())),
        (CauseKind::Noise, evidence.again.as_ref().map(|_| "asked twice, the answers agree".to_owned())),
        (CauseKind::Weights, at_float32(true)),
        (CauseKind::Calibration, at_float32(true).or_else(no_fit).filter(|_| has_questions)),
        (CauseKind::Arithmetic, at_float32(false).filter(|_| evidence.again.is_some())),
    ];
    let unnamed = reasons.into_iter().filter(|(kind, _)| causes.iter().all(|cause| cause.kind != *kind));
    unnamed.filter_map(|(kind, evidence)| Some(RuledOut { kind, evidence: evidence? })).collect()
}

fn has_the_same_tokens(gate: &Gate, first: &JudgedRun) -> bool {
    let (expected, observed) = (gate.reference.run.by_id(), first.run().by_id());
    let failures = &first.verdict().scores.failures;
    failures.iter().all(|case| {
        !case.fails_with_other_tokens() && [&expected, &observed].iter().all(|run| run[case.id.as_str()].shows_tokens())
    })
}
