//! An array in memory: its bytes, and the few operations that requests and batches need.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::dtype::{Class, DType};
use crate::util::{Failure, Result, limits, private};

/// By the name of an input or an output.
pub type Arrays = IndexMap<String, Array>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// For rows of probabilities, the label of each column.
    pub labels: Vec<String>,
    /// In C order and little-endian. Types of under 8 bits are packed, and each string follows its 32-bit length.
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

fn malformed(message: impl Into<String>) -> Failure {
    Failure::invalid(message, "save the array again")
}

/// How many elements an array of this shape has, if that is within the limit.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
    shape.iter().chain([&count]).try_for_each(|&length| limits::ARRAY_ELEMENTS.admit(length)).map(|()| count)
}

impl Array {
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        let (count, array) = (element_count(&shape)?, Self { dtype, shape, labels: Vec::new(), bytes });
        let is_whole = match dtype {
            DType::String => array.checked_strings().is_some_and(|strings| strings.len() == count),
            _ => array.bytes.len() == (count * dtype.bits()).div_ceil(8),
        };
        let problem = || format!("{} bytes are not an array of {dtype} {:?}", array.bytes.len(), array.shape);
        if is_whole { Ok(array) } else { Err(malformed(problem())) }
    }

    pub fn of_strings(shape: Vec<usize>, strings: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self> {
        let mut bytes = Vec::new();
        for string in strings {
            bytes.extend((string.as_ref().len() as u32).to_le_bytes());
            bytes.extend(string.as_ref());
        }
        Self::new(DType::String, shape, bytes)
    }

    /// Each code has the bits of one element.
    pub fn of_codes(dtype: DType, shape: Vec<usize>, codes: impl IntoIterator<Item = u64>) -> Result<Self> {
        let (bits, mut bytes) = (dtype.bits(), Vec::new());
        for (index, code) in codes.into_iter().enumerate() {
            match (index * bits % 8, bytes.last_mut()) {
                (shift @ 1.., Some(last)) => *last |= (code as u8) << shift,
                _ => bytes.extend(&code.to_le_bytes()[..bits.div_ceil(8)]),
            }
        }
        Self::new(dtype, shape, bytes)
    }

    /// `dtype` must be a plain float.
    pub fn of_floats(dtype: DType, shape: Vec<usize>, floats: impl IntoIterator<Item = f64>) -> Result<Self> {
        Self::of_codes(dtype, shape, floats.into_iter().map(|float| dtype.code_of_float(float)))
    }

    /// From JSON, flat or nested. Python's NaN arrives as null.
    pub fn of_values(dtype: DType, shape: Vec<usize>, values: &Value) -> Result<Self> {
        fn flatten<'a>(value: &'a Value, flat: &mut Vec<&'a Value>) {
            match value {
                Value::Array(items) => items.iter().for_each(|item| flatten(item, flat)),
                _ => flat.push(value),
            }
        }
        let mut flat = Vec::new();
        flatten(values, &mut flat);
        if flat.len() != element_count(&shape)? {
            return Err(malformed(format!("{} values do not fill the shape {shape:?}", flat.len())));
        }
        let wrong = |value: &Value| malformed(format!("{} is not a {dtype}", private(value)));
        if dtype == DType::String {
            let strings = flat.iter().map(|value| value.as_str().ok_or_else(|| wrong(value)));
            return Self::of_strings(shape, strings.collect::<Result<Vec<_>>>()?);
        }
        let code = |value: &Value| match value {
            _ if dtype.is_float() && !dtype.is_plain_float() => None,
            Value::Null if dtype.is_float() => Some(dtype.code_of_float(f64::NAN)),
            Value::String(text) if dtype.is_float() => text.parse().ok().map(|float| dtype.code_of_float(float)),
            Value::Number(number) if dtype.is_float() => number.as_f64().map(|float| dtype.code_of_float(float)),
            Value::Number(number) => dtype.code_of_integer(number.as_i128()?),
            Value::Bool(truth) if dtype == DType::Bool => Some((*truth).into()),
            _ => None,
        };
        let codes = flat.iter().map(|value| code(value).ok_or_else(|| wrong(value)));
        Self::of_codes(dtype, shape, codes.collect::<Result<Vec<_>>>()?)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn code(&self, index: usize) -> u64 {
        match self.dtype.bits() {
            64 => u64::from_le_bytes(self.bytes.as_chunks().0[index]),
            32 => u32::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            16 => u16::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            bits => u64::from(self.bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1),
        }
    }

    pub fn float(&self, index: usize) -> f64 {
        self.dtype.float_of(self.code(index))
    }

    pub fn integer(&self, index: usize) -> i128 {
        self.dtype.integer_of(self.code(index))
    }

    /// Empty for strings.
    pub fn floats(&self) -> impl Iterator<Item = f64> + Clone {
        (0..if self.dtype == DType::String { 0 } else { self.len() }).map(|index| self.float(index))
    }

    fn checked_strings(&self) -> Option<Vec<&str>> {
        let (mut strings, mut rest) = (Vec::new(), &self.bytes[..]);
        while !rest.is_empty() {
            let (length, after) = rest.split_first_chunk()?;
            let (string, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            strings.push(str::from_utf8(string).ok()?);
            rest = after;
        }
        Some(strings)
    }

    /// Empty for any other type.
    pub fn strings(&self) -> Vec<&str> {
        (self.dtype == DType::String).then(|| self.checked_strings()).flatten().unwrap_or_default()
    }

    /// A number as JSON, which has no NaN or infinity, so those are strings.
    pub fn value(&self, index: usize) -> Value {
        match (self.dtype.class(), self.float(index)) {
            (Class::Bool, float) => json!(float != 0.0),
            (Class::Integer, _) => json!(self.integer(index)),
            (_, float) if !float.is_finite() => json!(float.to_string().replace("inf", "Infinity")),
            (_, float) => {
                let shortest = (float as f32).to_string().parse::<f64>().ok();
                json!(
                    shortest
                        .filter(|&it| self.dtype != DType::Float64 && f64::from(it as f32) == float)
                        .unwrap_or(float)
                )
            }
        }
    }

    pub fn values(&self) -> Vec<Value> {
        match self.dtype {
            DType::String => self.strings().into_iter().map(Value::from).collect(),
            _ => (0..self.len()).map(|index| self.value(index)).collect(),
        }
    }

    /// The position of an element on each axis.
    pub fn position(&self, mut index: usize) -> Vec<usize> {
        let mut position = vec![0; self.shape.len()];
        for (place, &length) in position.iter_mut().zip(&self.shape).rev() {
            (*place, index) = (index % length, index / length);
        }
        position
    }

    /// Rounds floats, and converts integers if they all fit. `None` for any other change of type.
    pub fn cast(&self, dtype: DType) -> Option<Self> {
        let shape = self.shape.clone();
        match (self.dtype.class(), dtype.class()) {
            (Class::Float, _) if dtype.is_plain_float() => Self::of_floats(dtype, shape, self.floats()).ok(),
            (Class::Integer, Class::Integer) => {
                let codes = (0..self.len()).map(|index| dtype.code_of_integer(self.integer(index)));
                Self::of_codes(dtype, shape, codes.collect::<Option<Vec<_>>>()?).ok()
            }
            _ => None,
        }
    }

    /// A new array, from ranges of the elements of arrays that have one type.
    fn gather(shape: Vec<usize>, parts: &[&Self], runs: impl Iterator<Item = (usize, usize, usize)>) -> Result<Self> {
        let (dtype, labels) = (parts[0].dtype, parts[0].labels.clone());
        let gathered = match dtype.bits() {
            0 => {
                let strings = Vec::from_iter(parts.iter().map(|part| part.strings()));
                Self::of_strings(shape, runs.flat_map(|(part, start, length)| &strings[part][start..][..length]))
            }
            1..8 => {
                let codes =
                    |(part, start, length): (usize, _, _)| (start..start + length).map(move |it| parts[part].code(it));
                Self::of_codes(dtype, shape, runs.flat_map(codes))
            }
            bits => {
                let mut bytes = Vec::new();
                for (part, start, length) in runs {
                    bytes.extend(&parts[part].bytes[start * bits / 8..][..length * bits / 8]);
                }
                Self::new(dtype, shape, bytes)
            }
        };
        Ok(Self { labels, ..gathered? })
    }

    /// The elements of an array that was stored with its first axis changing fastest.
    pub fn into_c_order(self) -> Result<Self> {
        let offset =
            |index| self.position(index).iter().zip(&self.shape).rev().fold(0, |sum, (at, length)| sum * length + at);
        Self::gather(self.shape.clone(), &[&self], (0..self.len()).map(|index| (0, offset(index), 1)))
    }

    /// The parts must have one type and one shape.
    pub fn concatenate(parts: &[&Self], axis: usize) -> Result<Self> {
        let mut shape = parts[0].shape.clone();
        let (outer, length) = (shape[..axis].iter().product::<usize>(), shape[axis..].iter().product::<usize>());
        shape[axis] *= parts.len();
        let runs = (0..outer).flat_map(|outer| (0..parts.len()).map(move |part| (part, outer * length, length)));
        Self::gather(shape, parts, runs)
    }

    /// Splits an axis into `count` equal parts. Its length must be a multiple of that.
    pub fn split(&self, axis: usize, count: usize) -> impl Iterator<Item = Result<Self>> {
        let mut shape = self.shape.clone();
        shape[axis] /= count;
        let (outer, length) = (shape[..axis].iter().product::<usize>(), shape[axis..].iter().product::<usize>());
        let mut strings = self.strings().into_iter();
        (0..count).map(move |part| match self.dtype {
            // Finding a string means reading all those before it.
            DType::String if outer == 1 => Self::of_strings(shape.clone(), strings.by_ref().take(length)),
            _ => Self::gather(shape.clone(), &[self], (0..outer).map(|it| (0, (it * count + part) * length, length))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(dtype: DType, shape: &[usize], values: Value) -> Array {
        Array::of_values(dtype, shape.to_vec(), &values).unwrap()
    }

    #[test]
    fn a_batch_splits_into_the_arrays_that_it_was_made_of() {
        for (dtype, [a, b, c, d]) in [
            (DType::Int4, [json!(-8), json!(7), json!(0), json!(1)]),
            (DType::Float16, [json!(0.5), json!("-Infinity"), json!(2.0), json!(-0.0)]),
            (DType::String, [json!(""), json!("é"), json!("c"), json!("dd")]),
        ] {
            let parts = [array(dtype, &[2, 1], json!([a, b])), array(dtype, &[2, 1], json!([c, d]))];
            for (axis, values) in [(0, [&a, &b, &c, &d]), (1, [&a, &c, &b, &d])] {
                let batch = Array::concatenate(&[&parts[0], &parts[1]], axis).unwrap();
                assert_eq!(json!(batch.values()), json!(values));
                assert_eq!(batch.split(axis, 2).collect::<Result<Vec<_>>>().unwrap(), parts);
            }
        }
    }

    #[test]
    fn values_keep_every_bit() {
        let hard = array(DType::Float32, &[3], json!([0.1, f64::from(7.038_531e-26_f32), f32::MAX]));
        assert_eq!(array(DType::Float32, &[3], hard.values().into()), hard);
        assert_eq!(hard.value(0).to_string(), "0.1");
        assert_eq!(array(DType::Uint64, &[], json!(u64::MAX)).values(), [json!(u64::MAX)]);
    }
}
