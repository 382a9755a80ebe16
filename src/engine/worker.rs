//! The worker process: takes orders on standard input until it closes.

use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail};

use super::backend::{Backend, Reader};
use super::protocol::{Setup, Started, WorkerRequest, WorkerResponse};
use super::{cuda, llama, onnx, system, vulkan};
use crate::settings::Engine;

/// `scratch` is ours to remove, since the gate may be killed before it can.
pub fn serve(scratch: PathBuf) -> Result<()> {
    let reports = Mutex::new(system::take_stdout()?);
    let send = |report: WorkerResponse| {
        let line = serde_json::to_string(&report).expect("a report is JSON") + "\n";
        // If the gate is gone, the thread below is about to end the process.
        let _ = reports.lock().expect("no writer panics").write_all(line.as_bytes());
    };
    let (orders, inbox) = mpsc::channel();
    thread::spawn(move || {
        for line in io::stdin().lock().lines().map_while(io::Result::ok) {
            let _ = orders.send(line);
        }
        remove_scratch(&scratch);
        system::exit_now()
    });
    let mut orders =
        inbox.into_iter().map(|line| serde_json::from_str(&line).context("the worker got a garbled order"));
    if let Err(error) = obey(&mut orders, send) {
        send(WorkerResponse::Failed(error.into()));
    }
    orders.for_each(drop);
    Ok(())
}

/// Only our own profiles, so that a mistaken path loses nothing.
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
    })
}

fn obey(mut orders: impl Iterator<Item = Result<WorkerRequest>>, send: impl Fn(WorkerResponse) + Sync) -> Result<()> {
    let runtime: Box<dyn Backend> = match orders.next().transpose()? {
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
    let mut reader: Option<Box<dyn Reader>> = None;
    for order in orders {
        send(match (order?, &mut reader) {
            (WorkerRequest::SelfTest, _) => {
                runtime.probe().map(|(products, placement)| WorkerResponse::SelfTested(products, placement))?
            }
            (WorkerRequest::Load(model), reader) => {
                *reader = Some(runtime.load(model, &progress)?);
                WorkerResponse::Loaded
            }
            (WorkerRequest::LoadVocabulary(weights), reader) => {
                *reader = Some(runtime.load_vocabulary(&weights)?);
                WorkerResponse::Loaded
            }
            (WorkerRequest::Tokenize { text, max_length }, Some(reader)) => {
                WorkerResponse::Tokenized(reader.encode(&text, max_length)?)
            }
            (WorkerRequest::Detokenize(ids), Some(reader)) => WorkerResponse::Detokenized(reader.spell(&ids)?),
            (WorkerRequest::Forward { batches, extra_padding }, Some(reader)) => {
                match reader.read(&batches, extra_padding, &progress)? {
                    Some(logits) => WorkerResponse::Forwarded(logits, reader.evidence()),
                    None => WorkerResponse::PrefixesDiffer,
                }
            }
            (WorkerRequest::Trace { pass, nodes }, Some(reader)) => {
                WorkerResponse::Traced(reader.trace(&pass, nodes, &progress)?)
            }
            (WorkerRequest::PeakMemory, _) => WorkerResponse::PeakMemory(system::peak_memory()),
            _ => bail!("the worker got an order out of turn"),
        });
    }
    Ok(())
}
