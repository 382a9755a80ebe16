//! `explain`: tries float32, then one setting at a time on the worst cases, then confirms a fix on all cases.

use std::time::Instant;

use indexmap::IndexSet;

use super::experimenter::{Evidence, Experimenter, Trial};
use super::temperature::Fit;
use super::trials::{Change, Plan};
use super::{arithmetic, causes, optimizer, remainder, sample, server, temperature, tokenizer, trials};
use crate::gate::{Explanation, Gate};
use crate::model::{Model, OpenOptions};
use crate::runner::Timing;
use crate::settings::{Assignments, Key, Precision};
use crate::util::Outcome;
use crate::verdict::{JudgedRun, Reference};

/// `original` is the model given with `--against`.
pub fn explain(gate: &Gate, first: &JudgedRun, original: Option<&Model>, options: &OpenOptions) -> Explanation {
    let (mut lab, began) = (Experimenter::new(gate), Instant::now());
    let differs = first.verdict().outcome == Outcome::Differs;
    let changed_tensors = if differs || original.is_some() { remainder::changed_tensors(gate, original) } else { None };
    if !differs {
        let found = optimizer::explain_loading(&mut lab, first).unwrap_or_default();
        return Explanation { experiments: lab.experiments(), changed_tensors, ..found };
    }
    let of_server = server::explain(gate, first, options).unwrap_or_default();
    if !of_server.causes.is_empty() {
        return of_server;
    }
    let input = causes::pooling(gate, first)
        .or_else(|| causes::input(gate, first))
        .or_else(|| tokenizer::compare_with_gguf(gate, first));
    // A baseline leaves room for a changed model to pass at float32, which would look like a fault of the arithmetic.
    let changed = gate
        .policy
        .baseline
        .as_ref()
        .filter(|it| it.caveats.is_empty() && first.run().runtime.api.is_none())
        .and_then(|_| remainder::other_weights(gate, first.run(), changed_tensors.as_deref()));
    if let Some(cause) = changed {
        return Explanation {
            causes: input.into_iter().chain([cause]).collect(),
            changed_tensors,
            ..Explanation::default()
        };
    }
    let local = gate.target.local().zip(gate.model).zip(first.run().runtime.device());
    let plan = local.map(|((options, model), device)| trials::plan(options, model, &device, &gate.reference.run));
    let experiments = plan.as_ref().map_or(1, |plan| plan.changes.len() + 2);
    // A mean over the worst cases alone would say nothing about the ratio to a baseline.
    let worst_of = |judged: &JudgedRun| match gate.policy.baseline {
        Some(_) => gate.reference.clone(),
        None => gate.reference.with_results(sample::choose(gate, first.run(), judged.verdict(), experiments)),
    };

    let mut evidence = Evidence { changed_tensors, ..Evidence::default() };
    match &plan {
        Some(plan) => try_float32(&mut lab, first, &worst_of(first), plan, &mut evidence),
        None => evidence.fits = fits_that_pass(gate, first).map(|(fits, _)| fits).unwrap_or_default(),
    }
    let tempered = judged_at(gate, first, &evidence.fits);
    let sample = worst_of(&tempered);
    if !sample.run.results.is_empty() {
        try_each_setting(&mut lab, &sample, plan.as_ref(), &tempered, &mut evidence);
    }
    let experiment_seconds = began.elapsed().as_secs_f64();
    if let Some(plan) = plan.filter(|_| input.is_none()) {
        find_fix(&mut lab, &sample, &plan, &mut evidence);
    }

    let (causes, shares) = causes::identify(gate, first, &tempered, input, &evidence);
    Explanation {
        ruled_out: causes::ruled_out(gate, first, &evidence, &causes),
        causes,
        fix: evidence.fixed.as_ref().map(Trial::as_fix),
        shares,
        experiments: [of_server.experiments, lab.experiments()].concat(),
        experiment_seconds,
        changed_tensors: evidence.changed_tensors,
        layers: None,
    }
}

fn judged_at(gate: &Gate, judged: &JudgedRun, fits: &[Fit]) -> JudgedRun {
    JudgedRun::new(temperature::apply(gate, judged.run(), fits), Some(gate.reference), gate.policy)
}

/// The fitted temperatures and the run rescaled to them, if they turn a failure into a pass.
fn fits_that_pass(gate: &Gate, judged: &JudgedRun) -> Option<(Vec<Fit>, JudgedRun)> {
    let fits = temperature::fit(gate, judged.run());
    let tempered = judged_at(gate, judged, &fits);
    (!judged.verdict().passed && tempered.verdict().passed).then_some((fits, tempered))
}

