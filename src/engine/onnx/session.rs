//! Creates sessions with the run's settings, and with profiling on to show where their nodes ran.

use std::ffi::CString;
use std::path::Path;
use std::ptr::NonNull;
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use ort::environment::Environment;
use ort::logging::LogLevel;
use ort::session::Session;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::value::DynValue;
use ort::{AsPointer, ErrorCode};

use super::plugin::PluginDevice;
use super::provider;
use super::provider::{built, checked};
use crate::engine::protocol::{OnnxFile, Setup};
use crate::model::weights::{with_dequantized_weights, with_float_activations, with_unquantized_activations};
use crate::run::{NodeRoles, ProfileEvent, Sighting};
use crate::settings::{Assignments, Device, Optimization, TENSORRT};
use crate::util::Failure;

pub const PROFILE_PREFIX: &str = "onnx-profile";
/// ONNX Runtime drops every event past this many.
pub const PROFILE_CAPACITY: usize = 1_000_000;
const EXTERNAL_DATA_FOLDER: &str = "session.model_external_initializers_file_folder_path";

pub struct Onnx {
    pub(super) environment: Environment,
    pub(super) setup: Setup,
    pub(super) provider: String,
    pub(super) plugin: Option<PluginDevice>,
}

impl Onnx {
    /// For the CPU, with none of the run's settings.
    pub fn plain_builder(&self, optimization: Optimization, threads: usize) -> Result<SessionBuilder> {
        let level = match optimization {
            Optimization::Disable => GraphOptimizationLevel::Disable,
            Optimization::Basic => GraphOptimizationLevel::Level1,
            Optimization::Extended => GraphOptimizationLevel::Level2,
            Optimization::All => GraphOptimizationLevel::All,
        };
        let builder = built(Session::builder(&self.environment)?.with_optimization_level(level))?;
        let builder = built(builder.with_intra_threads(threads))?;
        let builder = built(builder.with_log_level(LogLevel::Error))?;
        // A memory pattern is cached for each shape, and sequences come in hundreds of lengths.
        let builder = built(builder.with_memory_pattern(false))?;
        Ok(built(builder.with_profiling(std::env::temp_dir().join(PROFILE_PREFIX)))?)
    }

    pub fn builder(&self, threads: usize) -> Result<SessionBuilder> {
        let settings = &self.setup.settings;
        let mut builder = self.plain_builder(settings.optimization, threads)?;
        for (key, value) in settings.session_options() {
            builder = built(builder.with_config_entry(key, value))?;
        }
        let options = self.setup.all_provider_options();
        match &self.plugin {
            Some(plugin) => builder = plugin.register(builder, &self.environment, options)?,
            None => provider::register(&mut builder, &self.provider, &options)?,
        }
        if let Some(gpu) = self.setup.nvidia_gpu().filter(|_| self.provider == TENSORRT) {
            // As on a server, nodes that TensorRT does not support fall back to CUDA on the same GPU.
            let options = settings.provider_options(&Device::Cuda(gpu), &Assignments::new());
            provider::register(&mut builder, "CUDAExecutionProvider", &options)?;
        }
        Ok(builder)
    }

    /// `changed` is a graph to load in place of the file's own.
    pub fn open(&self, file: &OnnxFile, mut builder: SessionBuilder, changed: Option<Vec<u8>>) -> Result<Session> {
        let path = &file.path;
        for location in &file.external {
            // Some versions reject a symlink that leaves the graph's folder, as every link in a hub cache does.
            let data = path.with_file_name("").join(location);
            if data.is_symlink() {
                builder = built(builder.with_external_initializer_file_in_memory(location, fs::read(data)?.into()))?;
            }
        }
        let changed = match file.raise_accuracy {
            true => Some(with_float_activations(changed.map_or_else(|| fs::read(path), Ok)?)),
            false => changed,
        };
        let changed = match &file.dequantize {
            Some(tensors) => Some(with_dequantized_weights(&changed.map_or_else(|| fs::read(path), Ok)?, tensors)?),
            None => changed,
        };
        let changed = match file.bypass_quantization {
            true => Some(with_unquantized_activations(&changed.map_or_else(|| fs::read(path), Ok)?)?),
            false => changed,
        };
        let committed = match changed {
            Some(graph) => {
                let folder = std::path::absolute(path)?.with_file_name("");
                built(builder.with_config_entry(EXTERNAL_DATA_FOLDER, folder.to_string_lossy()))?
                    .commit_from_memory(&graph)
            }
            None => builder.commit_from_file(path),
        };
        Ok(committed.map_err(|error| self.unloadable_graph(path, &error))?)
    }

