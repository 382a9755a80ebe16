//! Sketches the nodes of llama.cpp's graphs as they are computed.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexMap;
use llama_cpp_sys_2 as sys;

use super::tensor::Tensor;
use crate::engine::trace::{Outputs, Sketch, Trace};
use crate::model::weights::{Node, layer_named_in};

/// These ops return a view of the whole KV cache.
const CACHE_WRITES: [sys::ggml_op; 2] = [sys::GGML_OP_SET_ROWS, sys::GGML_OP_CPY];

/// A sequence may need several graphs, one per micro-batch. A node's sketch accumulates across them.
pub struct Tracer {
    wanted: Range<usize>,
    nodes: IndexMap<String, (Node, Sketch)>,
    output: Sketch,
    /// How many times each name has appeared in this graph.
    uses: HashMap<String, usize>,
    /// The index of the requested node that is being computed.
    awaited: Option<usize>,
}

impl Tracer {
    pub fn new(wanted: Range<usize>) -> Self {
        Self { wanted, nodes: IndexMap::new(), output: Sketch::default(), uses: HashMap::new(), awaited: None }
    }

    /// If this returns true, llama.cpp stops after the node, and so cannot fuse it with the next one.
    pub fn wants(&mut self, tensor: Tensor) -> bool {
        self.awaited = self.enter(tensor).filter(|index| self.wanted.contains(index));
        self.awaited.is_some() || is_output(tensor)
    }

    pub fn computed(&mut self, tensor: Tensor) {
        let values = tensor.floats().unwrap_or_default();
        if let Some(index) = self.awaited.take() {
            self.nodes[index].1.add(values.iter().copied());
        }
        if is_output(tensor) {
            self.output.add(values);
        }
    }

    pub fn finish(self) -> Trace {
        let total = self.nodes.len();
        let nodes = self.nodes.into_values().take(self.wanted.end).skip(self.wanted.start).collect();
        Trace { nodes, total, outputs: Outputs(vec![self.output]) }
    }

    /// The node's index, if its weights or its name can identify it in another graph of this model.
    fn enter(&mut self, tensor: Tensor) -> Option<usize> {
        let name = tensor.name();
        let weights: Vec<String> = tensor.inputs().filter_map(Tensor::as_weights).map(|(name, _)| name).collect();
        let is_named = !name.starts_with("node_") && !name.contains('(');
        if !tensor.is_computed() || CACHE_WRITES.contains(&tensor.op()) || (weights.is_empty() && !is_named) {
            return None;
        }
        let stem = weights.first().unwrap_or(&name).clone();
        let starts_a_graph =
            self.nodes.first().is_some_and(|(_, (first, _))| first.name == name && first.weights == weights);
        if starts_a_graph {
            self.uses.clear();
        }
        let uses = self.uses.entry(stem.clone()).or_default();
        *uses += 1;
        let key = format!("{stem} {uses}");
        let suffix = || name.rsplit_once('-')?.1.parse().ok();
        let layer = weights.iter().find_map(|name| layer_named_in(name)).or_else(suffix);
        let entry = self.nodes.entry(key.clone());
        let index = entry.index();
        entry.or_insert((
            Node { key, name, op: tensor.function_name(), layer, weights, position: index },
            Sketch::default(),
        ));
        Some(index)
    }
}

fn is_output(tensor: Tensor) -> bool {
    tensor.is_computed() && tensor.name().starts_with("result_")
}
