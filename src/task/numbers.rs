//! The arithmetic that tasks share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The number of top next tokens saved in a language model's answer.
pub const TOP_K: usize = 32;
/// Ids from here up are beyond any vocabulary. They are assigned to tokens that a server returns as unrecognized text.
pub const UNKNOWN_TOKENS: u32 = 1 << 31;

/// How an embedding model combines its token vectors into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[derive(clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Pooling {
    Mean,
    /// The first token's vector
    Cls,
    /// The last token's vector
    #[value(alias = "lasttoken", alias = "last-token")]
    Last,
    Max,
}

impl Pooling {
    pub fn apply(self, vectors: &[f32], width: usize) -> Vec<f32> {
        let column = |index: usize| vectors[index..].iter().step_by(width).copied();
        let mean = |index| (column(index).map(f64::from).sum::<f64>() / (vectors.len() / width) as f64) as f32;
        // Unlike `f32::max`, this keeps a NaN.
        let max = |index| column(index).fold(f32::MIN, |max, it| if it > max || it.is_nan() { it } else { max });
        match self {
            Self::Mean => (0..width).map(mean).collect(),
            Self::Cls => vectors[..width].to_vec(),
            Self::Last => vectors[vectors.len() - width..].to_vec(),
            Self::Max => (0..width).map(max).collect(),
        }
    }
}

/// The top-k tokens, as alternating ids and probabilities. A single NaN logit makes every probability NaN.
pub fn top_k(logits: &[f32]) -> Vec<f32> {
    const BLOCK: usize = 32;
    let mut top: Vec<(f32, usize)> = Vec::with_capacity(TOP_K + 1);
    for (block, start) in logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        // Few blocks have a candidate, and a fold without branches finds out with vector instructions.
        if top.get(TOP_K - 1).is_some_and(|(least, _)| !block.iter().fold(false, |any, logit| any | (logit > least))) {
            continue;
        }
        for (&logit, id) in block.iter().zip(start..) {
            if top.len() < TOP_K || logit > top[TOP_K - 1].0 {
                top.insert(top.partition_point(|(other, _)| *other >= logit), (logit, id));
                top.truncate(TOP_K);
            }
        }
    }
    let largest = top[0].0;
    let weight = |logit: f32| f64::from((logit - largest).exp());
    // With one sum, each addition would wait for the last one, through memory since `exp` is a call.
    let mut sums = [0.0; BLOCK];
    for block in logits.chunks(BLOCK) {
        sums.iter_mut().zip(block).for_each(|(sum, &logit)| *sum += weight(logit));
    }
    let total: f64 = sums.iter().sum();
    // A float32 represents every id below 16 million exactly.
    top.iter().flat_map(|&(logit, id)| [id as f32, (weight(logit) / total) as f32]).collect()
}

pub fn softmax(scores: Vec<f64>) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    normalised(scores.into_iter().map(|score| (score - top).exp()).collect())
}

pub fn normalised(weights: Vec<f64>) -> Vec<f64> {
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

pub fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// Document indexes, best first.
pub fn ranking(scores: &[f64]) -> Vec<usize> {
    let mut documents: Vec<usize> = (0..scores.len()).collect();
    documents.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    documents
}

pub fn length(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Several sums at once, so that the compiler can use vector instructions.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
    sums.into_iter().chain(rest).sum()
}

/// Upcasts a sequence's output, and fails if any number is not finite.
pub fn finite(numbers: &[f32]) -> Result<Vec<f64>, String> {
    match numbers.iter().find(|number| !number.is_finite()) {
        Some(number) => Err(format!("the model output a non-finite number ({number})")),
        None => Ok(numbers.iter().copied().map(f64::from).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pooling_reads_its_own_tokens_and_none_hides_a_nan() {
        let pooled = |pooling: Pooling, first| pooling.apply(&[first, 4.0, 2.0, -1.0, 0.0, 3.0], 2);
        let all = [Pooling::Mean, Pooling::Cls, Pooling::Last, Pooling::Max].map(|pooling| pooled(pooling, 1.0));
        assert_eq!(all, [[1.0, 2.0], [1.0, 4.0], [0.0, 3.0], [2.0, 4.0]]);
        assert!(pooled(Pooling::Mean, f32::NAN)[0].is_nan() && pooled(Pooling::Max, f32::NAN)[0].is_nan());
    }

    #[test]
    fn top_k_is_the_start_of_a_stable_sort() {
        let mut random = fastrand::Rng::with_seed(7);
        for size in [1, 31, 32, 33, 100, 1000, 4099] {
            let logits = Vec::from_iter((0..size).map(|_| f32::from(random.i8(..)) / 16.0));
            let mut ids = Vec::from_iter(0..size);
            ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let expected = softmax(logits.iter().copied().map(f64::from).collect());
            let top = top_k(&logits);
            assert_eq!(top.len(), 2 * size.min(TOP_K));
            for (pair, id) in top.chunks(2).zip(ids) {
                assert!(pair[0] == id as f32 && (f64::from(pair[1]) / expected[id] - 1.0).abs() < 1e-6, "{size}");
            }
        }
    }

    #[test]
    fn top_k_probabilities_are_normalized_over_the_whole_vocabulary() {
        let mut logits = vec![0.0; 99];
        (logits[70], logits[3]) = (3f32.ln(), f32::NEG_INFINITY);
        let top = top_k(&logits);
        assert_eq!((top.len(), top[0], top[2]), (2 * TOP_K, 70.0, 0.0));
        assert!((top[1] - 0.03).abs() < 1e-7 && (top[3] - 0.01).abs() < 1e-7);
        for fault in [f32::NAN, f32::INFINITY] {
            logits[98] = fault;
            assert!(top_k(&logits)[1].is_nan());
        }
    }
}
