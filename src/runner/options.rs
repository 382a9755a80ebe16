//! The options for the local runtime, and how to start a worker with them.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::worker::{Worker, request, survey_cuda};
use crate::engine::library::OrtLibrary;
use crate::engine::protocol::{Setup, Started, WorkerRequest, WorkerResponse};
use crate::engine::{library, torch};
use crate::model::{Model, Weights};
use crate::run::{Hardware, PathName};
use crate::settings::{Assignments, Device, Engine, ModelDefaults, Precision, Settings, is_temperature};
use crate::util::{Failure, Outcome, ProblemKind, Result};

type StartedWorker = (Worker, Setup, Started);

#[derive(Clone, Default)]
pub struct LocalOptions {
    pub device: Device,
    pub precision: Precision,
    pub assignments: Assignments,
    pub threads: Option<usize>,
    pub paths: PathChoice,
    pub ort_lib: Option<PathBuf>,
    pub backends: Option<PathBuf>,
    pub cpu_variant: Option<String>,
    pub provider_options: Assignments,
    pub provider_lib: Option<PathBuf>,
    pub allow_software_device: bool,
    pub python: Option<PathBuf>,
    pub trusts_code: bool,
    /// Cached, because the search may have to start Python.
    pub found_library: Arc<OnceLock<OrtLibrary>>,
}

impl LocalOptions {
    pub fn ort_library(&self) -> &OrtLibrary {
        self.found_library.get_or_init(|| OrtLibrary::find(self.ort_lib.as_deref()))
    }

    /// Keeps the same libraries, but drops the settings under test.
    pub fn float32_on_cpu(&self) -> Self {
        let Self { threads, ort_lib, backends, python, trusts_code, found_library, .. } = self.clone();
        Self {
            precision: Precision::Float32,
            threads,
            ort_lib,
            backends,
            python,
            trusts_code,
            found_library,
            ..Self::default()
        }
    }

    pub fn settings(&self, defaults: ModelDefaults, device: &Device) -> Result<Settings> {
        Settings::new(self.precision, defaults, device).with(&self.assignments)
    }

    /// The folders of the CUDA libraries that pip installed. The run adds them to the loader's path.
    pub fn cuda_folders(&self, setup: &Setup) -> Vec<PathBuf> {
        setup
            .nvidia_gpu()
            .filter(|_| setup.engine != Engine::Torch)
            .map(|_| self.ort_library().cuda_folders())
            .unwrap_or_default()
    }

    /// Starts the runtime on the requested device. Only `auto` may fall back to another one.
    pub fn start(&self, engine: Engine, defaults: ModelDefaults, timeout: Duration) -> Result<StartedWorker> {
        let on = |device| self.start_on(device, engine, defaults, timeout);
        match &self.device {
            Device::Gpu => match self.accelerator(engine, timeout)? {
                Device::Cuda(index) => on(Device::Cuda(index)).map_err(|failure| with_other_vendors(failure, engine)),
                device => on(device),
            },
            // Core ML compiles the graph once per shape, which takes minutes, so `auto` never picks it.
            Device::Auto if cfg!(target_os = "macos") && engine == Engine::Onnx => on(Device::Cpu),
            Device::Auto => self.accelerator(engine, timeout).and_then(on).or_else(|failure| match failure.outcome {
                Outcome::NotAsAsked => on(Device::Cpu),
                _ => Err(failure),
            }),
            device => on(device.clone()),
        }
    }

    /// Resolves `gpu` on this host. Given an NVIDIA driver and a CUDA backend, it means CUDA even if CUDA is broken: a
    /// server would then fall back to the CPU, and passing on Vulkan would hide that.
    fn accelerator(&self, engine: Engine, timeout: Duration) -> Result<Device> {
        let portable = match (cfg!(target_os = "macos"), engine) {
            (true, Engine::Onnx) => return Ok(Device::CoreMl),
            (true, Engine::Llama | Engine::Torch) => return Ok(Device::Metal),
            (false, Engine::Torch) => return Ok(Device::Cuda(0)),
            (false, Engine::Onnx) => Device::WebGpu,
            (false, Engine::Llama) => Device::Vulkan(0),
        };
        let start =
            |device| self.start_on(device, engine, ModelDefaults::default(), timeout).map(|(.., started)| started);
        let offers = start(Device::Cpu)?.offers;
        let has = |device: &Device| offers.iter().any(|offered| device.backend_in(engine) == Some(offered));
        if !has(&portable) || (has(&Device::Cuda(0)) && survey_cuda(timeout)?.version.is_some()) {
            return Ok(Device::Cuda(0));
        }
        if !portable.is_vulkan() {
            return Ok(portable);
        }
        // Prefer a discrete GPU to an integrated one.
        Ok(Device::Vulkan(start(portable)?.discrete.iter().position(|&discrete| discrete).unwrap_or(0)))
    }

