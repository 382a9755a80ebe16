//! A model that is ready to run.

use std::path::PathBuf;

use super::hashing::Hashing;
use super::weights;
use super::weights::{Checkpoint, Gguf, Graph, Padding, Signature, Tensor, digests};
use crate::run::{Caveat, Digests, ModelInfo};
use crate::settings::{Assignments, Decoding, Engine, ModelDefaults};
use crate::task::arrays::Interface;
use crate::task::decision::{Profile, RequestLimits};
use crate::task::vision::Vision;
use crate::task::{ArrayModel, Planner, Preprocessing, Task, TextModel, TextTokenizer, value_of};
use crate::util::{Result, files};

pub enum Weights {
    Onnx {
        graph: Box<Graph>,
        signature: Signature,
        padding: Padding,
        with_past: Option<Box<WithPast>>,
    },
    Gguf {
        /// Includes the tensors of every shard.
        header: Box<Gguf>,
        decoding: Decoding,
        later_shards: Vec<PathBuf>,
    },
    Torch(Box<Checkpoint>),
}

/// The second graph of a decoder that was exported as two: the first takes the prompt, and this one the KV cache.
pub struct WithPast {
    pub path: PathBuf,
    pub graph: Graph,
    pub signature: Signature,
}

/// Converts requests into token sequences, or into arrays.
pub enum Head {
    Decision(Profile),
    Text {
        task: Task,
        planner: Box<TextModel>,
        /// `None` for a GGUF file, and for a checkpoint with no tokenizer.json. The worker tokenizes for those.
        tokenizer: Option<Box<TextTokenizer>>,
    },
    Arrays {
        task: Task,
        interface: Interface,
        vision: Option<Box<Vision>>,
    },
}

/// Everything that a local run needs.
pub struct Model {
    pub head: Head,
    /// Symlinks stay unresolved: ONNX Runtime finds external data next to the link, and llama.cpp parses its name.
    pub weights_path: PathBuf,
    pub weights: Weights,
    /// Take the hashes from `identify`, since they may be missing or unverified here.
    pub info: ModelInfo,
    pub(super) hashing: Hashing,
    pub preprocessing: Preprocessing,
    pub caveats: Vec<Caveat>,
    /// The tokens that end a language model's continuation.
    pub end_tokens: Vec<u32>,
}

impl Model {
    /// Waits until the files are hashed. It fails if one does not match its manifest.
    pub fn identify(&self) -> Result<ModelInfo> {
        self.hashing.complete(self.info.clone())
    }

    pub fn profile(&self) -> Option<&Profile> {
        if let Head::Decision(profile) = &self.head { Some(profile) } else { None }
    }

    pub fn task(&self) -> Task {
        match self.head {
            Head::Decision(_) => Task::Decision,
            Head::Text { task, .. } | Head::Arrays { task, .. } => task,
        }
    }

