//! Compares one output with the reference's, element by element.

use serde::Serialize;
use serde_json::Value;

use super::array::Array;
use super::dtype::{Class, DType};
use super::scale::Scale;
use super::stored::StoredArray;
use crate::task::Move;
use crate::util::{count, files, some_of};

/// The upper end of each bin of a histogram of drift, but the last.
pub const BIN_EDGES: [f64; 9] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0];
pub type Histogram = [u64; BIN_EDGES.len() + 1];
const HIDDEN: &str = "#sha256:";

#[derive(Clone, Default, Serialize)]
pub struct ElementGap {
    /// Integers, booleans and strings must be equal, and have no drift.
    pub is_discrete: bool,
    pub elements: usize,
    /// How many discrete elements differ.
    pub changed: usize,
    /// The element that drifted most, or the first that differs. Null values for an empty output.
    pub index: Vec<usize>,
    pub expected: Value,
    pub observed: Value,
    #[serde(skip)]
    pub drift: f64,
    /// The root mean square of every element's drift.
    #[serde(skip)]
    pub typical_drift: f64,
    /// ‖observed − expected‖ / ‖expected‖.
    #[serde(skip)]
    pub distance: f64,
    #[serde(skip)]
    pub histogram: Histogram,
    /// For rows of probabilities, the row whose top label lost the largest lead, or else the first.
    #[serde(skip)]
    pub rivals: Vec<Move<'static>>,
}

/// What a redacted run has in place of a string. Hiding it again changes nothing.
pub fn hidden_string(string: &str) -> String {
    if string.starts_with(HIDDEN) { string.to_owned() } else { format!("{HIDDEN}{}", &files::sha256(string)[..16]) }
}

/// Why an output can never pass, whatever the reference has.
pub fn nan_in(name: &str, output: &Array) -> Option<String> {
    let mut nans = output.floats().enumerate().filter(|(_, it)| it.is_nan()).map(|(index, _)| index);
    let first = output.position(output.dtype.is_float().then(|| nans.next()).flatten()?);
    Some(format!(
        "the output {name} has NaN in {} of {}, first at {first:?}",
        nans.count() + 1,
        count(output.len(), "element")
    ))
}

impl ElementGap {
    /// The error says why no tolerance could accept the output. It continues "the output NAME".
    pub fn between(expected: &StoredArray, observed: &StoredArray, usual: Option<f64>) -> Result<Self, String> {
        if expected.shape != observed.shape {
            return Err(format!("has the shape {:?}, expected {:?}", observed.shape, expected.shape));
        }
        if expected.dtype.class() != observed.dtype.class() && expected.len() > 0 {
            return Err(format!("is {}, expected {}", observed.dtype, expected.dtype));
        }
        if expected.labels != observed.labels && !expected.labels.is_empty() && !observed.labels.is_empty() {
            return Err(format!(
                "has the labels {}, expected {}",
                some_of(&observed.labels, 8),
                some_of(&expected.labels, 8)
            ));
        }
        let load = |array: &StoredArray| array.load().map_err(|failure| format!("cannot be read: {failure}"));
        let (expected, observed) = (load(expected)?, load(observed)?);
        match expected.dtype.class() {
            class if expected.len() == 0 => Ok(Self { is_discrete: class != Class::Float, ..Self::default() }),
            Class::Float => Self::of_floats(&expected, &observed, usual),
            Class::Integer | Class::Bool | Class::String => Ok(Self::of_discrete(&expected, &observed)),
        }
    }

    fn at(index: usize, expected: &Array, observed: &Array) -> Self {
        let value = |array: &Array| {
            if array.dtype == DType::String { array.strings()[index].into() } else { array.value(index) }
        };
        let (elements, position) = (expected.len(), expected.position(index));
        Self { elements, index: position, expected: value(expected), observed: value(observed), ..Self::default() }
    }

    fn of_discrete(expected: &Array, observed: &Array) -> Self {
        let (was, now) = (expected.strings(), observed.strings());
        let mut differing = (0..expected.len()).filter(|&index| match expected.dtype {
            DType::String => was[index] != now[index] && hidden_string(was[index]) != hidden_string(now[index]),
            _ => expected.integer(index) != observed.integer(index),
        });
        let first = differing.next();
        let gap = Self::at(first.unwrap_or(0), expected, first.map_or(expected, |_| observed));
        Self { is_discrete: true, changed: first.map_or(0, |_| 1 + differing.count()), ..gap }
    }

