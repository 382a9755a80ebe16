//! The parent process's side of the worker protocol.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{env, io};

use super::child::{Child, Framing};
use crate::engine::frames::Message;
use crate::engine::protocol::{Cuda, MatmulError, Setup, Started, VulkanDevice, WorkerRequest, WorkerResponse};
use crate::engine::{explain_cuda_crash, torch};
use crate::model::Model;
use crate::run::Placement;
use crate::settings::Engine;
use crate::task::{Encoded, Text, Vocabulary};
use crate::util::{Failure, Result};

pub const SUBCOMMAND: &str = "worker";
/// Load time is mostly page faults, which huge pages reduce. Memory freed after loading should go back to the OS.
const ALLOCATOR: &str = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=1000000";

pub struct Worker {
    child: Child,
    uses_cuda_graphs: bool,
}

/// Sends a request to the worker, and destructures the expected response.
macro_rules! request {
    ($worker:expr, $request:expr, $response:pat => $value:expr) => {
        $worker.ask($request, &|_| ()).and_then(|response| match response {
            $response => Ok($value),
            _ => Err($crate::runner::worker::unexpected_response()),
        })
    };
}
pub(crate) use request;

pub fn unexpected_response() -> Failure {
    let next = "check that the driftgate binary was not replaced while it ran";
    Failure::could_not_run("the worker sent an unexpected response", next)
}

fn own_command(scratch: &Path) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(SUBCOMMAND).arg(scratch);
    Ok(command)
}

