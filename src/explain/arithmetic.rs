//! The cause `arithmetic`: which one setting narrows the numbers.

use super::evidence::{Evidence, Trial};
use crate::gate::{Cause, CauseKind, Gate};
use crate::run::Run;
use crate::settings::Device;
use crate::text::scientific;
use crate::verdict::distance;

/// `kernels` is how far the run is from float32 on the same weights.
pub fn cause(gate: &Gate, first: &Run, evidence: &Evidence, kernels: f64) -> Option<Cause> {
    let some_setting_passes = evidence.trials.iter().any(|trial| trial.host.verdict().passed);
    if !some_setting_passes && kernels <= gate.policy.max_abs_dp / 2.0 {
        return None;
    }
    let what = match culprit(evidence, kernels) {
        Some((key, Trial { change, host })) => {
            format!(
                "{} (max |dp| {} with {})",
                meaning(key, gate, first),
                scientific(host.verdict().scores.max_abs_dp),
                change.args().join(" ")
            )
        }
        None if evidence.passes_on_cpu() && !evidence.passes_at_float32() => {
            format!("the device itself: the same cases pass on the CPU, and at no setting on {}", first.runtime.device)
        }
        None => "several settings together narrow the arithmetic".to_owned(),
    };
    let next = match evidence.cured {
        Some(_) => "serve with the cure's settings",
        None => "no setting passes by itself: see the other causes, or serve on another device",
    };
    Some(Cause::new(
        CauseKind::Arithmetic,
        format!("{what}; the run is {} from float32 on the same weights", scientific(kernels)),
        next,
    ))
}

/// The one setting that passes, or else that comes much nearer to float32.
fn culprit(evidence: &Evidence, kernels: f64) -> Option<(&str, &Trial)> {
    let ranked = evidence.trials.iter().filter_map(|trial| {
        let (key, passed) = (trial.change.only_key()?, trial.host.verdict().passed);
        let gap = evidence
            .float32
            .as_ref()
            .and_then(|float32| distance(trial.host.run(), float32.run()))
            .map_or(1.0, |(dp, _)| dp);
        // Less optimization undoes many things at once, so a setting that does about as well says more.
        let vagueness = if key == "optimization" { kernels / 10.0 } else { 0.0 };
        (passed || gap < 0.75 * kernels).then_some((gap + vagueness + if passed { 0.0 } else { 2.0 }, key, trial))
    });
    ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key, trial)| (key, trial))
}

fn meaning(key: &str, gate: &Gate, first: &Run) -> String {
    let types = gate.model.map(|model| model.info.weight_types.join(" and ")).unwrap_or_default();
    let device = if first.runtime.device() == Some(Device::Cpu) { "the CPU" } else { &first.runtime.device };
    match key {
        "tf32" => "TF32 keeps 10 bits of each float32 factor".into(),
        "cublas_type" => "cuBLAS computes the products in 16 bits".into(),
        "half_precision" => format!("{device} computes the products in 16 bits"),
        "flash_attention" => "flash attention computes in 16 bits".into(),
        "kv_cache" => "the cache keeps 16 bits".into(),
        "ubatch" if first.runtime.device().is_some_and(|device| device.is_vulkan()) => {
            "over more than one token, Vulkan rounds the operands of attention to 16 bits".into()
        }
        "ubatch" => "the micro-batch size selects other kernels".into(),
        "weights" => format!("{device} rounds activations to suit the {types} weights"),
        "optimization" => "graph optimization fuses nodes into kernels with other arithmetic".into(),
        "int8_activations" => "ONNX Runtime rounds activations to int8 where the weights are int8".into(),
        "int8_saturation" => "8-bit products saturate on a CPU without VNNI".into(),
        "logit_rows" => "CUDA's kernel for a few tokens sums F16 products in 16 bits".into(),
        _ => "the rows that are read together change each other".into(),
    }
}
