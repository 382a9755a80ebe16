//! The size that each element's change is measured against. docs/tensors.md explains the rule.

use std::collections::HashMap;

use super::array::Array;
use super::stored::StoredArray;

/// No scale is below this share of the output's peak, unless that would exceed `LARGEST_FLOOR`.
const FLOOR: f64 = 1e-4;
/// A timestamp in one column must not hide a score in the next.
const LARGEST_FLOOR: f64 = 1.0;
/// A vector that is longer than this has a tenth percentile of its own.
pub const SHORT_VECTOR: usize = 10;

pub struct Scale {
    /// For each axis that is longer than 1: its stride, and the peak of each slice across it.
    axes: Vec<(usize, Vec<f64>)>,
    floor: f64,
}

/// Masks and fill values say nothing about the size of the values beside them.
fn magnitude(value: f64) -> Option<f64> {
    (value > -9e3 && value < 1e30).then_some(value.abs())
}

/// Of the values that are not 0.
pub fn tenth_percentile(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sizes = Vec::from_iter(values.filter_map(magnitude).filter(|&size| size > 0.0));
    let place = sizes.len().checked_sub(1)? / SHORT_VECTOR;
    Some(*sizes.select_nth_unstable_by(place, f64::total_cmp).1)
}

impl Scale {
    /// `usual` is the tenth percentile of this output over all of the reference's cases, if it is short.
    pub fn of(expected: &Array, usual: Option<f64>) -> Self {
        let (mut axes, mut stride) = (Vec::new(), 1);
        for &length in expected.shape.iter().rev().filter(|&&length| length > 1 && expected.len() > 0) {
            axes.push((stride, vec![0.0; length]));
            stride *= length;
        }
        // In a vector, the slice through an element is that element alone.
        let small = match (axes.len(), expected.len()) {
            (_, ..=SHORT_VECTOR) if axes.len() < 2 => usual,
            (1, _) => tenth_percentile(expected.floats()),
            _ => None,
        };
        axes.truncate(if axes.len() < 2 { 0 } else { axes.len() });
        let mut peak = 0_f64;
        for (index, size) in expected.floats().enumerate().filter_map(|(index, it)| Some((index, magnitude(it)?))) {
            peak = peak.max(size);
            for (stride, peaks) in &mut axes {
                let place = index / *stride % peaks.len();
                peaks[place] = size.max(peaks[place]);
            }
        }
        let floor = (FLOOR * peak).min(LARGEST_FLOOR).max(small.unwrap_or(0.0));
        Self { axes, floor: if floor > 0.0 { floor } else { FLOOR } }
    }

    pub fn at(&self, index: usize, expected: f64) -> f64 {
        let peaks = self.axes.iter().map(|(stride, peaks)| peaks[index / stride % peaks.len()]);
        peaks.reduce(f64::min).unwrap_or(0.0).max(expected.abs()).max(self.floor)
    }
}

/// For each float output with few elements, a size that is small for it across all these outputs.
pub fn usual_sizes<'a>(outputs: impl Iterator<Item = (&'a String, &'a StoredArray)>) -> HashMap<String, f64> {
    let mut values: HashMap<&String, Vec<f64>> = HashMap::new();
    for (name, output) in outputs {
        if output.dtype.is_float() && output.len() <= SHORT_VECTOR {
            values.entry(name).or_default().extend(output.load().iter().flat_map(Array::floats));
        }
    }
    let usual = |(name, values): (&String, Vec<f64>)| Some((name.clone(), tenth_percentile(values.into_iter())?));
    values.into_iter().filter_map(usual).collect()
}
