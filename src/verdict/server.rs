//! The ways in which a server is not set up as its reference needs: by its own claims, and by what it generated.

use super::generation::GenerationRules;
use super::policy::Policy;
use crate::run::{Generation, Mismatch, ModelInfo, PathName, PathResult, Run, ServerClaims};
use crate::settings::{Advice, Key};
use crate::util::{Failure, Outcome, ProblemKind, count};

pub fn server_problems(run: &Run, reference: &Run, policy: &Policy) -> Vec<Failure> {
    let Some(api) = run.runtime.api else { return Vec::new() };
    let (advice, claims, rules) = (Advice::of(api), &run.runtime.claims, GenerationRules::new(run, policy));
    let seen = |mismatch| first_case(run, |path, it| path.fault.clone().filter(|_| it.mismatch == Some(mismatch)));
    let problem = |kind, message: Option<String>, next: String| {
        message.map(|message| Failure::new(Outcome::Differs, message, next).of_kind(kind))
    };
    let problems = [
        problem(
            ProblemKind::ServerWeights,
            other_weights(claims, run, reference).filter(|_| !policy.allow_other_weights),
            format!(
                "{}; or, if these are the weights that you mean to serve, pass --allow-other-weights",
                advice.weights
            ),
        ),
        problem(
            ProblemKind::ServerTemplate,
            other_template(claims, reference).or(seen(Mismatch::Template)),
            format!("{}; or, if no client sends chats, pass --skip-path chat", advice.template),
        ),
        problem(
            ProblemKind::ServerSpecialToken,
            seen(Mismatch::Bos),
            "record the reference again from the GGUF that it serves, or convert that with the same add_bos_token"
                .into(),
        ),
        problem(
            ProblemKind::ServerSpecialToken,
            seen(Mismatch::EndToken),
            "its replies would not end: serve the reference's file, with the same eos_token_id and no override of it"
                .into(),
        ),
        problem(
            ProblemKind::ServerContext,
            seen(Mismatch::Context).or(smaller_context(claims, run, reference)),
            format!(
                "{}; or, if its clients need no more, record with a smaller --set context=N \
                 or pass --skip-path long-context",
                advice.context
            ),
        ),
        problem(
            ProblemKind::ServerSampler,
            first_case(run, |_, generation| rules.sampler_fault(generation)),
            format!(
                "a sampler default or a stop word is at work: {}; or, if it is intended, pass --allow-sampler",
                advice.sampler
            ),
        ),
    ];
    problems.into_iter().flatten().collect()
}

fn first_case(run: &Run, fault: impl Fn(&PathResult, &Generation) -> Option<String>) -> Option<String> {
    let mut faults = run.results.iter().filter_map(|result| {
        let fault = result.paths.values().find_map(|path| fault(path, path.generation.as_ref()?))?;
        Some(format!("case '{}': {fault}", result.id))
    });
    let first = faults.next()?;
    Some(match faults.count() {
        0 => first,
        more => format!("{first} (and {})", count(more, "more case")),
    })
}

fn other_template(claims: &ServerClaims, reference: &Run) -> Option<String> {
    let (prompt, layout) = claims.chat_prompt.as_ref().zip(reference.chat_layout.as_ref())?;
    let message =
        format!("the server's chat template gives {prompt:?}, and the reference's {:?}", layout.probe_prompt());
    (!layout.matches_probe(prompt)).then_some(message)
}

fn smaller_context(claims: &ServerClaims, run: &Run, reference: &Run) -> Option<String> {
    let (claimed, needed) = claims.context.zip(reference.context_size())?;
    let message = format!("the server says that its context is {claimed} tokens, and the reference's is {needed}");
    (claimed < needed && !run.skips(PathName::LongContext)).then_some(message)
}

/// Judged against the GGUF that the caller named, or else the reference's. Other formats have other sizes and types.
fn other_weights(claims: &ServerClaims, run: &Run, reference: &Run) -> Option<String> {
    let is_of_gguf = reference.runtime.settings.contains_key(Key::KvCache.name());
    let (ModelInfo { weight_types, weight_bytes, .. }, whose) = match run.package.weight_types.is_empty() {
        false => (&run.package, "the model's"),
        true => (is_of_gguf.then_some(&reference.package)?, "the reference's"),
    };
    let types = weight_types.join(", ");
    if !claims.weight_types.is_empty() {
        let message =
            format!("the server says that its weights are {}, and {whose} are {types}", claims.weight_types.join(", "));
        return (claims.weight_types != *weight_types).then_some(message);
    }
    let bytes = claims.weight_bytes?;
    let bits = claims.parameters.filter(|&count| count > 0).map(|count| 8.0 * bytes as f64 / count as f64);
    // An older reference has only its types.
    let is_quantized = weight_types.iter().any(|kind| !["F32", "F16", "BF16"].contains(&kind.as_str()));
    let differs = weight_bytes.map_or(bits.is_some_and(|bits| (bits < 16.0) != is_quantized), |ours| ours != bytes);
    let each = bits.map_or(String::new(), |bits| format!(" ({bits:.1} bits each)"));
    let ours = weight_bytes.map_or(String::new(), |bytes| format!(", in {bytes} bytes"));
    differs.then(|| format!("the server says that its weights take {bytes} bytes{each}, and {whose} are {types}{ours}"))
}
