//! Why a server fails: what its verdict already shows, what can be reproduced here, and failing that, the suspects.

use super::reproduce::reproduce;
use crate::gate::{Cause, CauseKind, Explanation, Gate};
use crate::model::OpenOptions;
use crate::run::{PathName, Run};
use crate::settings::Advice;
use crate::util::{Failure, ProblemKind, scientific, some_of};
use crate::verdict::{JudgedRun, truncated_texts};

/// With no causes, the search goes on with the experiments that any target gets.
pub fn explain(gate: &Gate, first: &JudgedRun, options: &OpenOptions) -> Option<Explanation> {
    let (run, scores) = (first.run(), &first.verdict().scores);
    let advice = Advice::of(run.runtime.api?);
    let scaled = || {
        Cause::new(CauseKind::Pooling, "only the vectors' norms differ: one side normalizes".into(), advice.normalize)
    };
    let mut causes = Vec::from_iter(first.verdict().problems.iter().filter_map(of_problem));
    causes.extend(other_header(run, &gate.reference.run, &advice));
    causes.extend(scores.differ_in_length_alone().then(scaled));
    // These say nothing about the answers to short texts, which may have a cause of their own.
    let is_partial = |it: &Cause| matches!(it.kind, CauseKind::Template | CauseKind::Context | CauseKind::Sampler);
    let texts_drift = scores.failures.iter().any(|case| case.failing().next().is_some());
    let mut explanation = Explanation::default();
    if causes.iter().all(is_partial) && (causes.is_empty() || texts_drift) {
        explanation = reproduce(gate, first, options, &advice).unwrap_or_default();
    }
    causes.append(&mut explanation.causes);
    if causes.is_empty() {
        causes.extend(truncated_texts(run, scores).map(|it| Cause::new(CauseKind::Tokens, it, advice.length)));
    }
    Some(Explanation { causes, ..explanation })
}

fn of_problem(problem: &Failure) -> Option<Cause> {
    let kind = match problem.kind {
        ProblemKind::ServerWeights => CauseKind::Weights,
        ProblemKind::ServerTemplate => CauseKind::Template,
        ProblemKind::ServerSpecialToken => CauseKind::Tokens,
        ProblemKind::ServerContext => CauseKind::Context,
        ProblemKind::ServerSampler => CauseKind::Sampler,
        _ => return None,
    };
    Some(Cause::new(kind, problem.message.clone(), &problem.next))
}

/// Ollama shows its GGUF's header.
fn other_header(run: &Run, reference: &Run, advice: &Advice) -> Option<Cause> {
    let number = |text: &str| text.parse::<f32>().ok();
    let changed = Vec::from_iter(run.runtime.claims.attributes.iter().filter_map(|(key, now)| {
        let was = reference.attributes.get(key).filter(|_| !key.ends_with(".context_length"))?;
        (number(was)? != number(now)?).then_some((key, was, now))
    }));
    let (kind, next) = match changed.first()?.0 {
        key if key.contains(".rope.") => (CauseKind::Rope, advice.rope),
        key if key.ends_with(".pooling_type") => (CauseKind::Pooling, advice.pooling),
        _ => (CauseKind::Weights, advice.weights),
    };
    let changes = some_of(changed.iter().map(|(key, was, now)| format!("{key} is {now}, and was {was}")), 3);
    Some(Cause::new(kind, format!("the server says that in its GGUF's header, {changes}"), next))
}

/// The size of a drift is no evidence of its cause, so this only lists what can cause one.
pub fn suspects(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let (run, scores) = (first.run(), &first.verdict().scores);
    let advice = Advice::of(run.runtime.api?);
    let (is_causal, is_embedding) = (run.task.is_causal(), run.task.gives_vectors());
    let suspects = [
        (is_causal, "a quantized KV cache", advice.kv_cache),
        (is_causal, "another RoPE base or scaling", advice.rope),
        (is_embedding, "other pooling", advice.pooling),
        (true, "other weights", advice.weights),
        (true, "reduced precision", advice.arithmetic),
    ];
    let (names, steps): (Vec<_>, Vec<_>) = suspects.into_iter().filter(|it| it.0).map(|it| (it.1, it.2)).unzip();
    let (tried, next) = match gate.model {
        // The rounding of quantized activations differs between hosts, and changes that of a quantized cache.
        Some(model) if is_causal && model.weights.is_quantized() => (
            "no trial gives the server's answers, but with quantized weights none can rule out the cache",
            steps.join("; "),
        ),
        Some(_) => ("nothing that was tried here gives the server's answers", steps.join("; ")),
        None => {
            ("none was tested", format!("name the model's file, so that they are tried here; or {}", steps.join("; ")))
        }
    };
    let most = scores.paths.iter().map(|path| path.max_abs_dp).fold(0.0, f64::max);
    let evidence = format!("the max drift is {}. The suspects are {}, and {tried}", scientific(most), names.join(", "));
    Some(Cause::new(CauseKind::Unknown, evidence, &next))
}

/// What to look at when a server is right for one short request at a time.
pub fn suspect_on(path: PathName) -> &'static str {
    match path {
        PathName::Batch => "how the server batches a list: the order of its results, its padding and its slots",
        PathName::Repeat => "what the server keeps between requests: a response cache, or a sequence's state",
        PathName::Chat => "the server's chat template, and any default system prompt",
        PathName::LongContext => {
            "what depends on length: the server's RoPE scaling, a sliding window, or a context shift"
        }
        _ => "what the server does only while it generates: its KV cache, its decode kernels and speculative decoding",
    }
}
