//! Naming causes from the evidence. Where the evidence does not reach, the cause is `unknown`.

use serde::Serialize;

use super::explain::{Evidence, Trial};
use super::temperature::Fit;
use crate::gate::Gate;
use crate::run::Run;
use crate::settings::is_temperature;
use crate::text::{count, scientific, some_of};
use crate::verdict::{Host, ReferenceKind, Rounding, differences, distance};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Tokens,
    Calibration,
    Arithmetic,
    Weights,
    Reference,
    Noise,
    Unknown,
}

#[derive(Clone, Serialize)]
pub struct Cause {
    pub kind: Kind,
    pub evidence: String,
    pub next: String,
}

impl Cause {
    pub fn new(kind: Kind, evidence: String, next: &str) -> Self {
        Self { kind, evidence, next: next.to_owned() }
    }

    pub fn name(&self) -> String {
        serde_json::json!(self.kind).as_str().unwrap_or_default().to_owned()
    }
}

/// The drift in two parts, as the largest |dp| over the questions that were tried at float32.
#[derive(Clone, Copy, Serialize)]
pub struct Shares {
    /// From the reference to float32 on these weights.
    pub weights: f64,
    /// From there to the run.
    pub kernels: f64,
    pub questions: usize,
}

/// How the facts of two runs differ, for the names that `wanted` picks.
fn changed(from: &Run, to: &Run, wanted: impl Fn(&str) -> bool) -> Option<String> {
    let differences = differences(&[from, to]).into_iter().filter(|(name, _)| wanted(name));
    Some(some_of(differences.map(|(name, values)| format!("{name} {} → {}", values[0], values[1])), 6))
        .filter(|text| !text.is_empty())
}

/// The model was given something else to read than the reference's was.
pub fn input(gate: &Gate, first: &Host) -> Option<Cause> {
    let (failures, expected, observed) = (&first.verdict.failures, gate.reference.run.by_id(), first.run.by_id());
    let files = changed(&gate.reference.run, &first.run, |name| {
        ["tokenizer file", "template file", "prompt file", "config file"].contains(&name)
    });
    let files = files.map_or(String::new(), |files| format!("; changed since: {files}"));
    let retokenized: Vec<&String> = failures
        .iter()
        .filter(|case| case.failing().any(|(_, question)| question.tokens_differ))
        .map(|case| &case.id)
        .collect();
    let refused_once =
        |id: &&String| expected[id.as_str()].refusal.is_some() != observed[id.as_str()].refusal.is_some();
    let refused: Vec<&String> = failures.iter().map(|case| &case.id).filter(refused_once).collect();
    let (ids, what, next) = match (retokenized.is_empty(), refused.is_empty()) {
        (false, _) => (
            retokenized,
            "had other token ids than in the reference",
            "restore the tokenizer and the template or prompt that the reference was recorded with",
        ),
        (_, false) => (
            refused,
            "got a refusal on one side only",
            "compare the limits and the template with those that the reference was recorded with",
        ),
        _ => return None,
    };
    Some(Cause::new(
        Kind::Tokens,
        format!("{} {what} ({}){files}", count(ids.len(), "failing case"), some_of(&ids, 3)),
        next,
    ))
}

fn calibration(fits: &[Fit]) -> Option<Cause> {
    let describe = |fit: &Fit| {
        let value = fit
            .current
            .zip(fit.fitted())
            .map_or(format!("times {:.3}", fit.ratio), |(current, fitted)| format!("at {fitted} instead of {current}"));
        format!(
            "{} {value} takes {} from {} to {}",
            fit.key,
            count(fit.questions, "question"),
            scientific(fit.before),
            scientific(fit.after)
        )
    };
    let evidence = fits.iter().map(describe).collect::<Vec<_>>().join("; ");
    (!fits.is_empty()).then(|| {
        Cause::new(
            Kind::Calibration,
            evidence,
            "restore the calibration that the reference was recorded with, or record again at this one",
        )
    })
}

