//! How the worker is to load a model, at the run's settings.

use super::batching::Batching;
use super::room;
use crate::engine::protocol::{GgufFile, ModelFile, OnnxFile, Setup};
use crate::model::{Model, Weights};
use crate::settings::{Decoding, Device, Reading, WeightWidth};
use crate::util::{Failure, Result};

pub fn model_file(model: &Model, setup: &Setup, batching: Batching) -> Result<ModelFile> {
    let (path, settings) = (model.weights_path.clone(), &setup.settings);
    check_room(model, setup)?;
    Ok(match &model.weights {
        Weights::Onnx { graph, signature, padding } => {
            let raise_accuracy = graph.asks_for_int8 && settings.weights == WeightWidth::F32;

            ModelFile::Onnx(Box::new(OnnxFile {
                path,
                external: graph.external.keys().cloned().collect(),
                signature: signature.clone(),
                padding: *padding,
                fixed_shapes: batching.fixed_shapes,
                may_stack: batching.may_stack,
                has_branches: graph.has_branches,
                raise_accuracy,
                roles: graph.roles.clone(),
            }))
        }
        Weights::Gguf { decoding, later_shards, .. } => {
            if model.profile().is_none() && matches!(settings.reading, Reading::Guarded | Reading::Shared) {
                let message = format!(
                    "--set reading={} is for a decision model, whose rows are read at their end",
                    settings.reading
                );
                return Err(Failure::usage(message, "leave it out"));
            }
            if let Decoding::WholeRows(length) = decoding
                && settings.ubatch < *length
            {
                let message = format!("this model reads a text of up to {length} tokens in one micro-batch");
                return Err(Failure::usage(message, "leave out --set ubatch, or give a lower --max-length"));
            }
            let widen = widened_size(model, setup).is_some();
            ModelFile::Gguf(GgufFile { path, later_shards: later_shards.clone(), widen })
        }
    })
}

/// The size of a GGUF's widened copy, if these settings call for one.
fn widened_size(model: &Model, setup: &Setup) -> Option<u64> {
    let Weights::Gguf { header, .. } = &model.weights else { return None };
    let is_narrow = header.tensors.iter().any(|tensor| tensor.is_narrow());
    (setup.settings.weights == WeightWidth::F32 && is_narrow).then(|| header.widened_size())
}

fn check_room(model: &Model, setup: &Setup) -> Result<()> {
    let widened = widened_size(model, setup);
    // A GPU's weights only pass through the host's memory.
    if setup.device == Device::Cpu {
        let stored = || model.weights_files().iter().flat_map(std::fs::metadata).map(|file| file.len()).sum();
        room::check_memory(widened.unwrap_or_else(stored), widened.is_some())?;
    }
    widened.map_or(Ok(()), room::check_disk)
}
