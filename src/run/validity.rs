//! The checks that every file of answers must pass before its numbers are compared.

use std::collections::HashSet;

use rayon::prelude::*;

use super::{CaseResult, Run, TargetKind};
use crate::task::arrays::Array;
use crate::task::detect::OTHERS;
use crate::task::{Answer, Task, Values, decimals, is_part_of_one, reply_sums_to_one, sum_is_one};
use crate::util::{Failure, Result, some_of};

pub(super) fn invalid_file(message: String) -> Failure {
    Failure::invalid(message, "record it again, or correct the file")
}

pub fn distinct_ids<'a>(mut ids: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    match ids.find(|id| id.is_empty() || !seen.insert(*id)) {
        Some("") => Err(invalid_file("a case has an empty id".into())),
        Some(id) => Err(Failure::invalid(format!("two cases have the id '{id}'"), "give each case a unique id")),
        None => Ok(()),
    }
}

impl Run {
    pub(super) fn check_results(&self) -> Result<()> {
        distinct_ids(self.results.iter().map(|result| result.id.as_str()))?;
        let rounding = if self.runtime.target == TargetKind::Local { None } else { decimals(self.probabilities()) };
        // Every import except a conformance file contains a server's replies.
        let from_server = self.runtime.target != TargetKind::Local
            && (self.runtime.target != TargetKind::Imported || self.package.conformance_sha256.is_none());
        let problem = |result: &CaseResult| {
            Some(format!("case '{}' {}", result.id, result.problem(self.task, rounding, from_server)?))
        };
        self.results.par_iter().find_map_first(problem).map_or(Ok(()), |problem| Err(invalid_file(problem)))
    }

    pub fn require_answers(&self) -> Result<()> {
        if self.summary.is_none() {
            return Ok(());
        }
        let message = "the file is a `noulxp check` report, which contains no requests or answers";
        Err(Failure::invalid(message, "use the package's conformance file instead"))
    }

    /// If any answer does not sum to 1, the classifier is multi-label, and its other answers sum to 1 only by chance.
    pub(super) fn settle_labels(&mut self) {
        if !self.answers().any(|answer| matches!(answer.values, Values::Independent(_))) {
            return;
        }
        for result in &mut self.results {
            for answer in result.answers.values_mut() {
                if let Values::Distribution(_, labels) = &mut answer.values {
                    answer.values = Values::Independent(std::mem::take(labels));
                }
            }
            result.answers.spool();
        }
    }

    /// Infers a server's rounding from all its answers, and faults each reply that is invalid at that rounding.
    pub fn with_rounding_settled(mut self) -> Self {
        self.settle_labels();
        let rounding = decimals(self.probabilities());
        for result in &mut self.results {
            if let Some(problem) = result.problem(self.task, rounding, true) {
                result.answers.clear();
                result.fault = Some(format!("the reply {problem}"));
            }
            for path in result.paths.values_mut() {
                if let Some((what, fault)) = path.answers.values().find_map(|it| problem(it, rounding, true)) {
                    path.answers.clear();
                    path.fault = Some(format!("the reply has {what} that {fault}"));
                }
            }
        }
        // Recomputed from the remaining answers, since only those are saved as evidence of the rounding.
        self.runtime.decimals = rounding.and_then(|_| decimals(self.probabilities()));
        self
    }
}

impl CaseResult {
    fn problem(&self, task: Task, rounding: Option<u8>, from_server: bool) -> Option<String> {
        let replies = [!self.answers.is_empty(), self.refusal.is_some(), self.fault.is_some()];
        if replies.into_iter().filter(|&given| given).count() != 1 {
            return Some("must have either answers or a refusal".into());
        }
        let answers = self.answers.peek();
        for (id, answer) in answers.iter() {
            if task.has_questions() && answer.distribution().is_none() {
                return Some(format!("has an answer to question '{id}' that is not a decision model's answer"));
            }
            if task.takes_tensors() != answer.tensor().is_some()
                || (task == Task::Detect) != answer.detections().is_some()
            {
                return Some(format!("has an answer '{id}' that is not of the task {task}"));
            }
            if let Some((what, fault)) = problem(answer, rounding, from_server) {
                return Some(format!("has {what} in answer '{id}' that {fault}"));
            }
        }
        if task == Task::Detect && !self.answers.is_empty() && !answers.contains_key(OTHERS) {
            return Some(format!("has no answer '{OTHERS}'"));
        }
        let request = self.request.as_ref()?;
        if request.sha256() != self.request_sha256 {
            let problem = "has a request that was changed after it was recorded, most likely by a formatter such as \
                           jq, which turns 1.0 into 1 and so changes the tokens";
            return Some(problem.into());
        }
        if !task.has_questions() {
            return task.check_request(request).err().map(|failure| format!("is invalid: {}", failure.message));
        }
        let asked = (!self.answers.is_empty()).then(|| request.outline())?;
        let same = asked.len() == self.answers.len() && asked.keys().all(|id| answers.contains_key(id));
        (!same).then(|| {
            format!("has questions [{}] but answers to [{}]", some_of(asked.keys(), 8), some_of(answers.keys(), 8))
        })
    }
}

/// The name of the answer's numbers and what is wrong with them, if anything is.
fn problem(answer: &Answer, rounding: Option<u8>, from_server: bool) -> Option<(&'static str, String)> {
    let values = answer.probabilities();
    let (is_valid, what, fault) = match &answer.values {
        Values::Distribution(..) => {
            let sums_to_one = if from_server { reply_sums_to_one } else { sum_is_one };
            let fault = || format!("are outside 0 to 1 or sum to {}, not 1", values.clone().sum::<f64>());
            return (!sums_to_one(values.clone(), rounding)).then(|| ("probabilities", fault()));
        }
        Values::Independent(labels) => {
            let in_range = labels.values().all(|p| (0.0..=1.0).contains(p));
            (!labels.is_empty() && in_range, "probabilities", "are outside 0 to 1")
        }
        Values::Numbers(named) => (!named.is_empty(), "scores", "are missing"),
        Values::Detections(found) => (found.is_valid(), "detections", "have a score outside the cut-off to 1"),
        Values::Unasked => return None,
        Values::Top(_) => (is_part_of_one(values, rounding), "probabilities", "are missing, below 0, or sum to over 1"),
        Values::Scores(scores) => {
            (!scores.is_empty() && scores.iter().all(|it| it.is_finite()), "scores", "are missing or not finite")
        }
        Values::Tensor(array) => {
            let nan = |array: Array| array.floats().any(f64::is_nan).then(|| "include NaN".to_owned());
            return array.load().map_or_else(|it| Some(format!("cannot be read: {it}")), nan).map(|it| ("values", it));
        }
        Values::Vector(vector) => {
            (!vector.is_empty() && vector.iter().all(|it| it.is_finite()), "values", "are missing or not finite")
        }
    };
    (!is_valid).then(|| (what, fault.to_owned()))
}
