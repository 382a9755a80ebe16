//! Finding out whether the tokenizer is the cause.

use std::collections::BTreeSet;

use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::gate::{Cause, CauseKind, Gate};
use crate::model::{Model, Weights};
use crate::run::TargetKind;
use crate::runner::worker::request;
use crate::settings::Engine;
use crate::task::{Request, Text};
use crate::util::{count, scientific, some_of};
use crate::verdict::{CaseVerdict, JudgedRun, Rounding};

const MOST_CASES: usize = 200;

/// Describes the ids that map to different tokens in the tokenizer and in the GGUF.
pub fn mismatches(model: &Model, ids: impl IntoIterator<Item = u32>) -> Vec<String> {
    let (Weights::Gguf { header, .. }, Some(profile)) = (&model.weights, model.profile()) else { return Vec::new() };
    // The GGUF converter writes SentencePiece's space as either `▁` or a plain space.
    let normalized = |token: &str| token.replace('▁', " ");
    let mismatch = |id: u32| {
        let (ours, theirs) = (profile.tokens.token(id)?, header.vocabulary.get(id as usize)?);
        (normalized(&ours) != normalized(theirs))
            .then(|| format!("{id} is '{ours}' in the tokenizer and '{theirs}' in the GGUF"))
    };
    ids.into_iter().collect::<BTreeSet<_>>().into_iter().filter_map(mismatch).collect()
}

/// Compares a package's tokenizer.json with the vocabulary and the tokenizer inside its GGUF.
pub fn compare_with_gguf(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let model = gate.model.filter(|model| model.weights.engine() == Engine::Llama)?;
    let (profile, expected) = (model.profile()?, gate.reference.run.by_id());
    let failures = first.verdict().scores.failures.iter().take(MOST_CASES);
    let failing = failures.filter_map(|case| expected[case.id.as_str()].request.as_ref());
    let sequences = failing.filter_map(|request| profile.plan(request).ok()).flat_map(|plan| plan.sequences);
    let mismatches = mismatches(model, sequences.flat_map(|it| [&it.ids, it.labels()].concat()));
    if mismatches.is_empty() {
        return tokenizes_differently(gate, model, first);
    }
    let (tokens, examples) = (count(mismatches.len(), "token"), some_of(&mismatches, 2));
    let evidence = format!("the tokenizer does not match the GGUF on {tokens} in the failing cases ({examples})");
    Some(Cause::new(CauseKind::Tokens, evidence, "use the tokenizer.json that these weights were converted with"))
}

/// llama.cpp has its own tokenizer implementation. It is the cause only if it tokenizes every failing case differently,
/// and at most half of the passing ones.
fn tokenizes_differently(gate: &Gate, model: &Model, first: &JudgedRun) -> Option<Cause> {
    if gate.reference.run.runtime.target == TargetKind::Local {
        return None;
    }
    let (expected, verdict) = (gate.reference.run.by_id(), first.verdict());
    let passing = verdict.scores.judged.iter().filter(|case| case.ok && !case.questions.is_empty());
    let cases: Vec<_> = verdict.scores.failures.iter().take(MOST_CASES).chain(passing.take(MOST_CASES)).collect();
    let mut worker = gate.target.local()?.load_vocabulary(model, gate.target.timeout).ok()?;
    // For each case, the first position at which the two tokenizers disagree.
    let mut positions = Vec::new();
    for case in &cases {
        let text = expected[case.id.as_str()].request.as_ref()?.state_text();
        let tokenize = WorkerRequest::Tokenize { text: Text::Prompt(text.clone()), max_length: usize::MAX };
        let theirs = request!(worker, tokenize, WorkerResponse::Tokenized(ids) => ids).ok()?;
        let ours = model.profile()?.tokens.encode(&text).ok().filter(|ours| *ours != theirs);
        positions.push(ours.map(|ours| ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count()));
    }
    let (failing, passing) = positions.split_at(verdict.scores.failures.len().min(MOST_CASES));
    let only_they_fail = failing.iter().all(Option::is_some) && 2 * passing.iter().flatten().count() <= passing.len();
    let position = (*failing.first()?).filter(|_| only_they_fail)?;
    let evidence = format!(
        "the GGUF tokenizes every failing state differently from tokenizer.json (case '{}' from token {position})",
        cases[0].id
    );
    let next = "tokenize with tokenizer.json wherever the model is served or recorded, or convert the GGUF again";
    Some(Cause::new(CauseKind::Tokens, evidence, next))
}

/// A case counts as unchanged if the failing cases drift this many times more.
const GAP: f64 = 2000.0;
/// A smaller ratio is enough if it holds for most of the passing cases.
const COMMON_GAP: f64 = 300.0;
const FEWEST_UNMOVED: usize = 3;
/// An answer with a larger margin than this hardly drifts, whatever the fault.
const SATURATED: f64 = 0.9;

/// Kinds of character that tokenizers' normalizers may treat differently.
type Trait = (&'static str, fn(char) -> bool);
const TRAITS: [Trait; 3] = [
    ("upper-case letters", char::is_uppercase),
    ("characters outside ASCII", |c| !c.is_ascii()),
    ("digits", char::is_numeric),
];

/// Suspects the tokenizer where the reference has no token ids. Different weights or arithmetic move every answer a
/// little, whereas different tokens move some answers a lot and the rest not at all.
pub fn suspect_from_drift(gate: &Gate, judged: &JudgedRun) -> Option<Cause> {
    let (scores, expected, observed) = (&judged.verdict().scores, gate.reference.run.by_id(), judged.run().by_id());
    let has_tokens = |case: &CaseVerdict| [&expected, &observed].iter().all(|run| run[case.id.as_str()].shows_tokens());
    let measured = scores.judged.iter().filter(|case| !case.questions.is_empty());
    let (passing, failing): (Vec<&CaseVerdict>, Vec<&CaseVerdict>) = measured.partition(|case| case.ok);
    if !judged.run().takes_text() || passing.len() < FEWEST_UNMOVED || failing.iter().all(|case| has_tokens(case)) {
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
    let separates = |(_, test): &&Trait| share_with(&failing, *test) == 1.0 && share_with(&unmoved, *test) < 0.7;
    let common = TRAITS.iter().find(separates).map_or(String::new(), |(name, _)| format!(", each with {name}"));
    let evidence = format!(
        "{} drifted ({}){common}, while {} are within {}; different weights would affect them all",
        count(failing.len(), "case"),
        some_of(failing.iter().map(|case| &case.id), 3),
        unmoved.len(),
        scientific(drift_at(&unmoved, 1.0))
    );
    let next = "compare the tokenizer's normalizer (lower-casing, accents) with the original's; \
                a reference from `driftgate record` has token hashes, which would confirm this";
    Some(Cause::new(CauseKind::Tokens, evidence, next).suspected())
}

fn drift_at(cases: &[&CaseVerdict], quantile: f64) -> f64 {
    let mut drifts: Vec<f64> = cases.iter().map(|case| case.max_dp).collect();
    drifts.sort_by(f64::total_cmp);
    drifts[((drifts.len() - 1) as f64 * quantile) as usize]
}
