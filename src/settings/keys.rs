//! The keys of `--set`, the values that each takes, and the runtimes that have them.

use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use super::passes::Passes;
use crate::util::limits::SEQUENCE_TOKENS;

fn one_of<T: strum::VariantNames>(_: &str) -> String {
    format!("expected one of {}", T::VARIANTS.join(", "))
}

/// The derives that the values of every key share.
macro_rules! choices {
    ($($choice:item)+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum, Display, EnumString, VariantNames)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case", parse_err_ty = String, parse_err_fn = one_of::<Self>)]
        $choice
    )+};
}

choices! {
    pub enum Switch { On, Off }
    /// `auto` is the runtime's default, which an inherited environment variable may override.
    pub enum Tf32 { Auto, On, Off }
    /// Whether the kernels of Vulkan, OpenVINO and TensorRT may compute in fewer than 32 bits.
    pub enum HalfPrecision { Auto, Off }
    pub enum CublasType { Auto, F32, F16, Bf16 }
    /// `auto` is on, unless an inherited environment variable turns them off.
    pub enum CudaGraphs { Auto, On, Off }
    pub enum Optimization { Disable, Basic, Extended, All }
    /// What one ONNX forward pass holds. `auto` is a whole request if activations are quantized, and otherwise one
    /// sequence. `mixed` pads the sequences of neighbouring requests into one batch.
    pub enum Batch { Auto, Row, Request, Mixed }
    /// `auto` pads to fixed buckets for the providers that compile a graph for each shape.
    pub enum Shapes { Auto, Dynamic, Fixed }
    pub enum FlashAttention { Auto, Enabled, Disabled }
    pub enum CacheType {
        F16,
        F32,
        #[serde(rename = "q8_0")]
        #[strum(serialize = "q8_0")]
        Q8_0,
        #[serde(rename = "q4_0")]
        #[strum(serialize = "q4_0")]
        Q4_0,
    }
    /// `auto` is what the GGUF says.
    pub enum RopeScaling { Auto, Linear, Yarn }
    pub enum WeightWidth { Stored, F32 }
    /// Whether a sequence reuses the prefix that it shares with the previous one. `guarded` does, and checks on a
    /// sample that the output is bit-identical. `auto` is `guarded` where that is known to hold, otherwise `alone`.
    pub enum Reading { Auto, Alone, Guarded, Shared }
    pub enum BatchCache { Shared, PerRow }
    /// `auto` is what transformers picks: float32 before its version 5, and since then the checkpoint's own type.
    pub enum Dtype { Auto, F32, Bf16, F16 }
    /// transformers' `attn_implementation`.
    pub enum Attention {
        Auto,
        Eager,
        Sdpa,
        #[serde(rename = "flash_attention_2")]
        #[strum(serialize = "flash_attention_2")]
        FlashAttention2,
    }
}

/// In tokens, for each sequence. `None` is `auto`: the reference's, or else the model's own length up to a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContextSize(pub Option<NonZeroU32>);

impl std::str::FromStr for ContextSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tokens = text.parse().ok().filter(|tokens: &NonZeroU32| tokens.get() as usize <= SEQUENCE_TOKENS.most);
        (tokens.is_some() || text == "auto").then_some(Self(tokens)).ok_or("expected a number of tokens, or auto")
    }
}

impl std::fmt::Display for ContextSize {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0.map_or("auto".into(), |tokens| tokens.to_string()))
    }
}

/// Replaces a number in a GGUF's header. `None` is `auto`, which keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Override(pub Option<f32>);

impl std::str::FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0);
        (number.is_some() || text == "auto").then_some(Self(number)).ok_or("expected a number above 0, or auto")
    }
}

impl std::fmt::Display for Override {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0.map_or("auto".into(), |number| number.to_string()))
    }
}