impl Worker {
    /// With `python`, this is the PyTorch worker.
    fn spawn(python: Option<&Path>, variables: Vec<(&str, Option<OsString>)>, timeout: Duration) -> Result<Self> {
        let spawn = || -> io::Result<Child> {
            let scratch = tempfile::Builder::new().prefix("driftgate-").tempdir()?;
            let mut command = match python {
                Some(python) => torch::command(python, scratch.path())?,
                None => own_command(scratch.path())?,
            };
            command.env("TMPDIR", scratch.path());
            // Official builds of ONNX Runtime phone home by default, and llama.cpp starts a debugger when it aborts.
            command.env("ORT_DISABLE_TELEMETRY", "1").env("GGML_NO_BACKTRACE", "1");
            if env::var_os("GLIBC_TUNABLES").is_none() {
                command.env("GLIBC_TUNABLES", ALLOCATOR);
            }
            for (name, value) in variables {
                match value {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            let name = if python.is_some() { "Python" } else { "the worker" };
            let child = Child::spawn(name, command, Some(scratch.path().to_owned()), timeout, Framing::Frames)?;
            let _ = scratch.keep();
            Ok(child)
        };
        let (what, next) = match python {
            Some(python) => {
                (python.display().to_string(), "name a Python that has torch and transformers with --python")
            }
            None => (
                "the worker".into(),
                "check that TMPDIR is writable, and that the driftgate binary was not just replaced",
            ),
        };
        let child = spawn().map_err(|error| Failure::could_not_run(format!("cannot start {what}: {error}"), next))?;
        Ok(Self { child, uses_cuda_graphs: false })
    }

    /// Spawns a worker with the environment variables of a run's settings. `library_folders` go first on the loader's
    /// path, because the Python wheel also loads them first.
    pub fn for_run(setup: &Setup, library_folders: Vec<PathBuf>, timeout: Duration) -> Result<Self> {
        let variables = setup.settings.environment(setup.engine, &setup.device).into_iter();
        let mut variables: Vec<_> = variables.map(|(name, it)| (name, it.map(OsString::from))).collect();
        let python = Some(setup.library.as_path()).filter(|_| setup.engine == Engine::Torch);
        // Only a model's own code has a reason to download anything: more of its code.
        variables.extend(python.filter(|_| !setup.trusts_code).map(|_| ("HF_HUB_OFFLINE", Some("1".into()))));
        if !library_folders.is_empty() {
            let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
            let path = env::join_paths(library_folders.into_iter().chain(inherited.iter().flat_map(env::split_paths)));
            variables.push(("LD_LIBRARY_PATH", path.ok().or(inherited)));
        }
        Ok(Self { uses_cuda_graphs: setup.settings.uses_cuda_graphs(), ..Self::spawn(python, variables, timeout)? })
    }

    pub fn start(mut self, setup: &Setup) -> Result<(Self, Started)> {
        let started =
            request!(self, WorkerRequest::Start(Box::new(setup.clone())), WorkerResponse::Started(started) => started)?;
        Ok((self, started))
    }

    /// The error of each small matmul, the float32 one first, and where they ran.
    pub fn self_test(&mut self) -> Result<(Vec<MatmulError>, Placement)> {
        request!(self, WorkerRequest::SelfTest, WorkerResponse::SelfTested(matmuls, placement) => (matmuls, placement))
    }

    pub fn lock(shared: &Mutex<Self>) -> MutexGuard<'_, Self> {
        shared.lock().expect("no thread panics while it holds the worker's lock")
    }

    /// `progress` receives the fraction of the request that is done.
    pub fn ask(&mut self, request: WorkerRequest, progress: &dyn Fn(f64)) -> Result<WorkerResponse> {
        let unsendable = |error| {
            Failure::invalid(
                format!("cannot pass a path to the worker: {error}"),
                "rename the file so that its path is valid UTF-8",
            )
        };
        request.into_frames().map_err(unsendable)?.into_iter().for_each(|bytes| self.child.send(bytes));
        loop {
            let json = self.child.receive().map_err(|failure| explain_cuda_crash(failure, self.uses_cuda_graphs))?;
            match WorkerResponse::from_frames(&json, || self.child.receive())?.ok_or_else(unexpected_response)? {
                WorkerResponse::Progress { done, total } => progress((done as f64 / total.max(1) as f64).min(1.0)),
                WorkerResponse::Failed(failure) if failure.detail.is_none() => {
                    // Wait for the worker's stderr, which may arrive after its response.
                    self.child.finish();
                    return Err(failure.with_detail(&self.child.stderr_tail()));
                }
                WorkerResponse::Failed(failure) => return Err(failure),
                response => return Ok(response),
            }
        }
    }
}

/// Queries the NVIDIA driver. This runs in a worker, because a driver can hang.
pub fn survey_cuda(timeout: Duration) -> Result<Cuda> {
    request!(Worker::spawn(None, Vec::new(), timeout)?, WorkerRequest::SurveyCuda, WorkerResponse::SurveyedCuda(cuda) => cuda)
}

/// Lists the Vulkan loader's devices. On success there is at least one.
pub fn survey_vulkan(timeout: Duration) -> Result<Vec<VulkanDevice>> {
    let mut worker = Worker::spawn(None, Vec::new(), timeout)?;
    request!(worker, WorkerRequest::SurveyVulkan, WorkerResponse::SurveyedVulkan(devices) => devices)
}

/// The tokenizer embedded in a GGUF, or the one that transformers builds for a checkpoint.
struct WorkerVocabulary<'a> {
    worker: &'a Mutex<Worker>,
    max_length: usize,
}

impl Vocabulary for WorkerVocabulary<'_> {
    fn encode(&self, text: Text) -> Result<Encoded> {
        let tokenize = WorkerRequest::Tokenize { text, max_length: self.max_length };
        match Worker::lock(self.worker).ask(tokenize, &|_| ())? {
            WorkerResponse::Tokenized(ids) => Ok(Encoded { ids, type_ids: Vec::new() }),
            WorkerResponse::Encoded(encoded) => Ok(encoded),
            _ => Err(unexpected_response()),
        }
    }

    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>> {
        let detokenize = WorkerRequest::Detokenize(ids.to_vec());
        request!(Worker::lock(self.worker), detokenize, WorkerResponse::Detokenized(pieces) => pieces)
    }
}

/// Calls `work` with the model's tokenizer.json, or else with the vocabulary that `worker` has loaded.
pub fn with_vocabulary<T>(model: &Model, worker: Option<&Mutex<Worker>>, work: impl FnOnce(&dyn Vocabulary) -> T) -> T {
    // A checkpoint is served with transformers' tokenizer, whose versions differ.
    match (model.tokenizer(), worker) {
        (Some(tokenizer), _) if worker.is_none() || model.weights.engine() != Engine::Torch => work(tokenizer),
        _ => work(&WorkerVocabulary {
            worker: worker.expect("it has no tokenizer.json"),
            max_length: model.max_length(),
        }),
    }
}
