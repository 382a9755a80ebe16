//! The messages between the parent process and its worker. The Python in `torch/` reads and writes them too.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::frames::Message;
use super::trace::{Trace, TracedPass};
use crate::model::weights::{CheckpointLoader, Padding, Signature, Tensor};
use crate::run::{Execution, Hardware, NodeRoles, Placement};
use crate::settings::{Assignments, Device, Engine, Settings, TENSORRT};
use crate::task::arrays::{Array, Arrays};
use crate::task::{Encoded, Sequence, Text};
use crate::util::Failure;

#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Lists the usable NVIDIA GPUs.
    SurveyCuda,
    SurveyVulkan,
    Start(Box<Setup>),
    SelfTest,
    Load(ModelFile),
    /// Loads a GGUF file or a checkpoint without its weights, only to tokenize and detokenize.
    LoadVocabulary(PathBuf),
    /// Tokenizes with the loaded model's own vocabulary.
    Tokenize {
        text: Text,
        max_length: usize,
    },
    Detokenize(Vec<u32>),
    /// Runs one forward pass per batch. `extra_padding` pads each batch beyond its longest sequence.
    Forward {
        batches: Vec<Vec<Sequence>>,
        extra_padding: bool,
    },
    /// Like `Forward`, but with no shortcuts, and with evidence of these passes alone.
    RunPath {
        batches: Vec<Vec<Sequence>>,
        extra_padding: bool,
    },
    /// Runs a graph on each set of inputs. On a path, the evidence is of these passes alone.
    RunArrays {
        passes: Vec<ArrayPass>,
        is_path: bool,
    },
    /// Up to `count` greedy tokens after `ids`, from the KV cache. They are only a guess, and there may be none.
    Draft {
        ids: Vec<u32>,
        count: usize,
    },
    /// The size of each sequence's context, in a GGUF.
    SetContext(usize),
    /// Runs one forward pass and sketches the output of each of these nodes, given by index in the graph.
    Trace {
        pass: TracedPass,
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
    /// The settings that a checkpoint was really loaded with.
    LoadedWith(Assignments),
    Tokenized(Vec<u32>),
    Encoded(Encoded),
    Detokenized(Vec<String>),
    /// The evidence covers every forward pass so far.
    Forwarded(Logits, Evidence),
    RanArrays {
        outputs: Vec<Arrays>,
        compute_ms: f64,
        evidence: Evidence,
    },
    PrefixesDiffer,
    Traced(Trace),
    /// In bytes, if the operating system reports it.
    PeakMemory(Option<u64>),
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub struct ArrayPass {
    /// For messages.
    pub case: String,
    pub inputs: Arrays,
}

impl Message for WorkerRequest {
    fn arrays(&mut self) -> Vec<&mut Array> {
        match self {
            Self::RunArrays { passes, .. } => passes.iter_mut().flat_map(|pass| pass.inputs.values_mut()).collect(),
            Self::Trace { pass, .. } => pass.arrays.iter_mut().flat_map(Arrays::values_mut).collect(),
            _ => Vec::new(),
        }
    }
}

impl Message for WorkerResponse {
    fn arrays(&mut self) -> Vec<&mut Array> {
        match self {
            Self::RanArrays { outputs, .. } => outputs.iter_mut().flat_map(Arrays::values_mut).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub engine: Engine,
    pub device: Device,
    pub settings: Settings,
    pub threads: usize,
    /// The ONNX Runtime library, the folder of llama.cpp's backends, or the Python that has PyTorch.
    pub library: PathBuf,
    pub cpu_variant: Option<String>,
    /// Only the options that the user passed.
    pub provider_options: Assignments,
    pub plugin: Option<PathBuf>,
    pub allow_software: bool,
    pub trusts_code: bool,
}

impl Setup {
    pub fn all_provider_options(&self) -> Assignments {
        self.settings.provider_options(&self.device, &self.provider_options)
    }

    /// The index of the NVIDIA GPU, if the run uses CUDA or TensorRT.
    pub fn nvidia_gpu(&self) -> Option<usize> {
        match self.device {
            Device::Cuda(gpu) => Some(gpu),
            _ if self.device.is_provider(TENSORRT) => {
                Some(self.provider_options.get("device_id").and_then(|gpu| gpu.parse().ok()).unwrap_or(0))
            }
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum ModelFile {
    Onnx(Box<OnnxFile>),
    Gguf(GgufFile),
    Checkpoint(CheckpointLoader),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OnnxFile {
    pub path: PathBuf,
    pub external: Vec<String>,
    pub signature: Signature,
    pub padding: Padding,
    pub fixed_shapes: bool,
    /// Sequences of the same shape may share a pass, provided that the output is bit-identical to running them alone.
    pub may_stack: bool,
    pub has_branches: bool,
    /// Switches the nodes that request int8 activations to float activations.
    pub raise_accuracy: bool,
    pub bypass_quantization: bool,
    /// The graph's initializers, if its `MatMulNBits` nodes are to be replaced with float32 matmuls.
    pub dequantize: Option<Vec<Tensor>>,
    pub roles: NodeRoles,
    /// The second graph of a decoder that was exported as two, which takes the KV cache.
    pub with_past: Option<Box<OnnxFile>>,
}

/// How a GGUF's weights become F32.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Conversion {
    /// All at once, in a temporary file.
    Copy,
    /// A few rows at a time, in each matmul. Only the CPU can.
    AsNeeded,
}

#[derive(Serialize, Deserialize)]
pub struct GgufFile {
    pub path: PathBuf,
    pub later_shards: Vec<PathBuf>,
    pub conversion: Option<Conversion>,
    /// llama.cpp picks its RoPE factors by the size of the context.
    pub has_long_rope: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Started {
    pub backend: String,
    pub library: Option<String>,
    pub hardware: Hardware,
    pub device_name: Option<String>,
    pub libraries: Assignments,
    /// The providers or backends in this build. They may still fail to load.
    pub offers: Vec<String>,
    /// Environment variables that the worker had to set to use the device. A server must set them too.
    pub variables: Assignments,
    /// For each llama.cpp device of this backend, whether it is a discrete GPU rather than an integrated one.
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
    /// The newest CUDA version that the driver supports, as (major, minor).
    pub version: Option<(i32, i32)>,
    pub cards: Vec<CudaGpu>,
    /// The number of GPUs that the driver knows of, including hidden and failed ones.
    pub attached: usize,
    /// The reason that no GPU is usable.
    pub problem: Option<String>,
    /// The major CUDA versions for which the dynamic loader finds all the libraries, including cuDNN.
    pub toolkits: Vec<i32>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CudaGpu {
    pub name: String,
    /// The compute capability, as (major, minor).
    pub capability: (i32, i32),
}

/// The error of one self-test matmul, measured against float64.
#[derive(Clone, Serialize, Deserialize)]
pub struct MatmulError {
    /// The type of its weights.
    pub weights: String,
    /// The largest error, relative to the root mean square of the result.
    pub error: f64,
}

/// What the worker observed about the nodes that ran.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub placement: Placement,
    pub reduced_precision: BTreeSet<ReducedPrecision>,
}

/// Arithmetic in fewer than 32 bits that `--precision exact` cannot turn off.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReducedPrecision {
    /// Matmuls round their activations to match weights of this type.
    Weights(String),
    FlashAttention,
    Cache,
    VulkanAttention,
    GeluTable,
    ArmHalfSums,
    CudaFewTokens,
    CudaHalfSums,
}

#[derive(Serialize, Deserialize)]
pub struct Logits {
    /// One entry per sequence, in order. Floats are sent as bits because JSON has no NaN.
    pub bits: Vec<Vec<u32>>,
    /// For each sequence, the values of each of the signature's `others`. Empty for a GGUF.
    pub others: Vec<Vec<Vec<u32>>>,
    /// Time inside the runtime's compute calls, averaged over the parallel lanes.
    pub compute_ms: f64,
    /// Describes every pass so far, except those with extra padding.
    pub execution: Execution,
}

pub fn to_bits(logits: impl IntoIterator<Item = f32>) -> Vec<u32> {
    logits.into_iter().map(f32::to_bits).collect()
}
