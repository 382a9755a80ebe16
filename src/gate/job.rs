//! One model against its reference, on each GPU that was asked for. A failure becomes a result, and is never lost.

use super::asking::Gate;
use super::comparison::Comparison;
use super::explanation::Explanation;
use super::subject::{Sources, Subject};
use crate::run::{Run, RunContext};
use crate::runner::Target;
use crate::util::Result;
use crate::verdict::{JudgedRun, Policy};

type Findings = (JudgedRun, Option<Explanation>);

pub struct Job<'a> {
    /// Or what keeps any model from being run.
    pub target: Result<Target>,
    pub policy: Policy,
    pub context: RunContext,
    pub ask: &'a dyn Fn(&Gate) -> Result<Findings>,
}

impl Job<'_> {
    pub fn compare(&self, sources: &Sources) -> Comparison {
        let (title, context) = (sources.title.clone(), sources.describe(self.context.clone()));
        let (Subject { reference, selection, model, calibration, .. }, target) = match self.open(sources) {
            Ok(opened) => opened,
            Err(failure) => return Comparison::failed(title, context, failure, &self.policy),
        };
        let Run { task, kept_from, .. } = reference.run;
        let context = RunContext { task, kept_from, caveats: context.caveats.and(selection), ..context };
        let (model, calibration, policy) = (model.as_ref(), calibration.as_ref(), &self.policy);
        let ask = |(target, context): &_| {
            (self.ask)(&Gate { target, model, calibration, reference: &reference, policy, context })
        };
        let findings = target.each_gpu(&context).and_then(|gpus| gpus.iter().map(ask).collect());
        let failed = |failure| (vec![JudgedRun::new(context.failed(failure), Some(&reference), policy)], Vec::new());
        let (hosts, mut explanations): (_, Vec<_>) = findings.unwrap_or_else(failed);
        Comparison {
            title,
            reference: Some(reference),
            hosts,
            explanation: explanations.pop().flatten(),
            ..Comparison::default()
        }
    }

    /// Where both the model and the target fail, the graver failure is reported, or else the command line's.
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
