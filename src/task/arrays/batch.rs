//! Finds a graph's batch axis, joins requests along it, and splits the outputs again.

use indexmap::IndexMap;

use super::array::{Array, Arrays};
use super::interface::{Dimension, Interface, TensorSpec};
use super::stored::StoredArray;
use crate::util::Result;

/// An axis with one of these in its name is dynamic for another reason.
const OTHER_AXES: [&str; 9] = ["seq", "time", "len", "frame", "step", "token", "sample", "node", "point"];

/// Where the batch axis is, for requests of one shape.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BatchLayout {
    /// How many rows each request has.
    pub rows: usize,
    /// `None` for an input that the whole batch shares.
    pub inputs: Vec<(String, Option<usize>)>,
    /// Each output's batch axis, and its shape for one request. Empty if a task reads its answer from the outputs.
    outputs: Vec<(String, usize, Vec<usize>)>,
}

impl TensorSpec {
    fn dynamic_axes(&self) -> impl Iterator<Item = (usize, String)> {
        self.shape.iter().flatten().enumerate().filter_map(|(axis, dimension)| match dimension {
            Dimension::Varying(name) => Some((axis, name.as_deref().unwrap_or_default().to_lowercase())),
            Dimension::Fixed(_) => None,
        })
    }

    pub fn named_batch_axis(&self) -> Option<usize> {
        self.dynamic_axes().find(|(_, name)| name.contains("batch")).map(|(axis, _)| axis)
    }

    /// The first axis, or the only dynamic one. It may be the batch axis even though its name does not say so.
    pub fn likely_batch_axis(&self) -> Option<usize> {
        let (axis, name) = self.dynamic_axes().next()?;
        let is_apart = axis == 0 || self.dynamic_axes().count() == 1;
        (is_apart && !OTHER_AXES.iter().any(|other| name.contains(other))).then_some(axis)
    }
}

impl Interface {
    pub fn has_batch_axis(&self) -> bool {
        let is_first = |input: &TensorSpec| input.likely_batch_axis() == Some(0);
        self.inputs.iter().any(|input| input.named_batch_axis().is_some() || is_first(input))
    }

    /// The layout for a request that gave these outputs when it ran alone, or why it cannot be batched.
    pub fn batch_layout(
        &self,
        shapes: &IndexMap<String, Vec<usize>>,
        outputs: &IndexMap<&str, &StoredArray>,
    ) -> Result<BatchLayout, String> {
        let length = |input: &TensorSpec, axis: usize| shapes.get(&input.name)?.get(axis).copied();
        let named_rows = self.inputs.iter().find_map(|input| length(input, input.named_batch_axis()?));
        // Several rows on an unnamed axis may be the steps of one sequence.
        let rows = named_rows.unwrap_or(1);
        let axis_of = |input: &TensorSpec| {
            input.named_batch_axis().or(input.likely_batch_axis()).filter(|&axis| length(input, axis) == Some(rows))
        };
        let inputs = Vec::from_iter(self.inputs.iter().map(|input| (input.name.clone(), axis_of(input))));
        if rows == 0 || inputs.iter().all(|(_, axis)| axis.is_none()) {
            return Err("no axis is named as the batch, and a request does not have one row".into());
        }
        let mut layout = BatchLayout { rows, inputs, outputs: Vec::new() };
        for (name, StoredArray { shape, .. }) in outputs {
            let spec = self.outputs.iter().find(|output| output.name == *name).filter(|it| it.shape.is_some());
            // Tracing can fix an output's batch axis by mistake, which is a fault to find.
            let first = (spec.is_none() || named_rows.is_some()).then_some(0);
            let declared = spec
                .into_iter()
                .flat_map(|it| it.named_batch_axis().into_iter().chain(it.dynamic_axes().map(|it| it.0)));
            let axis = declared.chain(first).find(|&axis| shape.get(axis) == Some(&rows));
            let axis = axis.ok_or_else(|| format!("the output {name} has no batch axis"))?;
            layout.outputs.push(((*name).to_owned(), axis, shape.clone()));
        }
        Ok(layout)
    }
}

impl BatchLayout {
    /// The requests must have the same shapes, and the same values in each input that has no batch axis.
    pub fn join(&self, requests: &[Arrays]) -> Result<Arrays> {
        let join = |(name, axis): &(String, Option<usize>)| {
            let parts = Vec::from_iter(requests.iter().map(|request| &request[name]));
            Ok((name.clone(), axis.map_or_else(|| Ok(parts[0].clone()), |axis| Array::concatenate(&parts, axis))?))
        };
        self.inputs.iter().map(join).collect()
    }

    /// The outputs of each of `count` requests, or what is wrong with them.
    pub fn split(&self, outputs: &Arrays, count: usize) -> Result<Vec<Arrays>, String> {
        let mut each = vec![Arrays::new(); count];
        let has_rows =
            |(_, output): &(&String, &Array)| self.outputs.is_empty() && output.shape.first() == Some(&count);
        let by_rows =
            outputs.iter().filter(has_rows).map(|(name, it)| (name.clone(), 0, [&[1], &it.shape[1..]].concat()));
        for (name, axis, alone) in &Vec::from_iter(self.outputs.iter().cloned().chain(by_rows)) {
            let (output, mut wanted) = (outputs.get(name).ok_or(format!("there is no output {name}"))?, alone.clone());
            wanted[*axis] *= count;
            if output.shape != wanted {
                return Err(format!("the output {name} has the shape {:?}, expected {wanted:?}", output.shape));
            }
            for (own, part) in each.iter_mut().zip(output.split(*axis, count)) {
                own.insert(name.clone(), part.map_err(|failure| failure.message)?);
            }
        }
        Ok(each)
    }
}
