//! Drift statistics: its distribution, where it is largest, and how often predictions may flip.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use statrs::distribution::{Beta, ContinuousCDF};

use super::budget::by_request;
use super::case::{CaseVerdict, QuestionVerdict};
use crate::run::{CaseResult, Run};
use crate::task::{Metrics, decimals, logit_drift};

const NEAREST: usize = 5;
const OPTION_BANDS: [(usize, &str); 4] = [(2, "2"), (5, "3 to 5"), (10, "6 to 10"), (usize::MAX, "over 10")];
const LENGTH_BANDS: [(usize, &str); 4] =
    [(99, "under 100"), (499, "100 to 499"), (1999, "500 to 1,999"), (usize::MAX, "2,000 and over")];

#[derive(Clone, Default, Serialize)]
pub struct Group {
    pub name: String,
    pub questions: usize,
    pub max_abs_dp: f64,
    pub mean_abs_dp: f64,
    pub flips: usize,
}

#[derive(Clone, Serialize)]
pub struct NearFlip {
    pub case: String,
    pub question: String,
    pub decision: String,
    pub margin: f64,
    pub dp: f64,
}

#[derive(Clone, Serialize)]
pub struct Drift {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    /// Includes forgiven ties.
    pub flips: usize,
    /// Null if the cases were chosen by `record --keep`, since those are not a random sample.
    pub flip_rate: Option<f64>,
    /// One-sided, at 95% (Clopper-Pearson).
    pub flip_rate_upper_bound: Option<f64>,
    pub threshold_crossings: usize,
    pub by_type: Vec<Group>,
    pub by_option_count: Vec<Group>,
    /// By the length of the text, in characters.
    pub by_length: Vec<Group>,
    pub by_tag: Vec<Group>,
    pub nearest_to_flipping: Vec<NearFlip>,
    /// The number of distinct answers, which is the denominator of the flip rate.
    pub questions: usize,
    #[serde(flatten)]
    pub metrics: Metrics,
}

/// Groups, sorted by rank and then by name.
#[derive(Default)]
struct Groups<'a>(BTreeMap<(usize, &'a str), Group>);