/// Declares `Settings`, and for each field a `Key` with the same name.
macro_rules! settings {
    ($($(#[$doc:meta])* $key:ident => $field:ident: $value:ty,)+) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Settings { $($(#[$doc])* pub $field: $value),+ }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Key { $($key),+ }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$key),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$key => stringify!($field)),+ }
            }
        }

        impl Settings {
            pub fn get(&self, key: Key) -> String {
                match key { $(Key::$key => self.$field.to_string()),+ }
            }

            pub(super) fn set(&mut self, key: Key, text: &str) -> anyhow::Result<()> {
                match key { $(Key::$key => self.$field = text.parse::<$value>().map_err(anyhow::Error::msg)?),+ }
                Ok(())
            }
        }
    };
}

settings! {
    Tf32 => tf32: Tf32,
    HalfPrecision => half_precision: HalfPrecision,
    Optimization => optimization: Optimization,
    DisabledPasses => disabled_passes: Passes,
    Int8Activations => int8_activations: Switch,
    Int8Saturation => int8_saturation: Switch,
    /// Whether ONNX Runtime computes float32 matmuls in bfloat16, on a Linux Arm CPU that has those instructions.
    FastMath => fast_math: Switch,
    /// Whether ONNX Runtime may use KleidiAI's kernels on an Arm CPU.
    Kleidiai => kleidiai: Switch,
    /// `f32` bypasses a graph's dynamic quantization, which no precision does.
    Activations => activations: WeightWidth,
    Batch => batch: Batch,
    Shapes => shapes: Shapes,
    CublasType => cublas_type: CublasType,
    /// Whether llama.cpp captures a decode step's kernels once, and replays them for the next steps.
    CudaGraphs => cuda_graphs: CudaGraphs,
    FlashAttention => flash_attention: FlashAttention,
    KvCache => kv_cache: CacheType,
    /// Whether keys and values are rotated before they are quantized. Older versions of llama.cpp do not.
    KvRotation => kv_rotation: Switch,
    Ubatch => ubatch: NonZeroU32,
    Context => context: ContextSize,
    RopeBase => rope_base: Override,
    RopeScale => rope_scale: Override,
    RopeScaling => rope_scaling: RopeScaling,
    Weights => weights: WeightWidth,
    /// Whether llama.cpp rearranges quantized weights for the CPU's own kernels.
    Repack => repack: Switch,
    /// How many of a sequence's last tokens get logits. Above 16, the CUDA backend runs the last layer in cuBLAS.
    LogitRows => logit_rows: NonZeroU16,
    /// A negative value means all layers.
    GpuLayers => gpu_layers: i32,
    Reading => reading: Reading,
    BatchRows => batch_rows: NonZeroU8,
    BatchCache => batch_cache: BatchCache,
    Dtype => dtype: Dtype,
    Attention => attention: Attention,
}

impl Key {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    /// Whether a run saves what `auto` came to, in place of that word.
    pub fn is_resolved_by_the_run(self) -> bool {
        matches!(self, Self::Context | Self::Dtype | Self::Attention)
    }

    pub fn list(keys: &[Self]) -> String {
        keys.iter().map(|key| key.name()).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Engine {
    Onnx,
    Llama,
    Torch,
}

impl Engine {
    /// Those that need no Python.
    pub const NATIVE: [Self; 2] = [Self::Onnx, Self::Llama];

    pub fn name(self) -> &'static str {
        match self {
            Self::Onnx => "ONNX Runtime",
            Self::Llama => "llama.cpp",
            Self::Torch => "PyTorch",
        }
    }

    pub fn keys(self) -> &'static [Key] {
        use Key::*;
        match self {
            Self::Onnx => &[
                Tf32,
                HalfPrecision,
                Optimization,
                DisabledPasses,
                Int8Activations,
                Int8Saturation,
                FastMath,
                Kleidiai,
                Activations,
                Weights,
                Batch,
                Shapes,
            ],
            Self::Llama => &[
                Tf32,
                CublasType,
                CudaGraphs,
                HalfPrecision,
                FlashAttention,
                KvCache,
                KvRotation,
                Ubatch,
                Context,
                RopeBase,
                RopeScale,
                RopeScaling,
                Weights,
                Repack,
                LogitRows,
                GpuLayers,
                Reading,
                BatchRows,
                BatchCache,
            ],
            Self::Torch => &[Tf32, Dtype, Attention, Batch],
        }
    }
}
