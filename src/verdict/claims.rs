//! Checking a saved run's claims against its own evidence.

use crate::run::{PathName, Run, TargetKind, provider_device};
use crate::settings::{Device, EXACT_ERROR, Precision};
use crate::task::decimals;
use crate::util::{Failure, ProblemKind, scientific};

const NEXT: &str = "run the check again: this file was edited, or is damaged";

/// The first claim that the evidence does not support.
pub fn contradiction(run: &Run) -> Option<Failure> {
    unsupported_claim(run).map(|failure| failure.of_kind(ProblemKind::ContradictedClaim))
}

fn unsupported_claim(run: &Run) -> Option<Failure> {
    let skips_long = run.paths.iter().any(|path| path.name == PathName::LongContext && path.not_run.is_some());
    let mut answers =
        run.results.iter().filter(|result| !(skips_long && result.is_long())).flat_map(|result| result.answers.each());
    if run.runtime.target != TargetKind::Url && !answers.all(|it| it.is_asked()) {
        return Some(Failure::invalid("the run skips an answer, which only a server's run may do", NEXT));
    }
    if run.runtime.target != TargetKind::Local {
        let (stated, seen) = (run.runtime.decimals?, decimals(run.probabilities()));
        let message = format!("the run says that its answers were rounded to {stated} decimals, but they have more");
        return seen.is_none_or(|seen| seen > stated).then(|| Failure::invalid(message, NEXT));
    }
    if run.runtime.decimals.is_some() {
        return Some(Failure::invalid(
            "the run claims an allowance for rounding, but local runs are never rounded",
            NEXT,
        ));
    }
    wrong_device(run).or_else(|| unproven_exact(run)).map(|message| Failure::not_as_asked(message, NEXT))
}

fn wrong_device(run: &Run) -> Option<String> {
    let (observed, device) = (&run.placement.as_ref()?.expected, run.runtime.device());
    let names = |device: Device| {
        device.llama_name().as_ref() == Some(observed) || device.onnx_provider().map(provider_device) == Some(observed)
    };
    (!device.is_some_and(names))
        .then(|| format!("the run claims device '{}', but its placement evidence shows {observed}", run.runtime.device))
}

fn unproven_exact(run: &Run) -> Option<String> {
    let runtime = &run.runtime;
    let needs_probe = runtime.precision > Some(Precision::Fast) && runtime.device() != Some(Device::Cpu);
    match runtime.probe_error {
        Some(error) if error > EXACT_ERROR => {
            Some(format!("the run failed the float32 matmul self-test, with an error of {}", scientific(error)))
        }
        None if needs_probe => Some("the run claims to be exact on an accelerator, but has no self-test result".into()),
        _ => None,
    }
}
