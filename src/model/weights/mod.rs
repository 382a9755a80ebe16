//! Reads the metadata of ONNX, GGUF and safetensors files without loading a runtime.

mod checkpoint;
pub mod digests;
mod ggml_type;
mod gguf;
mod layers;
mod onnx;
mod onnx_dequantize;
mod onnx_flow;
pub mod onnx_proto;
mod signature;

use std::collections::BTreeMap;
use std::path::Path;

pub use checkpoint::{CHECKPOINT_FILES, Checkpoint, CheckpointLoader, Library, shards_of, tensors_in};
pub use ggml_type::GgmlType;
pub use gguf::Gguf;
pub use layers::{Node, NodeChoice, layer_named_in, onnx_nodes};
pub use onnx::{Graph, Port, with_float_activations};
pub use onnx_dequantize::{with_dequantized_weights, with_unquantized_activations};
pub use signature::{Axis, Feed, OPENJEVX_NAMES, Padding, STANDARD_NAMES, Signature};

use crate::util::Failure;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Tensor {
    pub name: String,
    /// `F32`, `BF16`, `Q8_0`, `INT8` and so on.
    pub element: String,
    pub dimensions: Vec<u64>,
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        self.dimensions.iter().fold(1, |product, &length| product.saturating_mul(length))
    }

    /// The bit width in the type's name: 8 for `Q8_0`.
    pub fn bits(&self) -> u32 {
        let mut numbers = self.element.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        numbers.next().unwrap_or(0)
    }

    /// Whether this is a weight matrix stored in fewer than 32 bits.
    pub fn is_low_precision(&self) -> bool {
        self.dimensions.len() >= 2 && (1..32).contains(&self.bits())
    }
}

pub fn count_by_type<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    tensors.into_iter().for_each(|tensor| *counts.entry(tensor.element.as_str()).or_default() += 1);
    counts
}

/// The reduced-precision types among the weight matrices, or `F32` if there are none.
pub fn matrix_types(tensors: &[Tensor]) -> Vec<String> {
    let reduced = count_by_type(tensors.iter().filter(|tensor| tensor.is_low_precision()));
    if reduced.is_empty() { vec!["F32".to_owned()] } else { reduced.into_keys().map(str::to_owned).collect() }
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Failure {
    let message = format!("{} {problem}", path.display());
    Failure::invalid(message, "download the file again: it is incomplete or damaged")
}
