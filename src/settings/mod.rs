//! Everything that changes a local run's numbers: the device, the precision, and the keys of `--set`.

mod advice;
mod device;
mod keys;
mod passes;
mod serving;

use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};

pub use advice::Advice;
use clap::ValueEnum;
pub use device::{Device, OPENVINO, TENSORRT};
use indexmap::IndexMap;
pub use keys::{
    Attention, Batch, BatchCache, CacheType, CublasType, CudaGraphs, Dtype, Engine, FlashAttention, HalfPrecision, Key,
    Optimization, Reading, RopeScaling, Settings, Shapes, Switch, Tf32, WeightWidth,
};
pub use passes::Passes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use serving::{add_context, from_pretrained_line, inherited_variables, library_path_line, variable_line};
use strum::Display;

use crate::util::{Failure, Result};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema, ValueEnum, Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "kebab-case")]
pub enum Precision {
    /// The runtime's defaults
    #[default]
    Fast,
    /// Float32 matmuls: no TF32, no int8 activations
    Exact,
    /// Exact, with no graph optimization and with GGUF weights converted to F32
    Float32,
}

/// The self-test's error limit. Float32 gives an error of about 1e-6, and TF32 or a 16-bit type about 1e-3.
pub const EXACT_ERROR: f64 = 2e-5;

/// Up to this many tokens, llama.cpp's CUDA backend uses its own kernels instead of cuBLAS. `exact` cannot change them.
pub const CUDA_OWN_KERNEL_TOKENS: u16 = 16;

/// The llama.cpp settings that affect the output, as a package declares them (section 6.6 of the NoulXP specification).
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Decode {
    flash_attention: FlashAttention,
    kv_cache: CacheType,
    ubatch: NonZeroU32,
}

impl Default for Decode {
    fn default() -> Self {
        let ubatch = const { NonZeroU32::new(2048).unwrap() };
        Self { flash_attention: FlashAttention::Auto, kv_cache: CacheType::F16, ubatch }
    }
}

/// Where a GGUF's decode settings come from.
#[derive(Clone, Copy, Debug)]
pub enum Decoding {
    /// Declared by a package. `exact` keeps them, because the package's server does.
    Declared(Decode),
    /// llama.cpp's defaults, which `exact` may change.
    Default,
    /// The defaults, for a model that needs each sequence, of up to this many tokens, in one micro-batch.
    WholeSequences(NonZeroU32),
}

impl Default for Decoding {
    fn default() -> Self {
        Self::Declared(Decode::default())
    }
}

impl Decoding {
    fn at(self, precision: Precision, device: &Device) -> Decode {
        let (mut decode, float32_from) = match self {
            Self::Declared(decode) => (decode, Precision::Float32),
            Self::Default => {
                (Decode { ubatch: const { NonZeroU32::new(512).unwrap() }, ..Decode::default() }, Precision::Exact)
            }
            Self::WholeSequences(ubatch) => (Decode { ubatch, ..Decode::default() }, Precision::Exact),
        };
        if precision >= float32_from {
            (decode.flash_attention, decode.kv_cache) = (FlashAttention::Disabled, CacheType::F32);
        }
        // Over more than one token, Vulkan rounds the operands of attention to 16 bits.
        if precision == Precision::Float32 && device.is_vulkan() && !matches!(self, Self::WholeSequences(_)) {
            decode.ubatch = NonZeroU32::MIN;
        }
        decode
    }
}

/// The properties of a model that affect its settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct ModelDefaults {
    pub decoding: Decoding,
    /// Int8 weights with float activations. Such a graph cannot saturate, and ONNX Runtime's saturation workaround
    /// breaks it if it has no zero points.
    pub weight_only_int8: bool,
    /// Integer matmuls, which saturate on x86 without VNNI. The workaround is a graph optimizer pass.
    pub may_saturate: bool,
}

/// Keys and values, as `--set` takes them.
pub type Assignments = IndexMap<String, String>;

/// A temperature key overrides one of the package's temperatures, and is not an engine setting.
pub fn is_temperature(key: &str) -> bool {
    key.starts_with("temperature.")
}

impl Settings {
    pub fn new(precision: Precision, defaults: ModelDefaults, device: &Device) -> Self {
        let ModelDefaults { decoding, weight_only_int8, may_saturate } = defaults;
        let (exact, float32) = (precision >= Precision::Exact, precision == Precision::Float32);
        let Decode { flash_attention, kv_cache, ubatch } = decoding.at(precision, device);
        Self {
            tf32: if exact { Tf32::Off } else { Tf32::Auto },
            half_precision: if exact { HalfPrecision::Off } else { HalfPrecision::Auto },
            optimization: match (float32, may_saturate) {
                (false, _) => Optimization::All,
                (true, true) => Optimization::Extended,
                (true, false) => Optimization::Disable,
            },
            disabled_passes: Passes::default(),
            int8_activations: if exact { Switch::Off } else { Switch::On },
            int8_saturation: if exact && !weight_only_int8 { Switch::Off } else { Switch::On },
            fast_math: Switch::Off,
            kleidiai: Switch::On,
            activations: WeightWidth::Stored,
            batch: Batch::Auto,
            shapes: Shapes::Auto,
            cublas_type: if exact { CublasType::F32 } else { CublasType::Auto },
            cuda_graphs: if exact { CudaGraphs::Off } else { CudaGraphs::Auto },
            flash_attention,
            kv_cache,
            kv_rotation: Switch::On,
            ubatch,
            context: Default::default(),
            rope_base: Default::default(),
            rope_scale: Default::default(),
            rope_scaling: RopeScaling::Auto,
            weights: if float32 { WeightWidth::F32 } else { WeightWidth::Stored },
            repack: Switch::On,
            logit_rows: NonZeroU16::MIN,
            gpu_layers: -1,
            reading: Reading::Auto,
            batch_rows: NonZeroU8::MIN,
            batch_cache: BatchCache::Shared,
            dtype: if exact { Dtype::F32 } else { Dtype::Auto },
            attention: Attention::Auto,
        }
    }

    /// An unknown key is an error, because the runtimes would ignore it and the run would not be the one requested.
    pub fn with(mut self, assignments: &Assignments) -> Result<Self> {
        for (name, text) in assignments.iter().filter(|(name, _)| !is_temperature(name)) {
            let key = Key::named(name).ok_or_else(|| {
                let next = format!("use one of {}, or temperature.TYPE", Key::list(Key::ALL));
                Failure::usage(format!("unknown --set key '{name}'"), next)
            })?;
            self.set(key, text).map_err(|error| {
                Failure::usage(format!("--set {name}={text}: {error}"), "docs/precision.md lists each key's values")
            })?;
        }
        Ok(self)
    }

    pub fn assignments(&self, keys: &[Key]) -> Assignments {
        keys.iter().map(|&key| (key.name().to_owned(), self.get(key))).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, ValueEnum, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Api {
    Systemone,
    LlamaServer,
    Ollama,
    Vllm,
    Tei,
    /// Any server with OpenAI's chat, completion or embedding routes
    Openai,
    /// The Open Inference Protocol of Triton, KServe, MLServer and OpenVINO Model Server
    Kserve,
}
