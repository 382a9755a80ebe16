//! Traces an ONNX graph by turning some of its intermediate tensors into outputs.

use std::fs;
use std::ops::Range;

use anyhow::Context;
use prost::Message;

use super::session::Onnx;
use super::tensors::Shape;
use super::{session, tensors};
use crate::engine::protocol::OnnxFile;
use crate::engine::trace::{Sketch, Trace};
use crate::model::weights::{onnx_nodes, onnx_proto as proto};
use crate::task::Sequence;

/// The runtime frees no output until the pass ends, so a session exposes tensors of about this many bytes.
const EXPOSED_BYTES: usize = 128 << 20;
/// Attention scores are the largest tensors. Sizes are unknown before the first pass, so assume this many heads.
const HEADS: usize = 16;

/// `bytes_per_tensor` is the largest mean tensor size that any session has had so far. This call updates it.
pub fn trace(
    onnx: &Onnx,
    file: &OnnxFile,
    pass: &[Sequence],
    shape: Shape,
    wanted: Range<usize>,
    bytes_per_tensor: &mut Option<usize>,
) -> anyhow::Result<Trace> {
    let inputs = tensors::inputs(file, pass, shape)?;
    let mut bytes = fs::read(&file.path)?;
    let graph = proto::File::decode(bytes.as_slice())?.graph.context("the file contains no graph")?;
    let all = onnx_nodes(&graph);
    let guess = || size_of::<f32>() * shape.0 * (shape.0 * HEADS / 4).max(1024);
    let room = (EXPOSED_BYTES / bytes_per_tensor.unwrap_or_else(guess).max(guess() / 4)).max(1);
    let total = all.len();
    let nodes: Vec<_> = all.into_iter().skip(wanted.start).take(wanted.len().min(room)).collect();

    // Protobuf merges concatenated messages, so appending the outputs avoids encoding the graph again.
    let hidden = nodes.iter().filter(|node| graph.outputs.iter().all(|output| output.name != node.key));
    let outputs = hidden.map(|node| proto::ValueInfo { name: node.key.clone(), kind: None }).collect();
    proto::File { graph: Some(proto::Graph { outputs, ..Default::default() }), ..Default::default() }
        .encode(&mut bytes)?;
    let session = onnx.open(file, onnx.builder(onnx.setup.threads)?, Some(bytes))?;

    let output = file.signature.output.name.as_str();
    let mut names: indexmap::IndexSet<&str> = nodes.iter().map(|node| node.key.as_str()).collect();
    let output_index = names.insert_full(output).0;
    let (mut sketches, mut held) = (Vec::new(), 0);
    for value in session::run(&session, &inputs, &Vec::from_iter(names))? {
        let (values, mut sketch) = (tensors::floats(&value).unwrap_or_default(), Sketch::default());
        held += size_of_val(&values[..]);
        sketch.add(values.iter().copied());
        sketches.push(sketch);
    }
    if !nodes.is_empty() {
        *bytes_per_tensor = (*bytes_per_tensor).max(Some(held / sketches.len()));
    }
    Ok(Trace { output: sketches[output_index].clone(), nodes: nodes.into_iter().zip(sketches).collect(), total })
}
