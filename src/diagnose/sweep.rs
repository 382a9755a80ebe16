//! `sweep`: the speed, size and memory of each model file at each precision, and its drift from one reference.

use serde::Serialize;

use crate::gate::{Gate, check_task};
use crate::model::{Model, StoredModel};
use crate::run::{Caveats, RunContext};
use crate::runner::{LocalOptions, Target, Timing};
use crate::settings::{Assignments, Precision};
use crate::task::Case;
use crate::util::{Failure, Outcome, Result, notice};
use crate::verdict::{Origin, Policy, Reference};

/// Each round times each variant in a new process, until its three best times are within this fraction.
const STEADY: f64 = 0.08;
const MOST_ROUNDS: usize = 8;
/// The budget for timing, as request bytes times the largest model's bytes: about 0.2 s on two cores.
const TIMED_WORK: f64 = 4e11;
const MOST_TIMED_CASES: usize = 64;

#[derive(Serialize)]
pub struct Sweep {
    pub reference: Origin,
    #[serde(rename = "tolerance")]
    pub policy: Policy,
    pub device: String,
    pub cases: usize,
    pub timed_cases: usize,
    pub variants: Vec<Variant>,
}

#[derive(Default, Serialize)]
pub struct Variant {
    pub model: String,
    pub precision: Precision,
    /// As the run reported them. Both affect the speed.
    pub threads: Option<usize>,
    pub settings: Assignments,
    pub passed: bool,
    /// Whether this is the fastest of the variants that pass.
    pub fastest: bool,
    pub questions: usize,
    pub max_abs_dp: f64,
    pub flips: usize,
    pub cases_per_second: Option<f64>,
    /// How much slower its third fastest process was than its fastest, but at least the spread of any steady variant.
    pub speed_spread: Option<f64>,
    /// The worker's peak host memory.
    pub memory_bytes: Option<u64>,
    pub size_bytes: u64,
    #[serde(flatten)]
    pub caveats: Caveats,
    /// Why its figures are missing or unreliable.
    pub problem: Option<Failure>,
}

pub struct Bench<'a> {
    pub target: &'a Target,
    pub options: &'a LocalOptions,
    pub precisions: &'a [Precision],
    pub reference: &'a Reference,
    pub policy: &'a Policy,
}

/// A variant that ran, and so can be timed.
struct Runnable<'a> {
    place: usize,
    model: &'a Model,
    options: LocalOptions,
    timing: Timing,
}

