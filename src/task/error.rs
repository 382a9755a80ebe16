//! An answer's error of second order, which baselines average. Unlike drift, it does not vanish at a saturated answer.

use borsh::{BorshDeserialize, BorshSerialize};

use super::answer::Values;
use super::moves::Move;
use super::pairing::{Pairing, divergence};

/// The relative standard deviation, from one healthy run to the next, of the root of an answer's error.
const SPREAD_OF_ONE_LOGIT: f64 = 0.76;
const SPREAD_OF_MANY_LOGITS: f64 = 0.5;
const SPREAD_OF_A_VECTOR: f64 = 0.2;
/// The elements of a short output, such as a few logits, mostly move together.
const FEW_ELEMENTS: usize = 32;
/// A rounded probability tells its logit only if it is this many times the rounding.
const ABOVE_ROUNDING: f64 = 50.0;

#[derive(Clone, Copy, Default, BorshSerialize, BorshDeserialize)]
pub struct AnswerError {
    /// The root of the KL divergence of a top-k list, of the mean squared change of logits, or of a vector's squared
    /// relative distance. Averaging roots keeps a few sensitive answers from deciding the mean.
    pub root: f64,
    pub spread: f64,
    /// What the error costs a user: the KL divergence, or the squared relative distance.
    pub loss: f64,
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1) as f64;
    values.sum::<f64>() / count
}

impl AnswerError {
    pub fn of(pairing: &Pairing, was: &Values, now: &Values, rounding: f64) -> Self {
        let Pairing { rivals, levels, numbers, drift, .. } = pairing;
        if let Some(gap) = &pairing.element {
            let spread = if gap.elements > FEW_ELEMENTS { SPREAD_OF_A_VECTOR } else { SPREAD_OF_ONE_LOGIT };
            return Self { root: gap.typical_drift, spread, loss: gap.distance.powi(2) };
        }
        // Closer to 1 than this, a float32 probability has lost its logit.
        let (least, most) =
            ((ABOVE_ROUNDING * rounding).clamp(1e-12, 0.05), 1.0 - (ABOVE_ROUNDING * rounding).clamp(1e-5, 0.05));
        let logit = |p: f64| p.clamp(least, most).ln() - (1.0 - p.clamp(least, most)).ln();
        let changes: Vec<f64> = match (was, now) {
            (Values::Vector(_), _) => return Self { root: *drift, spread: SPREAD_OF_A_VECTOR, loss: drift.powi(2) },
            (Values::Detections(_), _) => {
                return Self { root: *drift, spread: SPREAD_OF_ONE_LOGIT, loss: drift.powi(2) };
            }
            (Values::Top(_), _) => {
                let loss = divergence(rivals).max(0.0);
                return Self { root: loss.sqrt(), spread: SPREAD_OF_MANY_LOGITS, loss };
            }
            _ if !numbers.is_empty() => numbers.iter().map(Move::size).collect(),
            (Values::Scores(was), Values::Scores(now)) => was.iter().zip(now).map(|(was, now)| now - was).collect(),
            _ if !levels.is_empty() => levels.iter().map(|it| logit(it.now) - logit(it.was)).collect(),
            _ => {
                let logs = || rivals.iter().map(|it| (it.now.max(least) / it.was.max(least)).ln());
                let shift = mean(logs());
                logs().map(|change| change - shift).collect()
            }
        };
        let squared = mean(changes.iter().map(|change| change * change));
        let of_level = |level: &Move| divergence(std::slice::from_ref(level));
        let loss = match numbers.is_empty() {
            true => divergence(rivals).max(mean(levels.iter().map(of_level))),
            false => squared,
        };
        Self {
            root: squared.sqrt(),
            spread: if changes.len() > 2 { SPREAD_OF_MANY_LOGITS } else { SPREAD_OF_ONE_LOGIT },
            loss,
        }
    }
}
