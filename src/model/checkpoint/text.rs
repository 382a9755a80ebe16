//! How a text model's checkpoint is loaded and padded.

use std::path::PathBuf;

use crate::model::Head;
use crate::model::detection::{DetectedConfig, OpenOptions, Stated};
use crate::model::hub::TextFiles;
use crate::model::weights::{CheckpointLoader, Library, Padding};
use crate::task::{Output, Task};
use crate::util::{Failure, Result};

fn class_of(task: Task) -> Option<&'static str> {
    match task.definition().output {
        Output::LabelLogits | Output::OneLogit => Some("AutoModelForSequenceClassification"),
        Output::LabelLogitsPerToken => Some("AutoModelForTokenClassification"),
        Output::VocabularyLogits => Some("AutoModelForCausalLM"),
        Output::Embedding => Some("AutoModel"),
        Output::Declared | Output::Detections | Output::Tensors => None,
    }
}

pub fn task(files: &TextFiles, options: &OpenOptions) -> Result<Stated<Task>> {
    let next = "pass --task classify, tag, rerank or next-token, or --task embed with --pooling; \
                any other model can be checked as a Python function (docs/python.md)";
    let message = match files.task(options)? {
        Some(stated) if class_of(stated.0).is_some() => return Ok(stated),
        Some((task, _)) => format!("this checkpoint takes no images, so it cannot run the task {task}"),
        None => format!("cannot detect its task: config.json has {}", files.config.architecture()),
    };
    Err(Failure::invalid(message, next))
}

pub fn load(
    files: &TextFiles,
    folder: PathBuf,
    task: Task,
    detected: &mut DetectedConfig,
) -> Result<(Head, CheckpointLoader)> {
    let TextFiles { config, tokenizer, .. } = files;

    files.detect_prompt(task, detected)?;
    if task.definition().output == Output::OneLogit && config.label_count() != 1 {
        let message = format!("the checkpoint has {} labels, but the task {task} needs one", config.label_count());
        return Err(Failure::invalid(message, "pass the right --task"));
    }
    let (labelling, chat) = (files.labelling(task, detected)?, files.chat(task, detected));
    let library = if task.gives_vectors() { detect_pooling(files, detected)? } else { Library::Transformers };
    let max_tokens = files.max_length(None, detected)?;
    // A local run leaves tokenizing to transformers. This one spares the check of a server from starting Python.
    let own = tokenizer.load(config, max_tokens, false).ok().filter(|_| detected.preprocessing.lower_case.is_none());
    let special = |name: &str| {
        own.as_ref().and_then(|own| own.id(tokenizer.special_tokens().get(name)?)).or(tokenizer.listed_id(name))
    };
    detected.end_tokens = config.end_tokens().into_iter().chain(special("eos_token")).collect();
    let id = match task.definition().output {
        // Without it in config.json, a decoder that classifies refuses every batch.
        Output::LabelLogits | Output::OneLogit => config.pad_id(),
        _ => config.pad_id().or(special("pad_token")).or(task.is_causal().then_some(0)),
    };
    let is_on_the_left = task.is_causal() || tokenizer.pads_left();
    let padding = Padding { id, max_tokens, is_on_the_left, ..Padding::default() };
    let loader = CheckpointLoader { folder, library, class: class_of(task).map(str::to_owned), padding };
    Ok((detected.head(task, labelling, chat, own), loader))
}

/// sentence-transformers is needed only for modules that are more than pooling and normalizing.
fn detect_pooling(files: &TextFiles, detected: &mut DetectedConfig) -> Result<Library> {
    let (modules, stated) = (&files.modules, files.modules.pooling());
    let is_plain = modules.extra_module().is_none() && (stated.is_ok() || detected.preprocessing.prompt.is_some());
    let library = if is_plain || detected.options.pooling.is_some() {
        detected.pooling(stated).map(|_| Library::Transformers)?
    } else {
        detected.note("pooling", ("by sentence-transformers", "modules.json".into()));
        Library::SentenceTransformers
    };
    files.finish_embedding(detected).map(|()| library)
}