impl Bench<'_> {
    pub fn sweep(&self, files: &[(String, StoredModel)]) -> Result<Sweep> {
        let open = |stored: &StoredModel| {
            check_task(self.reference, Some(stored.task())).and_then(|()| stored.model(Some(&self.reference.run)))
        };
        let models: Vec<Result<Model>> = files.iter().map(|(_, stored)| open(stored)).collect();
        let (mut variants, mut runnable) = (Vec::new(), Vec::new());
        for ((name, stored), model) in files.iter().zip(&models) {
            for &precision in self.precisions {
                notice(format_args!("checking {name} at {precision}"));
                let mut variant = Variant { model: name.clone(), precision, ..Variant::default() };
                let options = LocalOptions { precision, ..self.options.clone() };
                match model {
                    Ok(model) if self.check(stored, model, &options, &mut variant) => {
                        runnable.push(Runnable { place: variants.len(), model, options, timing: Timing::default() });
                    }
                    Ok(_) => {}
                    Err(failure) => variant.problem = Some(failure.clone()),
                }
                variants.push(variant);
            }
        }
        let largest = runnable.iter().map(|it| variants[it.place].size_bytes).max();
        let timed = largest.map(|size| timed_cases(self.reference, size)).unwrap_or_default();
        self.time(&mut runnable, &timed, &mut variants)?;
        let passing = variants.iter_mut().filter(|variant| variant.passed);
        let best = passing.reduce(|best, it| if it.cases_per_second > best.cases_per_second { it } else { best });
        if let Some(best) = best {
            best.fastest = true;
        }
        Ok(Sweep {
            reference: self.reference.origin.clone(),
            policy: self.policy.clone(),
            device: self.options.device.to_string(),
            cases: self.reference.run.results.len(),
            timed_cases: timed.len(),
            variants,
        })
    }

    /// Fills in `variant`, and returns whether it ran and so can be timed.
    fn check(&self, stored: &StoredModel, model: &Model, options: &LocalOptions, variant: &mut Variant) -> bool {
        let (target, context) = (&self.target.with_options(options.clone()), &stored.describe(RunContext::now(None)));
        let Self { reference, policy, .. } = *self;
        let host = Gate { target, model: Some(model), calibration: None, reference, policy, context }.run();
        (variant.threads, variant.settings) = (host.run().runtime.threads, host.run().runtime.settings.clone());
        let (verdict, scores) = (host.verdict(), &host.verdict().scores);
        (variant.passed, variant.questions, variant.max_abs_dp) = (verdict.passed, scores.questions, scores.max_abs_dp);
        variant.flips = scores.argmax_agreement.total - scores.argmax_agreement.agree;
        variant.size_bytes = model.weights_files().iter().flat_map(std::fs::metadata).map(|it| it.len()).sum();
        variant.caveats = verdict.caveats.clone();
        let unmeasured = || {
            let case = scores.failures.iter().find(|case| case.reason.is_some())?;
            let message = format!("case '{}': {}", case.id, case.reason.as_ref()?);
            Some(Failure::new(Outcome::Differs, message, "run `driftgate explain` on it"))
        };
        variant.problem = verdict.problems.first().cloned().or_else(unmeasured);
        verdict.problems.is_empty()
    }

    fn time(&self, runnable: &mut [Runnable], cases: &[Case], variants: &mut [Variant]) -> Result<()> {
        for round in (1..=MOST_ROUNDS).filter(|_| !cases.is_empty()) {
            let is_unsteady = |it: &&mut Runnable| it.timing.spread().is_none_or(|spread| spread > STEADY);
            for (place, it) in runnable.iter_mut().filter(is_unsteady).enumerate() {
                if place == 0 {
                    notice(format_args!("timing, round {round} of at most {MOST_ROUNDS}"));
                }
                it.timing.add_round(&Timing::measure(&it.options, it.model, cases, self.target.timeout)?);
            }
        }
        // Three processes can agree by chance, and all variants saw the same machine's noise, so use that as a floor.
        let spreads = runnable.iter().filter_map(|it| it.timing.spread());
        let noise = spreads.filter(|&spread| spread <= STEADY).fold(0.0, f64::max);
        for Runnable { place, timing, .. } in runnable {
            let variant = &mut variants[*place];
            variant.cases_per_second = Some(1e3 * cases.len() as f64 / timing.shortest());
            variant.speed_spread = timing.spread().map(|spread| spread.max(noise));
            variant.memory_bytes = timing.peak_memory;
        }
        Ok(())
    }
}

/// Picks cases evenly by length. The count depends on size, not on timing, so that two sweeps time the same cases.
fn timed_cases(reference: &Reference, model_bytes: u64) -> Vec<Case> {
    let answered = reference.run.results.iter().filter(|result| !result.answers.is_empty());
    let mut cases: Vec<Case> = answered.filter_map(|result| result.case()).collect();
    cases.sort_by_key(|case| case.request.text().len());
    let work = model_bytes as f64 * cases.iter().map(|case| case.request.text().len()).sum::<usize>() as f64;
    let step = ((work / TIMED_WORK) as usize).max(cases.len().div_ceil(MOST_TIMED_CASES));
    let step = step.min(cases.len().div_ceil(2)).max(1);
    cases.into_iter().skip(step / 2).step_by(step).collect()
}

impl Sweep {
    /// A sweep is not a gate, so it fails only if nothing was measured.
    pub fn outcome(&self) -> Outcome {
        match self.variants.iter().any(|variant| variant.cases_per_second.is_some()) {
            true => Outcome::Passed,
            false => Outcome::worst(self.variants.iter().filter_map(|it| Some(it.problem.as_ref()?.outcome))),
        }
    }
}
