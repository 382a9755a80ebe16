//! Decodes through a graph's KV cache, as generation does, but with given tokens.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ort::session::Session;

use super::{session, tensors};
use crate::engine::lanes::Meter;
use crate::engine::protocol::OnnxFile;
use crate::model::weights::Signature;
use crate::task::{Read, Sequence, top_k};
use crate::util::Failure;

/// A session, and the graph that it runs.
pub type Loaded<'a> = (&'a Session, &'a OnnxFile);

/// Runs the tokens before `first` as the prompt, and then one at a time. Returns the top-k after each of those.
pub fn decode(prompt: Loaded, step: Loaded, ids: &[u32], first: usize, meter: &Meter) -> Result<Vec<f32>> {
    let (mut cache, mut tops) = (HashMap::new(), Vec::new());
    for tokens in std::iter::once(0..first).chain((first..ids.len()).map(|position| position..position + 1)) {
        let (session, file) = if tokens.start == 0 { prompt } else { step };
        let Signature { output, cache: ports, .. } = &file.signature;
        let new = Sequence::new(ids[tokens.clone()].to_vec(), Read::EVERY_TOP);
        let inputs = tensors::inputs_after(file, new, tokens.start, &mut cache)?;
        let names =
            Vec::from_iter([&output.name].into_iter().chain(ports.iter().map(|(name, _)| name)).map(String::as_str));
        let mut outputs = meter.compute(tokens.len(), || session::run(session, &inputs, &names))?;
        cache.extend(ports.iter().map(|(_, input)| input.as_str()).zip(outputs.drain(1..)));
        if tokens.start > 0 {
            let shape = outputs[0].shape();
            let message = format!("for one token, the graph's output has shape {shape}, expected [1, 1, N]");
            ensure!(
                matches!(shape[..], [1, 1, width] if width > 0),
                Failure::invalid(message, "export the graph again")
            );
            tops.extend(top_k(&tensors::floats(&outputs[0])?));
        }
    }
    Ok(tops)
}