fn noise(gate: &Gate, first: &Host, again: &Host) -> Option<Cause> {
    let (dp, flips) = distance(&first.run, &again.run)?;
    let matters = flips > 0 || dp > gate.policy.max_abs_dp / 4.0 + Rounding::of(&first.run, &again.run).allowance();
    // With --from, the first run may be another host's.
    matters.then(|| match changed(&first.run, &again.run, |_| true) {
        Some(facts) => Cause::new(
            Kind::Arithmetic,
            format!("this host's answers are {} from the saved run's: {facts}", scientific(dp)),
            "run explain on the host that failed",
        ),
        None => Cause::new(
            Kind::Noise,
            format!("the same cases, asked twice, differ by {}", scientific(dp)),
            "look for sampling, dropout, a prompt cache or batching across requests; `check --invariance` tells which",
        ),
    })
}

fn meaning(key: &str, gate: &Gate, first: &Run) -> String {
    let types = gate.model.map(|model| model.info.weight_types.join(" and ")).unwrap_or_default();
    let device = if first.runtime.device == "cpu" { "the CPU" } else { &first.runtime.device };
    match key {
        "tf32" => "TF32 keeps 10 bits of each float32 factor".into(),
        "cublas_type" => "cuBLAS computes the products in 16 bits".into(),
        "flash_attention" => "flash attention computes in 16 bits".into(),
        "kv_cache" => "the cache keeps 16 bits".into(),
        "ubatch" => "the micro-batch size selects other kernels".into(),
        "weights" => format!("{device} rounds activations to suit the {types} weights"),
        "optimization" => "graph optimization fuses nodes into kernels with other arithmetic".into(),
        "int8_activations" => "ONNX Runtime rounds activations to int8 where the weights are int8".into(),
        "int8_saturation" => "8-bit products saturate on a CPU without VNNI".into(),
        "logit_rows" => "CUDA's kernel for a few tokens sums F16 products in 16 bits".into(),
        _ => "the rows that are read together change each other".into(),
    }
}

fn arithmetic(gate: &Gate, first: &Host, evidence: &Evidence, kernels: f64) -> Option<Cause> {
    let key = |trial: &Trial| {
        let mut keys = trial.change.assignments.keys().filter(|key| !is_temperature(key));
        keys.next().filter(|_| keys.next().is_none() && trial.change.precision.is_none()).cloned()
    };
    let cure = evidence.cured.as_ref().filter(|_| !evidence.trials.is_empty());
    if cure.is_none()
        && kernels <= gate.policy.max_abs_dp / 2.0
        && evidence.trials.iter().all(|trial| !trial.host.verdict.passed)
    {
        return None;
    }
    // The setting that by itself comes nearest to float32; of equals, the most specific one.
    let gap = |trial: &Trial| {
        evidence
            .float32
            .as_ref()
            .and_then(|float32| distance(&trial.host.run, &float32.run))
            .map_or(f64::MAX, |(dp, _)| dp)
    };
    let rank = |trial: &Trial| {
        (
            !trial.host.verdict.passed,
            gap(trial) + if key(trial).as_deref() == Some("optimization") { kernels / 10.0 } else { 0.0 },
        )
    };
    let singles = evidence
        .trials
        .iter()
        .filter(|trial| key(trial).is_some() && (trial.host.verdict.passed || gap(trial) < 0.75 * kernels));
    let single = singles.min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal));
    let on_cpu = evidence.trials.iter().find(|trial| trial.change.device.is_some() && trial.host.verdict.passed);
    let float32_passes = evidence.float32.as_ref().is_some_and(|float32| float32.verdict.passed);
    let what = match (single, on_cpu) {
        (Some(trial), _) => format!(
            "{} (max |dp| {} with {})",
            meaning(&key(trial)?, gate, &first.run),
            scientific(trial.host.verdict.max_abs_dp),
            trial.change.args().join(" ")
        ),
        (None, Some(_)) if !float32_passes => format!(
            "the device itself: the same cases pass on the CPU, and at no setting on {}",
            first.run.runtime.device
        ),
        _ => "several settings together narrow the arithmetic".to_owned(),
    };
    let next = if cure.is_some() {
        "serve with the cure's settings"
    } else {
        "no setting passes by itself: see the other causes, or serve on another device"
    };
    Some(Cause::new(
        Kind::Arithmetic,
        format!("{what}; the run is {} from float32 on the same weights", scientific(kernels)),
        next,
    ))
}

