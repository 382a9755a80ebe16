//! Converts arrays to ONNX Runtime's values, and back.

use anyhow::{Context, Result};
use ort::memory::Allocator;
use ort::value::{
    DynMapValueType, DynTensor, DynTensorValueType, DynValue, Tensor, TensorElementType as Element, ValueType,
};

use crate::task::arrays::{Array, Arrays, DType};

const ELEMENTS: [(DType, Element); 24] = [
    (DType::Float32, Element::Float32),
    (DType::Float64, Element::Float64),
    (DType::Float16, Element::Float16),
    (DType::Bfloat16, Element::Bfloat16),
    (DType::Float8E4m3fn, Element::Float8E4M3FN),
    (DType::Float8E4m3fnuz, Element::Float8E4M3FNUZ),
    (DType::Float8E5m2, Element::Float8E5M2),
    (DType::Float8E5m2fnuz, Element::Float8E5M2FNUZ),
    (DType::Float8E8m0fnu, Element::Float8E8M0),
    (DType::Float4E2m1fn, Element::Float4E2M1),
    (DType::Int2, Element::Int2),
    (DType::Int4, Element::Int4),
    (DType::Int8, Element::Int8),
    (DType::Int16, Element::Int16),
    (DType::Int32, Element::Int32),
    (DType::Int64, Element::Int64),
    (DType::Uint2, Element::Uint2),
    (DType::Uint4, Element::Uint4),
    (DType::Uint8, Element::Uint8),
    (DType::Uint16, Element::Uint16),
    (DType::Uint32, Element::Uint32),
    (DType::Uint64, Element::Uint64),
    (DType::Bool, Element::Bool),
    (DType::String, Element::String),
];

pub fn values_of(arrays: &Arrays) -> Result<Vec<(&str, DynValue)>> {
    arrays.iter().map(|(name, array)| Ok((name.as_str(), value_of(array)?))).collect()
}

fn value_of(array: &Array) -> Result<DynValue> {
    if array.dtype == DType::String {
        let strings = Vec::from_iter(array.strings().into_iter().map(str::to_owned));
        return Ok(Tensor::from_string_array((array.shape.clone(), &strings[..]))?.into_dyn());
    }
    let (_, element) = ELEMENTS.into_iter().find(|(dtype, _)| *dtype == array.dtype).expect("every type is listed");
    let mut tensor = DynTensor::new(&Allocator::default(), element, array.shape.clone())?;
    if !array.bytes.is_empty() {
        // SAFETY: the tensor is in host memory, and an array has the bytes of exactly that type and shape.
        unsafe { tensor.data_ptr_mut().cast::<u8>().copy_from_nonoverlapping(array.bytes.as_ptr(), array.bytes.len()) };
    }
    Ok(tensor.into_dyn())
}

pub fn array_of(value: &DynValue) -> Result<Array> {
    let ValueType::Tensor { ty, shape, .. } = value.dtype() else { return rows_of_probabilities(value) };
    let (dtype, _) =
        ELEMENTS.into_iter().find(|(_, element)| element == ty).with_context(|| format!("an output is {ty}"))?;
    let shape = Vec::from_iter(shape.iter().map(|&length| length as usize));
    if dtype == DType::String {
        return Ok(Array::of_strings(shape, value.try_extract_strings()?.1)?);
    }
    let (tensor, length) =
        (value.view().downcast::<DynTensorValueType>()?, (shape.iter().product::<usize>() * dtype.bits()).div_ceil(8));
    // SAFETY: without an I/O binding, outputs are in host memory, and this is the size of that type and shape.
    let bytes =
        if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), length) } };
    Ok(Array::new(dtype, shape, bytes.to_vec())?)
}

/// scikit-learn's `ZipMap` gives a map from label to probability for each row.
fn rows_of_probabilities(value: &DynValue) -> Result<Array> {
    let (mut labels, mut rows) = (Vec::new(), Vec::new());
    for map in value.try_extract_sequence::<DynMapValueType>()? {
        let numbered = |pairs: Vec<(i64, f32)>| pairs.into_iter().map(|(label, p)| (label.to_string(), p)).collect();
        let pairs: Vec<(String, f32)> =
            map.try_extract_key_values().map(numbered).or_else(|_| map.try_extract_key_values())?;
        let probabilities: Vec<f32>;
        (labels, probabilities) = pairs.into_iter().unzip();
        rows.push(probabilities);
    }
    let matrix =
        Array::of_floats(DType::Float32, vec![rows.len(), labels.len()], rows.concat().into_iter().map(f64::from))?;
    Ok(Array { labels, ..matrix })
}
