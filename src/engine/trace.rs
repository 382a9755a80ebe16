//! The result of a traced pass. It holds a sketch of each tensor, so that memory does not grow with the model.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::weights::{Node, NodeChoice};
use crate::task::Sequence;
use crate::task::arrays::Arrays;

const BUCKETS: usize = 128;
/// Attention masks use -10,000 or less, and the exact value is irrelevant.
const MASKED: f32 = -9e3;
/// A floor for the root mean square that scales an error, since relative error is meaningless near zero.
const SMALLEST_SCALE: f64 = 1e-3;

/// A count sketch: a hash of each value's index picks its bucket and its sign. The distance between two sketches is
/// within about 10% of the distance between their tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sketch {
    buckets: Vec<f64>,
    squares: f64,
    count: u64,
    not_finite: u64,
    /// How many values are −∞, and how many +∞.
    pub infinities: [u64; 2],
    /// The largest finite magnitude, if the tensor is float16.
    pub largest_float16: f32,
}

impl Sketch {
    pub fn add(&mut self, values: impl IntoIterator<Item = f32>) {
        self.buckets.resize(BUCKETS, 0.0);
        for value in values {
            let hash = splitmix(self.count);
            self.count += 1;
            self.infinities[usize::from(value > 0.0)] += u64::from(value.is_infinite());
            if value.is_finite() && value > MASKED {
                let value = f64::from(value);
                self.buckets[hash as usize % BUCKETS] += if hash >> 63 == 0 { value } else { -value };
                self.squares += value * value;
            } else if value.is_nan() || value > 0.0 {
                self.not_finite += 1;
            }
        }
    }

    /// ‖self − reference‖ / ‖reference‖, and at least 1 for a NaN. `None` if the tensors are empty or differ in size.
    pub fn error(&self, reference: &Self) -> Option<f64> {
        let apart = self.buckets.iter().zip(&reference.buckets).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
        let scale = reference.squares.sqrt().max(SMALLEST_SCALE * (self.count as f64).sqrt());
        let least = if self.not_finite == reference.not_finite { 0.0 } else { 1.0 };
        (self.count == reference.count && self.count > 0).then(|| (apart / scale).max(least))
    }
}

fn splitmix(index: u64) -> u64 {
    let mut hash = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}

#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    /// Starts at the first requested node. To save memory, it may end before the last one.
    pub nodes: Vec<(Node, Sketch)>,
    /// How many nodes the graph has.
    pub total: usize,
    /// The model's own outputs in the same pass.
    pub outputs: Outputs,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outputs(pub Vec<Sketch>);

impl Outputs {
    /// That of the output with the largest.
    pub fn error(&self, reference: &Self) -> Option<f64> {
        self.0.iter().zip(&reference.0).filter_map(|(own, reference)| own.error(reference)).reduce(f64::max)
    }
}

/// A forward pass to trace. For a sequence that is decoded, only the last step is traced.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TracedPass {
    pub sequences: Vec<Sequence>,
    /// In place of the sequences, for the task `tensors`.
    pub arrays: Option<Arrays>,
    pub extra_padding: bool,
    pub focus: Option<Focus>,
    pub choice: NodeChoice,
}

impl TracedPass {
    pub fn first_step(&self) -> Option<usize> {
        self.sequences.first()?.first_step()
    }
}

/// The part of each ONNX tensor to sketch, so that passes of different shapes can be compared.
#[derive(Clone, Serialize, Deserialize)]
pub struct Focus {
    pub sequence: usize,
    /// How many sequences or requests the pass has.
    pub of: usize,
    pub tokens: Range<usize>,
}

#[cfg(test)]
mod tests {
    use super::Sketch;

    fn sketch(change: impl Fn(usize, f32) -> f32) -> Sketch {
        let mut sketch = Sketch::default();
        sketch.add((0..10_000).map(|index| change(index, if index % 3 == 0 { 1.0 } else { -1.0 })));
        sketch
    }

    #[test]
    fn a_sketch_measures_spread_errors_single_ones_and_nans() {
        let error = |change: fn(usize, f32) -> f32| sketch(change).error(&sketch(|_, value| value)).unwrap();
        assert_eq!(error(|_, value| value), 0.0);
        assert!((0.008..0.012).contains(&error(|_, value| value * 1.01)));
        assert_eq!(error(|index, value| if index == 77 { value + 5.0 } else { value }), 0.05);
        assert_eq!(error(|index, value| if index == 77 { f32::NAN } else { value }), 1.0);
    }

    #[test]
    fn masks_agree_whatever_value_they_use() {
        let masked = |mask: f32| sketch(move |index, value| if index % 2 == 0 { mask } else { value });
        assert_eq!(masked(f32::NEG_INFINITY).error(&masked(-65504.0)), Some(0.0));
    }
}
