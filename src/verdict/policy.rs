//! What the caller will accept.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::baseline::{Baseline, BaselineSource, STANDARD_RATIO};
use super::thresholds::{QuestionRef, Threshold};
use super::tolerances::check_output_name;
use crate::run::{CaseResult, Caveat, CaveatKind, Hardware, ModelInfo, Run};
use crate::settings::{Device, Precision};
use crate::task::Neighbours;
use crate::util::{Failure, Outcome, ProblemKind};

pub const STANDARD_TOLERANCE: f64 = 0.01;
pub const STANDARD_TIE_MARGIN: f64 = 0.001;
const NEXT: &str = "run the check on that host again, with that flag";
/// Allows for clock skew. A run dated further in the future would never become stale.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);

/// Set by the caller alone: nothing in a model or a run can loosen it.
#[derive(Clone, Debug, Serialize)]
pub struct Policy {
    pub max_abs_dp: f64,
    /// Tolerances that each replace it for one output of a graph.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub by_output: BTreeMap<String, f64>,
    pub tie_margin: f64,
    /// Thresholds that apply to every option.
    pub thresholds: Vec<f64>,
    /// Thresholds that each apply to one question or label.
    pub named_thresholds: Vec<Threshold>,
    /// The fraction of answers that must be within the tolerance.
    pub quantile: f64,
    pub max_flip_rate: f64,
    #[serde(skip)]
    pub baseline_sources: Vec<BaselineSource>,
    /// Loaded from the sources once there is a reference. Until then, the strict rule holds.
    #[serde(skip)]
    pub baseline: Option<Arc<Baseline>>,
    #[serde(skip)]
    pub max_drift_ratio: f64,
    #[serde(skip)]
    pub allowed_cpu_ops: Vec<String>,
    #[serde(skip)]
    pub allow_sampler: bool,
    #[serde(skip)]
    pub allow_other_weights: bool,
    #[serde(skip)]
    pub expected_sha256: Option<String>,
    #[serde(skip)]
    pub max_age: Option<MaxAge>,
    /// These four apply to saved runs. A new run is made with the requested device and precision.
    #[serde(skip)]
    pub device: Option<Device>,
    #[serde(skip)]
    pub precision: Option<Precision>,
    #[serde(skip)]
    pub allow_software_device: bool,
    #[serde(skip)]
    pub keep_failures: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct MaxAge {
    pub most: SignedDuration,
    pub now: Timestamp,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_abs_dp: STANDARD_TOLERANCE,
            by_output: BTreeMap::new(),
            tie_margin: STANDARD_TIE_MARGIN,
            thresholds: Vec::new(),
            named_thresholds: Vec::new(),
            quantile: 1.0,
            max_flip_rate: 0.0,
            baseline_sources: Vec::new(),
            baseline: None,
            max_drift_ratio: STANDARD_RATIO,
            allowed_cpu_ops: Vec::new(),
            allow_sampler: false,
            allow_other_weights: false,
            expected_sha256: None,
            max_age: None,
            device: None,
            precision: None,
            allow_software_device: false,
            keep_failures: false,
        }
    }
}

impl Policy {
    pub fn with_thresholds(given: &[Threshold]) -> Self {
        let (named_thresholds, general): (Vec<_>, Vec<_>) = given.iter().cloned().partition(|it| it.name.is_some());
        Self { named_thresholds, thresholds: general.iter().map(|it| it.at).collect(), ..Self::default() }
    }

    /// The strict rule, with only this policy's `--allow` flags.
    pub fn only_allowances(&self) -> Self {
        let Self { allowed_cpu_ops, allow_sampler, allow_other_weights, .. } = self.clone();
        Self { allowed_cpu_ops, allow_sampler, allow_other_weights, ..Self::default() }
    }

    pub fn caveats(&self) -> Vec<Caveat> {
        let Self { max_abs_dp, tie_margin, quantile, max_flip_rate, .. } = *self;
        let tolerance = format!("--tolerance {max_abs_dp}: looser than the default {STANDARD_TOLERANCE}");
        let ties = format!("--tie-margin {tie_margin}: looser than the default {STANDARD_TIE_MARGIN}");
        let moves = format!("--quantile {quantile}: the remaining answers may exceed the tolerance");
        let flips = format!("--max-flip-rate {max_flip_rate}: that share of the predictions may flip");
        let all = [
            (max_abs_dp > STANDARD_TOLERANCE).then(|| CaveatKind::Tolerance.because(tolerance)),
            (tie_margin > STANDARD_TIE_MARGIN).then(|| CaveatKind::TieMargin.because(ties)),
            (quantile < 1.0).then(|| CaveatKind::Quantile.because(moves)),
            (max_flip_rate > 0.0).then(|| CaveatKind::FlipRate.because(flips)),
            allowed_on_cpu(&self.allowed_cpu_ops),
            self.allow_sampler
                .then(|| CaveatKind::AllowedSampler.because("--allow-sampler: a server's sampler may change its text")),
            self.allow_other_weights
                .then(|| CaveatKind::AllowedWeights.because("--allow-other-weights: a server may have other weights")),
        ];
        let looser = self.by_output.iter().filter(|(_, drift)| **drift > STANDARD_TOLERANCE).map(|(name, drift)| {
            CaveatKind::Tolerance
                .because(format!("--tolerance {name}={drift}: looser than the default {STANDARD_TOLERANCE}"))
        });
        all.into_iter().flatten().chain(looser).collect()
    }

    pub fn baseline_files(&self) -> impl Iterator<Item = PathBuf> {
        self.baseline_sources
            .iter()
            .filter_map(|source| if let BaselineSource::Run(path) = source { Some(path.clone()) } else { None })
    }

