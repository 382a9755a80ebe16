//! Everything that the rest of the program knows about a task. A new task only has to fill this in.

use serde::Deserialize;
use serde_json::Value;

use super::answer::{Answer, by_name};
use super::{
    Answers, Case, ChatTemplate, Labelling, Plan, Planned, Planner, Preprocessing, Probabilities, Reply, Request,
    Vocabulary, Words,
};
use crate::util::{Failure, Result, Spooled};

pub struct Definition {
    pub name: &'static str,
    /// The request keys that the task uses.
    pub keys: &'static [&'static str],
    /// Keys that hold no text, and that other tasks may therefore ignore.
    pub options: &'static [&'static str],
    /// The shapes of a request and of its answer, for error messages.
    pub request: &'static str,
    pub answer: &'static str,
    /// The id of a request's only answer, for a task that has one.
    pub answer_id: &'static str,
    /// JSON Lines.
    pub builtin_requests: &'static [&'static str],
    pub check_request: fn(&Request) -> Result<()>,
    pub describe_request: fn(&Request) -> String,
    /// Parses another program's answer. `None` if it does not have this task's shape.
    pub read_answer: fn(&Request, &Value) -> Option<Reply>,
    /// The oldest run format that can represent the task's answers.
    pub format_version: u32,
    pub unit: Unit,
    pub output: Output,
    pub plan: for<'a> fn(&'a TextModel, &Request, &dyn Vocabulary) -> Planned<Plan<'a>>,
    /// For `--invariance`: how to split a request with several items into one request per item.
    pub parts: Option<Parts>,
    /// For `--invariance`: the same requests with extra items added to each.
    pub crowd: Option<Crowd>,
    /// Detects a fault typical of the task, given each failing case's expected and observed answers, and the tolerance.
    pub recognize_fault: fn(&[BothAnswers], f64) -> Option<&'static str>,
    pub words: Words,
}

/// A case's answers in the reference and in a run.
pub type BothAnswers<'a> = [&'a Spooled<Answer>; 2];

/// What one answer is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Request,
    Token,
    /// The request contains its own questions, each with its own options.
    Question,
    /// One of a graph's outputs.
    Output,
    Detection,
}

/// The model output that a task needs, which each model format uses to find the right tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    LabelLogits,
    LabelLogitsPerToken,
    OneLogit,
    Embedding,
    VocabularyLogits,
    /// Declared in the package's manifest.
    Declared,
    Detections,
    /// Every output, as it is.
    Tensors,
}

type Crowd = fn(&[Case]) -> Result<Vec<Case>>;

pub struct Parts {
    /// A description for reports, such as "each document alone".
    pub how: &'static str,
    pub split: fn(&Request) -> Result<Vec<Request>>,
    pub join: fn(Vec<Answers>) -> Answers,
}

/// The defaults, which describe a classifier of one text. Each task overrides what differs.
pub(super) const USUAL: Definition = Definition {
    name: "",
    keys: &["text"],
    options: &[],
    request: r#"{"text": TEXT}"#,
    answer: "",
    answer_id: "label",
    builtin_requests: &[TEXTS],
    check_request: |request| text_of(request).map(drop),
    describe_request: Request::state_text,
    read_answer: |_, _| None,
    format_version: 2,
    unit: Unit::Request,
    output: Output::LabelLogits,
    plan: |_, _, _| Err(Failure::invalid("this task needs a manifest", "pass the package's folder").into()),
    parts: None,
    crowd: None,
    recognize_fault: |_, _| None,
    words: Words::LABELS,
};

pub(super) fn text_of(request: &Request) -> Result<String> {
    #[derive(Deserialize)]
    struct WithText {
        text: String,
    }
    Ok(request.parse::<WithText>()?.text)
}

pub(super) const TEXTS: &str = include_str!("../../fixtures/requests/texts.jsonl");

/// The fault for a reply that has a null or a string in place of a number. Python's NaN is read as null.
pub(super) fn not_numbers(key: &str) -> Reply {
    Reply::Fault(format!("\"{key}\" contains a value that is not a finite number (NaN)"))
}

pub(super) fn read_numbers(list: &Value) -> Option<Vec<f64>> {
    list.as_array()?.iter().map(Value::as_f64).collect()
}

/// Labels are matched by name, so their order in a file does not matter.
pub(super) fn read_labels(labels: &Value) -> Option<Probabilities> {
    let pairs = labels.as_object()?.iter().map(|(label, p)| Some((label.clone(), p.as_f64()?)));
    pairs.collect::<Option<Vec<_>>>().map(by_name)
}

/// The token ids in a reply, if it includes them.
pub(super) fn read_tokens(reply: &Value) -> Option<Vec<u32>> {
    reply.get("tokens")?.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// What a task needs to know about a Hugging Face folder or GGUF file.
pub struct TextModel {
    pub definition: &'static Definition,
    pub preprocessing: Preprocessing,
    pub labelling: Labelling,
    pub chat: Option<ChatTemplate>,
}

impl Planner for TextModel {
    fn plan(&self, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'_>> {
        (self.definition.plan)(self, &self.preprocessing.apply(request)?, vocabulary)
    }

    fn labelling(&self) -> Option<&Labelling> {
        Some(&self.labelling).filter(|labelling| !labelling.names.is_empty())
    }

    fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat.as_ref()
    }
}
