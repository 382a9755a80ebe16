//! Everything that changes a local run's numbers: the device, the precision, and the keys of `--set`.

mod device;
mod serving;

use std::fmt;
use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use device::{Device, OPENVINO, TENSORRT};
pub use serving::{inherited_variables, library_path_line, variable_line};

use crate::failure::{Failure, Result};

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

    pub fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Onnx => {
                &["tf32", "half_precision", "optimization", "int8_activations", "int8_saturation", "batch", "shapes"]
            }
            Self::Llama => &[
                "tf32",
                "cublas_type",
                "half_precision",
                "flash_attention",
                "kv_cache",
                "ubatch",
                "weights",
                "logit_rows",
                "gpu_layers",
                "reading",
                "batch_rows",
                "batch_cache",
            ],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// The runtime's defaults
    #[default]
    Fast,
    /// Float32 products: no TF32, no int8 activations
    Exact,
    /// Exact, with no graph rewriting and GGUF weights widened to F32
    Float32,
}

/// Float32 leaves the probe's product about 1e-6 off, and TF32 or a 16-bit type about 1e-3.
pub const EXACT_ERROR: f64 = 2e-5;

/// An enum whose variants are spelt in lowercase on the command line and in files.
macro_rules! values {
    ($($(#[$doc:meta])* $name:ident: $($variant:ident)|+;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variant),+ }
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
    Batch: Auto | Row | Request;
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub tf32: Tf32,
    pub half_precision: HalfPrecision,
    pub optimization: Optimization,
    pub int8_activations: Switch,
    pub int8_saturation: Switch,
    pub batch: Batch,
    pub shapes: Shapes,
    pub cublas_type: CublasType,
    pub flash_attention: FlashAttention,
    pub kv_cache: CacheType,
    pub ubatch: NonZeroU32,
    pub weights: WeightWidth,
    /// How many of a row's last tokens get logits. Past 16, CUDA gives the last layer to cuBLAS.
    pub logit_rows: NonZeroU16,
    /// Negative for all.
    pub gpu_layers: i32,
    pub reading: Reading,
    pub batch_rows: NonZeroU8,
    pub batch_cache: BatchCache,
}

/// The llama.cpp settings that change the numbers, as a package's prompt declares them (SPEC.md 6.6).
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Decode {
    flash_attention: FlashAttention,
    kv_cache: CacheType,
    ubatch: NonZeroU32,
}

impl Default for Decode {
    fn default() -> Self {
        Self {
            flash_attention: FlashAttention::Auto,
            kv_cache: CacheType::F16,
            ubatch: const { NonZeroU32::new(2048).unwrap() },
        }
    }
}

/// What a model brings to its settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Baseline {
    pub decode: Decode,
    /// Int8 weights with float activations. Nothing there can saturate, and ONNX Runtime's guard against
    /// saturation breaks such a graph if it has no zero points.
    pub weight_only_int8: bool,
    /// Products of integers, which saturate on x86 without VNNI. The guard against that is a pass of the optimizer.
    pub may_saturate: bool,
}

/// Keys and values, as `--set` takes them.
pub type Assignments = IndexMap<String, String>;

/// Such a key replaces one of the package's temperatures, and is no engine's setting.
pub fn is_temperature(key: &str) -> bool {
    key.starts_with("temperature.")
}

impl Settings {
    pub fn new(
        precision: Precision,
        Baseline { decode, weight_only_int8, may_saturate }: Baseline,
        device: &Device,
    ) -> Self {
        let (exact, float32) = (precision >= Precision::Exact, precision == Precision::Float32);
        Self {
            tf32: if exact { Tf32::Off } else { Tf32::Auto },
            half_precision: if exact { HalfPrecision::Off } else { HalfPrecision::Auto },
            optimization: match (float32, may_saturate) {
                (false, _) => Optimization::All,
                (true, true) => Optimization::Extended,
                (true, false) => Optimization::Disable,
            },
            int8_activations: if exact { Switch::Off } else { Switch::On },
            int8_saturation: if exact && !weight_only_int8 { Switch::Off } else { Switch::On },
            batch: Batch::Auto,
            shapes: Shapes::Auto,
            cublas_type: if exact { CublasType::F32 } else { CublasType::Auto },
            flash_attention: if float32 { FlashAttention::Disabled } else { decode.flash_attention },
            kv_cache: if float32 { CacheType::F32 } else { decode.kv_cache },
            // Over more than one token, Vulkan rounds the operands of attention to 16 bits.
            ubatch: if float32 && device.is_vulkan() { NonZeroU32::MIN } else { decode.ubatch },
            weights: if float32 { WeightWidth::F32 } else { WeightWidth::Stored },
            logit_rows: NonZeroU16::MIN,
            gpu_layers: -1,
            reading: Reading::Auto,
            batch_rows: NonZeroU8::MIN,
            batch_cache: BatchCache::Shared,
        }
    }

    /// An unknown key is an error: the runtimes would ignore it, and the run would not be what was asked for.
    pub fn with(mut self, assignments: &Assignments) -> Result<Self> {
        for (key, text) in assignments.iter().filter(|(key, _)| !is_temperature(key)) {
            let mut members = self.members();
            let known = members.keys().cloned().collect::<Vec<_>>().join(", ");
            let unknown = || {
                Failure::usage(format!("--set has no key '{key}'"), format!("use one of {known}, or temperature.TYPE"))
            };
            *members.get_mut(key).ok_or_else(unknown)? =
                text.parse::<i64>().map_or_else(|_| text.as_str().into(), Value::from);
            self = serde_json::from_value(Value::Object(members)).map_err(|error| {
                Failure::usage(format!("--set {key}={text}: {error}"), "docs/precision.md lists each key's values")
            })?;
        }
        Ok(self)
    }

    fn members(&self) -> serde_json::Map<String, Value> {
        serde_json::from_value(serde_json::json!(self)).expect("a struct is an object")
    }

    pub fn assignments(&self, engine: Engine) -> Assignments {
        let members = self.members();
        engine.keys().iter().map(|&key| (key.to_owned(), spelling(&members[key]))).collect()
    }
}

fn spelling(value: &impl Serialize) -> String {
    serde_json::json!(value).to_string().trim_matches('"').to_owned()
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&spelling(self))
    }
}
