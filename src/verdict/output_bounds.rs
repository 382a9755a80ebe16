//! What a baseline allows each output of a graph, besides the mean error, which one element or one output hardly moves.

use std::collections::HashMap;

use super::baseline::Baseline;
use super::case::{CaseVerdict, QuestionVerdict};
use crate::util::scientific;

/// How many standard deviations a count of changed elements may be above the baseline's.
const CHANCE: f64 = 3.0;

pub struct OutputBounds<'a> {
    baseline: &'a Baseline,
    ratio: f64,
    /// For each output on this path, how many elements changed, and how many there are.
    counts: HashMap<String, [usize; 2]>,
}

impl<'a> OutputBounds<'a> {
    pub fn new<'b>(baseline: &'a Baseline, ratio: f64, cases: impl Iterator<Item = &'b CaseVerdict>) -> Self {
        let mut counts: HashMap<String, [usize; 2]> = HashMap::new();
        // A verdict on an array is never spooled.
        for (name, gap) in cases
            .filter_map(|it| it.questions.held())
            .flatten()
            .filter_map(|(name, it)| Some((name, it.element.as_ref()?)))
        {
            let [changed, elements] = counts.entry(name.clone()).or_default();
            (*changed, *elements) = (*changed + gap.changed, *elements + gap.elements);
        }
        Self { baseline, ratio, counts }
    }

    /// Why the baseline cannot cover this answer, if it is a graph's output and there is a reason.
    pub fn exceeded_by(&self, name: &str, answer: &QuestionVerdict) -> Option<String> {
        let gap = answer.element.as_ref()?;
        if !gap.is_discrete {
            let approved = self.baseline.outputs.get(name).copied().unwrap_or(0.0);
            let (drift, most) = (scientific(gap.drift), scientific(approved));
            let is_over = answer.over_tolerance && gap.drift > Baseline::largest_allowed(approved, self.ratio);
            return is_over.then(|| {
                format!("the output {name} drifts by {drift} at {:?}, and by at most {most} in the baseline", gap.index)
            });
        }
        let ([overall, in_one_case], [changed, elements]) =
            (self.baseline.changes.get(name).copied().unwrap_or_default(), self.counts[name]);
        let expected = overall * elements as f64;
        // A sample may hold one of the few that change.
        let allowed = (self.ratio * expected + CHANCE * expected.sqrt()).ceil();
        let is_over =
            changed as f64 > allowed || gap.changed_share() > Baseline::largest_allowed(in_one_case, self.ratio);
        is_over.then(|| {
            format!(
                "{changed} of the {elements} elements of the output {name} changed, which is more than in the baseline"
            )
        })
    }
}
