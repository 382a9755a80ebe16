//! Converts sequences to the graph's input tensors, and splits its output tensor by sequence.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Debug;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};
use ort::value::{DynValue, PrimitiveTensorElementType as Element, Tensor, TensorElementType};

use crate::engine::protocol::OnnxFile;
use crate::model::weights::onnx_proto::{BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64, UINT8};
use crate::model::weights::{Feed, Padding, Port};
use crate::task::{Pooling, Read, Sequence};
use crate::util::Failure;

/// The number of tokens and of options that a pass is padded to.
pub type Shape = (usize, usize);

pub fn inputs<'a>(file: &'a OnnxFile, pass: &[Sequence], shape: Shape) -> Result<Vec<(&'a str, DynValue)>> {
    let ports = file.signature.inputs.iter();
    ports
        .map(|(port, feed)| {
            Ok((port.name.as_str(), input(port, *feed, pass, shape, file.padding.for_batch_of(pass.len()), 0)?))
        })
        .collect()
}

/// The inputs for the tokens of `new`, which follow the `past` tokens whose keys and values are in `cache`.
pub fn inputs_after<'a>(
    file: &'a OnnxFile,
    new: Sequence,
    past: usize,
    cache: &mut HashMap<&str, DynValue>,
) -> Result<Vec<(&'a str, DynValue)>> {
    let (shape, pass) = ((new.ids.len(), 0), [new]);
    let value = |(port, feed): &'a (Port, Feed)| {
        let value = cache
            .remove(port.name.as_str())
            .map_or_else(|| input(port, *feed, &pass, shape, file.padding, past), Ok)?;
        Ok((port.name.as_str(), value))
    };
    file.signature.inputs.iter().map(value).collect()
}

fn input(
    port: &Port,
    feed: Feed,
    pass: &[Sequence],
    (tokens, options): Shape,
    padding: Padding,
    past: usize,
) -> Result<DynValue> {
    let grid = |width: usize, cell: &dyn Fn(&Sequence, usize) -> i64| {
        let cells = pass.iter().flat_map(|seq| (0..width).map(move |index| cell(seq, index)));
        (vec![pass.len(), width], cells.collect::<Vec<_>>())
    };
    let at = |values: &[u32], index: usize, otherwise: u32| i64::from(values.get(index).copied().unwrap_or(otherwise));
    let question_type =
        |seq: &Sequence| if let Read::Markers { question_type, .. } = seq.read { question_type } else { 0 };
    // `cell` gets an index into the sequence, which is past its end for padding on either side.
    let by_token = |cell: &dyn Fn(&Sequence, usize) -> i64| {
        grid(tokens, &|seq, index| cell(seq, index.wrapping_sub(padding.span(seq.ids.len(), tokens).start)))
    };
    let (shape, cells) = match feed {
        Feed::Ids => by_token(&|seq, index| at(&seq.ids, index, padding.id.unwrap_or(0))),
        Feed::Mask if past > 0 => grid(past + tokens, &|_, _| 1),
        Feed::Mask => by_token(&|seq, index| (index < seq.ids.len()).into()),
        Feed::Types => by_token(&|seq, index| at(&seq.type_ids, index, 0)),
        Feed::Positions => {
            by_token(&|seq, index| (padding.first_position + past + index.min(seq.ids.len() - 1)) as i64)
        }
        Feed::Markers => grid(options, &|seq, index| at(seq.markers(), index, 0)),
        Feed::MarkerMask => grid(options, &|seq, index| (index < seq.markers().len()).into()),
        Feed::QuestionType => (vec![pass.len()], pass.iter().map(question_type).collect()),
        Feed::UsesCache => (vec![1; port.dimensions.len()], vec![(past > 0).into()]),
        Feed::LogitsToKeep => (vec![1; port.dimensions.len()], vec![tokens as i64]),
        Feed::Cache => {
            let length = |axis| port.fixed_length(axis).unwrap_or(if axis == 0 { pass.len() } else { 0 });
            let shape: Vec<usize> = (0..port.dimensions.len()).map(length).collect();
            let no_cache = "export the graph without a KV cache, as optimum's text-generation task does";
            ensure!(shape.contains(&0), Failure::invalid(format!("{} has a fixed length", port.name), no_cache));
            (shape, Vec::new())
        }
    };
    Ok(match port.element {
        INT64 => typed(shape, cells, |cell| cell)?,
        INT32 => typed(shape, cells, |cell| cell as i32)?,
        UINT8 => typed(shape, cells, |cell| cell as u8)?,
        BOOL => typed(shape, cells, |cell| cell != 0)?,
        FLOAT => typed(shape, cells, |cell| cell as f32)?,
        DOUBLE => typed(shape, cells, |cell| cell as f64)?,
        FLOAT16 => typed(shape, cells, |cell| f16::from_f32(cell as f32))?,
        BFLOAT16 => typed(shape, cells, |cell| bf16::from_f32(cell as f32))?,
        _ => bail!("the graph's input {port} has an unsupported type"),
    })
}

