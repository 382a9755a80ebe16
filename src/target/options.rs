//! What the caller asked of the local runtime, and starting a worker that provides it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::worker::Worker;
use crate::engine::protocol::{Setup, Started};
use crate::failure::{Failure, Outcome, Result};
use crate::library::{self, OrtLibrary};
use crate::settings::{Assignments, Baseline, Device, Engine, Precision, Settings};

/// Float32 leaves the probe's product about 1e-6 off, and TF32 or a 16-bit type about 1e-3.
pub const EXACT_ERROR: f64 = 2e-5;

#[derive(Clone, Default)]
pub struct LocalOptions {
    pub device: Device,
    pub precision: Precision,
    pub assignments: Assignments,
    pub threads: Option<usize>,
    pub ort_lib: Option<PathBuf>,
    pub backends: Option<PathBuf>,
    pub cpu_variant: Option<String>,
    /// Looking may start Python, so it is done once.
    pub found_library: Arc<OnceLock<OrtLibrary>>,
}

impl LocalOptions {
    pub fn ort_library(&self) -> &OrtLibrary {
        self.found_library.get_or_init(|| OrtLibrary::find(self.ort_lib.as_deref()))
    }

    pub fn settings(&self, baseline: Baseline) -> Result<Settings> {
        Settings::new(self.precision, baseline).with(&self.assignments)
    }

    /// Starts the runtime on the device asked for. Only `auto` may settle for another.
    pub fn start(&self, engine: Engine, baseline: Baseline, timeout: Duration) -> Result<(Worker, Setup, Started)> {
        let on = |device| self.start_on(device, engine, baseline, timeout);
        match &self.device {
            Device::Gpu => on(Device::accelerator(engine)),
            // Core ML compiles a graph for each shape, which takes minutes: it must be asked for.
            Device::Auto if Device::accelerator(engine) == Device::CoreMl => on(Device::Cpu),
            Device::Auto => on(Device::accelerator(engine)).or_else(|failure| match failure.outcome {
                Outcome::NotAsAsked => on(Device::Cpu),
                _ => Err(failure),
            }),
            device => on(device.clone()),
        }
    }

    fn start_on(
        &self,
        device: Device,
        engine: Engine,
        baseline: Baseline,
        timeout: Duration,
    ) -> Result<(Worker, Setup, Started)> {
        if device == Device::Metal && self.precision > Precision::Fast {
            return Err(Failure::not_as_asked(
                "Metal has no exact mode: it narrows every product to 16 bits",
                "use --precision fast, or --device cpu",
            ));
        }
        let cuda_folders = if device == Device::Cpu { Vec::new() } else { self.ort_library().cuda_folders() };
        let setup = Setup {
            engine,
            device,
            settings: self.settings(baseline)?,
            threads: self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)),
            library: match engine {
                Engine::Onnx => self.ort_library().path.clone(),
                Engine::Llama => library::backends_folder(self.backends.as_deref()),
            },
            cpu_variant: self.cpu_variant.clone(),
        };
        let (worker, started) = Worker::start(&setup, cuda_folders, timeout).map_err(|failure| {
            let clash = (engine == Engine::Onnx).then(|| self.ort_library().clashing_wheels()).flatten();
            Failure { next: clash.unwrap_or(failure.next), ..failure }
        })?;
        Ok((worker, setup, started))
    }
}
