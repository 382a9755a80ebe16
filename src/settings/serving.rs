//! Translates settings into the runtimes' own options. The engines apply these values, so what is printed is what ran.

use std::env;
use std::fmt::Display;
use std::path::PathBuf;

use super::{
    Assignments, Batch, CublasType, CudaGraphs, Device, Engine, FlashAttention, HalfPrecision, Key, OPENVINO, Reading,
    RopeScaling, Settings, Switch, TENSORRT, Tf32, WeightWidth,
};
use crate::util::shell_line;

const TF32_OVERRIDE: &str = "NVIDIA_TF32_OVERRIDE";
const CUBLAS_TYPE: &str = "GGML_CUDA_CUBLAS_COMPUTE_TYPE";
const NO_CUDA_GRAPHS: &str = "GGML_CUDA_DISABLE_GRAPHS";
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const NO_ROTATION: &str = "LLAMA_ATTN_ROT_DISABLE";
/// These let oneDNN compute PyTorch's float32 matmuls in 16 bits.
const FPMATH_MODES: [&str; 2] = ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"];
/// Each turns off a family of Vulkan kernels that compute in 16 or 8 bits.
const VULKAN_REDUCED_KERNELS: [&str; 7] = [
    "GGML_VK_DISABLE_F16",
    "GGML_VK_DISABLE_BFLOAT16",
    "GGML_VK_DISABLE_COOPMAT",
    "GGML_VK_DISABLE_COOPMAT2",
    "GGML_VK_DISABLE_DOT2",
    "GGML_VK_DISABLE_INTEGER_DOT_PRODUCT",
    "GGML_VK_DISABLE_MMVQ",
];

/// Other environment variables that select a kernel, a number format or a GPU.
const NUMERIC_VARIABLES: [&str; 41] = [
    FPMATH_MODES[0],
    FPMATH_MODES[1],
    "ATEN_CPU_CAPABILITY",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    TF32_OVERRIDE,
    CUBLAS_TYPE,
    NO_CUDA_GRAPHS,
    VISIBLE_GPUS,
    "CUDA_DEVICE_ORDER",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "ORT_DISABLE_FLASH_ATTENTION",
    "ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION",
    "ORT_DISABLE_FUSED_ATTENTION",
    "ORT_CUDA_GEMM_OPTIONS",
    "GGML_CUDA_DISABLE_FUSION",
    "GGML_CUDA_MMQ_PREC",
    "GGML_OP_OFFLOAD_MIN_BATCH",
    "GGML_CPU_DISABLE_FUSION",
    "GGML_CPU_TILED_MM",
    "GGML_CPU_TILED_MM_FORCE",
    "GGML_METAL_BF16_DISABLE",
    "GGML_METAL_TENSOR_DISABLE",
    "GGML_METAL_TENSOR_ENABLE",
    "GGML_METAL_FUSION_DISABLE",
    "GGML_METAL_GRAPH_OPTIMIZE_DISABLE",
    "GGML_METAL_CONCURRENCY_DISABLE",
    "GGML_VK_VISIBLE_DEVICES",
    "GGML_VK_DISABLE_FUSION",
    "GGML_VK_DISABLE_MULTI_ADD",
    "GGML_VK_FORCE_MMVQ",
    NO_ROTATION,
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
    "VK_LOADER_DRIVERS_DISABLE",
    "VK_LOADER_DRIVERS_SELECT",
    "MESA_VK_DEVICE_SELECT",
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER",
    "ORT_TENSORRT_FP16_ENABLE",
    "ORT_TENSORRT_INT8_ENABLE",
    "ORT_MIGRAPHX_FP16_ENABLE",
];

pub fn inherited_variables() -> Assignments {
    let names = NUMERIC_VARIABLES.iter().chain(&VULKAN_REDUCED_KERNELS);
    names.filter_map(|&name| Some((name.to_owned(), env::var(name).ok()?))).collect()
}

