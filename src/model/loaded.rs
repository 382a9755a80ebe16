//! A model that is ready to run.

use std::path::PathBuf;

use crate::run::PackageInfo;
use crate::settings::{Baseline, Decode, Engine};
use crate::task::decision::Profile;
use crate::weights::{self, Gguf, Graph, Tensor, TensorNames};

pub enum Weights {
    Onnx { graph: Box<Graph>, names: TensorNames },
    Gguf { header: Gguf, decode: Decode },
}

/// Everything that a local run needs, verified.
pub struct Model {
    pub profile: Profile,
    /// Never resolved: ONNX Runtime looks for external data beside the link, as a hub cache has it.
    pub weights_path: PathBuf,
    pub weights: Weights,
    pub info: PackageInfo,
}

impl Weights {
    pub fn engine(&self) -> Engine {
        match self {
            Self::Onnx { .. } => Engine::Onnx,
            Self::Gguf { .. } => Engine::Llama,
        }
    }

    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Onnx { graph, .. } => &graph.tensors,
            Self::Gguf { header, .. } => &header.tensors,
        }
    }

    pub fn baseline(&self) -> Baseline {
        match self {
            Self::Onnx { graph, .. } => Baseline {
                weight_only_int8: graph.dequantizes_weights && !graph.quantizes_activations,
                may_saturate: graph.quantizes_activations,
                ..Baseline::default()
            },
            Self::Gguf { decode, .. } => Baseline { decode: *decode, ..Baseline::default() },
        }
    }

    /// The types of the weight matrices: the narrow ones, if there are any.
    pub(super) fn types(&self) -> Vec<String> {
        let narrow = weights::count_by_type(self.tensors().iter().filter(|tensor| tensor.is_narrow()));
        if narrow.is_empty() { vec!["F32".to_owned()] } else { narrow.into_keys().map(str::to_owned).collect() }
    }
}
