//! Enforces `exact`: runs the float32 matmul self-test, and reports whatever still computes in fewer than 32 bits.

use std::collections::BTreeSet;

use super::LocalOptions;
use super::worker::Worker;
use crate::engine::protocol::{ReducedPrecision, Setup};
use crate::model::{Model, Weights};
use crate::run::Machine;
use crate::settings::{
    Assignments, Decode, Decoding, Device, EXACT_ERROR, Key, Precision, Settings, Switch, WeightWidth,
};
use crate::util::{Failure, ProblemKind, Result, scientific};

/// `exact` is measured, not assumed. Returns the relative error of a float32 matmul on the device.
pub fn self_test(worker: &mut Worker) -> Result<f64> {
    let (matmuls, placement) = worker.self_test()?;
    if !placement.all_work_is_on_device() {
        let message = format!(
            "nothing ran on {} in the float32 matmul self-test, so that device is untested",
            placement.expected
        );
        let next = "this device cannot run a float32 matmul; `driftgate doctor` shows what this host can run";
        return Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::SelfTest));
    }
    Ok(matmuls.first().map_or(f64::MAX, |float32| float32.error))
}

pub fn check_self_test(error: f64, device: &Device) -> Result<()> {
    if error <= EXACT_ERROR {
        return Ok(());
    }
    let [error, allowed] = [error, EXACT_ERROR].map(scientific);
    let message = format!(
        "{device} failed the float32 matmul self-test: the relative error is {error}, and the limit is {allowed}"
    );
    let next = "remove any --set that reduces precision, or use --precision fast; `driftgate doctor` tests each device";
    Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::SelfTest))
}

/// A reason, known before the run starts, why it cannot reach the requested precision.
pub fn known_inexactness(options: &LocalOptions, model: &Model, setup: &Setup) -> Option<String> {
    let of_graph = || match &model.weights {
        Weights::Onnx { graph, .. }
            if graph.quantizes_activations && setup.settings.activations == WeightWidth::Stored =>
        {
            Some("the graph itself quantizes its activations")
        }
        Weights::Onnx { graph, .. } if graph.asks_for_int8 && setup.settings.weights == WeightWidth::Stored => {
            Some("the graph's MatMulNBits nodes request int8 activations (accuracy_level 4)")
        }
        Weights::Onnx { graph, .. } if graph.computes_in_half => Some("the graph itself computes in 16 bits"),
        Weights::Onnx { .. } if uses_fast_math(setup) => Some("fast_math=on computes float32 matmuls in bfloat16"),
        _ => None,
    };
    overriding_setting(options, model, setup).or_else(|| of_graph().map(str::to_owned))
}

/// On any other host, ONNX Runtime ignores the option.
fn uses_fast_math(setup: &Setup) -> bool {
    setup.settings.fast_math == Switch::On && setup.device.uses(Key::FastMath) && Machine::this().has_fast_math()
}

/// A `--set` or `--provider-option` that overrides a value set by `--precision`.
fn overriding_setting(options: &LocalOptions, model: &Model, setup: &Setup) -> Option<String> {
    // Ignore the package's own decode settings, which would hide that the precision sets them too.
    let mut defaults = model.weights.defaults();
    if let Decoding::Declared(decode) = &mut defaults.decoding {
        *decode = Decode::default();
    }
    let set_by = |precision| -> Assignments {
        let settings = Settings::new(precision, defaults, &setup.device);
        let provider = settings.provider_options(&setup.device, &Assignments::new());
        settings.assignments(setup.engine.keys()).into_iter().chain(provider).collect()
    };
    let (fast, requested) = (set_by(Precision::Fast), set_by(options.precision));
    let overrides = |(key, value): &(&String, &String)| {
        // CUDA graphs run the same kernels.
        *key != Key::CudaGraphs.name()
            && requested.get(*key).is_some_and(|set| set != *value && Some(set) != fast.get(*key))
    };
    let (key, value) = options.assignments.iter().chain(&setup.provider_options).find(overrides)?;
    Some(format!("{key}={value} overrides {}", options.precision))
}

/// Describes the reduced precision that the worker observed, with the setting that avoids it if there is one.
pub fn describe_reduced_precision(seen: &BTreeSet<ReducedPrecision>, device: &str) -> Vec<String> {
    let (mut types, mut parts) = (Vec::new(), Vec::new());
    for reduced_precision in seen {
        let part = match reduced_precision {
            ReducedPrecision::Weights(element) => {
                types.push(element.as_str());
                continue;
            }
            ReducedPrecision::FlashAttention => {
                "flash attention computes in 16 bits (flash_attention=disabled avoids it)"
            }
            ReducedPrecision::Cache => "the KV cache is stored in 16 bits or fewer (kv_cache=f32 avoids it)",
            ReducedPrecision::VulkanAttention => {
                "Vulkan rounds attention's operands to 16 bits (ubatch=1 avoids it, but is slow)"
            }
            ReducedPrecision::GeluTable => "llama.cpp's CPU backend computes GELU with a 16-bit lookup table",
            ReducedPrecision::ArmHalfSums => {
                "matmuls with F16 weights round their activations on cpu, and accumulate in 16 bits on this Arm CPU \
                 (weights=f32 avoids it)"
            }
            ReducedPrecision::CudaFewTokens => {
                "llama.cpp's small-batch CUDA matmul kernel uses TF32 or 16 bits \
                 (ubatch=1 avoids it in a decoder without experts, but is slow)"
            }
            ReducedPrecision::CudaHalfSums => {
                "llama.cpp's small-batch CUDA kernel accumulates F16 matmuls in 16 bits \
                 (logit_rows=32 avoids it in the last layer)"
            }
        };
        parts.push(part.to_owned());
    }
    let weights = format!("matmuls with {} weights round their activations on {device}", types.join(" and "));
    (!types.is_empty()).then_some(weights).into_iter().chain(parts).collect()
}