    pub fn tolerance_for(&self, output: &str) -> f64 {
        self.by_output.get(output).copied().unwrap_or(self.max_abs_dp)
    }

    pub fn has_budget(&self) -> bool {
        self.quantile < 1.0 || self.max_flip_rate > 0.0
    }

    pub fn thresholds_for(&self, question_ref: QuestionRef, option: &str) -> impl Iterator<Item = f64> {
        let named = self.named_thresholds.iter().filter(move |threshold| threshold.holds_for(question_ref, option));
        self.thresholds.iter().copied().chain(named.map(|threshold| threshold.at))
    }

    /// Fails if a threshold or a tolerance names something that the reference lacks.
    pub fn check_names(&self, reference: &Run) -> Result<(), Failure> {
        self.by_output.keys().try_for_each(|name| check_output_name(name, reference))?;
        self.named_thresholds.iter().try_for_each(|threshold| threshold.check_name(reference))
    }

    /// How far each of a case's probabilities can move before it flips a prediction or crosses a threshold.
    pub fn room_in(&self, result: &CaseResult, neighbours: &Neighbours) -> impl Iterator<Item = f64> + use<> {
        let mut rooms = Vec::new();
        for (id, answer) in result.answers.peek().iter() {
            let Some(pairing) = neighbours.pair([&result.id, id], answer, answer) else { continue };
            rooms.push(pairing.margin() / 2.0);
            for option in pairing.gauged() {
                rooms.extend(
                    self.thresholds_for(QuestionRef::of(result, id), &option.name).map(|at| (option.was - at).abs()),
                );
            }
        }
        rooms.into_iter()
    }

    /// The caller's requirements, other than on the answers, that a run does not meet.
    pub fn unmet_by(&self, run: &Run) -> Vec<Failure> {
        let stale = self.max_age.and_then(|max_age| max_age.exceeded_by(run));
        [self.wrong_model(&run.package), stale, self.wrong_device(run), self.wrong_precision(run)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn wrong_device(&self, run: &Run) -> Option<Failure> {
        let (asked, runtime) = (self.device.as_ref()?, &run.runtime);
        // Plain `cuda` is GPU 0, but a host that ran `cuda:all` has a run for each of its GPUs.
        let any_gpu = *asked == Device::CudaAll || (*asked == Device::Cuda(0) && runtime.cards.is_some());
        let matches = asked.is_claimed_by(&runtime.device)
            || (any_gpu && runtime.device().is_some_and(|device| device.is_cuda()))
            || (*asked == Device::Gpu && runtime.hardware == Some(Hardware::Gpu));
        let made = match runtime.device.as_str() {
            "" => "does not say where it ran".to_owned(),
            device if !matches => format!("was made on {device}"),
            _ if runtime.hardware == Some(Hardware::Software) && !self.allow_software_device => {
                "was made on a software device".to_owned()
            }
            _ => return None,
        };
        let message = format!("--device {asked} was requested, but the run {made}");
        Some(Failure::not_as_asked(message, NEXT).of_kind(ProblemKind::WrongDevice))
    }

    fn wrong_precision(&self, run: &Run) -> Option<Failure> {
        let asked = self.precision.filter(|&asked| run.runtime.precision != Some(asked))?;
        let made = run
            .runtime
            .precision
            .map_or("does not state its precision".to_owned(), |made| format!("was made at {made}"));
        let message = format!("--precision {asked} was requested, but the run {made}");
        Some(Failure::not_as_asked(message, NEXT).of_kind(ProblemKind::WrongPrecision))
    }

    /// The failure that a saved report recorded for itself, in case this policy alone would pass it.
    pub fn own_failure(&self, run: &Run) -> Option<Failure> {
        let outcome = run.own_outcome.filter(|&outcome| self.keep_failures && outcome != Outcome::Passed)?;
        let message = format!(
            "the run failed its original check, which had a stricter reference or flags: {}",
            outcome.describe()
        );
        Some(Failure::new(outcome, message, "read that host's own report"))
    }

    pub fn wrong_model(&self, package: &ModelInfo) -> Option<Failure> {
        let (expected, found) = (self.expected_sha256.as_ref()?, package.manifest_sha256.as_deref().unwrap_or("none"));
        let message = format!("this is not the expected model: its sha256 is {found}, expected {expected}");
        (!expected.eq_ignore_ascii_case(found)).then(|| {
            Failure::invalid(message, "deploy the right model, or update --expect-sha256")
                .of_kind(ProblemKind::WrongModel)
        })
    }
}

impl MaxAge {
    fn exceeded_by(self, run: &Run) -> Option<Failure> {
        let message = match run.checked_at.parse::<Timestamp>().map(|then| self.now.duration_since(then)) {
            Ok(age) if age > self.most => {
                format!("the run is stale: it is from {}, and --max-age is {:#}", run.checked_at, self.most)
            }
            Ok(age) if age < -CLOCK_SKEW => format!("the run is dated {}, which is in the future", run.checked_at),
            Ok(_) => return None,
            Err(_) => "the run has no date, so its age is unknown".to_owned(),
        };
        let next = "run the check on that host again, and check its clock";
        Some(Failure::could_not_run(message, next).of_kind(ProblemKind::StaleRun))
    }
}

pub(super) fn allowed_on_cpu(operators: &[String]) -> Option<Caveat> {
    let message = format!("--allow-cpu-op: {} may run on the CPU", operators.join(", "));
    (!operators.is_empty()).then(|| CaveatKind::CpuOperators.because(message))
}
