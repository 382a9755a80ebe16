//! Decides which causes the evidence supports, and which it rules out.

use super::experimenter::Evidence;
use super::temperature::Fit;
use super::{arithmetic, remainder, server, tokenizer};
use crate::gate::{Cause, CauseKind, Gate, RuledOut, Shares};
use crate::run::{FactKind, PathName};
use crate::util::{count, scientific, some_of};
use crate::verdict::{JudgedRun, Rounding, changed, distance};

/// The model's input differs from the reference's.
pub fn input(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let (failures, expected, observed) =
        (&first.verdict().scores.failures, gate.reference.run.by_id(), first.run().by_id());
    let files =
        changed(&gate.reference.run, first.run(), |kind| matches!(kind, FactKind::InputFile | FactKind::MaxLength));
    let files = files.map_or(String::new(), |files| format!("; changed since the reference: {files}"));
    let retokenized: Vec<&String> =
        failures.iter().filter(|case| case.fails_with_other_tokens()).map(|case| &case.id).collect();
    let refused_once =
        |id: &&String| expected[id.as_str()].refusal.is_some() != observed[id.as_str()].refusal.is_some();
    let refused: Vec<&String> = failures.iter().map(|case| &case.id).filter(refused_once).collect();
    let (ids, what, next) = if !retokenized.is_empty() {
        let next = match first.run().task.has_questions() {
            true => "restore the tokenizer and the template or prompt that the reference was recorded with",
            false => "use the same --max-length and the same tokenizer as when the reference was recorded",
        };
        (retokenized, "had different token ids from the reference", next)
    } else {
        let next = "compare the limits and the template with those that the reference was recorded with";
        (refused, "had a refusal in only one of the run and the reference", next)
    };
    let evidence = format!("{} {what} ({}){files}", count(ids.len(), "failing case"), some_of(&ids, 3));
    (!ids.is_empty()).then(|| Cause::new(CauseKind::Tokens, evidence, next))
}

/// The token embeddings were pooled or normalized differently.
pub fn pooling(gate: &Gate, first: &JudgedRun) -> Option<Cause> {
    let stated = changed(&gate.reference.run, first.run(), |kind| kind == FactKind::Pooling);
    let evidence = match stated {
        Some(facts) => format!("the reference was recorded differently: {facts}"),
        None if first.verdict().scores.differ_in_length_alone() => "only the vectors' norms differ".to_owned(),
        None => return None,
    };
    let next = "restore the model's own files, or set --pooling and --normalize to match the reference";
    Some(Cause::new(CauseKind::Pooling, evidence, next))
}

fn calibration(fits: &[Fit], at_float32: bool) -> Option<Cause> {
    let describe = |fit: &Fit| {
        let value = match fit.current.zip(fit.fitted()) {
            Some((current, fitted)) => format!("at {fitted} instead of {current}"),
            None => format!("times {:.3}", fit.ratio),
        };
        let (before, after) = (scientific(fit.before), scientific(fit.after));
        format!(
            "{} {value} reduces the drift of {} from {before} to {after}",
            fit.key,
            count(fit.questions, "question")
        )
    };
    let evidence = fits.iter().map(describe).collect::<Vec<_>>().join("; ");
    let next = "restore the calibration that the reference was recorded with, or record a new reference with this one";
    let cause = Cause::new(CauseKind::Calibration, evidence, next);
    // On a server, reduced precision can look the same, and we cannot switch it to float32 to find out.
    (!fits.is_empty()).then(|| if at_float32 { cause.confirmed() } else { cause.suspected() })
}

fn noise(gate: &Gate, first: &JudgedRun, again: &JudgedRun) -> Option<Cause> {
    let (dp, flips) = distance(first.run(), again.run(), &gate.reference.neighbours)?;
    let matters = flips > 0 || dp > gate.policy.max_abs_dp / 4.0 + Rounding::of(first.run(), again.run()).allowance();
    if !matters {
        return None;
    }
    // With --from, the first run may come from another host.
    if let Some(facts) = changed(first.run(), again.run(), |_| true) {
        let evidence = format!("this host's answers differ from the saved run's by {}: {facts}", scientific(dp));
        return Some(Cause::new(CauseKind::Arithmetic, evidence, "run explain on the host that failed"));
    }
    let evidence = format!("two runs of the same cases differ by {}", scientific(dp));
    let next =
        "look for sampling, dropout, a prompt cache or batching across requests; `check --invariance` shows which";
    Some(Cause::new(CauseKind::Noise, evidence, next).confirmed())
}

