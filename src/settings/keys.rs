//! The keys of `--set`, the values that each takes, and the runtimes that have them.

use std::fmt;
use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::passes::Passes;

pub fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is skipped").get_name().to_owned()
}

/// An enum whose variants are spelt in lowercase on the command line and in files.
macro_rules! values {
    ($($(#[$doc:meta])* $name:ident: $($variant:ident)|+;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variant),+ }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let expected = |_| format!("expected one of {}", [$(spelling(&Self::$variant)),+].join(", "));
                <Self as ValueEnum>::from_str(text, false).map_err(expected)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(&spelling(self))
            }
        }
    )+};
}

values! {
    Switch: On | Off;
    /// `auto` is the runtime's default, which an inherited variable may overrule.
    Tf32: Auto | On | Off;
    /// Whether the kernels of Vulkan, OpenVINO and TensorRT may compute in fewer than 32 bits.
    HalfPrecision: Auto | Off;
    CublasType: Auto | F32 | F16 | Bf16;
    Optimization: Disable | Basic | Extended | All;
    /// What one ONNX pass holds. `auto` is a whole request where activations are quantized, else one row.
    /// `mixed` pads the rows of neighbouring requests together.
    Batch: Auto | Row | Request | Mixed;
    /// `auto` pads to fixed buckets for the providers that compile a graph for each shape.
    Shapes: Auto | Dynamic | Fixed;
    FlashAttention: Auto | Enabled | Disabled;
    CacheType: F16 | F32;
    WeightWidth: Stored | F32;
    /// Whether a row continues from the prefix that it shares with the one before. `guarded` does, and proves on a
    /// spread of rows that no bit changes; `auto` is `guarded` where that is known to hold, else `alone`.
    Reading: Auto | Alone | Guarded | Shared;
    BatchCache: Shared | PerRow;
}

/// Declares `Settings`, and a `Key` for each field that is spelt as the field is.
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
    Batch => batch: Batch,
    Shapes => shapes: Shapes,
    CublasType => cublas_type: CublasType,
    FlashAttention => flash_attention: FlashAttention,
    KvCache => kv_cache: CacheType,
    Ubatch => ubatch: NonZeroU32,
    Weights => weights: WeightWidth,
    /// How many of a row's last tokens get logits. Past 16, CUDA gives the last layer to cuBLAS.
    LogitRows => logit_rows: NonZeroU16,
    /// Negative for all.
    GpuLayers => gpu_layers: i32,
    Reading => reading: Reading,
    BatchRows => batch_rows: NonZeroU8,
    BatchCache => batch_cache: BatchCache,
}

impl Key {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    pub fn list(keys: &[Self]) -> String {
        keys.iter().map(|key| key.name()).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Engine {
    Onnx,
    Llama,
}

impl Engine {
    pub const ALL: [Self; 2] = [Self::Onnx, Self::Llama];

    pub fn name(self) -> &'static str {
        match self {
            Self::Onnx => "ONNX Runtime",
            Self::Llama => "llama.cpp",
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
                Weights,
                Batch,
                Shapes,
            ],
            Self::Llama => &[
                Tf32,
                CublasType,
                HalfPrecision,
                FlashAttention,
                KvCache,
                Ubatch,
                Weights,
                LogitRows,
                GpuLayers,
                Reading,
                BatchRows,
                BatchCache,
            ],
        }
    }
}
