//! Detects how to run a model from flags and from its files, and records where each setting came from.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use indexmap::IndexMap;

use super::Head;
use crate::run::{Caveat, Inferred, OutputRole, Run};
use crate::settings::{Api, Assignments};
use crate::task::{
    ChatTemplate, Labelling, Pooling, Preprocessing, Source, Sourced, Task, TextModel, TextTokenizer, value_of,
};
use crate::util::{Failure, Result, files, limits};

/// A value, and the flag or file that it came from.
pub type Stated<T> = (T, String);

pub struct DetectedConfig<'a> {
    pub options: &'a OpenOptions,
    pub reference: Option<&'a Run>,
    pub caveats: Vec<Caveat>,
    pub end_tokens: Vec<u32>,
    pub outputs: IndexMap<String, OutputRole>,
    pub noted: IndexMap<String, Inferred>,
    pub preprocessing: Preprocessing,
}

pub fn by_flag<T>(given: Option<T>, flag: &str) -> Option<Stated<T>> {
    given.map(|value| (value, flag.to_owned()))
}

pub fn shortest(lengths: [Option<Stated<usize>>; 2]) -> Option<Stated<usize>> {
    lengths.into_iter().flatten().min_by_key(|(length, _)| *length)
}

const REFERENCE: &str = "the reference";