fn typed<T>(shape: Vec<usize>, cells: Vec<i64>, convert: fn(i64) -> T) -> ort::Result<DynValue>
where
    T: Element + Debug + Clone + 'static,
{
    Ok(Tensor::from_array((shape, cells.into_iter().map(convert).collect::<Vec<_>>()))?.into_dyn())
}

pub fn floats(output: &DynValue) -> ort::Result<Cow<'_, [f32]>> {
    fn converted<T: Element + Copy>(output: &DynValue, convert: fn(T) -> f32) -> ort::Result<Vec<f32>> {
        Ok(output.try_extract_tensor::<T>()?.1.iter().copied().map(convert).collect())
    }
    Ok(Cow::Owned(match output.dtype().tensor_type() {
        Some(TensorElementType::Float16) => converted(output, f16::to_f32)?,
        Some(TensorElementType::Bfloat16) => converted(output, bf16::to_f32)?,
        Some(TensorElementType::Float64) => converted(output, |value: f64| value as f32)?,
        Some(TensorElementType::Int64) => converted(output, |value: i64| value as f32)?,
        Some(TensorElementType::Int32) => converted(output, |value: i32| value as f32)?,
        Some(TensorElementType::Bool) => converted(output, |value: bool| value.into())?,
        _ => return Ok(Cow::Borrowed(output.try_extract_tensor::<f32>()?.1)),
    }))
}

pub fn is_integral(output: &DynValue) -> bool {
    matches!(
        output.dtype().tensor_type(),
        Some(TensorElementType::Int64 | TensorElementType::Int32 | TensorElementType::Bool)
    )
}

pub fn split_output(
    output: &DynValue,
    pass: &[Sequence],
    (tokens, options): Shape,
    padding: Padding,
) -> Result<Vec<Vec<f32>>> {
    ensure!(
        !is_integral(output),
        Failure::invalid("the graph's output is not a float tensor", "export it with its logits")
    );
    let (values, dimensions): (_, &[i64]) = (floats(output)?, output.shape());
    let (batch, lengths) = (pass.len(), dimensions.iter().map(|&length| length as usize).collect::<Vec<_>>());
    let (fits, wanted) = match pass[0].read {
        Read::Markers { .. } => (lengths == [batch, options], format!("[{batch}, {options}]")),
        Read::Whole => (matches!(lengths[..], [first] | [first, _] if first == batch), format!("[{batch}, N]")),
        _ => (lengths.len() == 3 && lengths[..2] == [batch, tokens], format!("[{batch}, {tokens}, N]")),
    };
    let message = || format!("the graph's output has shape {dimensions:?}, expected {wanted}");
    ensure!(fits && !values.is_empty(), Failure::invalid(message(), "export the graph again"));
    let pick = |(seq, own): (&Sequence, &[f32])| match &seq.read {
        Read::Markers { positions, .. } => own[..positions.len()].to_vec(),
        Read::Whole => own.to_vec(),
        read => read.pick(unpadded(own, seq, tokens, padding), lengths[2]),
    };
    Ok(pass.iter().zip(values.chunks(values.len() / batch)).map(pick).collect())
}

/// `values` has the same number of values for each of `tokens`.
fn unpadded<'a>(values: &'a [f32], seq: &Sequence, tokens: usize, padding: Padding) -> &'a [f32] {
    let (span, width) = (padding.span(seq.ids.len(), tokens), values.len() / tokens);
    &values[span.start * width..span.end * width]
}

/// An output with more values than this for a sequence is checked for NaN, and not saved.
const MOST_SAVED: usize = 8192;

/// Each sequence's part of an output that is not the main one, averaged over its tokens if it has a vector for each.
/// It is empty if it cannot be told which values are the sequence's own.
pub fn summarize(
    output: &DynValue,
    pass: &[Sequence],
    tokens: usize,
    padding: Padding,
    is_by_token: bool,
) -> Result<Vec<Vec<f32>>> {
    let (values, shape) = (floats(output)?, Vec::from_iter(output.shape().iter().map(|&length| length as usize)));
    let size = values.len() / pass.len();
    let summary = |(index, seq): (usize, &Sequence)| {
        let own = if shape.first() == Some(&pass.len()) { &values[index * size..][..size] } else { &values[..] };
        let summary = match shape[..] {
            [batch, length, width] if batch == pass.len() && length == tokens && width > 0 => {
                Some(Pooling::Mean.apply(unpadded(own, seq, tokens, padding), width))
            }
            [batch, length] if batch == pass.len() && length == tokens && is_by_token => {
                Some(unpadded(own, seq, tokens, padding).to_vec())
            }
            [batch] | [batch, _] if batch == pass.len() => Some(own.to_vec()),
            _ => None,
        };
        // Attention masks are built from infinities, so among values that are not understood only NaN is a fault.
        summary
            .filter(|it| it.len() <= MOST_SAVED)
            .unwrap_or_else(|| Vec::from_iter(own.iter().copied().find(|it| it.is_nan())))
    };
    Ok(pass.iter().enumerate().map(summary).collect())
}
