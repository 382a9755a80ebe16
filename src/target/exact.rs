//! Holding a run to `exact`: the probe before it, and naming what still computes in fewer than 32 bits.

use super::LocalOptions;
use super::worker::{Worker, order};
use crate::engine::protocol::{Order, Report, Setup};
use crate::failure::{Failure, Result};
use crate::package::{Model, Weights};
use crate::run::Runtime;
use crate::settings::{Baseline, CublasType, Precision, Settings, WeightWidth};
use crate::text::scientific;

/// Float32 leaves the probe's product about 1e-6 off, and TF32 or a 16-bit type about 1e-3.
pub const EXACT_ERROR: f64 = 2e-5;

/// `exact` is measured, not assumed.
pub fn probe(worker: &mut Worker, setup: &Setup, runtime: &mut Runtime) -> Result<()> {
    let error = order!(worker, Order::Probe, Report::Probed(products, _) => products.first().map_or(f64::MAX, |float32| float32.error))?;
    runtime.probe_error = Some(error);
    if error <= EXACT_ERROR {
        return Ok(());
    }
    Err(Failure::not_as_asked(
        format!(
            "{} failed the probe of exact: a float32 product was off by {}, and float32 allows {}",
            setup.device,
            scientific(error),
            scientific(EXACT_ERROR)
        ),
        "drop any --set that narrows products, or use --precision fast; `driftgate doctor` measures each device",
    ))
}

/// A `--set` that takes back something which the precision had set.
pub fn overruled(options: &LocalOptions, model: &Model) -> Option<String> {
    let at = |precision| Settings::new(precision, Baseline::default()).assignments(model.weights.engine());
    let (fast, asked) = (at(Precision::Fast), at(options.precision));
    let takes_back =
        |(key, value): &(&String, &String)| asked.get(*key).is_some_and(|set| set != *value && *set != fast[*key]);
    options
        .assignments
        .iter()
        .find(takes_back)
        .map(|(key, value)| format!("{key}={value} overrules {}", options.precision))
}

/// The products that still narrow their activations at these settings.
pub fn beyond_reach(model: &Model, setup: &Setup) -> Option<String> {
    match &model.weights {
        Weights::Onnx { graph, .. } if graph.quantizes_activations => {
            Some("the graph itself quantizes its activations".into())
        }
        Weights::Onnx { graph, .. } => graph.computes_in_half.then(|| "the graph itself computes in 16 bits".into()),
        Weights::Gguf { .. } => {
            let reached = |kind: &str| {
                kind == "F32"
                    || (kind == "BF16" && setup.device.is_cuda() && setup.settings.cublas_type == CublasType::F32)
            };
            let missed: Vec<&str> =
                model.info.weight_types.iter().map(String::as_str).filter(|kind| !reached(kind)).collect();
            let stored = setup.settings.weights == WeightWidth::Stored;
            (stored && !missed.is_empty()).then(|| {
                format!("products with {} weights round their activations on {}", missed.join(" and "), setup.device)
            })
        }
    }
}