/// What is still wrong when the arithmetic is float32.
fn remainder(gate: &Gate, first: &Host, float32: Option<&Host>) -> Cause {
    let reference = gate.reference;
    let left = float32.map_or(format!("the answers are {} off", scientific(first.verdict.max_abs_dp)), |host| {
        format!("{} is left at float32", scientific(host.verdict.max_abs_dp))
    });
    let quantized = gate
        .model
        .filter(|model| model.weights.tensors().iter().any(|tensor| tensor.is_narrow() && tensor.bits() < 16));
    let of_same_weights =
        !reference.run.package.files.is_empty() && reference.origin.kind != ReferenceKind::PackageConformance;
    let versions = changed(&reference.run, &first.run, |name| {
        name == "runtime" || reference.run.runtime.libraries.contains_key(name)
    })
    .filter(|_| reference.run.runtime.target == first.run.runtime.target);
    let rerecord =
        "record a float32 reference with `driftgate record`, or gate each class of host on an approved run of its own";
    if let Some(fault) = float32.and_then(|host| host.run.results.iter().find_map(|result| result.fault.as_ref())) {
        Cause::new(
            Kind::Weights,
            format!("{fault}, even at float32"),
            "convert the weights again: they hold a NaN or an infinity, or overflow",
        )
    } else if reference.has_other_weights(&first.run) {
        let types = format!(
            "{} weights, and these are {}",
            reference.run.package.weight_types.join(", "),
            first.run.package.weight_types.join(", ")
        );
        Cause::new(
            Kind::Weights,
            format!("{left}, and the weights' hash differs: the reference is of {types}"),
            "other weights are another model: deploy the reference's, or approve these and record them",
        )
    } else if let Some(how) = reference.narrow_arithmetic() {
        Cause::new(
            Kind::Reference,
            format!("{left}, and the reference was recorded with {how}, whose arithmetic depends on the machine"),
            rerecord,
        )
    } else if let Some(model) = quantized.filter(|_| !of_same_weights) {
        let evidence = format!(
            "{left}: these {} weights are another model than the float32 one of the reference",
            model.info.weight_types.join(" and ")
        );
        Cause::new(
            Kind::Weights,
            evidence,
            "deploy wider weights, or gate on an approved run of these (docs/comparing.md)",
        )
    } else if let Some(versions) = versions {
        Cause::new(
            Kind::Reference,
            format!("{left}, and the reference was recorded with other libraries: {versions}"),
            "pin the reference's versions, or approve these and record again",
        )
    } else {
        let evidence = format!(
            "{left}; no setting or temperature accounts for it, and nothing here tells other weights from another tokenizer or template"
        );
        Cause::new(
            Kind::Unknown,
            evidence,
            "`driftgate record` a package that is known to be good, and explain against that: a run has token and weight hashes",
        )
    }
}

/// `tempered` is the first run at the fitted temperatures.
pub fn name(
    gate: &Gate,
    first: &Host,
    tempered: &Host,
    input: Option<Cause>,
    evidence: &Evidence,
) -> (Vec<Cause>, Option<Shares>) {
    let float32 = evidence.float32.as_ref();
    let kernels = float32.and_then(|float32| distance(&tempered.run, &float32.run)).map(|(dp, _)| dp);
    let shares = float32.zip(kernels).map(|(host, kernels)| Shares {
        weights: host.verdict.max_abs_dp,
        kernels,
        questions: host.verdict.questions,
    });
    let noise = evidence.again.as_ref().and_then(|again| noise(gate, first, again));
    let experimented = evidence.again.is_some() && input.is_none() && noise.is_none();
    let float32_fails = float32.is_none_or(|float32| !float32.verdict.passed);
    let on_cpu_passes = evidence.trials.iter().any(|trial| trial.change.device.is_some() && trial.host.verdict.passed)
        && float32.is_none_or(|host| host.verdict.cases < first.verdict.cases);
    let remainder = (experimented && float32_fails && !on_cpu_passes).then(|| remainder(gate, tempered, float32));
    // A setting that passes where float32 does not has only matched the reference's own rounding.
    let remainder = remainder.filter(|cause| evidence.cured.is_none() || cause.kind == Kind::Reference);
    let arithmetic = arithmetic(gate, first, evidence, kernels.unwrap_or(0.0));
    // What no setting can cure comes before what one can.
    let mut causes: Vec<Cause> =
        [input, noise, calibration(&evidence.fits), remainder, arithmetic].into_iter().flatten().collect();
    if causes.is_empty() {
        causes.push(self::remainder(gate, first, None));
    }
    (causes, shares.filter(|_| experimented))
}
