//! How the worker is to load a model, at the run's settings.

use indicatif::HumanBytes;

use crate::engine::protocol::{GgufFile, ModelFile, OnnxFile, Setup};
use crate::failure::{Failure, Result};
use crate::model::{Model, Weights};
use crate::settings::{Batch, Decoding, Reading, Switch, WeightWidth};
use crate::text::notice;

pub fn model_file(model: &Model, setup: &Setup) -> Result<ModelFile> {
    let (path, settings) = (model.weights_path.clone(), &setup.settings);
    Ok(match &model.weights {
        Weights::Onnx { graph, signature, padding } => {
            let raise_accuracy = graph.asks_for_int8 && settings.weights == WeightWidth::F32;
            let quantized = graph.quantizes_activations
                || (graph.asks_for_int8 && !raise_accuracy)
                || (graph.dequantizes_weights && settings.int8_activations == Switch::On);
            ModelFile::Onnx(Box::new(OnnxFile {
                path,
                external: graph.external.keys().cloned().collect(),
                signature: signature.clone(),
                padding: *padding,
                batched: match settings.batch {
                    Batch::Auto => quantized && padding.id.is_some(),
                    batch => batch != Batch::Row,
                },
                has_branches: graph.has_branches,
                raise_accuracy,
                roles: graph.roles.clone(),
            }))
        }
        Weights::Gguf { header, decoding, later_shards } => {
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
            let widen = settings.weights == WeightWidth::F32 && header.tensors.iter().any(|tensor| tensor.is_narrow());
            if widen {
                check_room(header.widened_size())?;
            }
            ModelFile::Gguf(GgufFile { path, later_shards: later_shards.clone(), widen })
        }
    })
}

fn check_room(needed: u64) -> Result<()> {
    let folder = std::env::temp_dir();
    let need = format!("widening the weights to F32 needs {} in {}", HumanBytes(needed), folder.display());
    if let Some(free) = fs4::available_space(&folder).ok().filter(|&free| free < needed) {
        return Err(Failure::could_not_run(
            format!("{need}, which has {}", HumanBytes(free)),
            "set TMPDIR to a folder with more room",
        ));
    }
    notice(need);
    Ok(())
}