/// Sets or unsets a variable in a shell.
pub fn variable_line(name: &str, value: Option<&str>) -> String {
    value.map_or(format!("unset {name}"), |value| format!("export {name}={}", shell_line([value])))
}

/// A server needs this to find pip's CUDA libraries. Without it, the server falls back to the CPU.
pub fn library_path_line(folders: &[PathBuf]) -> Option<String> {
    let path = env::join_paths(folders).ok().filter(|path| !path.is_empty())?;
    let path = shell_line([path.to_string_lossy()]);
    Some(format!("export LD_LIBRARY_PATH={path}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"))
}

/// llama-server's default `--batch-size`.
const USUAL_BATCH: u32 = 2048;

/// Adds the context size to llama-server's flags. Without a unified cache, its slots would each get only a share.
pub fn add_context(server_lines: &mut [String], tokens: usize) {
    for flags in server_lines.iter_mut().filter(|line| line.starts_with("--")) {
        *flags += &format!(" --ctx-size {tokens} --kv-unified");
    }
}

/// `loaded` has the settings that a checkpoint was really loaded with.
pub fn from_pretrained_line(loaded: &Assignments) -> String {
    let value = |key: Key| loaded.get(key.name()).filter(|value| *value != "auto");
    let dtype = value(Key::Dtype).map(|name| format!("dtype=torch.{}", name.replace('f', "float")));
    let attention = value(Key::Attention).map(|name| format!("attn_implementation=\"{name}\""));
    Vec::from_iter(dtype.into_iter().chain(attention)).join(", ")
}

fn options_line(whose: &str, options: impl IntoIterator<Item = (impl Display, String)>) -> Option<String> {
    let options: String = options.into_iter().map(|(key, value)| format!(" {key}={value}")).collect();
    (!options.is_empty()).then(|| format!("{whose} options{options}"))
}

impl Settings {
    /// The variables that the worker must have (`Some`) or must not have (`None`). CUDA reads them once, at start.
    pub fn environment(&self, engine: Engine, device: &Device) -> Vec<(&'static str, Option<String>)> {
        let mut variables =
            Vec::from_iter((self.kv_rotation == Switch::Off).then(|| (NO_ROTATION, Some("1".to_owned()))));
        if engine == Engine::Torch && self.tf32 == Tf32::Off {
            variables
                .extend(FPMATH_MODES.into_iter().filter(|name| env::var_os(name).is_some()).map(|name| (name, None)));
        }
        if engine == Engine::Torch && *device == Device::Metal {
            variables.push(("PYTORCH_ENABLE_MPS_FALLBACK", None));
        }
        if *device == Device::Cpu {
            variables.push((VISIBLE_GPUS, Some(String::new())));
            return variables;
        }
        if device.uses(Key::Tf32) && self.tf32 != Tf32::Auto {
            // The variable overrides ONNX Runtime's own option, whether that is on or off.
            variables.push((TF32_OVERRIDE, (self.tf32 == Tf32::Off).then(|| "0".to_owned())));
        }
        if device.is_cuda() && engine == Engine::Llama {
            if self.cuda_graphs != CudaGraphs::Auto {
                variables.push((NO_CUDA_GRAPHS, (self.cuda_graphs == CudaGraphs::Off).then(|| "1".to_owned())));
            }
            if self.cublas_type != CublasType::Auto {
                variables.push((CUBLAS_TYPE, Some(self.cublas_type.to_string())));
            }
        }
        if device.is_vulkan() && self.half_precision == HalfPrecision::Off {
            variables.extend(VULKAN_REDUCED_KERNELS.map(|name| (name, Some("1".to_owned()))));
        }
        variables
    }

    pub fn uses_cuda_graphs(&self) -> bool {
        self.cuda_graphs == CudaGraphs::On
            || (self.cuda_graphs == CudaGraphs::Auto && env::var_os(NO_CUDA_GRAPHS).is_none())
    }

