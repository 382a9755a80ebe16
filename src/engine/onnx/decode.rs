//! Decodes through a graph's KV cache, as generation does.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ort::session::Session;
use ort::value::DynValue;

use super::{session, tensors};
use crate::engine::lanes::Meter;
use crate::engine::protocol::OnnxFile;
use crate::model::weights::Signature;
use crate::task::{Read, Sequence, top_k};
use crate::util::Failure;

/// A session, and the graph that it runs.
pub type Loaded<'a> = (&'a Session, &'a OnnxFile);

/// A sequence whose keys and values so far are in the cache.
pub struct Decoder<'a> {
    prompt: Loaded<'a>,
    step: Loaded<'a>,
    cache: HashMap<&'a str, DynValue>,
    cached: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(prompt: Loaded<'a>, step: Loaded<'a>) -> Self {
        Self { prompt, step, cache: HashMap::new(), cached: 0 }
    }

    /// The inputs of the next pass. They take the cache with them.
    pub fn inputs(&mut self, ids: &[u32]) -> Result<Vec<(&'a str, DynValue)>> {
        let (_, file) = if self.cached == 0 { self.prompt } else { self.step };
        tensors::inputs_after(file, Sequence::new(ids.to_vec(), Read::EVERY_TOP), self.cached, &mut self.cache)
    }

    /// Runs the tokens before `first` as the prompt, and the rest one at a time. Returns the top-k after each of those.
    pub fn decode(&mut self, ids: &[u32], first: usize, meter: &Meter) -> Result<Vec<f32>> {
        self.feed(&ids[..first], meter)?;
        Ok(ids[first..].chunks(1).map(|token| self.feed(token, meter)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Runs the next tokens in one pass, and returns the top-k after the last of them.
    pub fn feed(&mut self, ids: &[u32], meter: &Meter) -> Result<Vec<f32>> {
        let (session, file) = if self.cached == 0 { self.prompt } else { self.step };
        let Signature { output, cache: ports, .. } = &file.signature;
        let inputs = self.inputs(ids)?;
        let names =
            Vec::from_iter([&output.name].into_iter().chain(ports.iter().map(|(name, _)| name)).map(String::as_str));
        let mut outputs = meter.compute(ids.len(), || session::run(session, &inputs, &names))?;
        self.cache.extend(ports.iter().map(|(_, input)| input.as_str()).zip(outputs.drain(1..)));
        self.cached += ids.len();
        let (logits, shape) = (tensors::floats(&outputs[0])?, outputs[0].shape());
        let message = format!("the graph's output has shape {shape}, expected [1, {}, N]", ids.len());
        ensure!(
            shape.len() == 3 && shape[..2] == [1, ids.len() as i64] && !logits.is_empty(),
            Failure::invalid(message, "export the graph again")
        );
        Ok(top_k(&logits[logits.len() - logits.len() / ids.len()..]))
    }
}
