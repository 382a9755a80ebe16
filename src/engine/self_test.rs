//! The matmul self-test: a small built-in matmul that measures a device's precision.

use super::protocol::MatmulError;

pub const INNER: usize = 256;
pub const COLUMNS: usize = 128;
/// Large enough to select the kernels that real sequences use, instead of the kernels for a few tokens.
pub const ROWS: usize = 64;
pub const WEIGHT_SCALE: f32 = 1.0 / 128.0;

/// A value that is evenly distributed between -1 and 1, and identical on every host.
fn spread(index: usize) -> f64 {
    ((index * index) as f64 * 0.754_877_666_246_692_7).fract() * 2.0 - 1.0
}

/// A `ROWS` by `INNER` matrix whose values use the full precision of float32.
pub fn activations() -> Vec<f32> {
    (0..ROWS * INNER).map(|index| spread(index + 50_000) as f32).collect()
}

/// An integer that every type holds exactly, so that any error comes from the arithmetic.
pub fn weight(inner: usize, column: usize) -> i8 {
    (spread(inner * COLUMNS + column) * 127.0).round() as i8
}

pub fn scaled_weight(inner: usize, column: usize) -> f32 {
    f32::from(weight(inner, column)) * WEIGHT_SCALE
}

/// `observed` is a `ROWS` by `COLUMNS` matrix.
pub fn measure(
    weights: &str,
    observed: impl IntoIterator<Item = f64>,
    activations: &[f32],
    weight: fn(usize, usize) -> f32,
) -> MatmulError {
    let columns: Vec<Vec<f32>> =
        (0..COLUMNS).map(|column| (0..INNER).map(|inner| weight(inner, column)).collect()).collect();
    let dot =
        |row: &[f32], column: &[f32]| row.iter().zip(column).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let exact: Vec<f64> =
        activations.chunks(INNER).flat_map(|row| columns.iter().map(move |column| dot(row, column))).collect();
    let scale = (exact.iter().map(|value| value * value).sum::<f64>() / exact.len() as f64).sqrt();
    let errors: Vec<f64> =
        observed.into_iter().zip(&exact).map(|(observed, exact)| (observed - exact).abs() / scale).collect();
    let valid = errors.len() == exact.len() && errors.iter().all(|error| error.is_finite());
    let error = if valid { errors.into_iter().fold(0.0, f64::max) } else { f64::MAX };
    MatmulError { weights: weights.to_owned(), error }
}
