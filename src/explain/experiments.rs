//! `explain`: experiments on a failing run's worst cases, then a cure that is confirmed on all of them.

use std::time::Instant;

use super::causes;
use super::evidence::{Evidence, Trial};
use super::temperature::{self, Fit};
use super::trials::{self, Change};
use super::{sample, server, vocabulary};
use crate::failure::Outcome;
use crate::gate::{Cure, Experiment, Explanation, Gate};
use crate::settings::Assignments;
use crate::text::{count, notice};
use crate::verdict::{JudgedRun, Reference};

struct Lab<'a> {
    gate: &'a Gate<'a>,
    experiments: Vec<Experiment>,
}

impl Lab<'_> {
    fn try_on(&mut self, reference: &Reference, change: Change, baseline: Option<&JudgedRun>) -> Trial {
        let all_cases = std::ptr::eq(reference, self.gate.reference);
        let what = Some(change.args().join(" ")).filter(|args| !args.is_empty()).unwrap_or("the same again".into());
        notice(format_args!("trying {what} on {}", count(reference.run.results.len(), "case")));
        let target = self
            .gate
            .target
            .local()
            .map_or(self.gate.target.clone(), |options| self.gate.target.with_options(change.apply(options)));
        let host = Gate { target: &target, reference, ..*self.gate }.run();
        let (verdict, time) = (host.verdict(), host.run().latency_ms.compute);
        let unmeasured = verdict.scores.failures.iter().find_map(|case| case.reason.clone());
        self.experiments.push(Experiment {
            args: change.args(),
            questions: verdict.scores.questions,
            all_cases,
            passed: verdict.passed,
            max_abs_dp: verdict.scores.max_abs_dp,
            flips: verdict.scores.argmax_agreement.total - verdict.scores.argmax_agreement.agree,
            relative_speed: (time > 0.0).then(|| baseline.unwrap_or(&host).run().latency_ms.compute / time),
            problem: verdict.problems.first().map(|problem| problem.message.clone()).or(unmeasured),
        });
        Trial { change, host }
    }

    /// The fastest change that passed the sample, then the closest, then float32: the first to pass every case.
    fn confirm(
        &mut self,
        first: &JudgedRun,
        evidence: &mut Evidence,
        temperatures: &Assignments,
        float32: Option<usize>,
    ) {
        // Moving to the CPU is evidence, not a cure.
        let passing = evidence
            .trials
            .iter()
            .enumerate()
            .filter(|(_, trial)| trial.host.verdict().passed && trial.change.device.is_none());
        let least = |cost: fn(&Trial) -> f64| {
            passing.clone().min_by(|a, b| cost(a.1).total_cmp(&cost(b.1))).map(|(index, _)| index)
        };
        let order =
            [least(|trial| trial.host.run().latency_ms.compute), least(|trial| trial.host.verdict().scores.max_abs_dp)];
        let last_resort = float32.filter(|&index| passing.clone().any(|(passed, _)| passed == index));
        for index in order.into_iter().chain([last_resort]).flatten().collect::<indexmap::IndexSet<_>>() {
            let trial = self.try_all(first, evidence.trials[index].change.clone(), temperatures);
            if Some(index) == float32 {
                evidence.float32 = Some(trial.host.clone());
            }
            if trial.host.verdict().passed {
                evidence.cured = Some(trial);
                return;
            }
        }
    }

    /// A temperature that was fitted through other noise is fitted again once that noise is gone.
    fn try_all(&mut self, first: &JudgedRun, change: Change, temperatures: &Assignments) -> Trial {
        let trial = self.try_on(self.gate.reference, change.and(temperatures), Some(first));
        let refitted = assignments(&temperature::fit(self.gate, trial.host.run()));
        if trial.host.verdict().passed || refitted.is_empty() {
            trial
        } else {
            self.try_on(self.gate.reference, trial.change.and(&refitted), Some(first))
        }
    }
}

fn assignments(fits: &[Fit]) -> Assignments {
    fits.iter().filter_map(|fit| Some((fit.key.clone(), fit.fitted()?))).collect()
}

pub fn explain(gate: &Gate, first: &JudgedRun) -> Explanation {
    if first.verdict().outcome != Outcome::Differs {
        return Explanation::default();
    }
    let began = Instant::now();
    let mut lab = Lab { gate, experiments: Vec::new() };
    let mut evidence = Evidence { fits: temperature::fit(gate, first.run()), ..Evidence::default() };
    let temperatures = assignments(&evidence.fits);
    let tempered =
        JudgedRun::new(temperature::apply(gate, first.run(), &evidence.fits), Some(gate.reference), gate.policy);
    let input = server::cut(first)
        .or_else(|| causes::pooling(gate, first))
        .or_else(|| causes::input(gate, first))
        .or_else(|| vocabulary::cause(gate, first));

    let local = gate.target.local().zip(gate.model).zip(first.run().runtime.device());
    let has_settings = local.is_some();
    let plan = local.map(|((options, model), device)| trials::plan(options, model, &device, &gate.reference.run));
    let (changes, float32) = plan.map(|plan| (plan.changes, plan.float32)).unwrap_or_default();
    let sample = gate.reference.with_results(sample::choose(gate, first.run(), tempered.verdict(), changes.len() + 1));
    if !sample.run.results.is_empty() {
        let again = lab.try_on(&sample, Change::default(), None).host;
        evidence.trials =
            changes.into_iter().map(|change| lab.try_on(&sample, change.and(&temperatures), Some(&again))).collect();
        let at_float32 = float32.map_or(&tempered, |index| &evidence.trials[index].host);
        evidence.float32 = has_settings.then(|| at_float32.clone()).filter(|host| host.verdict().problems.is_empty());
        evidence.again = Some(again);
    }
    let experiment_seconds = began.elapsed().as_secs_f64();
    if tempered.verdict().passed && !temperatures.is_empty() {
        evidence.cured =
            Some(lab.try_all(first, Change::default(), &temperatures)).filter(|trial| trial.host.verdict().passed);
    } else if input.is_none() {
        lab.confirm(first, &mut evidence, &temperatures, float32);
    }
    let (causes, shares) = causes::name(gate, first, &tempered, input, &evidence);
    let cure = evidence.cured.map(|Trial { change, host }| Cure {
        args: change.args(),
        server_settings: host.run().runtime.server_settings.clone(),
        max_abs_dp: host.verdict().scores.max_abs_dp,
    });
    Explanation { causes, cure, shares, experiments: lab.experiments, experiment_seconds }
}
