//! Runs a reference's cases on a target, and judges the answers.

use std::borrow::Cow;
use std::cell::RefCell;
use std::path::Path;

use super::subject::{Sources, Subject};
use super::{Comparison, Explanation};
use crate::model::Model;
use crate::run::{CaseResult, Run, RunContext, read_run};
use crate::runner::{Depth, LocalOptions, StopAt, Target};
use crate::settings::Key;
use crate::task::decision::Calibration;
use crate::task::{Answer, Task, decimals, half_unit};
use crate::util::{Failure, Result};
use crate::verdict::{Budget, JudgedRun, Policy, Reference, Rounding, Rules, changed_files};

#[derive(Clone, Copy)]
pub struct Gate<'a> {
    pub target: &'a Target,
    pub model: Option<&'a Model>,
    /// The decision package's own calibration, even when a server answers.
    pub calibration: Option<&'a Calibration>,
    pub reference: &'a Reference,
    pub policy: &'a Policy,
    pub context: &'a RunContext,
}

impl Gate<'_> {
    pub fn run(&self) -> JudgedRun {
        self.run_cases(self.reference.run.results.iter().collect(), None)
    }

    /// Loads a saved run instead of making a new one. It must have the same model and settings.
    pub fn load_run(&self, path: &Path) -> Result<JudgedRun> {
        let run = read_run(path)?;
        let local = self.target.local().zip(self.model);
        let package = self.model.map_or_else(|| Ok(self.context.package.clone()), Model::identify)?;
        let same_settings = local.is_none_or(|(options, model)| {
            was_made_with(&run, options, model) && changed_files(&run.package, &package).is_empty()
        });
        if !same_settings || run.redacted || run.package.manifest_sha256 != package.manifest_sha256 {
            let message = format!("{} is redacted, or used a different model, device or settings", path.display());
            let next = "pass explain the same arguments as the check that wrote it, or leave out --from";
            return Err(Failure::invalid(message, next));
        }
        let host = JudgedRun::new(run, Some(self.reference), self.policy);
        // Only a saved failure is trusted: a pass must be measured again on this host.
        Ok(if host.verdict().passed { self.run() } else { host })
    }

    /// Runs the riskiest cases first, and stops when one fails or a budget is spent.
    pub fn run_until_failure(&self) -> JudgedRun {
        let mut order: Vec<(f64, &CaseResult)> =
            self.reference.run.results.iter().map(|result| (self.margin(result), result)).collect();
        order.sort_by(|a, b| a.0.total_cmp(&b.0));
        let expected = self.reference.run.by_id();
        let budget = RefCell::new(Budget::for_all(self.policy, &self.reference.run.results));
        let fails = |observed: &CaseResult| {
            let answers = observed.answers.peek();
            let rounded =
                decimals(answers.values().flat_map(Answer::probabilities)).filter(|_| self.target.local().is_none());
            let rounding =
                Rounding { expected: half_unit(self.reference.run.runtime.decimals), observed: half_unit(rounded) };
            let rules = Rules::new(self.policy, rounding, &self.reference.neighbours);
            let (expected, mut budget) = (expected[observed.id.as_str()], budget.borrow_mut());
            let mut observed = Cow::Borrowed(observed);
            if self.context.task == Task::Detect {
                observed.to_mut().match_detections(expected);
            }
            let case = rules.judge_case(expected, &observed);
            budget.spend(expected, &case);
            // Under a baseline, drift can be judged only once every case has run.
            case.reason.is_some() || (budget.is_spent() && self.policy.baseline.is_none())
        };
        self.run_cases(order.into_iter().map(|(_, result)| result).collect(), Some(&fails))
    }

    /// How far a case is from a flip or a threshold. Close calls are also where probabilities drift most.
    fn margin(&self, result: &CaseResult) -> f64 {
        self.policy.room_in(result, &self.reference.neighbours).fold(1.0, f64::min)
    }

    fn run_cases(&self, expected: Vec<&CaseResult>, stop_at: StopAt) -> JudgedRun {
        let cases: Vec<_> = expected.into_iter().filter_map(CaseResult::case).collect();
        let is_sampled = self.target.paths().is_some_and(|paths| paths.depth == Depth::Sample);
        let target = if is_sampled && self.policy.baseline.is_some() {
            &self.target.with_depth(Depth::Wide)
        } else {
            self.target
        };
        let run = target.ask(self.model, Some(&self.reference.run), &cases, stop_at, self.context.clone());
        JudgedRun::new(run, Some(self.reference), self.policy)
    }
}

