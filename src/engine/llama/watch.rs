//! Observes every node of llama.cpp's graphs, and the weights that each one reads.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::c_void;

use llama_cpp_sys_2 as sys;

use super::dequantizing::take_over;
use super::precision::reduced_precision;
use super::tensor::Tensor;
use super::tracing::Tracer;
use crate::engine::protocol::ReducedPrecision;
use crate::run::placement::flow;
use crate::run::placement::flow::{Operation, Source};
use crate::run::{Role, Sighting};
use crate::settings::Device;

/// These ops only reinterpret memory, and compute nothing.
const VIEWS: [sys::ggml_op; 5] =
    [sys::GGML_OP_NONE, sys::GGML_OP_VIEW, sys::GGML_OP_RESHAPE, sys::GGML_OP_PERMUTE, sys::GGML_OP_TRANSPOSE];
const ADJUSTMENTS: [sys::ggml_op; 4] = [sys::GGML_OP_SCALE, sys::GGML_OP_MUL, sys::GGML_OP_PAD, sys::GGML_OP_CONT];
const MATMULS: [sys::ggml_op; 4] =
    [sys::GGML_OP_MUL_MAT, sys::GGML_OP_MUL_MAT_ID, sys::GGML_OP_OUT_PROD, sys::GGML_OP_FLASH_ATTN_EXT];

#[derive(Default)]
pub struct Seen {
    pub sightings: HashSet<Sighting>,
    pub reduced_precision: BTreeSet<ReducedPrecision>,
}

pub struct Watch {
    pub seen: Seen,
    pub tracer: Option<Tracer>,
    device: Device,
    dequantizes: bool,
    /// Keyed by node address. A node is seen before its consumers, so an entry from an older graph is never read.
    sources: HashMap<usize, Source>,
}

/// The `cb_eval` callback. Unless tracing, it requests no node, so llama.cpp computes as it would without it.
///
/// # Safety
/// `node` is an allocated tensor, and `watch` a `Watch` that nothing else is using.
pub unsafe extern "C" fn observe(node: *mut sys::ggml_tensor, ask: bool, watch: *mut c_void) -> bool {
    let watch = unsafe { &mut *watch.cast::<Watch>() };
    let reads_weights = || unsafe { Tensor::new(&*node) }.inputs().next().and_then(Tensor::as_weights).is_some();
    if ask && watch.dequantizes && reads_weights() {
        // SAFETY: llama.cpp asks before it computes, and such a model is loaded on the CPU without repacking.
        unsafe { take_over(&mut *node) };
    }
    let node = unsafe { Tensor::new(&*node) };
    match (&mut watch.tracer, ask) {
        (Some(tracer), true) => tracer.wants(node),
        (Some(tracer), false) => {
            tracer.computed(node);
            true
        }
        (None, _) => {
            watch.see(node);
            false
        }
    }
}

impl Watch {
    pub fn new(device: Device, dequantizes: bool) -> Self {
        Self { seen: Seen::default(), tracer: None, device, dequantizes, sources: HashMap::new() }
    }

    fn see(&mut self, node: Tensor) {
        let operation = operation(node);
        let table = usize::from(operation == Operation::EmbeddingLookup);
        let (role, source) = flow::classify(operation, node.inputs().skip(table).map(|input| self.source(input)));
        self.sources.insert(node.address(), source);
        // A graph also holds branches that this batch does not take, on whichever device the scheduler left them.
        if VIEWS.contains(&node.op()) || !node.is_computed() {
            return;
        }
        self.seen.reduced_precision.extend(reduced_precision(node, &self.device));
        let op = node.op_name();
        for (name, device) in node.inputs().skip(table).filter_map(Tensor::as_weights) {
            self.seen.sightings.insert(Sighting { device, role: Role::Weights, op: op.clone(), name });
        }
        self.seen.sightings.insert(Sighting { device: node.device(), role, op, name: node.name() });
    }

    /// Weights, the KV cache and copies from another device are not nodes of this graph. All count as weights.
    fn source(&self, tensor: Tensor) -> Source {
        match tensor.op() {
            sys::GGML_OP_NONE if tensor.is_graph_input() => Source::Inputs,
            sys::GGML_OP_NONE => Source::Weights,
            _ => self.sources.get(&tensor.address()).copied().unwrap_or(Source::Weights),
        }
    }
}

fn operation(node: Tensor) -> Operation {
    let reads_embeddings =
        || node.inputs().next().and_then(Tensor::as_weights).is_some_and(|(name, _)| name.contains("_embd"));
    match node.op() {
        sys::GGML_OP_GET_ROWS if reads_embeddings() => Operation::EmbeddingLookup,
        op if MATMULS.contains(&op) => Operation::Matmul,
        op if VIEWS.contains(&op) || ADJUSTMENTS.contains(&op) => Operation::Adjusts,
        _ => Operation::Other,
    }
}
