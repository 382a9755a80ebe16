//! Finds the outputs of a vision model that its task reads.

use super::description::{Description, distinct};
use crate::model::detection::DetectedConfig;
use crate::run::OutputRole;
use crate::task::detect::DetectorHead;
use crate::task::vision::Reader;
use crate::task::{Activation, Labelling, Task, value_of};
use crate::util::{Failure, Result, some_of};

pub struct ModelOutput {
    pub name: String,
    pub rank: usize,
    /// The softmax or sigmoid that it comes from, if any.
    pub activation: Option<Activation>,
}

pub fn choose(
    task: Task,
    outputs: &[ModelOutput],
    described: &Description,
    detected: &mut DetectedConfig,
) -> Result<Reader> {
    let named = |names: &[&str]| names.iter().find_map(|name| outputs.iter().find(|it| it.name == *name));
    let only = || if let [only] = outputs { Some(only) } else { None };
    let lacks = |what: &str| {
        let message = format!(
            "the task {task} needs {what}, but the model's outputs are {}",
            some_of(outputs.iter().map(|it| &it.name), 8)
        );
        Failure::invalid(message, "pass --task tensors, which compares every output")
    };
    let names = distinct(&described.labels);
    let reader = match task {
        Task::Classify => {
            let &ModelOutput { ref name, activation: own, .. } =
                named(&["logits"]).or_else(only).ok_or_else(|| lacks("logits"))?;
            let stated =
                if described.is_multi_label || names.len() == 1 { Activation::Sigmoid } else { Activation::Softmax };
            detected.note(
                "output",
                (name, if own.is_some() { "the model, as probabilities" } else { "the model, as logits" }.into()),
            );
            Reader::Labels {
                output: name.clone(),
                labelling: Labelling { names, activation: own.unwrap_or(stated) },
                is_activated: own.is_some(),
            }
        }
        Task::Embed => {
            let pooled = named(&["image_embeds", "pooler_output"]).filter(|_| detected.options.pooling.is_none());
            let output =
                pooled.or(named(&["last_hidden_state"])).or_else(only).ok_or_else(|| lacks("one embedding"))?;
            let is_by_patch = output.rank == 3 || detected.options.pooling.is_some();
            let pooling = is_by_patch.then(|| detected.pooling(Ok(described.pooling.clone()))).transpose()?;
            detected.note("output", (&output.name, "the model".into()));
            detected.normalize(None, false, (false, "the default".into()));
            Reader::Embedding {
                output: output.name.clone(),
                pooling,
                normalize: value_of(&detected.preprocessing.normalize) == Some(true),
            }
        }
        Task::Detect => match (named(&["logits"]).and(named(&["pred_boxes"])), only()) {
            (Some(_), _) if names.is_empty() => {
                return Err(Failure::invalid(
                    "DETR's outputs cannot be read without its labels",
                    "copy its config.json beside it",
                ));
            }
            (Some(_), _) => Reader::Detections(DetectorHead::Detr, names),
            (None, Some(only)) => Reader::Detections(DetectorHead::Yolo(only.name.clone()), names),
            (None, None) => return Err(lacks("DETR's logits and pred_boxes, or YOLO's one output")),
        },
        _ => return Ok(Reader::EveryOutput),
    };
    let read = match &reader {
        Reader::Labels { output, .. } | Reader::Embedding { output, .. } => vec![output.as_str()],
        Reader::Detections(head, _) => head.outputs(),
        Reader::EveryOutput => Vec::new(),
    };
    let role = |name: &str| if read.contains(&name) { OutputRole::Main } else { OutputRole::Other };
    detected.outputs = outputs.iter().map(|it| (it.name.clone(), role(&it.name))).collect();
    Ok(reader)
}