    /// `given` holds the user's options, which override ours.
    pub fn provider_options(&self, device: &Device, given: &Assignments) -> Assignments {
        let mut options: Vec<(&str, String)> = match device {
            Device::Cuda(gpu) => {
                vec![("device_id", gpu.to_string()), ("use_tf32", u8::from(self.tf32 != Tf32::Off).to_string())]
            }
            // The default format computes a float32 graph in float16.
            Device::CoreMl => vec![("ModelFormat", "MLProgram".into()), ("MLComputeUnits", "ALL".into())],
            // Its own default depends on how it was built.
            _ if device.is_provider(OPENVINO) => vec![("device_type", "CPU".into())],
            _ if device.is_provider("QNNExecutionProvider") => vec![("backend_path", "libQnnHtp.so".into())],
            _ => Vec::new(),
        };
        if device.is_provider(OPENVINO) && self.half_precision == HalfPrecision::Off {
            options.push(("precision", "FP32".into()));
        }
        if device.is_provider(TENSORRT) && self.half_precision == HalfPrecision::Off {
            options.extend(["trt_fp16_enable", "trt_int8_enable"].map(|key| (key, "0".into())));
        }
        options.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(given.clone()).collect()
    }

    pub fn session_options(&self) -> Vec<(&'static str, String)> {
        let wanted = [
            (self.int8_activations == Switch::Off, "session.qdq_matmulnbits_accuracy_level"),
            (self.int8_saturation == Switch::Off, "session.x64quantprecision"),
            (self.fast_math == Switch::On, "mlas.enable_gemm_fastmath_arm64_bfloat16"),
            (self.kleidiai == Switch::Off, "mlas.disable_kleidiai"),
        ];
        let switches = wanted.into_iter().filter(|(is_wanted, _)| *is_wanted);
        switches.map(|(_, key)| (key, "1".into())).chain(self.disabled_passes.session_option()).collect()
    }

    /// The settings that a server must use for a passing result to apply to it.
    pub fn server_lines(&self, engine: Engine, device: &Device, given_options: &Assignments) -> Vec<String> {
        let variables = self.environment(engine, device).into_iter().filter(|(name, _)| *name != VISIBLE_GPUS);
        let mut lines: Vec<String> = variables.map(|(name, value)| variable_line(name, value.as_deref())).collect();
        let unbatched = (self.batch == Batch::Row).then(|| "batch size 1, with no padding".to_owned());
        match engine {
            Engine::Onnx => {
                lines.extend(options_line("provider", self.provider_options(device, given_options)));
                lines.extend(device.is_provider(TENSORRT).then(|| "CUDAExecutionProvider after TensorRT".to_owned()));
                lines.extend(options_line("session", self.session_options()));
                let bypass = "the graph's dynamic quantization bypassed";
                lines.extend((self.activations == WeightWidth::F32).then(|| bypass.to_owned()));
                lines.extend(unbatched);
                lines.push(format!("graph optimization level: {}", self.optimization));
            }
            Engine::Llama => lines.extend(self.llama_lines(device)),
            Engine::Torch => {
                let allows = (device.is_cuda() && self.tf32 == Tf32::On).then(|| "TF32 allowed in matmuls".to_owned());
                lines.extend(allows.into_iter().chain(unbatched));
            }
        }
        lines
    }