impl<'a> Groups<'a> {
    fn add(&mut self, key: (usize, &'a str), question: &QuestionVerdict) {
        let group = self.0.entry(key).or_insert_with(|| Group { name: key.1.to_owned(), ..Group::default() });
        group.questions += 1;
        group.max_abs_dp = group.max_abs_dp.max(question.dp);
        group.mean_abs_dp += (question.dp - group.mean_abs_dp) / group.questions as f64;
        group.flips += usize::from(question.flipped());
    }
}

impl Drift {
    pub fn of(judged: &[CaseVerdict], run: &Run, reference: &Run) -> Option<Self> {
        let band = |bands: [(usize, &'static str); 4], size| {
            bands.into_iter().find(|(most, _)| size <= *most).unwrap_or(bands[3])
        };
        let has_texts = reference.takes_text();
        let (expected, mut moves, mut threshold_crossings) = (reference.by_id(), Vec::new(), 0);
        let [mut types, mut options, mut lengths, mut tags] = std::array::from_fn(|_| Groups::default());
        let mut nearest: Vec<NearFlip> = Vec::new();
        for case in judged {
            let result = expected[case.id.as_str()];
            let asked = reference.task.has_questions().then(|| result.answers.peek());
            for (id, question) in case.questions.peek().iter() {
                if let Some((kind, named)) = asked.as_ref().and_then(|answers| answers[id].distribution()) {
                    types.add((kind as usize, kind.name()), question);
                    options.add(band(OPTION_BANDS, named.len()), question);
                }
                if has_texts {
                    lengths.add(band(LENGTH_BANDS, result.characters), question);
                }
                result.tags.iter().for_each(|tag| tags.add((0, tag), question));
                moves.push(question.dp);
                threshold_crossings += question.crossed.len();
                let rank = nearest.partition_point(|near| near.margin.total_cmp(&question.margin).is_le());
                if rank < NEAREST && !question.flipped() && question.has_an_error() && question.is_a_prediction() {
                    let QuestionVerdict { margin, dp, observed_argmax: decision, .. } = question.clone();
                    nearest
                        .insert(rank, NearFlip { case: case.id.clone(), question: id.clone(), decision, margin, dp });
                    nearest.truncate(NEAREST);
                }
            }
        }
        moves.sort_by(f64::total_cmp);
        let (flips, questions) = distinct_flips(judged.iter().map(|case| (expected[case.id.as_str()], case)));
        let is_sample = reference.kept_from.or(run.kept_from).is_none() && questions > 0;
        let [by_type, by_option_count, by_length, by_tag] =
            [types, options, lengths, tags].map(|groups| groups.0.into_values().collect());
        Some(Self {
            p50: percentile(&moves, 0.5)?,
            p90: percentile(&moves, 0.9)?,
            p99: percentile(&moves, 0.99)?,
            flips,
            flip_rate: is_sample.then(|| flips as f64 / questions as f64),
            flip_rate_upper_bound: is_sample.then(|| upper_bound(flips, questions)),
            threshold_crossings,
            by_type,
            by_option_count,
            by_length,
            by_tag,
            nearest_to_flipping: nearest,
            questions,
            metrics: if reference.task.has_questions() { Metrics::default() } else { metrics(judged, run, reference) },
        })
    }

    pub fn flip_bound(&self) -> Option<String> {
        let percent = 100.0 * self.flip_rate_upper_bound?;
        let decimals = (1.0 - percent.log10().floor()).clamp(1.0, 6.0) as usize;
        Some(format!("up to {percent:.decimals$}%"))
    }
}

/// How many predictions flipped, and of how many. A duplicate request adds no evidence, so it counts once, and as a flip
/// if any of its copies flipped.
fn distinct_flips<'a>(cases: impl Iterator<Item = (&'a CaseResult, &'a CaseVerdict)>) -> (usize, usize) {
    by_request(cases).fold((0, 0), |(flips, questions), copies| {
        let mut distinct: HashMap<_, bool> = HashMap::new();
        for (id, question) in copies.iter().flat_map(|(_, case)| case.questions.entries()) {
            if question.is_a_prediction() {
                *distinct.entry(id).or_default() |= question.flipped();
            }
        }
        (flips + distinct.values().filter(|&&flipped| flipped).count(), questions + distinct.len())
    })
}

/// Uses the nearest-rank method.
pub fn percentile(sorted: &[f64], share: f64) -> Option<f64> {
    sorted.get(((share * sorted.len() as f64).ceil() as usize).saturating_sub(1)).copied()
}

/// The flip rate at which this few flips would be seen only 5% of the time.
fn upper_bound(flips: usize, questions: usize) -> f64 {
    // If every answer flipped, the beta distribution is undefined and the bound is 1.
    Beta::new((flips + 1) as f64, (questions - flips) as f64).map_or(1.0, |beta| beta.inverse_cdf(0.95))
}

fn metrics(judged: &[CaseVerdict], run: &Run, reference: &Run) -> Metrics {
    let figures = judged.iter().flat_map(|case| case.questions.each()).map(|it| it.figures);
    let is_rounded = || [run, reference].iter().any(|run| decimals(run.probabilities()).is_some());
    // Vectors and top-k lists have no logits, and are too large to read back only to find that out.
    let has_logits = !reference.task.gives_vectors() && !reference.task.is_causal() && !is_rounded();
    let (expected, observed) = (reference.by_id(), run.by_id());
    let logit_drifts = judged.iter().filter(|_| has_logits).flat_map(|case| {
        let [was, now] = [&expected, &observed].map(|results| results[case.id.as_str()].answers.peek());
        Vec::from_iter(case.questions.peek().keys().filter_map(|id| logit_drift(&was[id], &now[id])))
    });
    Metrics::of(figures, logit_drifts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_is_the_beta_quantile() {
        // scipy.stats.beta.ppf(0.95, flips + 1, questions - flips)
        for (flips, questions, bound) in
            [(0, 91, 0.032384), (1, 10, 0.394163), (5, 100, 0.102253), (10, 10, 1.0), (0, 100_000, 0.000030)]
        {
            assert!((upper_bound(flips, questions) - bound).abs() < 1e-6, "{flips} of {questions}");
        }
    }

    #[test]
    fn percentiles_are_values_that_were_seen() {
        let sorted: Vec<f64> = (1..=10).map(f64::from).collect();
        assert_eq!([0.5, 0.9, 0.99].map(|share| percentile(&sorted, share).unwrap()), [5.0, 9.0, 10.0]);
    }
}
