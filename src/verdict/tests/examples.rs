//! Small runs to judge.

use crate::run::{CaseResult, Caveat, CaveatKind, NodeGroup, Placement, Role, Run, TargetKind};
use crate::task::{Answer, Answers, Kind, Values};
use crate::verdict::{JudgedRun, Policy, Reference, Verdict};

/// A choice among the options `a`, `b`, `c` and so on.
pub fn choice(probabilities: &[f64]) -> Answer {
    of_kind(Kind::Choice, probabilities)
}

pub fn of_kind(kind: Kind, probabilities: &[f64]) -> Answer {
    let probabilities = ('a'..).map(String::from).zip(probabilities.iter().copied()).collect();
    Values::Distribution(kind, probabilities).into()
}

/// A case whose one question is `q`.
pub fn answered(id: &str, probabilities: &[f64]) -> CaseResult {
    let answers = Answers::from([("q".to_owned(), choice(probabilities))]).into();
    CaseResult { id: id.into(), request_sha256: id.into(), answers, ..CaseResult::default() }
}

pub fn refused(id: &str) -> CaseResult {
    CaseResult { id: id.into(), request_sha256: id.into(), refusal: Some("too long".into()), ..CaseResult::default() }
}

pub fn placement(expected: &str, nodes: &[(&str, Role, &str, usize)]) -> Placement {
    let group = |&(device, role, op, count): &(&str, Role, &str, usize)| NodeGroup {
        device: device.into(),
        role,
        op: op.into(),
        count,
        names: Vec::new(),
    };
    Placement { expected: expected.into(), nodes: nodes.iter().map(group).collect(), computes_nothing: false }
}

pub fn on_cpu(results: Vec<CaseResult>) -> Run {
    let mut run = Run { results, ..Run::named("web-1") };
    run.runtime.device = "cpu".into();
    run.placement = Some(placement("CPU", &[("CPU", Role::Work, "MatMul", 1)]));
    run
}

/// Two cases, each with a clear decision.
pub fn healthy() -> Run {
    on_cpu(vec![answered("x", &[0.75, 0.25]), answered("y", &[0.125, 0.875])])
}

pub fn changed(change: impl FnOnce(&mut Run)) -> Run {
    let mut run = healthy();
    change(&mut run);
    run
}

pub fn on_cuda() -> Run {
    changed(|run| {
        run.runtime.device = "cuda:0".into();
        run.placement = Some(placement("CUDA", &[("CUDA", Role::Work, "MatMul", 1)]));
    })
}

pub fn served(decimals: Option<u8>) -> Run {
    changed(|run| (run.runtime.target, run.runtime.decimals) = (TargetKind::Url, decimals))
}

/// The smallest run that meets the standard's minimum coverage.
pub fn covering() -> Vec<CaseResult> {
    let case = |index: usize| {
        let (kind, options) = match index {
            0..10 => (Kind::Choice, index + 2),
            10..15 => (Kind::Score, 3),
            _ => (Kind::Noul, 2),
        };
        let mut probabilities = vec![0.0; options];
        probabilities[index % 2] = 1.0;
        let mut case = answered(&index.to_string(), &probabilities);
        case.answers["q"] = of_kind(kind, &probabilities);
        CaseResult { tags: vec![format!("lang:{}", index % 3)], characters: 2000, ..case }
    };
    (0..40).map(case).collect()
}

pub fn reference(run: Run) -> Reference {
    Reference::new(run, "ref.json".into(), false).unwrap()
}

pub fn verdict(run: Run, reference: &Reference, policy: &Policy) -> Verdict {
    JudgedRun::new(run, Some(reference), policy).verdict().clone()
}

/// Judges against `healthy`, under the standard's policy.
pub fn plain_verdict(run: Run) -> Verdict {
    verdict(run, &reference(healthy()), &Policy::default())
}

pub fn no_hashes() -> Caveat {
    CaveatKind::NoHashes.because("--no-hashes")
}
