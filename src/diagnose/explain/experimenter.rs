//! Runs experiments and collects their evidence.

use super::temperature::Fit;
use super::trials::Change;
use crate::gate::{ChangedTensor, Experiment, Fix, Gate};
use crate::run::CaseResult;
use crate::runner::{Target, Timing};
use crate::task::Neighbours;
use crate::util::{count, notice};
use crate::verdict::{JudgedRun, Reference, distance};

pub struct Experimenter<'a> {
    pub gate: &'a Gate<'a>,
    /// Each trial, with the ids of the cases that it ran on.
    done: Vec<(Vec<String>, Trial)>,
    timings: Vec<(Vec<String>, Timing)>,
}

impl<'a> Experimenter<'a> {
    pub fn new(gate: &'a Gate<'a>) -> Self {
        Self { gate, done: Vec::new(), timings: Vec::new() }
    }

    fn target(&self, change: &Change) -> Target {
        let target = self.gate.target;
        target.local().map_or(target.clone(), |options| target.with_options(change.apply(options)))
    }

    /// Runs one step of a search, without adding a row to the report.
    pub fn try_quietly(&self, cases: &Reference, change: &Change) -> JudgedRun {
        Gate { target: &self.target(change), reference: cases, ..*self.gate }.run()
    }

    pub fn try_on(&mut self, cases: &Reference, change: Change) -> Trial {
        let ids: Vec<String> = cases.run.results.iter().map(|result| result.id.clone()).collect();
        let questions = |run: &[CaseResult]| run.iter().map(|result| result.answers.len()).sum::<usize>();
        let is_the_same = |(done, trial): &&(Vec<String>, Trial)| {
            *done == ids
                && trial.change.args() == change.args()
                && questions(&trial.host.run().results) == questions(&cases.run.results)
        };
        if let Some((_, trial)) = self.done.iter().find(is_the_same) {
            return trial.clone();
        }
        let what =
            Some(change.args().join(" ")).filter(|args| !args.is_empty()).unwrap_or("the same settings again".into());
        notice(format_args!("trying {what} on {}", count(ids.len(), "case")));
        let trial = Trial { host: self.try_quietly(cases, &change), change };
        self.done.push((ids, trial.clone()));
        trial
    }

    pub fn try_on_all(&mut self, change: Change) -> Trial {
        self.try_on(self.gate.reference, change)
    }

    pub fn covers_all(&self, host: &JudgedRun) -> bool {
        let all = &self.gate.reference.run.results;
        let questions: usize = all.iter().map(|result| result.answers.len()).sum();
        let scores = &host.verdict().scores;
        scores.cases == all.len() && (scores.questions == questions || !host.verdict().passed)
    }

    pub fn time(&mut self, sample: &Reference, change: &Change) -> Option<Timing> {
        let (target, cases) = (self.target(change), sample.run.cases().ok()?);
        let timing = Timing::measure(target.local()?, self.gate.model?, &cases, target.timeout).ok()?;
        self.timings.push((change.args(), timing.clone()));
        Some(timing)
    }

    pub fn experiments(&self) -> Vec<Experiment> {
        let timing = |args: &[String]| self.timings.iter().find(|(timed, _)| timed == args).map(|(_, timing)| timing);
        let experiment = |(_, Trial { change, host }): &(_, Trial)| {
            let (verdict, args) = (host.verdict(), change.args());
            let unmeasured = verdict.scores.failures.iter().find_map(|case| case.reason.clone());
            let timings = timing(&[]).zip(timing(&args));
            Experiment {
                questions: verdict.scores.questions,
                all_cases: self.covers_all(host),
                passed: verdict.passed,
                max_abs_dp: verdict.scores.max_abs_dp,
                flips: verdict.scores.argmax_agreement.total - verdict.scores.argmax_agreement.agree,
                relative_speed: timings.map(|(before, after)| before.shortest() / after.shortest()),
                speed_spread: timings.and_then(|(before, after)| Some(before.spread()?.max(after.spread()?))),
                problem: verdict.problems.first().map(|problem| problem.message.clone()).or(unmeasured),
                error_against_server: None,
                args,
            }
        };
        self.done.iter().map(experiment).collect()
    }
}

#[derive(Clone)]
pub struct Trial {
    pub change: Change,
    pub host: JudgedRun,
}

impl Trial {
    pub fn as_fix(&self) -> Fix {
        Fix {
            args: self.change.args(),
            server_settings: self.host.run().runtime.server_settings.clone(),
            max_abs_dp: self.host.verdict().scores.max_abs_dp,
        }
    }
}

#[derive(Default)]
pub struct Evidence {
    /// Empty unless these temperatures make every case pass.
    pub fits: Vec<Fit>,
    /// A second run of the sample, with nothing changed.
    pub again: Option<JudgedRun>,
    pub trials: Vec<Trial>,
    /// The float32 CPU run at the fitted temperatures: on all cases if that was tried, or else on the sample.
    pub float32: Option<JudgedRun>,
    pub fixed: Option<Trial>,
    pub changed_tensors: Option<Vec<ChangedTensor>>,
}

impl Evidence {
    pub fn passes_at_float32(&self) -> bool {
        self.float32.as_ref().is_some_and(|host| host.verdict().passed)
    }

    pub fn passes_on_cpu(&self) -> bool {
        self.trials.iter().any(|trial| trial.change.device.is_some() && trial.host.verdict().passed)
    }

    pub fn passes_on_its_device(&self) -> bool {
        self.trials.iter().any(|trial| trial.change.device.is_none() && trial.host.verdict().passed)
    }

    /// The drift that is due to kernels: the distance between a run and float32 on the same weights.
    pub fn kernels(&self, host: &JudgedRun) -> Option<f64> {
        distance(host.run(), self.float32.as_ref()?.run(), Neighbours::NONE).map(|(dp, _)| dp)
    }
}