/// `tempered` is the first run, rescaled to the fitted temperatures.
pub fn identify(
    gate: &Gate,
    first: &JudgedRun,
    tempered: &JudgedRun,
    input: Option<Cause>,
    evidence: &Evidence,
) -> (Vec<Cause>, Option<Shares>) {
    let float32 = evidence.float32.as_ref();
    let kernels = evidence.kernels(tempered);
    let shares = float32.zip(kernels).map(|(host, kernels)| Shares {
        weights: host.verdict().scores.max_abs_dp,
        kernels,
        questions: host.verdict().scores.questions,
    });
    let noise = evidence.again.as_ref().and_then(|again| noise(gate, first, again));
    let experimented = evidence.again.is_some() && input.is_none() && noise.is_none();
    let path = path(first).filter(|_| input.is_none());
    let unexplained = experimented && path.is_none() && !evidence.passes_at_float32();
    let remainder = unexplained.then(|| remaining(gate, tempered, evidence));
    // If a setting passes where float32 fails, it has only matched the reference's own rounding.
    let matched = evidence.fixed.is_some() || evidence.passes_on_cpu();
    // Or the weights differ and cause most of the drift, and the setting just happened to bring it within tolerance.
    let is_mostly_weights = shares.is_some_and(|shares| shares.weights > shares.kernels);
    let remainder = remainder.filter(|cause| {
        !matched || cause.kind == CauseKind::Reference || (cause.kind == CauseKind::Weights && is_mostly_weights)
    });
    let arithmetic = arithmetic::cause(gate, first.run(), evidence, kernels.unwrap_or(0.0));
    let calibration = calibration(&evidence.fits, float32.is_some());
    // List the causes that no setting can fix first.
    let mut causes: Vec<Cause> =
        [input, noise, path, calibration, remainder, arithmetic].into_iter().flatten().collect();
    if causes.is_empty() {
        causes.push(remaining(gate, first, evidence));
    }
    (causes, shares.filter(|_| experimented))
}

fn remaining(gate: &Gate, first: &JudgedRun, evidence: &Evidence) -> Cause {
    let of_server = server::suspects(gate, first).map(|it| tokenizer::suspect_from_drift(gate, first).unwrap_or(it));
    of_server.unwrap_or_else(|| remainder::cause(gate, first, evidence))
}

pub fn ruled_out(gate: &Gate, first: &JudgedRun, evidence: &Evidence, causes: &[Cause]) -> Vec<RuledOut> {
    let has_questions = gate.reference.run.task.has_questions();
    let at_float32 = |passed: bool| {
        let verdict = evidence.float32.as_ref().map(JudgedRun::verdict).filter(|verdict| verdict.passed == passed)?;
        let how = if passed { "passes" } else { "also fails on" };
        let temperature = if evidence.fits.is_empty() { "" } else { ", at the fitted temperature" };
        Some(format!("float32 on the CPU {how} {}{temperature}", count(verdict.scores.cases, "case")))
    };
    let is_true_float32 = evidence.float32.as_ref().is_some_and(|host| !host.run().package.quantizes_activations);
    let no_fit = || at_float32(false).map(|_| "no temperature makes float32 pass".to_owned());
    let reasons = [
        (CauseKind::Tokens, has_the_same_tokens(gate, first).then(|| "the token ids match the reference".to_owned())),
        (CauseKind::Noise, evidence.again.as_ref().map(|_| "two runs of the same cases agree".to_owned())),
        (CauseKind::Weights, at_float32(true)),
        (CauseKind::Calibration, at_float32(true).or_else(no_fit).filter(|_| has_questions)),
        (CauseKind::Arithmetic, at_float32(false).filter(|_| evidence.again.is_some() && is_true_float32)),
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

/// The same tokens and weights pass alone, so the fault is in what only that path does.
fn path(first: &JudgedRun) -> Option<Cause> {
    let scores = &first.verdict().scores;
    let name = *scores.failing_paths().first()?;
    let failure = scores.paths.iter().find(|it| it.path.name == name)?.first_failure.as_ref()?;
    let case = scores.judged.iter().find(|case| case.id == failure.case)?;
    let long = || Some(format!("in the {name} path, from position {}", case.failing().next()?.0));
    let passing = if first.run().takes_text() { "short requests" } else { "requests" };
    let evidence = format!("{passing} pass alone, but case '{}' fails {}", case.id, case.reason.clone().or_else(long)?);
    let suspect = match name {
        _ if first.run().runtime.api.is_some() => server::suspect_on(name),
        PathName::Repeat => "what keeps state or draws random numbers in the graph, such as dropout in training mode",
        _ if !first.run().takes_text() => {
            "what mixes the rows of a batch: a reduction or a reshape across it, batch normalization in training \
             mode, or quantizing of activations"
        }
        PathName::Decode => {
            "the KV cache: its inputs and outputs in the export, its type, and the positions of new tokens"
        }
        PathName::LongContext => {
            "what depends on length: RoPE scaling, a sliding window, or a mask that the export fixed"
        }
        _ => {
            "the attention mask, the position ids, and any quantizing of activations, whose scale depends on the batch"
        }
    };
    Some(
        Cause::new(
            CauseKind::Path,
            evidence,
            &format!("check {suspect}. If production never takes this path, pass --skip-path {name}"),
        )
        .confirmed(),
    )
}
