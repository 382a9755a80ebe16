//! Each task's own metrics. They explain a drift, and never decide a verdict.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use super::answer::{Answer, Values};
use crate::util::{count, scientific};

/// Of one pair of answers.
#[derive(Clone, Copy, Default, Serialize, BorshSerialize, BorshDeserialize)]
pub struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// Over the tokens in both top-k lists, with all others pooled. That is a lower bound on the true value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_divergence: Option<f64>,
    /// How many documents changed rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks_changed: Option<usize>,
}

/// Of a whole run.
#[derive(Clone, Default, Serialize)]
pub struct Metrics {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_cosine: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_cosine: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_kl_divergence: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_kl_divergence: Option<f64>,
    /// How many rankings changed at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rankings_changed: Option<usize>,
    /// A probability near 0 or 1 hardly moves, however far its logit does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_logit_drift: Option<f64>,
}

impl Metrics {
    /// `logit_drifts` is empty if rounding has cost the answers their logits.
    pub fn of(figures: impl Iterator<Item = Figures>, logit_drifts: impl Iterator<Item = f64>) -> Self {
        let (mut cosines, mut divergences, mut moved) = (Vec::new(), Vec::new(), Vec::new());
        for Figures { cosine, kl_divergence, ranks_changed } in figures {
            cosines.extend(cosine);
            divergences.extend(kl_divergence);
            moved.extend(ranks_changed);
        }
        let mean = |values: &[f64]| (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
        Self {
            least_cosine: cosines.iter().copied().reduce(f64::min),
            mean_cosine: mean(&cosines),
            mean_kl_divergence: mean(&divergences),
            max_kl_divergence: divergences.into_iter().reduce(f64::max),
            rankings_changed: (!moved.is_empty()).then(|| moved.iter().filter(|&&documents| documents > 0).count()),
            max_logit_drift: logit_drifts.reduce(f64::max),
        }
    }

    /// One figure for a host's row, with its heading.
    pub fn headline(&self) -> Option<(&'static str, String)> {
        let cosine = self.least_cosine.map(|least| ("min cosine", format!("{least:.7}")));
        let divergence = self.mean_kl_divergence.map(|mean| ("mean KL", scientific(mean)));
        let rankings = self.rankings_changed.map(|changed| ("rankings changed", changed.to_string()));
        cosine.or(divergence).or(rankings).or(self.max_logit_drift.map(|most| ("logit drift", scientific(most))))
    }

    pub fn lines(&self, answers: usize) -> Vec<String> {
        let cosines = self
            .least_cosine
            .zip(self.mean_cosine)
            .map(|(least, mean)| format!("cosine similarity min {least:.7}, mean {mean:.7}; distance is relative L2"));
        let divergences = self.mean_kl_divergence.zip(self.max_kl_divergence).map(|(mean, most)| {
            let [mean, most] = [mean, most].map(scientific);
            format!("KL divergence mean {mean}, max {most} (over the shared top-k tokens)")
        });
        let rankings = self
            .rankings_changed
            .map(|changed| format!("the order changed in {changed} of {}", count(answers, "ranking")));
        let logits = self.max_logit_drift.map(|most| format!("logits moved by up to {}", scientific(most)));
        [cosines, divergences, rankings, logits].into_iter().flatten().collect()
    }
}

/// Under a softmax only the gaps between logits count, so this is the largest change of a gap.
pub fn logit_drift(was: &Answer, now: &Answer) -> Option<f64> {
    /// Closer to 1 than this, a float32 probability has lost its logit.
    const SATURATED: f64 = 1.0 - 1e-4;
    let changes = |logit: fn(f64) -> f64| {
        let pairs = was.numbers().into_iter().zip(now.numbers());
        pairs.map(move |(was, now)| logit(now) - logit(was)).filter(|change| change.is_finite())
    };
    match was.values {
        Values::Distribution(..) => Some(changes(f64::ln).reduce(f64::max)? - changes(f64::ln).reduce(f64::min)?),
        Values::Independent(_) => {
            changes(|p| if p < SATURATED { (p / (1.0 - p)).ln() } else { f64::NAN }).map(f64::abs).reduce(f64::max)
        }
        Values::Scores(_) if now.is_regression => None,
        Values::Scores(_) => changes(|score| score).map(f64::abs).reduce(f64::max),
        _ => None,
    }
}
