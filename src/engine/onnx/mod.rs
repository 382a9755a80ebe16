//! ONNX Runtime, loaded from the host's own library.

mod probe;
mod provider;
mod reader;
mod session;

use std::path::Path;

use ort::environment::Environment;

pub use session::PROFILE_PREFIX;

use super::protocol::{ModelFile, Product, Setup, Started};
use super::{Progress, Reader, Runtime, cuda, system};
use crate::failure::Failure;
use crate::placement::Placement;
use crate::settings::Device;

const OLDEST_MINOR: u32 = ort::MINOR_VERSION;

pub struct Onnx {
    environment: Environment,
    setup: Setup,
    provider: String,
}

impl Onnx {
    pub fn start(setup: Setup) -> anyhow::Result<(Self, Started)> {
        let provider = setup.device.onnx_provider().map(str::to_owned).ok_or_else(|| {
            Failure::not_as_asked(
                format!("ONNX Runtime cannot run on {}", setup.device),
                "on a Mac, use --device coreml or --device gpu",
            )
        })?;
        let (version, file) = identify(&setup.library)?;
        let environment = ort::init_from(&file)?.with_telemetry(false).build()?;
        let offers = provider::available()?;
        if !offers.contains(&provider) {
            let next = if setup.device.is_cuda() {
                "run `driftgate runtime install --cuda`, or name the server's library with --ort-lib"
            } else {
                "name a build that has it with --ort-lib"
            };
            let message = format!("this ONNX Runtime has no {provider}: {file} offers {}", offers.join(", "));
            return Err(Failure::not_as_asked(message, next).into());
        }
        let onnx = Self { environment, setup, provider };
        // Registering loads the provider's libraries, so a missing one shows before any model is read.
        onnx.builder(1).map_err(|error| onnx.unloadable(Path::new(&file), &error))?;
        let backend = format!("onnxruntime {version}");
        Ok((onnx, Started { backend, library: Some(file), offers, ..Started::default() }))
    }

    fn unloadable(&self, runtime: &Path, error: &anyhow::Error) -> Failure {
        let install = ", or run `driftgate runtime install --cuda` for a build that suits this host";
        let backends = [runtime.with_file_name("libonnxruntime_providers_cuda.so")];
        let explained = match self.setup.device {
            Device::Cuda(card) => cuda::explain_load_failure(card, "this ONNX Runtime", &backends, install),
            _ => None,
        };
        let other = || {
            Failure::not_as_asked(
                format!("{} did not load", self.provider),
                "check the libraries that this provider needs",
            )
        };
        explained.unwrap_or_else(other).with_detail(&format!("{error:#}"))
    }
}

/// The library's version and its real file, which for a bare name only the loader knows.
fn identify(path: &Path) -> Result<(String, String), Failure> {
    let install = "run `driftgate runtime install`, or name the library with --ort-lib";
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
        return Err(Failure::could_not_run(
            format!("{file} is ONNX Runtime {version}, and driftgate needs 1.{OLDEST_MINOR} or later"),
            install,
        ));
    }
    Ok((version, file))
}

impl Runtime for Onnx {
    fn probe(&self) -> anyhow::Result<(Vec<Product>, Option<Placement>)> {
        probe::run(self)
    }

    fn load(&self, model: ModelFile, _: Progress) -> anyhow::Result<Box<dyn Reader + '_>> {
        let ModelFile::Onnx(file) = model else { anyhow::bail!("ONNX Runtime was given a GGUF file") };
        Ok(Box::new(reader::Encoder::load(self, *file)?))
    }
}
