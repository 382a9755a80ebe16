//! The worker process, which handles requests from stdin until it closes.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail};

use super::backend::{Backend, Runner};
use super::frames::{Message, read_frame};
use super::protocol::{Setup, Started, WorkerRequest, WorkerResponse};
use super::{cuda, llama, onnx, system, vulkan};
use crate::settings::Engine;

/// The worker removes `scratch` itself, because the parent process may be killed before it can.
pub fn serve(scratch: PathBuf) -> Result<()> {
    let responses = Mutex::new(system::take_stdout()?);
    let send = |response: WorkerResponse| {
        let frames = response.into_frames().expect("a response serializes to JSON");
        let mut responses = responses.lock().expect("no writer panics");
        // If the parent process has exited, the thread below is about to end this one.
        let _ = frames.iter().try_for_each(|bytes| responses.write_all(bytes));
    };
    let (requests, inbox) = mpsc::channel();
    thread::spawn(move || {
        let next_frame = || read_frame(io::stdin());
        while let Ok(request) = next_frame().and_then(|json| WorkerRequest::from_frames(&json, next_frame)) {
            let _ = requests.send(request);
        }
        remove_scratch(&scratch);
        system::exit_now()
    });
    let mut requests = inbox.into_iter().map(|request| request.context("the worker received a malformed request"));
    if let Err(error) = handle(&mut requests, send) {
        send(WorkerResponse::Failed(error.into()));
    }
    requests.for_each(drop);
    Ok(())
}

/// Deletes only our own profiles, so that a wrong path cannot destroy anything.
fn remove_scratch(scratch: &Path) {
    let files = fs::read_dir(scratch).into_iter().flatten().flatten();
    for file in files.filter(|file| file.file_name().to_string_lossy().starts_with(onnx::PROFILE_PREFIX)) {
        let _ = fs::remove_file(file.path());
    }
    let _ = fs::remove_dir(scratch);
}

fn start(setup: Setup) -> Result<(Box<dyn Backend>, Started)> {
    Ok(match setup.engine {
        Engine::Onnx => onnx::Onnx::start(setup).map(|(onnx, started)| (Box::new(onnx) as _, started))?,
        Engine::Llama => llama::Llama::start(setup).map(|(llama, started)| (Box::new(llama) as _, started))?,
        Engine::Torch => bail!("PyTorch has a worker of its own"),
    })
}

fn handle(
    mut requests: impl Iterator<Item = Result<WorkerRequest>>,
    send: impl Fn(WorkerResponse) + Sync,
) -> Result<()> {
    let runtime: Box<dyn Backend> = match requests.next().transpose()? {
        Some(WorkerRequest::Start(setup)) => {
            let (runtime, started) = start(*setup)?;
            send(WorkerResponse::Started(started));
            runtime
        }
        Some(WorkerRequest::SurveyCuda) => {
            send(WorkerResponse::SurveyedCuda(cuda::survey()));
            return Ok(());
        }
        Some(WorkerRequest::SurveyVulkan) => {
            send(WorkerResponse::SurveyedVulkan(vulkan::survey()?));
            return Ok(());
        }
        _ => bail!("the worker was not started"),
    };
    let progress = |done, total| send(WorkerResponse::Progress { done, total });
    let mut runner: Option<Box<dyn Runner>> = None;
    for request in requests {
        send(match (request?, &mut runner) {
            (WorkerRequest::SelfTest, _) => {
                runtime.self_test().map(|(matmuls, placement)| WorkerResponse::SelfTested(matmuls, placement))?
            }
            (WorkerRequest::Load(model), runner) => {
                *runner = Some(runtime.load(model, &progress)?);
                WorkerResponse::Loaded
            }
            (WorkerRequest::LoadVocabulary(weights), runner) => {
                *runner = Some(runtime.load_vocabulary(&weights)?);
                WorkerResponse::Loaded
            }
            (WorkerRequest::Tokenize { text, max_length }, Some(runner)) => {
                WorkerResponse::Tokenized(runner.tokenize(&text, max_length)?)
            }
            (WorkerRequest::Detokenize(ids), Some(runner)) => WorkerResponse::Detokenized(runner.detokenize(&ids)?),
            (WorkerRequest::Forward { batches, extra_padding }, Some(runner)) => {
                match runner.forward(&batches, extra_padding, &progress)? {
                    Some(logits) => WorkerResponse::Forwarded(logits, runner.evidence()),
                    None => WorkerResponse::PrefixesDiffer,
                }
            }
            (WorkerRequest::RunPath { batches, extra_padding }, Some(runner)) => {
                let (logits, evidence) = runner.run_path(&batches, extra_padding, &progress)?;
                WorkerResponse::Forwarded(logits, evidence)
            }
            (WorkerRequest::RunArrays { passes, is_path }, Some(runner)) => {
                let (outputs, compute_ms, evidence) = runner.run_arrays(&passes, is_path, &progress)?;
                WorkerResponse::RanArrays { outputs, compute_ms, evidence }
            }
            // A reference must not depend on the KV cache, not even on its working at all.
            (WorkerRequest::Draft { ids, count }, Some(runner)) => {
                WorkerResponse::Tokenized(runner.draft(ids, count, &progress).unwrap_or_default())
            }
            (WorkerRequest::SetContext(tokens), Some(runner)) => {
                runner.set_context(tokens);
                WorkerResponse::Loaded
            }
            (WorkerRequest::Trace { pass, nodes }, Some(runner)) => {
                WorkerResponse::Traced(runner.trace(&pass, nodes, &progress)?)
            }
            (WorkerRequest::PeakMemory, _) => WorkerResponse::PeakMemory(system::peak_memory()),
            _ => bail!("the worker received a request out of order"),
        });
    }
    Ok(())
}
