//! Chooses the forward passes that `explain --layers` traces.

use std::ops::Range;

use super::local::Local;
use super::worker::{Worker, unexpected_response};
use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::engine::trace::{Focus, Trace, TracedPass};
use crate::run::{FirstFailure, PathName, Run};
use crate::settings::Engine;
use crate::task::{Read, Request, Unplanned};
use crate::util::{Failure, Result};

impl Local<'_> {
    /// The forward pass that contains the sequence with this hash, or else the request's first pass.
    pub fn pass_to_trace(&self, request: &Request, token_hash: Option<&String>) -> Result<TracedPass> {
        if let Some(arrays) = self.model.arrays() {
            return Self::arrays_to_trace(arrays, request);
        }
        let plan = match self.plan(request) {
            Ok(plan) => plan,
            Err(Unplanned::Refused(why)) => return Err(Failure::invalid(why.0, "choose another case with --case")),
            Err(Unplanned::Failed(failure)) => return Err(failure),
        };
        let mut batches = self.batching.batches(&[&plan]);
        let place = batches.iter().position(|batch| batch.iter().any(|it| Some(&it.token_hash()) == token_hash));
        let mut pass = batches.swap_remove(place.unwrap_or(0));
        // In llama.cpp, the others would only dilute its error.
        if self.model.weights.engine() == Engine::Llama {
            let place = pass.iter().position(|it| Some(&it.token_hash()) == token_hash);
            pass = vec![pass.swap_remove(place.unwrap_or(0))];
        }
        Ok(TracedPass { sequences: pass, ..TracedPass::default() })
    }

    /// `progress` receives the fraction of the pass that is done.
    pub fn trace(&self, pass: &TracedPass, nodes: Range<usize>, progress: &dyn Fn(f64)) -> Result<Trace> {
        match Worker::lock(&self.worker).ask(WorkerRequest::Trace { pass: pass.clone(), nodes }, progress)? {
            WorkerResponse::Traced(trace) => Ok(trace),
            _ => Err(unexpected_response()),
        }
    }

    /// The pass in which a case failed on a path, and the pass to compare it with at float32. A fault in an ONNX graph is
    /// there at float32 too, so that is the sequence alone and without a cache.
    pub fn path_to_trace(&mut self, run: &Run, name: PathName, failure: &FirstFailure) -> Result<[TracedPass; 2]> {
        let missing = || {
            Failure::could_not_run(
                format!("the {name} path does not run case '{}' here", failure.case),
                "run explain without --from",
            )
        };
        if let Some(arrays) = self.model.arrays() {
            let [together, alone] = Self::batch_to_trace(arrays, &run.results, &failure.case)?.ok_or_else(missing)?;
            let plain = if self.model.weights.engine() == Engine::Onnx { alone } else { together.clone() };
            return Ok([together, plain]);
        }
        let (mut sequences, sequence, extra_padding) =
            self.batch_holding(name, &run.results, &failure.case).ok_or_else(missing)?;
        let own = &mut sequences[sequence];
        let step = failure.answer.parse::<usize>().ok().filter(|_| own.first_step().is_some());
        own.ids.truncate(step.map_or(usize::MAX, |position| position + 1));
        let mut alone = own.clone();
        if let Read::Top { stepwise, .. } = &mut alone.read {
            *stepwise = false;
        }
        let tokens = step.unwrap_or(0)..alone.ids.len();
        let focus = |sequence, of| Some(Focus { sequence, of, tokens: tokens.clone() });
        let on_path =
            TracedPass { focus: focus(sequence, sequences.len()), sequences, extra_padding, ..TracedPass::default() };
        Ok(match self.model.weights.engine() {
            Engine::Llama | Engine::Torch => [on_path.clone(), on_path],
            Engine::Onnx => {
                [on_path, TracedPass { sequences: vec![alone], focus: focus(0, 1), ..TracedPass::default() }]
            }
        })
    }
}