    pub fn arrays(&self) -> Option<ArrayModel<'_>> {
        let Head::Arrays { interface, vision, .. } = &self.head else { return None };
        Some(ArrayModel { interface, vision: vision.as_deref() })
    }

    pub fn tokenizer(&self) -> Option<&TextTokenizer> {
        if let Head::Text { tokenizer, .. } = &self.head { tokenizer.as_deref() } else { None }
    }

    pub fn weights_files(&self) -> Vec<PathBuf> {
        let others = match &self.weights {
            Weights::Onnx { graph, .. } => graph.external_files(&self.weights_path),
            Weights::Gguf { later_shards, .. } => later_shards.clone(),
            Weights::Torch(checkpoint) => return checkpoint.shards.clone(),
        };
        [vec![self.weights_path.clone()], others].concat()
    }

    /// Replaces the manifest's weights hashes with those of the files in use.
    pub(super) fn hash_weights(&mut self) -> Result<()> {
        self.info.files.retain(|role, _| !role.starts_with("weights"));
        for (index, path) in self.weights_files().iter().enumerate() {
            let role = if index == 0 { "weights".to_owned() } else { format!("weights.data[{}]", index - 1) };
            self.info.files.shift_insert(index, role, files::sha256_of_file(path)?);
        }
        self.info.weights_sha256 = self.info.files.get("weights").cloned();
        Ok(())
    }

    /// Hashes every tensor, so it reads the weights in full.
    pub fn digests(&self) -> Result<Digests> {
        match self.weights.engine() {
            Engine::Onnx => digests::of_onnx(&self.weights_path),
            Engine::Llama => digests::of_gguf(&self.weights_files()),
            Engine::Torch => digests::of_checkpoint(&self.weights_files()),
        }
    }

    /// What decides the answers besides the tensors, such as the RoPE base.
    pub fn attributes(&self) -> Assignments {
        match &self.weights {
            Weights::Onnx { graph, .. } => graph.attributes.clone(),
            Weights::Gguf { header, .. } => header.attributes(),
            Weights::Torch(_) => Assignments::new(),
        }
    }

    pub fn planner(&self) -> &dyn Planner {
        match &self.head {
            Head::Decision(profile) => profile,
            Head::Text { planner, .. } => &**planner,
            Head::Arrays { interface, .. } => interface,
        }
    }

    /// The maximum number of tokens in a sequence.
    pub fn max_length(&self) -> usize {
        let of_manifest = self.profile().map(|profile| profile.limits.max_tokens);
        of_manifest.or(value_of(&self.preprocessing.max_length)).expect("loading fails without a max length")
    }
}

impl Weights {
    pub(super) fn of_decision_graph(graph: Graph, signature: Signature, profile: &Profile) -> Self {
        let RequestLimits { max_tokens, max_options, .. } = profile.limits;
        let padding = Padding {
            id: Some(profile.pad_id()),
            max_tokens,
            max_options,
            first_position: 0,
            is_on_the_left: false,
            only_in_batches: false,
        };
        Self::Onnx { graph: graph.into(), signature, padding, with_past: None }
    }

    pub fn engine(&self) -> Engine {
        match self {
            Self::Onnx { .. } => Engine::Onnx,
            Self::Gguf { .. } => Engine::Llama,
            Self::Torch(_) => Engine::Torch,
        }
    }

    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Onnx { graph, .. } => &graph.tensors,
            Self::Gguf { header, .. } => &header.tensors,
            Self::Torch(checkpoint) => &checkpoint.tensors,
        }
    }

    pub fn has_long_rope(&self) -> bool {
        self.tensors().iter().any(|tensor| tensor.name.contains("rope_factors_long"))
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors().iter().any(|tensor| tensor.is_low_precision() && tensor.bits() < 16)
    }

    pub fn quantizes_activations(&self) -> bool {
        matches!(self, Self::Onnx { graph, .. } if graph.quantizes_activations)
    }

    pub fn can_bypass_quantization(&self) -> bool {
        matches!(self, Self::Onnx { graph, .. } if graph.can_bypass_quantization)
    }

    pub fn may_compute_in_int8(&self) -> bool {
        let Self::Onnx { graph, .. } = self else { return false };
        let has_bytes = graph.tensors.iter().any(|tensor| tensor.element.contains("INT") && tensor.bits() <= 8);
        has_bytes || graph.quantizes_activations || graph.dequantizes_weights || graph.asks_for_int8
    }

    pub fn defaults(&self) -> ModelDefaults {
        match self {
            Self::Onnx { graph, .. } => ModelDefaults {
                weight_only_int8: graph.dequantizes_weights && !graph.quantizes_activations,
                may_saturate: graph.quantizes_activations,
                ..ModelDefaults::default()
            },
            Self::Gguf { decoding, .. } => ModelDefaults { decoding: *decoding, ..ModelDefaults::default() },
            Self::Torch(_) => ModelDefaults::default(),
        }
    }

    pub(super) fn types(&self) -> Vec<String> {
        match self {
            Self::Torch(checkpoint) if checkpoint.tensors.is_empty() => Vec::new(),
            _ => weights::matrix_types(self.tensors()),
        }
    }
}
