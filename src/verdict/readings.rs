//! The figures that each field reads, over a whole run. They explain a drift, and decide nothing.

use serde::Serialize;

use super::case::CaseVerdict;
use crate::run::Run;
use crate::task::rounding::decimals;
use crate::task::{Answer, Figures, Values};

#[derive(Clone, Default, Serialize)]
pub struct Readings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_cosine: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_cosine: Option<f64>,
    /// Over the tokens that both lists hold, with the rest as one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_kl_divergence: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_kl_divergence: Option<f64>,
    /// The requests in which any document is at another place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rankings_changed: Option<usize>,
    /// A probability near 0 or 1 hardly moves, however far its logit does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_logit_drift: Option<f64>,
}

impl Readings {
    pub fn of(judged: &[CaseVerdict], run: &Run, reference: &Run) -> Self {
        if reference.task.is_decision() {
            return Self::default();
        }
        let all = |figure: fn(&Figures) -> Option<f64>| -> Vec<f64> {
            judged.iter().flat_map(|case| case.questions.values()).filter_map(|it| figure(&it.figures)).collect()
        };
        let mean = |values: &[f64]| (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
        let (cosines, divergences) = (all(|it| it.cosine), all(|it| it.kl_divergence));
        let moved = all(|it| it.ranks_changed.map(|documents| documents as f64));
        Self {
            least_cosine: cosines.iter().copied().reduce(f64::min),
            mean_cosine: mean(&cosines),
            mean_kl_divergence: mean(&divergences),
            max_kl_divergence: divergences.into_iter().reduce(f64::max),
            rankings_changed: (!moved.is_empty()).then(|| moved.iter().filter(|&&documents| documents > 0.0).count()),
            max_logit_drift: max_logit_drift(judged, run, reference),
        }
    }
}

fn max_logit_drift(judged: &[CaseVerdict], run: &Run, reference: &Run) -> Option<f64> {
    // A rounded probability has lost its logit.
    if [run, reference].iter().any(|run| decimals(run.probabilities()).is_some()) {
        return None;
    }
    let (expected, observed) = (reference.by_id(), run.by_id());
    let drifts = judged.iter().flat_map(|case| {
        let (was, now) = (&expected[case.id.as_str()].answers, &observed[case.id.as_str()].answers);
        case.questions.keys().filter_map(|id| logit_drift(&was[id], &now[id]))
    });
    drifts.reduce(f64::max)
}

/// Under a softmax only the gaps between logits count, so this is the largest change of a gap.
fn logit_drift(was: &Answer, now: &Answer) -> Option<f64> {
    /// Nearer to 1 than this, a float32 no longer tells its logit.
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
        Values::Scores(_) => changes(|score| score).map(f64::abs).reduce(f64::max),
        Values::Top(_) | Values::Vector(_) | Values::Unasked => None,
    }
}
