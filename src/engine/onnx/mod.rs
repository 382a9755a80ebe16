//! The ONNX Runtime engine, which loads the host's own library.

mod arrays;
mod decode;
mod openvino;
mod plugin;
mod provider;
mod runner;
mod self_test;
mod session;
mod sizes;
mod stacks;
mod tensors;
mod tracing;

use std::path::Path;

pub use session::{Onnx, PROFILE_PREFIX};

use super::backend::{Backend, Progress, Runner};
use super::protocol::{MatmulError, ModelFile, Setup, Started};
use super::{cuda, system, vulkan};
use crate::run::{Hardware, Placement};
use crate::settings::{Device, OPENVINO, TENSORRT};
use crate::util::Failure;

const OLDEST_MINOR: u32 = ort::MINOR_VERSION;
const CPU_PROVIDERS: [&str; 4] =
    ["CPUExecutionProvider", "XnnpackExecutionProvider", "DnnlExecutionProvider", "ACLExecutionProvider"];

impl Onnx {
    pub fn start(setup: Setup) -> anyhow::Result<(Self, Started)> {
        let Some(provider) = setup.device.onnx_provider().map(str::to_owned) else {
            let next = "for an ONNX model, use --device cpu, cuda, webgpu, openvino or coreml";
            return Err(Failure::not_as_asked(format!("ONNX Runtime cannot run on {}", setup.device), next).into());
        };
        let (version, file) = identify(&setup.library)?;
        let environment = ort::init_from(&file)?.with_telemetry(false).build()?;
        let (backend, offers) = (format!("onnxruntime {version}"), provider::available()?);
        let mut started = Started { backend, library: Some(file.clone()), offers, ..Started::default() };
        let plugin = setup.plugin.as_ref().map(|plugin| plugin::load(&environment, plugin, &setup, &mut started));
        let onnx = Self { plugin: plugin.transpose()?, environment, setup, provider };
        if !started.offers.contains(&onnx.provider) {
            return Err(onnx.not_offered(&file, &started.offers).into());
        }
        describe_hardware(&onnx.setup, Path::new(&file), &mut started)?;
        // Registering loads the provider's libraries, so a missing one is reported before any model is read.
        onnx.builder(1).map_err(|error| onnx.unloadable(Path::new(&file), &error))?;
        // This comes last, because a failure to load reports more: the driver, and every missing library too.
        if let Some(gpu) = onnx.setup.nvidia_gpu() {
            cuda::describe(gpu, &mut started)?;
        }
        Ok((onnx, started))
    }

    fn not_offered(&self, file: &str, offers: &[String]) -> Failure {
        let next = match &self.setup.device {
            Device::Cuda(_) => "run `driftgate runtime install --cuda`, or pass the server's library with --ort-lib",
            Device::WebGpu => "install the onnxruntime-webgpu wheel, or pass its plugin with --provider-lib",
            device if device.is_provider(OPENVINO) => {
                "install the onnxruntime-openvino wheel, or pass its plugin with --provider-lib"
            }
            _ => "pass a build that has it with --ort-lib, or its plugin with --provider-lib",
        };
        let message = format!("this ONNX Runtime has no {}: {file} offers {}", self.provider, offers.join(", "));
        Failure::not_as_asked(message, next)
    }

    fn unloadable(&self, runtime: &Path, error: &anyhow::Error) -> Failure {
        let install = ", or run `driftgate runtime install --cuda` for a build that suits this host";
        let names: &[&str] = if self.provider == TENSORRT { &["tensorrt", "cuda"] } else { &["cuda"] };
        let backends: Vec<_> =
            names.iter().map(|name| runtime.with_file_name(format!("libonnxruntime_providers_{name}.so"))).collect();
        let explain = |gpu| cuda::explain_load_failure(gpu, "this ONNX Runtime", &backends, install);
        let next = "check each --provider-option, and the libraries that this provider needs";
        let generic = || Failure::not_as_asked(format!("{} did not load", self.provider), next);
        self.setup.nvidia_gpu().and_then(explain).unwrap_or_else(generic).with_detail(&format!("{error:#}"))
    }
}

/// Returns the library's version and its real path, which for a bare name only the loader knows.
fn identify(path: &Path) -> Result<(String, String), Failure> {
    let install = "run `driftgate runtime install`, or pass the library with --ort-lib";
    let open = || -> anyhow::Result<_> {
        let library = Box::leak(Box::new(system::open_library(path)?));
        // SAFETY: this is the entry point's signature in onnxruntime_c_api.h, and the library is never unloaded.
        unsafe {
            let entry = *library.get::<unsafe extern "C" fn() -> *const ort::sys::OrtApiBase>(b"OrtGetApiBase")?;
            Ok((system::text(((*entry()).GetVersionString)()), system::file_at(entry as *const _)))
        }
    };
    let (version, file) = open().map_err(|error| match path.is_absolute() {
        true => Failure::could_not_run(format!("{} does not load as ONNX Runtime: {error:#}", path.display()), install),
        false => Failure::could_not_run("no ONNX Runtime library was found on this host", install),
    })?;
    let file = file.unwrap_or_else(|| path.display().to_string());
    if version.split('.').nth(1).and_then(|minor| minor.parse().ok()).is_none_or(|minor: u32| minor < OLDEST_MINOR) {
        let message = format!("{file} is ONNX Runtime {version}, but driftgate needs 1.{OLDEST_MINOR} or later");
        return Err(Failure::could_not_run(message, install));
    }
    Ok((version, file))
}

impl Backend for Onnx {
    fn self_test(&self) -> anyhow::Result<(Vec<MatmulError>, Placement)> {
        self_test::run(self)
    }

    fn load(&self, model: ModelFile, _: Progress) -> anyhow::Result<Box<dyn Runner + '_>> {
        let ModelFile::Onnx(file) = model else { anyhow::bail!("ONNX Runtime was given a GGUF file") };
        Ok(Box::new(runner::OnnxRunner::load(self, *file)?))
    }
}

/// Identifies the hardware behind a provider, which profiles do not name. Call it before the provider loads, since it
/// may hide drivers. For other providers, `started` keeps what the plugin reported, or stays unobserved.
fn describe_hardware(setup: &Setup, runtime: &Path, started: &mut Started) -> Result<(), Failure> {
    match &setup.device {
        // On a Mac, WebGPU runs on Metal.
        Device::WebGpu if !cfg!(target_os = "macos") => {
            vulkan::describe_choice(&vulkan::survey_for_webgpu(started)?, started);
        }
        device if device.is_provider(OPENVINO) && setup.plugin.is_none() => {
            openvino::describe(&setup.all_provider_options()["device_type"], runtime, started)?;
        }
        device if CPU_PROVIDERS.iter().any(|provider| device.is_provider(provider)) => started.hardware = Hardware::Cpu,
        _ => {}
    }
    Ok(())
}
