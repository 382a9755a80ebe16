//! A standalone GGUF file. The task is detected from its metadata, and text is tokenized with its embedded vocabulary.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use super::detection::{DetectedConfig, Stated, by_flag, shortest};
use super::weights::Gguf;
use super::{Head, OpenOptions, Weights, shards};
use crate::settings::Decoding;
use crate::task::{ChatTemplate, Labelling, Output, Pooling, Source, Task};
use crate::util::{Failure, Result};

const CHAT_TEMPLATE: &str = "tokenizer.chat_template";
const RERANK_TEMPLATE: &str = "tokenizer.chat_template.rerank";
/// Values of llama.cpp's `llama_pooling_type`.
const POOLINGS: [(u64, Pooling); 3] = [(1, Pooling::Mean), (2, Pooling::Cls), (3, Pooling::Last)];
const RANK_POOLING: u64 = 4;

pub struct BareGguf {
    path: PathBuf,
    pub header: Gguf,
}

impl BareGguf {
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        if options.tokenizer.is_some() {
            return Err(Failure::usage("a GGUF file has its own vocabulary", "remove --tokenizer"));
        }
        let header = shards::read(path)?;
        if header.vocabulary.is_empty() {
            let message = format!("{} has no vocabulary, so it cannot tokenize text", path.display());
            return Err(Failure::invalid(message, "pass the language model's GGUF file, or its package folder"));
        }
        Ok(Self { path: path.to_owned(), header })
    }

    pub fn files(&self) -> Vec<(String, PathBuf)> {
        let role = |number| if number == 1 { "weights".to_owned() } else { format!("weights shard {number}") };
        (1..).map(role).zip(shards::all(&self.path)).collect()
    }

    fn architecture(&self) -> &str {
        self.header.text("general.architecture").unwrap_or_default()
    }

    /// Looks up the metadata key `<architecture>.<name>`.
    fn setting(&self, name: &str) -> Option<Stated<u64>> {
        let key = format!("{}.{name}", self.architecture());
        Some((self.header.number(&key)?, format!("the GGUF's {key}")))
    }

    fn predicts_tokens(&self) -> bool {
        !matches!(self.setting("attention.causal"), Some((0, _))) && !self.architecture().starts_with("t5")
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        by_flag(options.task, "--task").map(Ok).unwrap_or_else(|| match self.setting("pooling_type") {
            Some((RANK_POOLING, from)) => Ok((Task::Rerank, from)),
            Some((1.., from)) => Ok((Task::Embed, from)),
            _ if self.predicts_tokens() => Ok((Task::NextToken, "the GGUF names no pooling".into())),
            _ => Err(Failure::invalid(
                format!("{} is an encoder with no pooling type, so its task is unknown", self.path.display()),
                "pass --task rerank, or --task embed with --pooling mean, cls or last",
            )),
        })
    }

    pub fn has_chat_template(&self) -> bool {
        self.header.text(CHAT_TEMPLATE).is_some()
    }

    pub fn load(&self, task: Task, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let mut chat = None;
        match task.definition().output {
            Output::VocabularyLogits if self.predicts_tokens() => chat = self.chat_template(detected),
            Output::Embedding if self.architecture() != "t5" => self.detect_pooling(detected)?,
            Output::OneLogit if self.outputs_one_logit() => {
                let template = self.header.text(RERANK_TEMPLATE);
                template.inspect(|_| {
                    _ = detected.note("rerank template", ("its own", format!("the GGUF's {RERANK_TEMPLATE}")))
                });
                detected.preprocessing.pair_template = Source::Model.gave(template.map(str::to_owned));
            }
            _ => {
                let (path, architecture) = (self.path.display(), self.architecture());
                let message = format!("driftgate cannot run {path} ({architecture}) for the task {task}");
                let next = "use ONNX or --command; GGUF works only for decoders (next-token), \
                            embedding models and rerankers with one logit (not Qwen3, whose scores llama.cpp puts through a softmax)";
                return Err(Failure::invalid(message, next));
            }
        }
        let positions = self.setting("context_length").map(|(length, from)| (length as usize, from));
        let has_learned_positions = self.header.tensors.iter().any(|tensor| tensor.name == "position_embd.weight");
        let usual = shortest([positions.clone(), detected.reference_max_length()]);
        let max_length = detected.max_length(usual, positions.filter(|_| has_learned_positions))?;
        detected.inherit();
        let end_token = |name| self.header.number(&format!("tokenizer.ggml.{name}_token_id")).map(|id| id as u32);
        detected.end_tokens = ["eos", "eot"].into_iter().filter_map(end_token).collect();
        let decoding = match NonZeroU32::new(max_length as u32) {
            Some(length) if !task.is_causal() => Decoding::WholeSequences(length),
            _ => Decoding::Default,
        };
        let later_shards = shards::all(&self.path).split_off(1);
        let weights = Weights::Gguf { header: self.header.clone().into(), decoding, later_shards };
        Ok((detected.head(task, Labelling::default(), chat, None), weights))
    }

    /// llama.cpp ends a Qwen3 reranker with a softmax, which turns a single logit into 1.0 for every document.
    fn outputs_one_logit(&self) -> bool {
        let tensor = |name: &str| self.header.tensors.iter().find(|tensor| tensor.name == name);
        let head = tensor("cls.output.weight").or(tensor("cls.weight"));
        !self.architecture().starts_with("qwen3")
            && head.is_some_and(|head| head.dimensions.get(1).is_none_or(|&rows| rows == 1))
    }

    fn detect_pooling(&self, detected: &mut DetectedConfig) -> Result<()> {
        let named = |(number, from)| Some((POOLINGS.iter().find(|(known, _)| *known == number)?.1, from));
        let pooling = detected.pooling(Ok(self.setting("pooling_type").and_then(named)))?;
        if pooling == Pooling::Max {
            return Err(Failure::usage("llama.cpp has no max pooling", "pass --pooling mean, cls or last"));
        }
        detected.normalize(None, true, (true, "as llama-server does by default".into()));
        Ok(())
    }

    fn chat_template(&self, detected: &mut DetectedConfig) -> Option<ChatTemplate> {
        let source = self.header.text(CHAT_TEMPLATE)?;
        let token = |(name, key): (&str, &str)| {
            let id = self.header.number(&format!("tokenizer.ggml.{key}_token_id"))?;
            Some((format!("{name}_token"), self.header.vocabulary.get(id as usize)?.clone()))
        };
        let names = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        let from = format!("the GGUF's {CHAT_TEMPLATE}");
        let mut template = detected.chat_template((source, from), names.into_iter().filter_map(token).collect());
        template.is_served = detected.serves_chats();
        Some(template)
    }
}