/// Reduced precision can shrink every logit just as a temperature does, so only the float32 answers are fitted.
fn try_float32(lab: &mut Experimenter, first: &JudgedRun, sample: &Reference, plan: &Plan, evidence: &mut Evidence) {
    if sample.run.results.is_empty() {
        return;
    }
    let gate = lab.gate;
    let looks_miscalibrated = |judged: &JudgedRun| !temperature::fit(gate, judged.run()).is_empty();
    let mut float32 = match &plan.float32_on_cpu {
        None => first.clone(),
        Some(change) => {
            let on_sample = (!looks_miscalibrated(first)).then(|| lab.try_on(sample, change.clone()).host);
            on_sample.filter(|host| !looks_miscalibrated(host)).unwrap_or_else(|| lab.try_on_all(change.clone()).host)
        }
    };
    if let Some((fits, tempered)) = fits_that_pass(gate, &float32) {
        (evidence.fits, float32) = (fits, tempered);
    }
    evidence.float32 = Some(float32).filter(|host| host.verdict().problems.is_empty());
}

fn temperatures(fits: &[Fit]) -> Assignments {
    fits.iter().filter_map(|fit| Some((fit.key.clone(), fit.fitted()?))).collect()
}

fn try_each_setting(
    lab: &mut Experimenter,
    sample: &Reference,
    plan: Option<&Plan>,
    tempered: &JudgedRun,
    evidence: &mut Evidence,
) {
    evidence.again = Some(lab.try_on(sample, Change::default()).host);
    for change in plan.iter().flat_map(|plan| &plan.changes) {
        evidence.trials.push(lab.try_on(sample, change.clone().and(&temperatures(&evidence.fits))));
    }
    let culprit = arithmetic::culprit(evidence, evidence.kernels(tempered).unwrap_or(0.0));
    if culprit.is_some_and(|(key, trial)| key == Key::Optimization && trial.host.verdict().passed) {
        let base = Change::default().and(&temperatures(&evidence.fits));
        evidence.trials.extend(optimizer::find_passes(lab, sample, &base, |host| host.verdict().passed));
    }
}

/// The fix is the first of these that passes every case: disabling specific optimizer passes, the fastest setting that
/// passed the sample, the one with the least drift, and float32. Moving to the CPU is evidence, not a fix.
fn find_fix(lab: &mut Experimenter, sample: &Reference, plan: &Plan, evidence: &mut Evidence) {
    let temperatures = temperatures(&evidence.fits);
    let passing: Vec<&Trial> =
        evidence.trials.iter().filter(|trial| trial.host.verdict().passed && trial.change.device.is_none()).collect();
    let named = passing.iter().position(|trial| trial.change.only_key() == Some(Key::DisabledPasses));
    let drift = |place: &usize| passing[*place].host.verdict().scores.max_abs_dp;
    let closest = (0..passing.len()).min_by(|a, b| drift(a).total_cmp(&drift(b)));
    let float32 = passing.iter().position(|trial| trial.change.precision == Some(Precision::Float32));
    let order: IndexSet<usize> =
        [named, fastest(lab, sample, &passing), closest, float32].into_iter().flatten().collect();
    let only_temperatures = sample.run.results.is_empty() && !temperatures.is_empty();
    let candidates = only_temperatures.then(|| Change::default().and(&temperatures));
    let mut candidates = candidates.into_iter().chain(order.into_iter().map(|place| passing[place].change.clone()));
    evidence.fixed = candidates.find_map(|change| Some(lab.try_on_all(change)).filter(|it| it.host.verdict().passed));

    // Float32 may pass the worst cases but fail others, in which case no setting can fix them.
    let is_unconfirmed = |host: &JudgedRun| host.verdict().passed && !lab.covers_all(host);
    if let (None, Some(change)) = (&evidence.fixed, &plan.float32_on_cpu)
        && evidence.float32.as_ref().is_some_and(is_unconfirmed)
    {
        evidence.float32 = Some(lab.try_on_all(change.clone()).host);
    }
}

/// Among trials that are equally fast within noise, picks the earliest, because single settings come first.
fn fastest(lab: &mut Experimenter, sample: &Reference, passing: &[&Trial]) -> Option<usize> {
    passing.first().and_then(|_| lab.time(sample, &Change::default()))?;
    let timings: Vec<_> = passing.iter().map(|trial| lab.time(sample, &trial.change)).collect();
    let best = timings.iter().flatten().min_by(|a, b| a.shortest().total_cmp(&b.shortest()))?;
    let is_as_fast = |it: &Timing| it.shortest() <= best.shortest() * (1.0 + it.spread().unwrap_or(0.0));
    timings.iter().position(|timing| timing.as_ref().is_some_and(is_as_fast))
}
