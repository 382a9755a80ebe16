//! The two runtimes, and the settings that each has.

use serde::{Deserialize, Serialize};

use super::keys::Key;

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