    fn of_floats(expected: &Array, observed: &Array, usual: Option<f64>) -> Result<Self, String> {
        let labels = if expected.labels.is_empty() { &observed.labels } else { &expected.labels };
        let scale = labels.is_empty().then(|| Scale::of(expected, usual));
        let (mut worst, mut histogram, mut squares) = ((0, 0.0), Histogram::default(), [0.0; 3]);
        for (index, (was, now)) in expected.floats().zip(observed.floats()).enumerate() {
            if was != now && !(was.is_finite() && now.is_finite()) {
                let Self { index, expected, observed, .. } = Self::at(index, expected, observed);
                return Err(format!("is {observed} at {index:?}, expected {expected}").replace('"', ""));
            }
            let change = if was == now { 0.0 } else { (was - now).abs() };
            let drift = (change / scale.as_ref().map_or(1.0, |scale| scale.at(index, was))).min(f32::MAX.into());
            histogram[BIN_EDGES.partition_point(|&edge| edge < drift)] += 1;
            worst = if drift > worst.1 { (index, drift) } else { worst };
            let size = if was.is_finite() { was } else { 0.0 };
            squares.iter_mut().zip([drift, change, size]).for_each(|(sum, it)| *sum += it * it);
        }
        let [drifts, changes, sizes] = squares;
        Ok(Self {
            drift: worst.1,
            typical_drift: (drifts / expected.len() as f64).sqrt(),
            distance: if changes > 0.0 { (changes / sizes).sqrt().min(worst.1) } else { 0.0 },
            histogram,
            rivals: deciding_row(labels, expected, observed),
            ..Self::at(worst.0, expected, observed)
        })
    }

    pub fn changed_share(&self) -> f64 {
        self.changed as f64 / self.elements.max(1) as f64
    }

    pub fn is_decision(&self) -> bool {
        self.is_discrete || !self.rivals.is_empty()
    }
}

fn deciding_row(labels: &[String], expected: &Array, observed: &Array) -> Vec<Move<'static>> {
    let top = |array: &Array, start: usize| {
        (start..start + labels.len())
            .reduce(|best, next| if array.float(next) > array.float(best) { next } else { best })
    };
    let lost_lead = |&start: &usize| {
        let (was, now) = top(expected, start).zip(top(observed, start))?;
        (was != now).then(|| (expected.float(was) - expected.float(now)).to_bits())
    };
    let starts = (0..expected.len().checked_div(labels.len()).unwrap_or(0)).map(|row| row * labels.len());
    let start = starts.rev().max_by_key(lost_lead).unwrap_or(0);
    let rival = |(label, index): (&String, usize)| Move {
        name: label.clone().into(),
        was: expected.float(index),
        now: observed.float(index),
    };
    labels.iter().zip(start..).map(rival).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn gap(shape: &[usize], expected: Value, index: usize, observed: Value, usual: Option<f64>) -> Result<f64, String> {
        let stored = |values: &Value| {
            StoredArray::new(Array::of_values(DType::Float32, shape.to_vec(), values).unwrap()).unwrap()
        };
        let mut changed = expected.clone();
        changed[index] = observed;
        ElementGap::between(&stored(&expected), &stored(&changed), usual).map(|gap| gap.drift)
    }

    #[test]
    fn a_score_hides_beside_neither_pixels_nor_timestamps_nor_masks() {
        for large in [640.0, 1.7e9, -1e9, -3e38, 3e38] {
            for (shape, values) in [
                (&[3][..], json!([large, large, 0.9])),
                (&[1, 1, 3], json!([large, large, 0.9])),
                (&[2, 3], json!([large, large, 0.9, large, large, 0.5])),
                (&[12], json!([large, large, 0.9].repeat(4))),
            ] {
                assert!(gap(shape, values, 2, json!(0.85), None).unwrap() > 0.04, "{large} in {shape:?}");
            }
        }
        let masked = json!([1.0, -1e9, -1e9, 2.0, 3.0, -1e9, 1.0, 2.0, -1e9]);
        assert!(gap(&[3, 3], masked, 4, json!(3.1), None).unwrap() > 0.03);
    }

    #[test]
    fn rounding_beside_zero_is_not_drift() {
        let logits = json!(Vec::from_iter((0..100).map(|index| f64::from(index) / 10.0)));
        assert!(gap(&[1, 100], logits.clone(), 0, json!(1e-4), None).unwrap() < 2e-4);
        assert!(gap(&[10, 10], logits, 0, json!(1e-4), None).unwrap() < 2e-4);
        assert!(gap(&[1, 1], json!([1e-6]), 0, json!(2e-6), Some(0.1)).unwrap() < 2e-5);
        assert!(gap(&[2], json!([0, 0]), 0, json!(1e-8), None).unwrap() < 2e-4);
        assert!(gap(&[2], json!([0, 0]), 0, json!(1e-3), None).unwrap() > 1.0);
    }

    #[test]
    fn an_infinity_must_be_met_and_nan_never_is() {
        let masked = || json!([1, "-Infinity"]);
        assert_eq!(gap(&[2], masked(), 0, json!(1), None), Ok(0.0));
        assert_eq!(gap(&[2], masked(), 1, json!(-1e30), None), Err("is -1e+30 at [1], expected -Infinity".into()));
        assert!(gap(&[2], masked(), 1, json!("Infinity"), None).is_err());
        assert!(gap(&[2], masked(), 0, json!("Infinity"), None).is_err());
        assert!(gap(&[2], json!([1, "NaN"]), 0, json!(1), None).is_err());
    }
}
