//! A question's sequences, how their logits become probabilities (NoulXP sections 5.5, 6.4, 6.5 and 6.8), and a
//! package's limits on requests.

use serde::Deserialize;

use super::calibration::Calibration;
use crate::task::numbers::softmax;
use crate::task::{Answer, Kind, Question, Refusal, Sequence, Values, normalised};

/// The sequences for one question, and how to compute its answer from their logits.
pub struct QuestionPlan {
    pub question: Question,
    pub sequences: Vec<Sequence>,
    pub(super) readout: Readout,
}

impl QuestionPlan {
    pub(super) fn answer(
        &self,
        sequences: &[Sequence],
        logits: &[Vec<f32>],
        calibration: &Calibration,
    ) -> Result<Answer, String> {
        let Question { id, kind, options, .. } = &self.question;
        // This comes before any maximum is taken, since a NaN loses every comparison.
        if let Some(logit) = logits.iter().flatten().find(|logit| !logit.is_finite()) {
            return Err(format!("question '{id}' has a non-finite logit ({logit})"));
        }
        let probabilities = self.readout.probabilities(logits, calibration.temperature(*kind, options.len()));
        if probabilities.iter().any(|p| !p.is_finite()) {
            return Err(format!("question '{id}' has a non-finite probability (NaN)"));
        }
        let named = options.iter().map(|option| option.key.clone()).zip(probabilities).collect();
        let token_hashes = sequences.iter().map(Sequence::token_hash).collect();
        Ok(Answer { token_hashes, ..Values::Distribution(*kind, named).into() })
    }
}

/// The limits that a package's manifest sets on a request.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct RequestLimits {
    pub max_tokens: usize,
    pub max_options: usize,
    pub max_levels: Option<usize>,
    pub max_questions: Option<usize>,
}

impl RequestLimits {
    pub(super) fn admit(&self, questions: &[Question]) -> Result<(), Refusal> {
        if let Some(most) = self.max_questions.filter(|&most| questions.len() > most) {
            return Err(Refusal(format!("the request has more than {most} questions")));
        }
        for question in questions {
            let levels = self.max_levels.filter(|_| question.kind == Kind::Score);
            let most = levels.map_or(self.max_options, |levels| levels.min(self.max_options));
            if question.options.len() > most {
                return Err(Refusal::of(&question.id, format_args!("has more than {most} options")));
            }
        }
        Ok(())
    }
}

const LOG_FLOOR: f64 = 1e-12;
const PRIOR_FLOOR: f64 = 1e-8;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Combine {
    #[default]
    Logmean,
    Mean,
}

pub enum Readout {
    /// One sequence, with a logit for each option.
    Direct,
    /// One sequence per level. A level's weight is the probability at index `read`.
    Isolated { read: usize },
    /// For each option order, a sequence with the real state and then one for each content-free probe of the prior.
    Rotated { listings: Vec<Vec<usize>>, combine: Combine, prior_strength: f64 },
}

impl Readout {
    pub fn probabilities(&self, logits: &[Vec<f32>], temperature: f64) -> Vec<f64> {
        let scaled = |row: &Vec<f32>| softmax(row.iter().map(|&logit| f64::from(logit) / temperature).collect());
        let mut rows: Vec<Vec<f64>> = logits.iter().map(scaled).collect();
        match self {
            Self::Direct => rows.swap_remove(0),
            Self::Isolated { read } => normalised(rows.iter().map(|row| row[*read]).collect()),
            Self::Rotated { listings, combine, prior_strength } => {
                let shifts = rows.chunks(rows.len() / listings.len()).zip(listings).map(|(rows, listing)| {
                    let by_position = without_prior(&rows[0], &rows[1..], *prior_strength);
                    let mut by_option = vec![0.0; listing.len()];
                    listing.iter().zip(by_position).for_each(|(&option, p)| by_option[option] = p);
                    by_option
                });
                let shifts: Vec<Vec<f64>> = shifts.collect();
                match combine {
                    Combine::Logmean => softmax(column_means(&shifts, |p| p.max(LOG_FLOOR).ln())),
                    Combine::Mean => normalised(column_means(&shifts, |p| p)),
                }
            }
        }
    }
}

fn without_prior(observed: &[f64], probes: &[Vec<f64>], strength: f64) -> Vec<f64> {
    if probes.is_empty() {
        return observed.to_vec();
    }
    let prior = normalised(column_means(probes, |p| p).into_iter().map(|p| p.max(PRIOR_FLOOR)).collect());
    let divided = observed.iter().zip(prior).map(|(p, prior)| p / prior.powf(strength).max(PRIOR_FLOOR));
    normalised(divided.map(|p| p.max(PRIOR_FLOOR)).collect())
}

fn column_means(rows: &[Vec<f64>], term: impl Fn(f64) -> f64) -> Vec<f64> {
    (0..rows[0].len()).map(|column| rows.iter().map(|row| term(row[column])).sum::<f64>() / rows.len() as f64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(got: &[f64], want: &[f64]) {
        assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-6), "{got:?} is not {want:?}");
    }

    #[test]
    fn logmean_cancels_a_bias_for_the_first_position() {
        let readout =
            Readout::Rotated { listings: vec![vec![0, 1], vec![1, 0]], combine: Combine::Logmean, prior_strength: 0.0 };
        let lead = 3f32.ln();
        assert_close(&readout.probabilities(&[vec![lead + 5.0, 0.0], vec![5.0, lead]], 1.0), &[0.75, 0.25]);
    }

    #[test]
    fn a_full_prior_removes_what_the_probes_show() {
        let readout = Readout::Rotated { listings: vec![vec![0, 1]], combine: Combine::Mean, prior_strength: 1.0 };
        assert_close(&readout.probabilities(&[vec![2.0, 0.0], vec![2.0, 0.0]], 1.0), &[0.5, 0.5]);
    }

    #[test]
    fn isolated_levels_share_their_fits() {
        let logits = [vec![0.0, 0.0], vec![0.0, 2.0 * 3f32.ln()]];
        assert_close(&Readout::Isolated { read: 1 }.probabilities(&logits, 2.0), &[0.4, 0.6]);
    }
}