impl DetectedConfig<'_> {
    pub fn note<T: Display>(&mut self, name: &str, (value, from): Stated<T>) -> T {
        self.noted.insert(name.to_owned(), Inferred { value: value.to_string(), from, overrides: None });
        value
    }

    pub fn pooling(&mut self, stated: Result<Option<Stated<Pooling>>>) -> Result<Pooling> {
        let flag = by_flag(self.options.pooling, "--pooling");
        let stated = if flag.is_some() { stated.unwrap_or_default() } else { stated? };
        self.preprocessing.pooling = self.first("pooling", [(Source::Flag, flag), (Source::Model, stated)]);
        let message = "the model's files do not specify how token embeddings are pooled";
        let next = "pass --pooling mean, cls, last or max (see the model card)";
        value_of(&self.preprocessing.pooling).ok_or_else(|| Failure::invalid(message, next))
    }

    /// Picks the first candidate that has a value, and records it.
    fn first<T: Display>(
        &mut self,
        name: &str,
        candidates: impl IntoIterator<Item = (Source, Option<Stated<T>>)>,
    ) -> Option<Sourced<T>> {
        let mut given = candidates.into_iter().filter_map(|(source, stated)| Some((source, stated?)));
        let (source, stated) = given.next()?;
        let value = self.note(name, stated);
        let contradicted =
            given.find(|(source, (other, _))| *source == Source::Model && other.to_string() != value.to_string());
        self.noted[name].overrides = contradicted.map(|(_, (other, file))| format!("{other} in {file}"));
        source.gave(Some(value))
    }

    pub fn of_model<T: Display>(&mut self, name: &str, stated: Option<Stated<T>>) -> Option<Sourced<T>> {
        self.first(name, [(Source::Model, stated)])
    }

    pub fn reference_has_file(&self, role: &str) -> bool {
        self.reference.is_some_and(|run| run.package.files.contains_key(role))
    }

    fn of_reference<T: Clone>(&self, part: fn(&Preprocessing) -> &Option<Sourced<T>>) -> Option<Stated<T>> {
        Some((value_of(part(&self.reference?.preprocessing))?, REFERENCE.into()))
    }

    /// For a GGUF, which has no place for these. Its clients apply them.
    pub fn inherit(&mut self) {
        self.preprocessing.prompt = self.first("prompt", [(Source::Reference, self.of_reference(|it| &it.prompt))]);
        self.preprocessing.lower_case =
            self.first("lower case", [(Source::Reference, self.of_reference(|it| &it.lower_case))]);
        self.preprocessing.truncate_dim =
            self.first("dimensions", [(Source::Reference, self.of_reference(|it| &it.truncate_dim))]);
    }

    pub fn reference_max_length(&self) -> Option<Stated<usize>> {
        self.of_reference(|it| &it.max_length)
    }

    /// `may_inherit` is for a model whose files could not have said.
    pub fn normalize(&mut self, stated: Option<Stated<bool>>, may_inherit: bool, default: Stated<bool>) {
        let by_length = || Some((self.reference?.is_normalized()?, "the lengths of the reference's vectors".into()));
        // A vector that was normalized and then truncated does not have unit length.
        let of_reference = self
            .of_reference(|it| &it.truncate_dim)
            .and(self.of_reference(|it| &it.normalize))
            .or_else(by_length)
            .filter(|_| may_inherit);
        let flag = by_flag(self.options.normalize, "--normalize");
        let candidates = [
            (Source::Flag, flag),
            (Source::Model, stated),
            (Source::Reference, of_reference),
            (Source::Default, Some(default)),
        ];
        self.preprocessing.normalize = self.first("normalize", candidates);
    }

    /// `stated` is the length at which the model's library truncates, and `most` is the longest input that it can run.
    pub fn max_length(&mut self, stated: Option<Stated<usize>>, most: Option<Stated<usize>>) -> Result<usize> {
        let chosen = match (by_flag(self.options.max_length, "--max-length"), most) {
            (Some((given, _)), Some((most, from))) if given > most => {
                let message = format!("--max-length {given} exceeds the model's {most} positions ({from})");
                return Err(Failure::invalid(message, format!("use {most} or less")));
            }
            (Some(given), _) => Some(given),
            (None, most) => shortest([stated, most]),
        };
        let unknown = || Failure::invalid("the model's files do not specify a max length", "pass --max-length N");
        let (length, from) = chosen.filter(|(length, _)| *length > 0).ok_or_else(unknown)?;
        let source = match from.as_str() {
            _ if self.options.max_length.is_some() => Source::Flag,
            REFERENCE => Source::Reference,
            _ => Source::Model,
        };
        let length = self.note("max length", (length.min(limits::SEQUENCE_TOKENS.most), from));
        self.preprocessing.max_length = source.gave(Some(length));
        Ok(length)
    }

    pub fn chat_template(&mut self, (source, from): Stated<&str>, special: BTreeMap<String, String>) -> ChatTemplate {
        self.note("chat template", ("its own", from));
        self.preprocessing.chat_template_sha256 = Source::Model.gave(Some(files::sha256(source)));
        ChatTemplate::new(source, special)
    }

    /// A reference that rendered its chats as transformers does keeps doing so.
    pub fn serves_chats(&mut self) -> bool {
        let is_served =
            |run: &Run| run.preprocessing.served_chats.is_some() || run.runtime.api == Some(Api::LlamaServer);
        self.preprocessing.served_chats = match self.reference {
            Some(reference) => Source::Reference.gave(is_served(reference).then_some(true)),
            None => Source::Default.gave(Some(true)),
        };
        self.preprocessing.served_chats.is_some()
    }

    /// Call this after all settings have been detected.
    pub fn head(
        &self,
        task: Task,
        labelling: Labelling,
        chat: Option<ChatTemplate>,
        tokenizer: Option<TextTokenizer>,
    ) -> Head {
        // A tokenizer.json lower-cases by itself.
        let lower_case = self.preprocessing.lower_case.clone().filter(|_| tokenizer.is_none());
        let planner = TextModel {
            definition: task.definition(),
            preprocessing: Preprocessing { lower_case, ..self.preprocessing.clone() },
            labelling,
            chat,
        };
        Head::Text { task, planner: planner.into(), tokenizer: tokenizer.map(Box::new) }
    }
}

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub skip_hashes: bool,
    /// For a folder that has no tokenizer.json.
    pub tokenizer: Option<PathBuf>,
    /// Replaces a package's own weights.
    pub weights: Option<PathBuf>,
    /// These four override what is detected from a Hugging Face folder or GGUF file.
    pub task: Option<Task>,
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
    pub max_length: Option<usize>,
    /// The shapes of random inputs, by name.
    pub shapes: Vec<(String, Vec<usize>)>,
    /// The keys of `--image`.
    pub image: Assignments,
    pub min_score: Option<f64>,
}

impl OpenOptions {
    pub fn refuse_shapes(&self, why: &str) -> Result<()> {
        let unused = || Failure::usage(format!("--shape is only for random inputs, but {why}"), "remove the flag");
        self.shapes.is_empty().then_some(()).ok_or_else(unused)
    }

    /// The first flag passed that applies only to embedding models.
    pub(super) fn embedding_flag(&self) -> Option<&'static str> {
        self.pooling.map(|_| "--pooling").or(self.normalize.map(|_| "--normalize"))
    }

    /// The first flag passed that does not apply to decision packages.
    pub(super) fn inference_flag(&self) -> Option<&'static str> {
        self.task
            .map(|_| "--task")
            .or(self.max_length.map(|_| "--max-length"))
            .or(self.embedding_flag())
            .or(self.image_flag())
    }

    /// The first flag passed that applies only to models that take images.
    pub(super) fn image_flag(&self) -> Option<&'static str> {
        self.image.first().map(|_| "--image").or(self.min_score.map(|_| "--min-score"))
    }
}