    fn start_on(
        &self,
        device: Device,
        engine: Engine,
        defaults: ModelDefaults,
        timeout: Duration,
    ) -> Result<StartedWorker> {
        if device == Device::Metal && engine != Engine::Torch && self.precision > Precision::Fast {
            let message = "Metal has no exact mode: it computes every matmul in 16 bits";
            return Err(Failure::not_as_asked(message, "use --precision fast, or --device cpu"));
        }
        // `explain` also tries the CPU, which must not get another provider's options.
        let has_provider = engine == Engine::Onnx && device != Device::Cpu;
        let setup = Setup {
            engine,
            settings: self.settings(defaults, &device)?,
            device,
            threads: self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)),
            library: match engine {
                Engine::Onnx => self.ort_library().path.clone(),
                Engine::Llama => library::backends_folder(self.backends.as_deref()),
                Engine::Torch => torch::python(self.python.as_deref()),
            },
            cpu_variant: self.cpu_variant.clone(),
            provider_options: if has_provider { self.provider_options.clone() } else { Assignments::new() },
            plugin: self.provider_lib.as_ref().filter(|_| has_provider).and_then(|file| std::path::absolute(file).ok()),
            allow_software: self.allow_software_device,
            trusts_code: self.trusts_code,
        };
        let (worker, started) =
            Worker::for_run(&setup, self.cuda_folders(&setup), timeout)?.start(&setup).map_err(|failure| {
                let clash = (engine == Engine::Onnx).then(|| self.ort_library().clashing_wheels()).flatten();
                Failure { next: clash.unwrap_or(failure.next), ..failure }
            })?;
        if started.hardware == Hardware::Software && !self.allow_software_device {
            let name = started.device_name.unwrap_or_default();
            let message = format!("{} is a software device that runs on the CPU, not a GPU: {name}", setup.device);
            let next = "install the GPU's Vulkan driver, and in a container mount /dev/dri; \
                        to accept a software device, use --allow-software-device";
            return Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::WrongDevice));
        }
        Ok((worker, setup, started))
    }

    pub fn temperatures(&self) -> impl Iterator<Item = (&String, &String)> {
        self.assignments.iter().filter(|(key, _)| is_temperature(key))
    }

    /// Starts a worker that loads only the model's vocabulary, without the weights.
    pub fn load_vocabulary(&self, model: &Model, timeout: Duration) -> Result<Worker> {
        let (mut worker, ..) = self.start_on(Device::Cpu, model.weights.engine(), model.weights.defaults(), timeout)?;
        let path = if let Weights::Torch(checkpoint) = &model.weights {
            &checkpoint.loader.folder
        } else {
            &model.weights_path
        };
        request!(worker, WorkerRequest::LoadVocabulary(path.clone()), WorkerResponse::Loaded => ()).map(|()| worker)
    }
}

/// `gpu` also resolves to CUDA when the runtime has no other GPU backend, so the host's GPU may not be NVIDIA's.
fn with_other_vendors(failure: Failure, engine: Engine) -> Failure {
    let device = match engine {
        Engine::Onnx => "webgpu",
        Engine::Llama => "vulkan",
        Engine::Torch => return failure,
    };
    Failure { next: format!("{}. For an AMD or Intel GPU, try --device {device}", failure.next), ..failure }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Depth {
    /// For a reference, whose answers come from the single path alone.
    None,
    #[default]
    Sample,
    /// Enough answers on each path to average, for a baseline.
    Wide,
    /// Every case, for `--invariance`.
    Thorough,
}

#[derive(Clone, Default)]
pub struct PathChoice {
    pub depth: Depth,
    pub skipped: Vec<PathName>,
}

impl PathChoice {
    pub fn obstacle_to(&self, name: PathName) -> Option<&'static str> {
        match self.depth {
            Depth::None => Some("a recording runs each request alone"),
            _ => self.skipped.contains(&name).then_some("--skip-path"),
        }
    }
}
