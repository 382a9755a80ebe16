//! Holding a run to `exact`: the probe before it, and naming what still computes in fewer than 32 bits.

use std::collections::BTreeSet;

use super::LocalOptions;
use super::worker::Worker;
use crate::engine::protocol::{ReducedPrecision, Setup};
use crate::model::{Model, Weights};
use crate::settings::{Assignments, Decode, Decoding, Device, EXACT_ERROR, Precision, Settings, WeightWidth};
use crate::util::{Failure, ProblemKind, Result, scientific};

/// `exact` is measured, not assumed. Gives the relative error of a float32 matmul on the device.
pub fn self_test(worker: &mut Worker) -> Result<f64> {
    let (products, placement) = worker.self_test()?;
    if !placement.all_work_is_on_device() {
        let message =
            format!("nothing ran on {} in the probe of exact, so it proves nothing of that device", placement.expected);
        let next = "this device does not take a float32 product; `driftgate doctor` shows what this host can run";
        return Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::SelfTest));
    }
    Ok(products.first().map_or(f64::MAX, |float32| float32.error))
}

pub fn check_self_test(error: f64, device: &Device) -> Result<()> {
    if error <= EXACT_ERROR {
        return Ok(());
    }
    let [error, allowed] = [error, EXACT_ERROR].map(scientific);
    let message = format!(
        "{device} failed the probe of exact: a float32 product was off by {error}, and float32 allows {allowed}"
    );
    let next = "drop any --set that narrows products, or use --precision fast; `driftgate doctor` measures each device";
    Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::SelfTest))
}

/// What is known before the run to keep it from the precision asked for.
pub fn known_shortfall(options: &LocalOptions, model: &Model, setup: &Setup) -> Option<String> {
    let of_graph = || match &model.weights {
        Weights::Onnx { graph, .. } if graph.quantizes_activations => {
            Some("the graph itself quantizes its activations")
        }
        Weights::Onnx { graph, .. } if graph.asks_for_int8 && setup.settings.weights == WeightWidth::Stored => {
            Some("the graph's MatMulNBits nodes ask for int8 activations (accuracy_level 4)")
        }
        Weights::Onnx { graph, .. } if graph.computes_in_half => Some("the graph itself computes in 16 bits"),
        _ => None,
    };
    overruled(options, model, setup).or_else(|| of_graph().map(str::to_owned))
}

/// A `--set` or a `--provider-option` that takes back something which the precision had set.
fn overruled(options: &LocalOptions, model: &Model, setup: &Setup) -> Option<String> {
    // Not the package's own decode settings, which would hide that the precision sets them too.
    let mut baseline = model.weights.baseline();
    if let Decoding::Declared(decode) = &mut baseline.decoding {
        *decode = Decode::default();
    }
    let set_by = |precision| -> Assignments {
        let settings = Settings::new(precision, baseline, &setup.device);
        let provider = settings.provider_options(&setup.device, &Assignments::new());
        settings.assignments(setup.engine.keys()).into_iter().chain(provider).collect()
    };
    let (fast, asked) = (set_by(Precision::Fast), set_by(options.precision));
    let takes_back = |(key, value): &(&String, &String)| {
        asked.get(*key).is_some_and(|set| set != *value && Some(set) != fast.get(*key))
    };
    let (key, value) = options.assignments.iter().chain(&setup.provider_options).find(takes_back)?;
    Some(format!("{key}={value} overrules {}", options.precision))
}

/// Names the arithmetic that the worker saw, and the setting that avoids it.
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
            ReducedPrecision::Cache => "the KV cache keeps 16 bits (kv_cache=f32 avoids it)",
            ReducedPrecision::VulkanAttention => {
                "Vulkan rounds the operands of attention to 16 bits (ubatch=1 avoids it, slowly)"
            }
            ReducedPrecision::GeluTable => "llama.cpp's CPU backend looks GELU up in a table of 16-bit values",
            ReducedPrecision::CudaFewTokens => "CUDA's own kernel for products of a few tokens uses TF32 or 16 bits",
            ReducedPrecision::CudaHalfSums => {
                "CUDA's own kernel for a few tokens sums F16 products in 16 bits (logit_rows=32 avoids it in the last layer)"
            }
        };
        parts.push(part.to_owned());
    }
    let weights = format!("products with {} weights round their activations on {device}", types.join(" and "));
    (!types.is_empty()).then_some(weights).into_iter().chain(parts).collect()
}
