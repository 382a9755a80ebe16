//! Traces an ONNX graph by turning some of its intermediate tensors into outputs.

use std::fs;
use std::ops::Range;

use anyhow::Context;
use ort::session::Session;
use ort::value::{DynValue, TensorElementType};
use prost::Message;

use super::decode::Decoder;
use super::session::Onnx;
use super::sizes::OutputSizes;
use super::tensors::Shape;
use super::{arrays, session, tensors};
use crate::engine::lanes::Meter;
use crate::engine::protocol::OnnxFile;
use crate::engine::trace::{Focus, Outputs, Sketch, Trace, TracedPass};
use crate::model::weights::onnx_proto as proto;
use crate::settings::Optimization;

/// One pass, which can be run in several sessions.
struct Rerun<'a> {
    onnx: &'a Onnx,
    model: &'a OnnxFile,
    /// The graph that is traced: the model's own, or its second one for a decode step.
    file: &'a OnnxFile,
    pass: &'a TracedPass,
    shape: Shape,
}

impl Rerun<'_> {
    fn run(&self, session: &Session, outputs: &[&str]) -> anyhow::Result<Vec<DynValue>> {
        let Self { onnx, model, file, pass, shape } = *self;
        let inputs = match (&pass.arrays, pass.first_step()) {
            (Some(inputs), _) => arrays::values_of(inputs)?,
            (None, None) => tensors::inputs(file, &pass.sequences, shape)?,
            (None, Some(first)) => {
                let open_prompt = |_| onnx.open(model, onnx.builder(onnx.setup.threads)?, None);
                let prompt = model.with_past.as_ref().map(open_prompt).transpose()?;
                let ids = &pass.sequences[0].ids;
                let (earlier, last) = ids.split_at(ids.len() - 1);
                let mut decoder = Decoder::new((prompt.as_ref().unwrap_or(session), model), (session, file));
                decoder.decode(earlier, first, &Meter::new(earlier.len(), &|_, _| ()))?;
                // The inputs hold the prompt's cache, so its session must outlive this pass.
                return session::run(session, &decoder.inputs(last)?, outputs);
            }
        };
        session::run(session, &inputs, outputs)
    }

    fn measure_sizes(&self) -> anyhow::Result<OutputSizes> {
        let builder = self.onnx.plain_builder(Optimization::Disable, self.onnx.setup.threads)?;
        let mut session = self.onnx.open(self.file, builder, None)?;
        self.run(&session, &self.file.signature.output_names())?;
        OutputSizes::of(&mut session)
    }
}

/// `sizes` are measured on the first call that wants a node.
pub fn trace(
    onnx: &Onnx,
    model: &OnnxFile,
    pass: &TracedPass,
    shape: Shape,
    wanted: Range<usize>,
    sizes: &mut Option<OutputSizes>,
) -> anyhow::Result<Trace> {
    let file = model.with_past.as_deref().filter(|_| pass.first_step().is_some()).unwrap_or(model);
    let rerun = Rerun { onnx, model, file, pass, shape };
    if !wanted.is_empty() {
        // A graph that only a device can run has no known sizes.
        sizes.get_or_insert_with(|| rerun.measure_sizes().unwrap_or_default());
    }
    let mut bytes = fs::read(&file.path)?;
    let graph = proto::File::decode(bytes.as_slice())?.graph.context("the file contains no graph")?;
    let all = pass.choice.of(&graph);
    let total = all.len();
    let mut nodes: Vec<_> = all.into_iter().skip(wanted.start).take(wanted.len()).collect();
    nodes.truncate(sizes.as_ref().map_or(0, |sizes| sizes.fitting(&nodes)));

    // Protobuf merges concatenated messages, so appending the outputs avoids encoding the graph again.
    let hidden = nodes.iter().filter(|node| graph.outputs.iter().all(|output| output.name != node.key));
    let outputs = hidden.map(|node| proto::ValueInfo { name: node.key.clone(), kind: None }).collect();
    proto::File { graph: Some(proto::Graph { outputs, ..Default::default() }), ..Default::default() }
        .encode(&mut bytes)?;
    let session = onnx.open(file, onnx.builder(onnx.setup.threads)?, Some(bytes))?;
    let window = pass.focus.as_ref().map(|focus| Window::of(file, pass, focus, shape.0));

    let mut outputs = file.signature.output_names();
    outputs.truncate(if pass.arrays.is_some() { outputs.len() } else { 1 });
    let mut names: indexmap::IndexSet<&str> = nodes.iter().map(|node| node.key.as_str()).collect();
    let output_indexes = Vec::from_iter(outputs.into_iter().map(|name| names.insert_full(name).0));
    let mut sketches = Vec::new();
    for (index, value) in rerun.run(&session, &Vec::from_iter(names))?.iter().enumerate() {
        let (values, mut sketch) = (tensors::floats(value).unwrap_or_default(), Sketch::default());
        match &window {
            None => sketch.add(values.iter().copied()),
            Some(window) if output_indexes.contains(&index) || window.can_compare(value) => {
                let shape = Vec::from_iter(value.shape().iter().map(|&length| length as usize));
                sketch.add(
                    values.iter().enumerate().filter(|(index, _)| window.holds(&shape, *index)).map(|(_, &it)| it),
                );
            }
            Some(_) => {}
        }
        if value.dtype().tensor_type() == Some(TensorElementType::Float16) {
            sketch.largest_float16 = values.iter().filter(|it| it.is_finite()).fold(0.0, |most, it| it.abs().max(most));
        }
        sketches.push(sketch);
    }
    let outputs = output_indexes.into_iter().map(|index| sketches[index].clone()).collect();
    Ok(Trace { outputs: Outputs(outputs), nodes: nodes.into_iter().zip(sketches).collect(), total })
}

/// One sequence's tokens within a padded batch. A tensor's axes are recognized by their lengths. Where that is wrong,
/// the two passes keep different numbers of values, and the tensor is not compared.
struct Window {
    batch: usize,
    sequence: usize,
    length: usize,
    tokens: Range<usize>,
    is_step: bool,
}

impl Window {
    fn of(file: &OnnxFile, pass: &TracedPass, Focus { sequence, of, tokens }: &Focus, length: usize) -> Self {
        let batch = *of;
        let Some(seq) = pass.sequences.get(*sequence) else {
            // Arrays have no token axis.
            return Self { batch, sequence: *sequence, length: usize::MAX, tokens: 0..0, is_step: true };
        };
        let start = file.padding.for_batch_of(batch).span(seq.ids.len(), length).start;
        Self {
            batch,
            sequence: *sequence,
            length,
            tokens: start + tokens.start..start + tokens.end,
            is_step: seq.first_step().is_some(),
        }
    }

    /// Shapes and other integers differ between the passes in a healthy graph too.
    fn can_compare(&self, value: &DynValue) -> bool {
        !tensors::is_integral(value) && (self.is_step || value.shape().contains(&(self.length as i64)))
    }

    fn holds(&self, shape: &[usize], mut index: usize) -> bool {
        shape.iter().enumerate().rev().all(|(axis, &length)| {
            let place = index % length;
            index /= length;
            if axis == 0 && length == self.batch {
                place == self.sequence
            } else {
                length != self.length || self.tokens.contains(&place)
            }
        })
    }
}
