//! How to start each kind of server so that it can pass a reference.

use super::Run;
use crate::settings::{Api, Key};
use crate::task::{Output, Pooling, value_of};

/// The length up to which a context is too small to have a long path.
const SHORT_CONTEXT: usize = 256;

impl Run {
    /// The context size that a language model's reference was recorded with.
    pub fn context_size(&self) -> Option<usize> {
        self.runtime.setting(Key::Context).filter(|_| self.task.is_causal())
    }

    /// Whether the model takes far longer prompts than any that was recorded.
    pub fn lacks_long_context(&self) -> bool {
        let longest = self.results.iter().map(|it| it.first_position() + it.answers.len()).max().unwrap_or(0);
        let most = value_of(&self.preprocessing.max_length).unwrap_or(0);
        most >= SHORT_CONTEXT && longest < most.min(4096) && !self.results.iter().any(|it| it.is_long())
    }

    /// Empty if that server cannot run the task.
    pub fn serve_with(&self, api: Api) -> Vec<String> {
        let output = self.task.definition().output;
        let longest = self.results.iter().map(|it| it.first_position() + it.answers.len() + 1).max();
        let length = match output {
            Output::VocabularyLogits => self.context_size().or(longest.map(|it| it.next_multiple_of(SHORT_CONTEXT))),
            _ => value_of(&self.preprocessing.max_length),
        };
        let sized =
            |flags: &[&str]| String::from_iter(flags.iter().filter_map(|it| Some(format!(" {it} {}", length?))));
        let pooling = |name: fn(Pooling) -> String| value_of(&self.preprocessing.pooling).map(name).unwrap_or_default();
        // A decoder's slots share one KV cache, which a list of long texts would overflow.
        let is_decoder = self.attributes.keys().any(|key| key.ends_with(".block_count"))
            && !self.attributes.iter().any(|(key, value)| key.ends_with(".attention.causal") && value == "0");
        let slots = if is_decoder { " --parallel 1" } else { "" };
        let whole_texts = sized(&["--ctx-size", "--batch-size", "--ubatch-size"]) + slots;
        let line = match (api, output) {
            _ if self.takes_images() => return Vec::new(),
            (Api::LlamaServer, Output::VocabularyLogits) => {
                // By default, it turns thinking off if it does not recognize the template's tags for it.
                let thinks = self.chat_layout.as_ref().is_some_and(|layout| layout.enables_thinking);
                let reasoning = if thinks { " --reasoning on" } else { "" };
                format!("llama-server --model MODEL.gguf{} --kv-unified{reasoning}", sized(&["--ctx-size"]))
            }
            (Api::LlamaServer, Output::Embedding) => {
                let pooling = pooling(|it| format!(" --pooling {it}"));
                let norm = if self.is_normalized() == Some(false) { " --embd-normalize -1" } else { "" };
                format!("llama-server --model MODEL.gguf --embeddings{pooling}{norm}{whole_texts}")
            }
            (Api::LlamaServer, Output::OneLogit) => format!("llama-server --model MODEL.gguf --reranking{whole_texts}"),
            (Api::Ollama, Output::VocabularyLogits | Output::Embedding) => return self.modelfile(length),
            (Api::Vllm, Output::VocabularyLogits) => {
                format!("vllm serve MODEL{} --generation-config vllm", sized(&["--max-model-len"]))
            }
            (Api::Vllm, Output::Embedding | Output::OneLogit | Output::LabelLogits | Output::LabelLogitsPerToken) => {
                format!("vllm serve MODEL --runner pooling{}", sized(&["--max-model-len"]))
            }
            (Api::Tei, Output::Embedding | Output::OneLogit | Output::LabelLogits) => {
                let pooling = pooling(|it| format!(" --pooling {it}").replace("last", "last-token"));
                format!("text-embeddings-router --model-id MODEL{pooling}")
            }
            (Api::Openai, Output::VocabularyLogits) => {
                let context = length.map_or(String::new(), |tokens| format!("a context of {tokens} tokens, "));
                format!("{context}the model's own chat template, and no repeat penalty")
            }
            _ => return Vec::new(),
        };
        vec![line]
    }

    fn modelfile(&self, length: Option<usize>) -> Vec<String> {
        let is_causal = self.task.is_causal();
        let lines = [
            Some("FROM MODEL.gguf".to_owned()),
            length.map(|tokens| format!("PARAMETER num_ctx {tokens}")),
            length.filter(|_| !is_causal).map(|tokens| format!("PARAMETER num_batch {tokens}")),
            is_causal.then(|| "PARAMETER repeat_penalty 1".to_owned()),
            self.chat_layout.as_ref().map(|layout| format!(r#"TEMPLATE """{}""""#, layout.go_template())),
        ];
        lines.into_iter().flatten().collect()
    }
}
