//! A loaded model whose passes can be traced node by node.

use std::ops::Range;
use std::time::Duration;

use super::local::Local;
use super::options::LocalOptions;
use super::worker::{Worker, request};
use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::engine::trace::Trace;
use crate::model::Model;
use crate::settings::Engine;
use crate::task::{Request, Sequence, Unplanned};
use crate::util::{Failure, Result};

pub struct Traceable<'a>(Local<'a>);

impl<'a> Traceable<'a> {
    pub fn start(options: &LocalOptions, model: &'a Model, timeout: Duration) -> Result<Self> {
        Local::load(options, model, timeout).map(Self)
    }

    /// The pass that holds the row with this hash, or else the request's first.
    pub fn pass(&self, request: &Request, token_hash: Option<&String>) -> Result<Vec<Sequence>> {
        let Self(local) = self;
        let plan = match local.plan(request) {
            Ok(plan) => plan,
            Err(Unplanned::Refused(why)) => return Err(Failure::invalid(why.0, "name another case with --case")),
            Err(Unplanned::Failed(failure)) => return Err(failure),
        };
        let mut batches = local.batching.batches(&[&plan]);
        let place = batches.iter().position(|rows| rows.iter().any(|row| Some(&row.token_hash()) == token_hash));
        let mut pass = batches.swap_remove(place.unwrap_or(0));
        // llama.cpp traces one sequence at a time.
        if local.model.weights.engine() == Engine::Llama {
            let place = pass.iter().position(|row| Some(&row.token_hash()) == token_hash);
            pass = vec![pass.swap_remove(place.unwrap_or(0))];
        }
        Ok(pass)
    }

    pub fn trace(&self, pass: &[Sequence], nodes: Range<usize>) -> Result<Trace> {
        request!(Worker::lock(&self.0.worker), WorkerRequest::Trace { pass: pass.to_vec(), nodes }, WorkerResponse::Traced(trace) => trace)
    }
}
