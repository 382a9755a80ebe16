//! The devices that `--device` names.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::keys::{Engine, Key};

pub const TENSORRT: &str = "TensorrtExecutionProvider";
pub const OPENVINO: &str = "OpenVINOExecutionProvider";

/// Providers that have a short name in NoulXP's reference runtime.
const SHORT_NAMES: [(&str, &str); 6] = [
    ("tensorrt", TENSORRT),
    ("rocm", "ROCMExecutionProvider"),
    ("migraphx", "MIGraphXExecutionProvider"),
    ("openvino", OPENVINO),
    ("qnn", "QNNExecutionProvider"),
    ("directml", "DmlExecutionProvider"),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Device {
    #[default]
    Cpu,
    #[strum(to_string = "cuda:{0}")]
    Cuda(usize),
    #[strum(to_string = "cuda:all")]
    CudaAll,
    /// Numbered as llama.cpp numbers them.
    #[strum(to_string = "vulkan:{0}")]
    Vulkan(usize),
    WebGpu,
    Metal,
    CoreMl,
    Gpu,
    Auto,
    #[strum(to_string = "{0}")]
    Provider(String),
}

impl Device {
    pub const CHOICES: &str = "cpu, cuda, cuda:N, cuda:all, vulkan, vulkan:N, webgpu, openvino, tensorrt, \
        metal, coreml, gpu, auto, or an ONNX Runtime provider's name";

    pub fn onnx_provider(&self) -> Option<&str> {
        match self {
            Self::Cpu => Some("CPUExecutionProvider"),
            Self::Cuda(_) => Some("CUDAExecutionProvider"),
            Self::WebGpu => Some("WebGpuExecutionProvider"),
            Self::CoreMl => Some("CoreMLExecutionProvider"),
            Self::Provider(name) => Some(name),
            Self::CudaAll | Self::Vulkan(_) | Self::Metal | Self::Gpu | Self::Auto => None,
        }
    }

    pub fn llama_backend(&self) -> Option<&'static str> {
        match self {
            Self::Cpu => Some("cpu"),
            Self::Cuda(_) => Some("cuda"),
            Self::Vulkan(_) => Some("vulkan"),
            Self::Metal => Some("metal"),
            _ => None,
        }
    }

    /// The name that llama.cpp uses in `--device` and for its buffers.
    pub fn llama_name(&self) -> Option<String> {
        match self {
            Self::Cpu => Some("CPU".to_owned()),
            Self::Cuda(gpu) => Some(format!("CUDA{gpu}")),
            Self::Vulkan(gpu) => Some(format!("Vulkan{gpu}")),
            Self::Metal => Some("MTL0".to_owned()),
            _ => None,
        }
    }

    /// The name of the engine's provider or backend for this device, if it has one.
    pub fn backend_in(&self, engine: Engine) -> Option<&str> {
        match engine {
            Engine::Onnx => self.onnx_provider(),
            Engine::Llama => self.llama_backend(),
            Engine::Torch => self.llama_backend().filter(|_| !self.is_vulkan()),
        }
    }

    pub fn is_cuda(&self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    pub fn is_vulkan(&self) -> bool {
        matches!(self, Self::Vulkan(_))
    }

    pub fn is_provider(&self, provider: &str) -> bool {
        self.onnx_provider() == Some(provider)
    }

    /// Whether a key of `--set` can change anything on this device.
    pub fn uses(&self, key: Key) -> bool {
        match key {
            Key::Tf32 => self.is_cuda() || self.is_provider(TENSORRT),
            Key::CublasType | Key::CudaGraphs => self.is_cuda(),
            Key::HalfPrecision => self.is_vulkan() || self.is_provider(OPENVINO) || self.is_provider(TENSORRT),
            Key::GpuLayers => *self != Self::Cpu,
            Key::FastMath | Key::Kleidiai | Key::Repack => *self == Self::Cpu,
            _ => true,
        }
    }

    /// False for the variables of Vulkan's loader and backend on a device that never touches Vulkan.
    pub fn reads_variable(&self, name: &str) -> bool {
        !name.contains("VK_") || self.is_vulkan() || *self == Self::WebGpu
    }

    /// Whether `claim`, the device that another program reports, matches this one.
    pub fn is_claimed_by(&self, claim: &str) -> bool {
        let claimed = match claim.to_ascii_lowercase().as_str() {
            "mps" => Ok(Self::Metal),
            _ => claim.parse(),
        };
        match (self, claimed) {
            (Self::Auto, _) => true,
            (Self::Gpu, Ok(claimed)) => !matches!(claimed, Self::Cpu | Self::CudaAll | Self::Auto | Self::Provider(_)),
            (requested, claimed) => claimed.is_ok_and(|claimed| claimed == *requested),
        }
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        if let Some((_, provider)) = SHORT_NAMES.iter().find(|(short, _)| *short == lower) {
            return Ok(Self::Provider((*provider).to_owned()));
        }
        let numbered = lower.split_once(':').and_then(|(name, gpu)| Some((name, gpu.parse::<u16>().ok()?.into())));
        Ok(match (lower.as_str(), numbered) {
            (_, Some(("cuda", gpu))) => Self::Cuda(gpu),
            (_, Some(("vulkan", gpu))) => Self::Vulkan(gpu),
            ("cpu" | "cpuexecutionprovider", _) => Self::Cpu,
            ("cuda" | "cudaexecutionprovider", _) => Self::Cuda(0),
            ("cuda:all", _) => Self::CudaAll,
            ("vulkan", _) => Self::Vulkan(0),
            ("webgpu" | "webgpuexecutionprovider", _) => Self::WebGpu,
            ("metal", _) => Self::Metal,
            ("coreml" | "coremlexecutionprovider", _) => Self::CoreMl,
            ("gpu", _) => Self::Gpu,
            ("auto", _) => Self::Auto,
            _ if text.ends_with("ExecutionProvider") => Self::Provider(text.to_owned()),
            _ => return Err(format!("use {}", Self::CHOICES)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Device;

    #[test]
    fn a_vague_claim_does_not_prove_a_named_device() {
        let holds = |requested: &str, claim| requested.parse::<Device>().unwrap().is_claimed_by(claim);
        assert!(holds("cuda", "CUDAExecutionProvider") && holds("gpu", "cuda:1") && holds("metal", "mps"));
        assert!(holds("gpu", "vulkan:1") && holds("webgpu", "WebGpuExecutionProvider") && !holds("gpu", "openvino"));
        assert!(!holds("cuda", "gpu") && !holds("cuda:1", "cuda") && !holds("gpu", "auto") && !holds("gpu", "cpu"));
    }
}