fn was_made_with(run: &Run, options: &LocalOptions, model: &Model) -> bool {
    let runtime = &run.runtime;
    let Some(device) = runtime.device() else { return false };
    let Ok(settings) = options.settings(model.weights.defaults(), &device) else { return false };
    let mut keys = model.weights.engine().keys().iter().filter(|&&key| device.uses(key));
    // A run from an older release does not have the newer settings.
    let is_unset = |key: Key| !options.assignments.contains_key(key.name());
    let is_resolved = |key: Key| key.is_resolved_by_the_run() && settings.get(key) == "auto";
    keys.all(|&key| {
        is_resolved(key) || runtime.setting(key).map_or(is_unset(key), |value: String| value == settings.get(key))
    }) && options.device.is_claimed_by(&runtime.device)
        && options.provider_options == runtime.provider_options
}

type Findings = (JudgedRun, Option<Explanation>);

/// Checks a model against its reference on each requested GPU. Errors become failed results, so none is lost.
pub struct Job<'a> {
    /// The target, or the error that prevents any model from running.
    pub target: Result<Target>,
    pub policy: Policy,
    pub context: RunContext,
    pub run_gate: &'a dyn Fn(&Gate) -> Result<Findings>,
}

impl Job<'_> {
    pub fn compare(&self, sources: &Sources) -> Comparison {
        self.try_compare(sources).unwrap_or_else(|failure| {
            Comparison::failed(sources.title.clone(), sources.describe(self.context.clone()), failure, &self.policy)
        })
    }

    /// Fails if the inputs cannot be used.
    fn try_compare(&self, sources: &Sources) -> Result<Comparison> {
        let (Subject { reference, selection, model, calibration, policy, .. }, target) = self.open(sources)?;
        // A local run adds the model's hashes itself.
        let context = match sources.opened().filter(|_| target.local().is_some()) {
            Some(stored) => stored.outline(self.context.clone()),
            None => sources.describe(self.context.clone()),
        };
        let Run { task, kept_from, .. } = reference.run;
        let context = RunContext { task, kept_from, caveats: context.caveats.and(selection), ..context };
        let (model, calibration, policy) = (model.as_ref(), calibration.as_ref(), &policy);
        let run_on = |(target, context): &_| {
            (self.run_gate)(&Gate { target, model, calibration, reference: &reference, policy, context })
        };
        let findings = target.each_gpu(&context).and_then(|gpus| gpus.iter().map(run_on).collect());
        model.map(Model::identify).transpose()?;
        let failed = |failure| {
            let package = sources.describe(RunContext::default()).package;
            (
                vec![JudgedRun::new(RunContext { package, ..context }.failed(failure), Some(&reference), policy)],
                Vec::new(),
            )
        };
        let (hosts, mut explanations): (_, Vec<_>) = findings.unwrap_or_else(failed);
        let explanation = explanations.pop().flatten();
        Ok(Comparison {
            title: sources.title.clone(),
            reference: Some(reference),
            hosts,
            explanation,
            ..Comparison::default()
        })
    }

    /// If both the model and the target fail, the more severe failure is reported. On a tie, the target's is.
    fn open(&self, sources: &Sources) -> Result<(Subject, &Target)> {
        if let (Err(failure), Some(_)) = (&self.target, &sources.float32) {
            return Err(failure.clone());
        }
        match (sources.open(&self.policy, self.target.as_ref().ok()), &self.target) {
            (Ok(subject), Ok(target)) => Ok((subject, target)),
            (Err(failure), Err(other)) if failure.outcome > other.outcome => Err(failure),
            (_, Err(failure)) => Err(failure.clone()),
            (Err(failure), _) => Err(failure),
        }
    }
}
