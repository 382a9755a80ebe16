//! What a text model's folder says of it, whatever the format of its weights.

use super::config::Config;
use super::layout::Layout;
use super::modules::Modules;
use super::tokenizer::TokenizerFiles;
use crate::model::detection::{DetectedConfig, OpenOptions, Stated, by_flag, shortest};
use crate::run::CaveatKind;
use crate::task::{Activation, ChatTemplate, Labelling, Output, Source, Sourced, Task};
use crate::util::{Failure, Result, files, limits, some_of};

pub struct TextFiles {
    pub config: Config,
    pub tokenizer: TokenizerFiles,
    pub chat_template: Option<Stated<String>>,
    pub modules: Modules,
}

impl TextFiles {
    pub fn read(layout: &mut Layout, config: Config, tokenizer: TokenizerFiles) -> Result<Self> {
        let chat_template = match layout.find("chat template", "chat_template.jinja") {
            Some(file) => {
                files::check_present(&file)?;
                // Match Python, which reads the file with universal newlines.
                let source = files::read_text(&file, &limits::SETTINGS_FILE)?.replace("\r\n", "\n");
                Some((source, "chat_template.jinja".into()))
            }
            None => tokenizer.chat_template().map(|source| (source.to_owned(), "tokenizer_config.json".into())),
        };
        let modules = Modules::read(layout)?;
        Ok(Self { config, tokenizer, chat_template, modules })
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Option<Stated<Task>>> {
        if options.task.is_none() {
            self.modules.check_kind()?;
        }
        let embeds = self.modules.embedder_evidence().map(|from| (Task::Embed, from));
        Ok(by_flag(options.task, "--task").or(embeds).or_else(|| self.config.task()))
    }

    /// The steps that come before tokenizing.
    pub fn detect_prompt(&self, task: Task, detected: &mut DetectedConfig) -> Result<()> {
        // sentence-transformers does not tag or generate, so a folder that is checked for those is not served by it.
        if !task.is_per_token() {
            self.modules.check_keys()?;
            detected.preprocessing.prompt = detected.of_model("prompt", self.modules.prompt()?);
            detected.preprocessing.lower_case = detected.of_model("lower case", self.modules.lower_case());
        }
        Ok(())
    }

    pub fn chat(&self, task: Task, detected: &mut DetectedConfig) -> Option<ChatTemplate> {
        let template = self.chat_template.as_ref().filter(|_| task.is_causal());
        template.map(|(it, from)| detected.chat_template((it, from.clone()), self.tokenizer.special_tokens()))
    }

    /// `fixed` is a length that the weights themselves impose.
    pub fn max_length(&self, fixed: Option<Stated<usize>>, detected: &mut DetectedConfig) -> Result<usize> {
        let learned = self.config.positions().filter(|_| self.config.has_learned_positions());
        let usual = shortest([self.tokenizer.max_length(), self.config.positions()]);
        detected.max_length(self.modules.max_length().or(usual), shortest([fixed, learned]))
    }

    /// What CrossEncoder applies to the logits, and whether transformers' pipeline applies nothing.
    fn activation(&self) -> String {
        let usual = if self.config.label_count() == 1 { "Sigmoid" } else { "Identity" };
        let class = self.modules.activation().or(self.config.cross_encoder_activation()).unwrap_or(usual);
        format!(
            "{}{}",
            class.rsplit('.').next().unwrap_or(class),
            if self.config.is_regression() { " (regression)" } else { "" }
        )
    }

    pub fn labelling(&self, task: Task, detected: &mut DetectedConfig) -> Result<Labelling> {
        if matches!(task.definition().output, Output::LabelLogits | Output::OneLogit) {
            detected.preprocessing.activation = Source::Model.gave(Some(self.activation()));
        }
        let (activation, how) = match task.definition().output {
            Output::OneLogit if self.config.is_regression() => {
                detected.note("scores", ("numbers, not logits", "config.json: regression".into()));
                return Ok(Labelling { names: Vec::new(), activation: Activation::None });
            }
            Output::LabelLogits if self.config.is_regression() => (Activation::None, ": a number each"),
            Output::LabelLogits if self.config.is_multi_label() => (Activation::Sigmoid, ": a sigmoid each"),
            Output::LabelLogits => (Activation::Softmax, ": a softmax"),
            Output::LabelLogitsPerToken => (Activation::Softmax, ""),
            Output::OneLogit
            | Output::Embedding
            | Output::VocabularyLogits
            | Output::Declared
            | Output::Detections
            | Output::Tensors => {
                return Ok(Labelling::default());
            }
        };
        let names = self.config.labels()?;
        detected.note("labels", (format!("{}{how}", some_of(&names, 9)), "config.json".into()));
        Ok(Labelling { names, activation })
    }

    /// The steps that follow the pooling.
    pub fn finish_embedding(&self, detected: &mut DetectedConfig) -> Result<()> {
        self.check_list_is_present(detected)?;
        // With --pooling and no file to say otherwise, the serving code finishes the embedding, and that is not run here.
        let is_up_to_the_caller =
            detected.options.pooling.is_some() && !self.modules.exist() && !detected.reference_has_file("modules");
        detected.normalize(
            self.modules.normalize(),
            is_up_to_the_caller,
            (false, "no modules.json asks for it".into()),
        );
        if let Some(Sourced { value: true, source: Source::Reference }) = detected.preprocessing.normalize {
            let message =
                "no file or flag says to normalize; it was done because the reference is normalized (see --normalize)";
            detected.caveats.push(CaveatKind::AssumedPreprocessing.because(message));
        }
        detected.preprocessing.truncate_dim = detected.of_model("dimensions", self.modules.truncate_dim());
        Ok(())
    }

    /// Without modules.json, sentence-transformers ignores its other files and takes the mean.
    fn check_list_is_present(&self, detected: &mut DetectedConfig) -> Result<()> {
        if !self.modules.lack_their_list() || detected.options.pooling.is_some() {
            return Ok(());
        }
        if detected.reference_has_file("modules") {
            let message = "the reference was recorded with a modules.json, which this folder lacks";
            return Err(Failure::invalid(
                message,
                "finish copying the model's folder, or pass --pooling and --normalize",
            ));
        }
        let message = "the folder has no modules.json, so sentence-transformers would ignore the pooling and prompts that were used here";
        detected.caveats.push(CaveatKind::AssumedPreprocessing.because(message));
        Ok(())
    }
}
