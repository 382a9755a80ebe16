//! The host's fingerprint.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Machine {
    pub host: String,
    pub platform: String,
    /// The architecture.
    pub machine: String,
    pub processor: String,
    /// The cores that this process may use, after a container's quota.
    pub cpus: usize,
    /// The instruction sets that affect which kernels the runtimes choose.
    pub cpu_flags: Vec<String>,
}

impl Machine {
    pub fn this() -> Self {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let processor = system.ok().and_then(|system| Some(system.cpus().first()?.brand().trim().to_owned()));
        Self {
            host: System::host_name().unwrap_or_else(|_| "this-host".into()),
            platform: System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into()),
            machine: std::env::consts::ARCH.into(),
            processor: processor.unwrap_or_default(),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            cpu_flags: cpu_flags(),
        }
    }

    /// ONNX Runtime's bfloat16 matmuls exist only for Linux on Arm.
    pub fn has_fast_math(&self) -> bool {
        self.has_flag("bf16") && !self.platform.starts_with("macOS")
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.cpu_flags.iter().any(|present| present == flag)
    }
}

fn cpu_flags() -> Vec<String> {
    macro_rules! present {
        ($detect:ident: $($flag:tt)+) => { [$(($flag, std::arch::$detect!($flag))),+] };
    }
    #[cfg(target_arch = "x86_64")]
    let flags = present!(is_x86_feature_detected: "avx" "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512vnni" "avx512bf16" "avx512fp16");
    #[cfg(target_arch = "aarch64")]
    let flags = present!(is_aarch64_feature_detected: "neon" "fp16" "dotprod" "i8mm" "bf16" "sve" "sve2");
    flags.into_iter().filter(|(_, present)| *present).map(|(flag, _)| flag.to_owned()).collect()
}
