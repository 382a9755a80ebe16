//! Checks whether a different temperature explains the drift. Dividing logits by r·T raises each probability to 1/r.

use std::collections::BTreeMap;

use crate::gate::Gate;
use crate::model::Model;
use crate::run::Run;
use crate::task::{Answer, Neighbours, normalised, rounded};

/// With fewer questions, almost any drift can be fitted.
const FEWEST_QUESTIONS: usize = 3;
/// A fit may leave at most this fraction of the error.
const MOST_LEFT: f64 = 0.4;

pub struct Fit {
    /// The `--set` key of this temperature.
    pub key: String,
    /// The reference's temperature divided by the run's.
    pub ratio: f64,
    /// The run's temperature, if its package is available.
    pub current: Option<f64>,
    pub questions: usize,
    pub before: f64,
    pub after: f64,
}

impl Fit {
    pub fn fitted(&self) -> Option<String> {
        let temperature = self.current? * self.ratio;
        Some(format!("{temperature:.3e}").parse::<f64>().ok()?.to_string())
    }
}

/// Rescales `answer` by a temperature ratio, and rounds it to `decimals` as its server would.
fn tempered(answer: &Answer, ratio: f64, decimals: Option<u8>) -> Answer {
    let top = answer.probabilities().fold(0.0, f64::max);
    let weights = answer.probabilities().map(|p| (p.max(0.0) / top).powf(1.0 / ratio)).collect();
    let numbers: Vec<f64> = normalised(weights).into_iter().map(|p| decimals.map_or(p, |it| rounded(p, it))).collect();
    Answer { values: answer.with_numbers(&numbers).values, ..answer.clone() }
}

fn distance(given: &Answer, expected: &Answer) -> Option<f64> {
    Some(Neighbours::NONE.pair([""; 2], expected, given)?.drift)
}

fn key(gate: &Gate, answer: &Answer) -> Option<String> {
    let (kind, options) = answer.distribution().filter(|_| gate.reference.run.task.has_questions())?;
    Some(gate.calibration.map_or_else(|| format!("temperature.{kind}"), |it| it.key(kind, options.len())))
}

/// Returns one fit for each temperature that is wrong in the run.
pub fn fit(gate: &Gate, run: &Run) -> Vec<Fit> {
    let mut groups: BTreeMap<String, Vec<(&Answer, &Answer)>> = BTreeMap::new();
    let observed = run.by_id();
    for result in &gate.reference.run.results {
        for (id, expected) in result.answers.iter() {
            let Some(key) = key(gate, expected) else { continue };
            let given = observed.get(result.id.as_str()).and_then(|result| result.answers.get(id));
            let Some(given) = given.filter(|given| distance(given, expected).is_some()) else { continue };
            let (ours, theirs) = (&given.token_hashes, &expected.token_hashes);
            if ours.is_empty() || theirs.is_empty() || ours == theirs {
                groups.entry(key).or_default().push((expected, given));
            }
        }
    }
    groups.into_iter().filter_map(|(key, pairs)| fit_group(gate, run, key, &pairs[..pairs.len().min(2000)])).collect()
}

fn fit_group(gate: &Gate, run: &Run, key: String, pairs: &[(&Answer, &Answer)]) -> Option<Fit> {
    let errors = |ratio: f64| -> Vec<f64> {
        pairs.iter().filter_map(|(expected, given)| distance(&tempered(given, ratio, None), expected)).collect()
    };
    // Minimize absolute rather than squared error, so that a few questions with another fault do not skew the fit.
    let total = |errors: &[f64]| errors.iter().sum::<f64>();
    let (mut low, mut high) = (-3.0_f64, 3.0_f64);
    for _ in 0..40 {
        let (a, b) = (low + (high - low) / 3.0, high - (high - low) / 3.0);
        if total(&errors(a.exp())) < total(&errors(b.exp())) { high = b } else { low = a }
    }
    let ratio = f64::midpoint(low, high).exp();
    let (before, after) = (errors(1.0), errors(ratio));
    let largest = |errors: &[f64]| errors.iter().copied().fold(0.0, f64::max);
    let helped = before.iter().zip(&after).filter(|(before, after)| **after < **before / 2.0).count();
    let explains = helped >= FEWEST_QUESTIONS
        && total(&after) <= MOST_LEFT * total(&before)
        && largest(&before) > gate.policy.max_abs_dp / 2.0;
    let (kind, options) = pairs.first()?.0.distribution()?;
    let own = gate.model.and_then(Model::profile).map(|profile| profile.calibration.temperature(kind, options.len()));
    let current = run.runtime.settings.get(&key).and_then(|set| set.parse().ok()).or(own);
    let (before, after) = (largest(&before), largest(&after));
    explains.then_some(Fit { key, ratio, current, questions: pairs.len(), before, after })
}

/// The run as it would have been at the fitted temperatures.
pub fn apply(gate: &Gate, run: &Run, fits: &[Fit]) -> Run {
    let mut run = run.clone();
    // The padded answers used the old temperatures. Any fix is run again and gets padded answers of its own.
    run.padded.retain(|_| fits.is_empty());
    for answer in run.results.iter_mut().flat_map(|result| result.answers.values_mut()) {
        let key = key(gate, answer);
        if let Some(fit) = fits.iter().find(|fit| Some(&fit.key) == key.as_ref()) {
            *answer = tempered(answer, fit.ratio, run.runtime.decimals);
        }
    }
    run
}
