//! The devices that `--device` names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Engine;

/// Providers that the standard's reference runtime knows by a short name.
const SHORT_NAMES: [(&str, &str); 6] = [
    ("tensorrt", "TensorrtExecutionProvider"),
    ("rocm", "ROCMExecutionProvider"),
    ("migraphx", "MIGraphXExecutionProvider"),
    ("openvino", "OpenVINOExecutionProvider"),
    ("qnn", "QNNExecutionProvider"),
    ("directml", "DmlExecutionProvider"),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Device {
    #[default]
    Cpu,
    Cuda(usize),
    CudaAll,
    Metal,
    CoreMl,
    Gpu,
    Auto,
    Provider(String),
}

impl Device {
    /// What `gpu` means on this host.
    pub fn accelerator(engine: Engine) -> Self {
        match (cfg!(target_os = "macos"), engine) {
            (true, Engine::Onnx) => Self::CoreMl,
            (true, Engine::Llama) => Self::Metal,
            (false, _) => Self::Cuda(0),
        }
    }

    pub fn onnx_provider(&self) -> Option<&str> {
        match self {
            Self::Cpu => Some("CPUExecutionProvider"),
            Self::Cuda(_) => Some("CUDAExecutionProvider"),
            Self::CoreMl => Some("CoreMLExecutionProvider"),
            Self::Provider(name) => Some(name),
            Self::CudaAll | Self::Metal | Self::Gpu | Self::Auto => None,
        }
    }

    pub fn is_cuda(&self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    /// Whether another program's word for its device names this one.
    pub fn is_claimed_by(&self, claim: &str) -> bool {
        let claimed = match claim.to_ascii_lowercase().as_str() {
            "mps" => Ok(Self::Metal),
            _ => claim.parse(),
        };
        match (self, claimed) {
            (Self::Auto, _) => true,
            (Self::Gpu, Ok(claimed)) => matches!(claimed, Self::Gpu | Self::Cuda(_) | Self::Metal | Self::CoreMl),
            (asked, claimed) => claimed.is_ok_and(|claimed| claimed == *asked),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let short = SHORT_NAMES.iter().find(|(short, _)| *short == lower);
        let card = lower.strip_prefix("cuda:").and_then(|card| card.parse::<u16>().ok());
        Ok(match (lower.as_str(), short, card) {
            (_, Some((_, provider)), _) => Self::Provider((*provider).to_owned()),
            (_, _, Some(card)) => Self::Cuda(card.into()),
            ("cpu" | "cpuexecutionprovider", ..) => Self::Cpu,
            ("cuda" | "cudaexecutionprovider", ..) => Self::Cuda(0),
            ("cuda:all", ..) => Self::CudaAll,
            ("metal", ..) => Self::Metal,
            ("coreml" | "coremlexecutionprovider", ..) => Self::CoreMl,
            ("gpu", ..) => Self::Gpu,
            ("auto", ..) => Self::Auto,
            _ if text.ends_with("ExecutionProvider") => Self::Provider(text.to_owned()),
            _ => {
                return Err(
                    "use cpu, cuda, cuda:N, cuda:all, metal, coreml, gpu, auto or an ONNX Runtime provider's name"
                        .into(),
                );
            }
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda(card) => return write!(f, "cuda:{card}"),
            Self::Cpu => "cpu",
            Self::CudaAll => "cuda:all",
            Self::Metal => "metal",
            Self::CoreMl => "coreml",
            Self::Gpu => "gpu",
            Self::Auto => "auto",
            Self::Provider(name) => name,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Device;

    #[test]
    fn a_vague_claim_does_not_prove_a_named_device() {
        let holds = |asked: &str, claim| asked.parse::<Device>().unwrap().is_claimed_by(claim);
        assert!(holds("cuda", "CUDAExecutionProvider") && holds("gpu", "cuda:1") && holds("metal", "mps"));
        assert!(!holds("cuda", "gpu") && !holds("cuda:1", "cuda") && !holds("gpu", "auto") && !holds("gpu", "cpu"));
    }
}
