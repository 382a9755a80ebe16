//! What the gate and its worker say to each other, one JSON value a line.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::trace::Trace;
use crate::model::weights::{Padding, Signature};
use crate::run::{Execution, Hardware, NodeRoles, Placement};
use crate::settings::{Assignments, Device, Engine, Settings, TENSORRT};
use crate::task::{Sequence, Text};
use crate::util::Failure;

#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Which NVIDIA cards can be used?
    SurveyCuda,
    SurveyVulkan,
    Start(Box<Setup>),
    SelfTest,
    Load(ModelFile),
    /// A GGUF with no weights, which can only encode and spell.
    LoadVocabulary(PathBuf),
    /// With the loaded GGUF's own vocabulary.
    Tokenize {
        text: Text,
        max_length: usize,
    },
    Detokenize(Vec<u32>),
    /// One forward pass for each batch. `extra_padding` pads it past its longest sequence.
    Forward {
        batches: Vec<Vec<Sequence>>,
        extra_padding: bool,
    },
    /// One pass, with a sketch of each of these nodes, by their places in the graph.
    Trace {
        pass: Vec<Sequence>,
        nodes: Range<usize>,
    },
    PeakMemory,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerResponse {
    Progress {
        done: usize,
        total: usize,
    },
    SurveyedCuda(Cuda),
    SurveyedVulkan(Vec<VulkanDevice>),
    Started(Started),
    SelfTested(Vec<MatmulError>, Placement),
    Loaded,
    Tokenized(Vec<u32>),
    Detokenized(Vec<String>),
    /// With the evidence of every read so far.
    Forwarded(Logits, Evidence),
    PrefixesDiffer,
    Traced(Trace),
    /// In bytes, where the system tells.
    PeakMemory(Option<u64>),
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub engine: Engine,
    pub device: Device,
    pub settings: Settings,
    pub threads: usize,
    /// ONNX Runtime's file, or the folder of llama.cpp's backends.
    pub library: PathBuf,
    pub cpu_variant: Option<String>,
    /// The caller's own.
    pub provider_options: Assignments,
    pub plugin: Option<PathBuf>,
    pub allow_software: bool,
}

impl Setup {
    pub fn all_provider_options(&self) -> Assignments {
        self.settings.provider_options(&self.device, &self.provider_options)
    }

    /// The card that the run uses, if it is on one of NVIDIA's through CUDA.
    pub fn nvidia_gpu(&self) -> Option<usize> {
        match self.device {
            Device::Cuda(card) => Some(card),
            _ if self.device.is_provider(TENSORRT) => {
                Some(self.provider_options.get("device_id").and_then(|card| card.parse().ok()).unwrap_or(0))
            }
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum ModelFile {
    Onnx(Box<OnnxFile>),
    Gguf(GgufFile),
}

#[derive(Serialize, Deserialize)]
pub struct OnnxFile {
    pub path: PathBuf,
    pub external: Vec<String>,
    pub signature: Signature,
    pub padding: Padding,
    pub fixed_shapes: bool,
    /// Rows of one shape may share a pass, if that gives the bits that they get alone.
    pub may_stack: bool,
    pub has_branches: bool,
    /// Load it with float activations in the nodes that ask for int8 ones.
    pub raise_accuracy: bool,
    pub roles: NodeRoles,
}

#[derive(Serialize, Deserialize)]
pub struct GgufFile {
    pub path: PathBuf,
    pub later_shards: Vec<PathBuf>,
    pub upcast: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Started {
    pub backend: String,
    pub library: Option<String>,
    pub hardware: Hardware,
    pub device_name: Option<String>,
    pub libraries: Assignments,
    /// The providers or backends that this build has. That does not mean that they load.
    pub offers: Vec<String>,
    /// Variables that the worker had to set to reach the device, as a server must too.
    pub variables: Assignments,
    /// For each of llama.cpp's devices of this backend, whether it is a card of its own, and not part of the CPU.
    pub discrete: Vec<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VulkanDevice {
    pub name: String,
    pub driver: String,
    pub software: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cuda {
    pub driver: Option<String>,
    /// The newest CUDA that the driver runs, as major and minor.
    pub version: Option<(i32, i32)>,
    pub cards: Vec<CudaGpu>,
    /// How many cards the driver knows of, with those that are hidden or have failed.
    pub attached: usize,
    /// Why there are no cards.
    pub problem: Option<String>,
    /// The major versions of CUDA whose libraries, and cuDNN, the system's loader finds.
    pub toolkits: Vec<i32>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CudaGpu {
    pub name: String,
    /// The compute capability, as major and minor.
    pub capability: (i32, i32),
}

/// A small matrix product, measured against float64.
#[derive(Clone, Serialize, Deserialize)]
pub struct MatmulError {
    /// The type of its weights.
    pub weights: String,
    /// The largest error, as a share of the result's root mean square.
    pub error: f64,
}

/// What was seen of the nodes that ran.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub placement: Placement,
    pub reduced_precision: BTreeSet<ReducedPrecision>,
}

/// Arithmetic in fewer than 32 bits that the settings of `exact` do not reach.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReducedPrecision {
    /// Products round their activations to suit weights of this type.
    Weights(String),
    FlashAttention,
    Cache,
    VulkanAttention,
    GeluTable,
    CudaFewTokens,
    CudaHalfSums,
}

#[derive(Serialize, Deserialize)]
pub struct Logits {
    /// For each row in order. As bits, since JSON has no NaN.
    pub bits: Vec<Vec<u32>>,
    /// Time inside the runtime's compute calls, averaged over the parallel lanes.
    pub compute_ms: f64,
    /// Of every pass so far, but for those with extra padding.
    pub execution: Execution,
}

pub fn to_bits(logits: impl IntoIterator<Item = f32>) -> Vec<u32> {
    logits.into_iter().map(f32::to_bits).collect()
}
