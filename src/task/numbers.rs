//! The arithmetic that tasks share.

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

/// Test this before any maximum is taken, since a NaN loses every comparison.
pub fn first_non_finite(numbers: &[Vec<f32>]) -> Option<f32> {
    numbers.iter().flatten().copied().find(|number| !number.is_finite())
}
