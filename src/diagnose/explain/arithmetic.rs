//! The `arithmetic` cause: finds the setting that reduces precision.

use super::experimenter::{Evidence, Trial};
use super::trials::Change;
use crate::gate::{Cause, CauseKind, Gate};
use crate::run::Run;
use crate::settings::{CacheType, Device, Engine, Key};
use crate::util::scientific;

/// `kernels` is the distance between the run and float32 on the same weights.
pub fn cause(gate: &Gate, first: &Run, evidence: &Evidence, kernels: f64) -> Option<Cause> {
    let can_pass = evidence.passes_on_its_device() || evidence.passes_on_cpu() || evidence.passes_at_float32();
    let has_failures = evidence.again.is_some();
    if !(can_pass && has_failures) && kernels <= gate.policy.max_abs_dp / 2.0 {
        return None;
    }
    let what = match culprit(evidence, kernels) {
        Some((key, Trial { change, host })) => {
            let (drift, args) = (scientific(host.verdict().scores.max_abs_dp), change.args().join(" "));
            format!("{} (max drift {drift} with {args})", meaning(key, change, gate, first))
        }
        None if can_pass && !evidence.passes_on_its_device() && first.runtime.device() != Some(Device::Cpu) => {
            format!(
                "the device itself: the same cases pass on the CPU, but fail with every setting on {}",
                first.runtime.device
            )
        }
        None => "several settings together reduce the precision".to_owned(),
    };
    let next = match evidence.fixed {
        Some(_) => "serve with the settings of the fix",
        None => "no setting is enough: fix any cause above first, or use another device (--layers finds the node)",
    };
    let evidence = format!("{what}; in all, the kernels move answers by up to {} from float32", scientific(kernels));
    let cause = Cause::new(CauseKind::Arithmetic, evidence, next);
    Some(if can_pass { cause.confirmed() } else { cause })
}

/// The single setting that passes, or else one that gets much closer to float32.
pub fn culprit(evidence: &Evidence, kernels: f64) -> Option<(Key, &Trial)> {
    let ranked = evidence.trials.iter().filter_map(|trial| {
        let (key, passed) = (trial.change.only_key()?, trial.host.verdict().passed);
        let gap = evidence.kernels(&trial.host).unwrap_or(1.0);
        // A lower optimization level changes many things at once, so prefer a specific setting that does about as well.
        let vagueness = match key {
            Key::Optimization => kernels / 10.0,
            // Passes are bisected only after the optimization level was blamed, so this is the more specific answer.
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
        Key::Tf32 => "TF32 rounds matmul inputs to a 10-bit mantissa".into(),
        Key::CublasType => "cuBLAS computes matmuls in 16 bits".into(),
        Key::CudaGraphs => "llama.cpp's CUDA graphs give different answers from its kernels run one by one".into(),
        Key::HalfPrecision => format!("{device} computes matmuls in 16 bits"),
        Key::FlashAttention => "flash attention computes in 16 bits".into(),
        Key::KvCache => match first.runtime.setting(key) {
            Some(cache @ (CacheType::Q8_0 | CacheType::Q4_0)) => format!("the KV cache is quantized to {cache}"),
            _ => "the KV cache is stored in 16 bits".into(),
        },
        Key::KvRotation => "the KV cache is not rotated before it is quantized".into(),
        Key::RopeBase | Key::RopeScale | Key::RopeScaling => "RoPE is set differently from the reference".into(),
        Key::Ubatch if first.runtime.device().is_some_and(|device| device.is_vulkan()) => {
            "Vulkan rounds attention's operands to 16 bits in micro-batches of more than one token".into()
        }
        Key::Context => "llama.cpp picks this model's RoPE factors by the size of the context".into(),
        Key::Ubatch => "the micro-batch size selects different kernels".into(),
        Key::Weights if gate.model.is_some_and(|model| model.weights.engine() == Engine::Onnx) => {
            "the graph's MatMulNBits nodes have accuracy_level=4, which rounds activations to int8".into()
        }
        Key::DisabledPasses => {
            let passes = &change.assignments[key.name()];
            format!("the optimizer pass {passes} of {} changes the answers", first.runtime.backend)
        }
        Key::Weights => format!("{device} rounds activations for the {types} weights"),
        Key::Optimization => "graph optimization fuses nodes into kernels that round differently".into(),
        Key::Int8Activations => "ONNX Runtime rounds activations to int8 when the weights are int8".into(),
        Key::Activations => "the graph itself rounds activations to int8".into(),
        Key::Int8Saturation => "8-bit matmuls saturate on a CPU without VNNI".into(),
        Key::FastMath => "ONNX Runtime's fast math computes float32 matmuls in bfloat16".into(),
        Key::Kleidiai => "KleidiAI's kernels round differently from ONNX Runtime's own".into(),
        Key::Repack => "llama.cpp repacks quantized weights for kernels that round differently".into(),
        Key::LogitRows => "llama.cpp's small-batch CUDA kernel accumulates F16 matmuls in 16 bits".into(),
        Key::Dtype => format!("the model computes in {}", first.runtime.settings[key.name()]),
        Key::Attention => format!("the attention kernel {} rounds differently", first.runtime.settings[key.name()]),
        Key::GpuLayers => "the layers are split between devices".into(),
        Key::Batch | Key::Shapes | Key::Reading | Key::BatchRows | Key::BatchCache => {
            "sequences that are run together affect each other".into()
        }
    }
}