    fn llama_lines(&self, device: &Device) -> Vec<String> {
        let flash = match self.flash_attention {
            FlashAttention::Auto => "auto",
            FlashAttention::Enabled => "on",
            FlashAttention::Disabled => "off",
        };
        // On llama.cpp's command line -1 is "auto", which may leave layers on the CPU.
        let layers = if self.gpu_layers < 0 { "all".to_owned() } else { self.gpu_layers.to_string() };
        let placement = match device.llama_name().filter(|_| *device != Device::Cpu) {
            Some(name) => format!("--device {name} --n-gpu-layers {layers}"),
            None => "--device none".to_owned(),
        };
        let cache = self.kv_cache;
        let flags = format!("{placement} --flash-attn {flash} -ctk {cache} -ctv {cache} --ubatch-size {}", self.ubatch);
        // llama.cpp lowers a micro-batch to the size of a batch.
        let flags =
            if self.ubatch.get() > USUAL_BATCH { format!("{flags} --batch-size {}", self.ubatch) } else { flags };
        let upcast = "weights converted to F32 (llama-quantize --allow-requantize IN OUT F32)";
        let (logits, batch) = (self.logit_rows.get(), self.batch_rows.get());
        let optional = [
            self.rope_base.0.map(|base| format!(" --rope-freq-base {base}")),
            self.rope_scale.0.map(|scale| format!(" --rope-scale {scale}")),
            (self.rope_scaling != RopeScaling::Auto).then(|| format!(" --rope-scaling {}", self.rope_scaling)),
            (self.repack == Switch::Off).then(|| " --no-repack".to_owned()),
        ];
        let mut lines = vec![flags + &String::from_iter(optional.into_iter().flatten())];
        lines.extend((self.weights == WeightWidth::F32).then(|| upcast.to_owned()));
        lines.extend((logits > 1).then(|| format!("logits for the last {logits} tokens of a sequence")));
        lines.extend((self.reading == Reading::Shared).then(|| "prompt cache on".to_owned()));
        lines.extend((batch > 1).then(|| format!("{batch} sequences per decode, KV cache {}", self.batch_cache)));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::super::{ModelDefaults, Precision};
    use super::*;

    #[test]
    fn server_settings_offload_all_layers_explicitly() {
        let device = Device::Cuda(1);
        let settings = Settings::new(Precision::Fast, ModelDefaults::default(), &device);
        let lines = settings.server_lines(Engine::Llama, &device, &Assignments::new());
        assert!(lines.iter().any(|line| line.starts_with("--device CUDA1 --n-gpu-layers all ")), "{lines:?}");
    }

    #[test]
    fn cuda_graphs_are_left_on_at_fast() {
        let device = Device::Cuda(0);
        let variable = |precision, value: Option<&str>| {
            let given = Assignments::from_iter(value.map(|value| ("cuda_graphs".into(), value.into())));
            let settings = Settings::new(precision, ModelDefaults::default(), &device).with(&given).unwrap();
            let lines = settings.server_lines(Engine::Llama, &device, &Assignments::new());
            lines.into_iter().find(|line| line.contains(NO_CUDA_GRAPHS)).unwrap_or_default()
        };
        assert_eq!(variable(Precision::Fast, None), "");
        assert_eq!(variable(Precision::Fast, Some("off")), "export GGML_CUDA_DISABLE_GRAPHS=1");
        assert_eq!(variable(Precision::Exact, None), "export GGML_CUDA_DISABLE_GRAPHS=1");
        assert_eq!(variable(Precision::Exact, Some("on")), "unset GGML_CUDA_DISABLE_GRAPHS");
    }

    #[test]
    fn exact_turns_off_tf32_and_16_bits_in_tensorrt() {
        let device = Device::Provider(TENSORRT.into());
        let settings = Settings::new(Precision::Exact, ModelDefaults::default(), &device);
        assert_eq!(settings.environment(Engine::Onnx, &device), [(TF32_OVERRIDE, Some("0".into()))]);
        assert_eq!(settings.provider_options(&device, &Assignments::new())["trt_fp16_enable"], "0");
    }

    #[test]
    fn server_settings_include_the_path_of_pips_cuda_libraries() {
        let line = library_path_line(&["/my env/nvidia/cu13/lib".into(), "/b".into()]).unwrap();
        assert_eq!(line, "export LD_LIBRARY_PATH='/my env/nvidia/cu13/lib:/b'${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}");
        assert_eq!(library_path_line(&[]), None);
    }
}
