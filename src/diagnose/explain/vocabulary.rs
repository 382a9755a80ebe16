//! A package's tokenizer.json against the vocabulary and the tokenizer inside its GGUF.

use std::collections::BTreeSet;

use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::gate::{Cause, CauseKind, Gate};
use crate::model::{Model, Weights};
use crate::run::TargetKind;
use crate::runner::worker::request;
use crate::settings::Engine;
use crate::task::Text;
use crate::util::{count, some_of};
use crate::verdict::JudgedRun;

const MOST_CASES: usize = 200;

/// The ids that mean one token to the tokenizer and another to the weights.
pub fn mismatches(model: &Model, ids: impl IntoIterator<Item = u32>) -> Vec<String> {
    let (Weights::Gguf { header, .. }, Some(profile)) = (&model.weights, model.profile()) else { return Vec::new() };
    // The converter spells SentencePiece's space both ways.
    let spelt = |token: &str| token.replace('▁', " ");
    let mismatch = |id: u32| {
        let (ours, theirs) = (profile.tokens.token(id)?, header.vocabulary.get(id as usize)?);
        (spelt(&ours) != spelt(theirs)).then(|| format!("{id} is '{ours}' in the tokenizer and '{theirs}' in the GGUF"))
    };
    ids.into_iter().collect::<BTreeSet<_>>().into_iter().filter_map(mismatch).collect()
}

pub fn cause(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let model = gate.model.filter(|model| model.weights.engine() == Engine::Llama)?;
    let (profile, expected) = (model.profile()?, gate.reference.run.by_id());
    let failing = first
        .verdict()
        .scores
        .failures
        .iter()
        .take(MOST_CASES)
        .filter_map(|case| expected[case.id.as_str()].request.as_ref());
    let rows = failing.filter_map(|request| profile.plan(request).ok()).flat_map(|plan| plan.sequences);
    let mismatches = mismatches(model, rows.flat_map(|row| [&row.ids, row.labels()].concat()));
    if mismatches.is_empty() {
        return splits_differently(gate, model, first);
    }
    let evidence = format!(
        "the tokenizer is not the GGUF's: the failing cases use {} that differ ({})",
        count(mismatches.len(), "token"),
        some_of(&mismatches, 2)
    );
    Some(Cause::new(CauseKind::Tokens, evidence, "use the tokenizer.json that these weights were converted with"))
}

/// llama.cpp's tokenizer is a separate implementation. It is the cause only if just the cases that it splits otherwise fail.
fn splits_differently(gate: &Gate, model: &Model, first: &JudgedRun) -> Option<Cause> {
    if gate.reference.run.runtime.target == TargetKind::Local {
        return None;
    }
    let (expected, verdict) = (gate.reference.run.by_id(), first.verdict());
    let passing = verdict.scores.judged.iter().filter(|case| case.ok && !case.questions.is_empty());
    let cases: Vec<_> = verdict.scores.failures.iter().take(MOST_CASES).chain(passing.take(MOST_CASES)).collect();
    let texts: Vec<String> = cases
        .iter()
        .map(|case| Some(expected[case.id.as_str()].request.as_ref()?.state_text()))
        .collect::<Option<_>>()?;
    let mut worker = gate.target.local()?.load_vocabulary(model, gate.target.timeout).ok()?;
    let encode = |text: &String| WorkerRequest::Tokenize { text: Text::Prompt(text.clone()), max_length: usize::MAX };
    let theirs: Vec<_> = texts
        .iter()
        .map(|it| request!(worker, encode(it), WorkerResponse::Tokenized(ids) => ids).ok())
        .collect::<Option<_>>()?;
    let first_difference = |(text, theirs): (&String, Vec<u32>)| {
        let ours = model.profile()?.tokens.encode(text).ok().filter(|ours| *ours != theirs)?;
        Some(ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count())
    };
    let positions: Vec<Option<usize>> = texts.iter().zip(theirs).map(first_difference).collect();
    let (failing, passing) = positions.split_at(verdict.scores.failures.len().min(MOST_CASES));
    let only_they_fail = failing.iter().all(Option::is_some) && 2 * passing.iter().flatten().count() <= passing.len();
    let position = (*failing.first()?).filter(|_| only_they_fail)?;
    let evidence = format!(
        "the GGUF's own tokenizer splits every failing state otherwise than tokenizer.json does (case '{}' from token {position})",
        cases[0].id
    );
    Some(Cause::new(
        CauseKind::Tokens,
        evidence,
        "tokenize with tokenizer.json wherever the model is served or recorded, or convert the GGUF again",
    ))
}