    fn unloadable_graph(&self, path: &Path, error: &ort::Error) -> Failure {
        let message = format!("ONNX Runtime cannot load {}", path.display());
        let optimizer = match self.setup.settings.optimization {
            Optimization::Disable => "",
            _ => "`driftgate explain` shows whether the graph optimizer is at fault. Otherwise, ",
        };
        let upgrade = "if the graph is newer than this ONNX Runtime, run `driftgate runtime install`";
        let failure = match error.code() {
            ErrorCode::InvalidProtobuf => Failure::invalid(message, "export the graph again"),
            ErrorCode::InvalidGraph => Failure::invalid(message, format!("{optimizer}export the graph again")),
            _ => Failure::could_not_run(message, format!("{optimizer}{upgrade}")),
        };
        failure.with_detail(error.message())
    }
}

/// The C API lets threads share a session, which `ort`'s own `run` forbids.
pub fn run(session: &Session, inputs: &[(&str, DynValue)], outputs: &[&str]) -> Result<Vec<DynValue>> {
    let names = inputs.iter().map(|(name, _)| name).chain(outputs).map(|name| CString::new(*name));
    let names = names.collect::<Result<Vec<_>, _>>()?;
    let names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let values: Vec<_> = inputs.iter().map(|(_, value)| value.ptr()).collect();
    let mut results = vec![ptr::null_mut(); outputs.len()];
    // SAFETY: Run is thread-safe, the lengths match the arrays, and we take ownership of the results.
    unsafe {
        let (allocator, session) = (session.allocator(), session.ptr().cast_mut());
        checked((ort::api().Run)(
            session,
            ptr::null(),
            names.as_ptr(),
            values.as_ptr(),
            inputs.len(),
            names[inputs.len()..].as_ptr(),
            outputs.len(),
            results.as_mut_ptr(),
        ))
        .map_err(explain_run_error)?;
        let owned = |result| {
            Ok(DynValue::from_ptr(NonNull::new(result).context("the graph returned no output")?, Some(allocator)))
        };
        results.into_iter().map(owned).collect()
    }
}

/// The CUDA provider loads without its kernels or cuDNN, and fails only when a node needs them.
fn explain_run_error(error: ort::Error) -> anyhow::Error {
    let failure = if error.message().contains("no kernel image") {
        let next =
            "run `driftgate runtime install --cuda` for a wheel that supports the GPU, and serve with that version";
        Failure::not_as_asked("this ONNX Runtime has no CUDA kernels for this GPU", next)
    } else if error.message().contains("cuDNN is unavailable") {
        let next = "add the folder with libcudnn.so.9 to LD_LIBRARY_PATH, or run `driftgate runtime install --cuda`; \
                    remove any --provider-option enable_cudnn=0";
        Failure::not_as_asked("this graph needs cuDNN, which is missing or turned off", next)
    } else {
        return error.into();
    };
    failure.with_detail(error.message()).into()
}

pub fn end_profile(session: &mut Session) -> Result<Vec<ProfileEvent>> {
    let path = session.end_profiling()?;
    let profile = fs::read(&path).with_context(|| format!("cannot read ONNX Runtime's profile, {path}"))?;
    let _ = fs::remove_file(&path);
    serde_json::from_slice(&profile)
        .with_context(|| format!("ONNX Runtime's profile, {path}, is damaged; is that disk full?"))
}

/// Ends profiling, and returns every node that has run.
pub fn sightings(session: &mut Session, roles: &NodeRoles) -> Result<Vec<Sighting>> {
    let events = end_profile(session)?;
    ensure!(events.len() < PROFILE_CAPACITY, "ONNX Runtime's profile overflowed, so some nodes were not observed");
    Ok(events.iter().filter_map(|event| event.sighting(roles)).collect())
}
