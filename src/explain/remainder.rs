//! What is still wrong when the arithmetic is float32: the weights, the reference, or something that we cannot tell.

use super::server;
use crate::gate::{Cause, CauseKind, Gate};
use crate::run::Run;
use crate::text::scientific;
use crate::verdict::{JudgedRun, Reference, ReferenceKind, changed};

/// `float32` is missing for a server or a command, whose arithmetic we cannot choose.
pub fn cause(gate: &Gate, first: &JudgedRun, float32: Option<&JudgedRun>) -> Cause {
    if let Some(fault) = float32.and_then(|host| host.run().results.iter().find_map(|result| result.fault.as_ref())) {
        let next = "convert the weights again: they hold a NaN or an infinity, or overflow";
        return Cause::new(CauseKind::Weights, format!("{fault}, even at float32"), next);
    }
    if let Some(cause) = server::remainder(first) {
        return cause;
    }
    let left = match float32 {
        Some(host) => format!("{} is left at float32", scientific(host.verdict().scores.max_abs_dp)),
        None => format!("the answers are {} off", scientific(first.verdict().scores.max_abs_dp)),
    };
    let (reference, run) = (gate.reference, first.run());
    let found = other_weights(reference, run)
        .or_else(|| narrow_reference(reference))
        .or_else(|| quantized(gate))
        .or_else(|| other_libraries(reference, run));
    let cause = found.unwrap_or_else(|| {
        let evidence = "no setting or temperature accounts for it; nothing here tells other weights from other tokens";
        let next = "`driftgate record` a package that is known to be good, and explain against that run's hashes";
        Cause::new(CauseKind::Unknown, evidence.into(), next)
    });
    Cause { evidence: format!("{left}, and {}", cause.evidence), ..cause }
}

fn other_weights(reference: &Reference, run: &Run) -> Option<Cause> {
    let [was, is] = [&reference.run, run].map(|run| run.package.weight_types.join(", "));
    let evidence = format!("the weights' hash differs: the reference is of {was} weights, and these are {is}");
    let next = "other weights are another model: deploy the reference's, or approve these and record them";
    reference.has_other_weights(run).then(|| Cause::new(CauseKind::Weights, evidence, next))
}

fn narrow_reference(reference: &Reference) -> Option<Cause> {
    let evidence = format!(
        "the reference was recorded with {}, whose arithmetic depends on the machine",
        reference.narrow_arithmetic()?
    );
    let next = "record a float32 reference, or gate each class of host on an approved run of its own";
    Some(Cause::new(CauseKind::Reference, evidence, next))
}

/// For a reference that does not say which weights it is of.
fn quantized(gate: &Gate) -> Option<Cause> {
    let model = gate.model?;
    let unhashed =
        gate.reference.run.package.files.is_empty() || gate.reference.origin.kind == ReferenceKind::PackageConformance;
    let quantized = model.weights.tensors().iter().any(|tensor| tensor.is_narrow() && tensor.bits() < 16);
    let evidence =
        format!("these {} weights are another model than the reference's", model.info.weight_types.join(" and "));
    let next = "deploy wider weights, or gate on an approved run of these (docs/comparing.md)";
    (unhashed && quantized).then(|| Cause::new(CauseKind::Weights, evidence, next))
}

fn other_libraries(reference: &Reference, run: &Run) -> Option<Cause> {
    let recorded = &reference.run;
    let versions = changed(recorded, run, |name| name == "runtime" || recorded.runtime.libraries.contains_key(name))?;
    let next = "pin the reference's versions, or approve these and record again";
    let evidence = format!("the reference was recorded with other libraries: {versions}");
    (recorded.runtime.target == run.runtime.target).then(|| Cause::new(CauseKind::Reference, evidence, next))
}
