//! The verdict on each output of a graph, with its totals if it is compared element by element.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;

use super::case::CaseVerdict;
use super::policy::Policy;
use crate::run::Run;
use crate::task::arrays::Histogram;

#[derive(Clone, Serialize)]
pub struct OutputVerdict {
    pub name: String,
    pub passed: bool,
    /// Null if there was nothing to compare the output with.
    pub max_drift: Option<f64>,
    /// For the task `tensors`.
    #[serde(flatten)]
    pub totals: Option<ElementTotals>,
}

/// One output, over every case that ran alone.
#[derive(Clone, Default, Serialize)]
pub struct ElementTotals {
    /// Null for integers, booleans and strings, which must be equal.
    pub tolerance: Option<f64>,
    pub elements: usize,
    /// How many of those differ.
    pub changed: usize,
    pub worst: Option<WorstElement>,
    /// How many floats drifted by up to 1e-8, 1e-7 and so on to 1, and by more.
    pub histogram: Histogram,
    /// The largest share of one case's elements that differ.
    #[serde(skip)]
    pub most_changed: f64,
}

#[derive(Clone, Serialize)]
pub struct WorstElement {
    pub case: String,
    pub index: Vec<usize>,
    pub expected: Value,
    pub observed: Value,
}

/// An output that the reference lacks has no drift, which makes it a caveat.
pub fn totals_by_output(judged: &[CaseVerdict], run: &Run, reference: &Run, policy: &Policy) -> Vec<OutputVerdict> {
    let (expected, observed, mut outputs) = (reference.by_id(), run.by_id(), IndexMap::new());
    for case in judged {
        let [expected, observed] = [&expected, &observed].map(|results| &results[case.id.as_str()].answers);
        for name in expected.keys().chain(observed.keys().filter(|name| !expected.contains_key(*name))) {
            let new = || OutputVerdict { name: name.clone(), passed: true, max_drift: None, totals: None };
            let output = outputs.entry(name).or_insert_with(new);
            let Some((question, gap)) = case.questions.get(name).and_then(|it| Some((it, it.element.as_ref()?))) else {
                output.passed &= !expected.contains_key(name);
                continue;
            };
            let tolerance = (!gap.is_discrete).then(|| policy.tolerance_for(name));
            let totals = output.totals.get_or_insert(ElementTotals { tolerance, ..ElementTotals::default() });
            if gap.drift > output.max_drift.unwrap_or(0.0) || gap.changed_share() > totals.most_changed {
                let (index, expected, observed) = (gap.index.clone(), gap.expected.clone(), gap.observed.clone());
                totals.worst = Some(WorstElement { case: case.id.clone(), index, expected, observed });
            }
            totals.histogram.iter_mut().zip(gap.histogram).for_each(|(total, count)| *total += count);
            (totals.elements, totals.changed) = (totals.elements + gap.elements, totals.changed + gap.changed);
            totals.most_changed = totals.most_changed.max(gap.changed_share());
            output.max_drift = Some(gap.drift.max(output.max_drift.unwrap_or(0.0)));
            output.passed &= question.ok;
        }
    }
    outputs.into_values().collect()
}
