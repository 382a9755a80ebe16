//! The cause `arithmetic`: which one setting narrows the numbers.

use super::lab::{Evidence, Trial};
use super::trials::Change;
use crate::gate::{Cause, CauseKind, Gate};
use crate::run::Run;
use crate::settings::{Device, Engine, Key};
use crate::util::scientific;

/// `kernels` is how far the run is from float32 on the same weights.
pub fn cause(gate: &Gate, first: &Run, evidence: &Evidence, kernels: f64) -> Option<Cause> {
    let passes_otherwise = evidence.passes_on_its_device() || evidence.passes_on_cpu() || evidence.passes_at_float32();
    let has_failures = evidence.again.is_some();
    if !(passes_otherwise && has_failures) && kernels <= gate.policy.max_abs_dp / 2.0 {
        return None;
    }
    let what = match culprit(evidence, kernels) {
        Some((key, Trial { change, host })) => {
            let (drift, args) = (scientific(host.verdict().scores.max_abs_dp), change.args().join(" "));
            format!("{} (max |dp| {drift} with {args})", meaning(key, change, gate, first))
        }
        None if passes_otherwise && !evidence.passes_on_its_device() && first.runtime.device() != Some(Device::Cpu) => {
            format!("the device itself: the same cases pass on the CPU, and at no setting on {}", first.runtime.device)
        }
        None => "several settings together narrow the arithmetic".to_owned(),
    };
    let next = match evidence.fixed {
        Some(_) => "serve with the cure's settings",
        None => "no setting passes by itself: see any other cause, or serve on another device. --layers finds the node",
    };
    let evidence = format!("{what}; the run is {} from float32 on the same weights", scientific(kernels));
    let cause = Cause::new(CauseKind::Arithmetic, evidence, next);
    Some(if passes_otherwise { cause.confirmed() } else { cause })
}

/// The one setting that passes, or else that comes much nearer to float32.
pub fn culprit(evidence: &Evidence, kernels: f64) -> Option<(Key, &Trial)> {
    let ranked = evidence.trials.iter().filter_map(|trial| {
        let (key, passed) = (trial.change.only_key()?, trial.host.verdict().passed);
        let gap = evidence.kernels(&trial.host).unwrap_or(1.0);
        // Less optimization undoes many things at once, so a setting that does about as well says more.
        let vagueness = match key {
            Key::Optimization => kernels / 10.0,
            // It was sought only because a level of optimization was the culprit.
            Key::DisabledPasses => -1.0,
            _ => 0.0,
        };
        (passed || gap < 0.75 * kernels).then_some((gap + vagueness + if passed { 0.0 } else { 2.0 }, key, trial))
    });
    ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key, trial)| (key, trial))
}

fn meaning(key: Key, change: &Change, gate: &Gate, first: &Run) -> String {
    let types = gate.model.map(|model| model.info.weight_types.join(" and ")).unwrap_or_default();
    let device = if first.runtime.device() == Some(Device::Cpu) { "the CPU" } else { &first.runtime.device };
    match key {
        Key::Tf32 => "TF32 keeps 10 bits of each float32 factor".into(),
        Key::CublasType => "cuBLAS computes the products in 16 bits".into(),
        Key::HalfPrecision => format!("{device} computes the products in 16 bits"),
        Key::FlashAttention => "flash attention computes in 16 bits".into(),
        Key::KvCache => "the cache keeps 16 bits".into(),
        Key::Ubatch if first.runtime.device().is_some_and(|device| device.is_vulkan()) => {
            "over more than one token, Vulkan rounds the operands of attention to 16 bits".into()
        }
        Key::Ubatch => "the micro-batch size selects other kernels".into(),
        Key::Weights if gate.model.is_some_and(|model| model.weights.engine() == Engine::Onnx) => {
            "the graph's MatMulNBits nodes have accuracy_level=4, and so round activations to int8".into()
        }
        Key::DisabledPasses => {
            let passes = &change.assignments[key.name()];
            format!("the optimizer pass {passes} of {} changes the answers", first.runtime.backend)
        }
        Key::Weights => format!("{device} rounds activations to suit the {types} weights"),
        Key::Optimization => "graph optimization fuses nodes into kernels with other arithmetic".into(),
        Key::Int8Activations => "ONNX Runtime rounds activations to int8 where the weights are int8".into(),
        Key::Int8Saturation => "8-bit products saturate on a CPU without VNNI".into(),
        Key::LogitRows => "CUDA's kernel for a few tokens sums F16 products in 16 bits".into(),
        Key::GpuLayers => "the layers are split between devices".into(),
        Key::Batch | Key::Shapes | Key::Reading | Key::BatchRows | Key::BatchCache => {
            "the rows that are read together change each other".into()
        }
    }
}
