//! Suspecting the tokenizer where a reference holds no token ids. Other weights or arithmetic move every answer a
//! little; other tokens move some a lot, and the rest not at all.

use crate::gate::{Cause, CauseKind, Gate};
use crate::task::Request;
use crate::util::{count, scientific, some_of};
use crate::verdict::{CaseVerdict, JudgedRun, Rounding};

/// A case has not moved if the failing ones have moved this many times further.
const GAP: f64 = 2000.0;
/// A smaller gap will do where most of the passing cases keep it.
const COMMON_GAP: f64 = 300.0;
const FEWEST_UNMOVED: usize = 3;
/// A decision with a greater lead hardly moves, whatever the fault.
const SATURATED: f64 = 0.9;

/// What a tokenizer's normalizer may treat otherwise.
type Trait = (&'static str, fn(char) -> bool);
const TRAITS: [Trait; 3] = [
    ("upper-case letters", char::is_uppercase),
    ("characters outside ASCII", |c| !c.is_ascii()),
    ("digits", char::is_numeric),
];

pub fn cause(gate: &Gate, judged: &JudgedRun) -> Option<Cause> {
    let (scores, expected, observed) = (&judged.verdict().scores, gate.reference.run.by_id(), judged.run().by_id());
    let has_tokens = |case: &CaseVerdict| [&expected, &observed].iter().all(|run| run[case.id.as_str()].shows_tokens());
    let measured = scores.judged.iter().filter(|case| !case.questions.is_empty());
    let (passing, failing): (Vec<&CaseVerdict>, Vec<&CaseVerdict>) = measured.partition(|case| case.ok);
    if passing.len() < FEWEST_UNMOVED || failing.iter().all(|case| has_tokens(case)) {
        return None;
    }
    let (moved, rounding) = (drift_at(&failing, 0.5), Rounding::of(&gate.reference.run, judged.run()).allowance());
    let usual = Some(drift_at(&passing, 0.75)).filter(|usual| usual * COMMON_GAP < moved);
    let still = usual.unwrap_or(0.0).max(moved / GAP + rounding);
    let could_move = |case: &CaseVerdict| case.questions.values().any(|question| question.margin < SATURATED);
    let unmoved: Vec<&CaseVerdict> = passing.into_iter().filter(|it| it.max_dp <= still && could_move(it)).collect();
    if unmoved.len() < FEWEST_UNMOVED {
        return None;
    }
    let share_with = |cases: &[&CaseVerdict], test: fn(char) -> bool| {
        let text = |case: &CaseVerdict| expected[case.id.as_str()].request.as_ref().map(Request::state_text);
        cases.iter().filter(|case| text(case).is_some_and(|it| it.chars().any(test))).count() as f64
            / cases.len() as f64
    };
    let is_telling = |(_, test): &&Trait| share_with(&failing, *test) == 1.0 && share_with(&unmoved, *test) < 0.7;
    let common = TRAITS.iter().find(is_telling).map_or(String::new(), |(name, _)| format!(", each with {name}"));
    let evidence = format!(
        "{} moved ({}){common}, while {} are within {}, as no other weights would leave them",
        count(failing.len(), "case"),
        some_of(failing.iter().map(|case| &case.id), 3),
        unmoved.len(),
        scientific(drift_at(&unmoved, 1.0))
    );
    let next = "compare the tokenizer's normalizer (lower-casing, accents) with the original's; a reference from `driftgate record` holds token hashes, which settle it";
    Some(Cause::new(CauseKind::Tokens, evidence, next).suspected())
}

fn drift_at(cases: &[&CaseVerdict], quantile: f64) -> f64 {
    let mut drifts: Vec<f64> = cases.iter().map(|case| case.max_dp).collect();
    drifts.sort_by(f64::total_cmp);
    drifts[((drifts.len() - 1) as f64 * quantile) as usize]
}
