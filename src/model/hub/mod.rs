//! An ONNX graph in a Hugging Face folder, with no manifest.

mod config;
mod layout;
mod modules;
mod tokenizer;

use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use config::{Config, GENAI_CONFIG};
pub use layout::{Layout, how_to_export};
use modules::Modules;
use tokenizer::TokenizerFiles;

use super::detection::{DetectedConfig, OpenOptions, Stated, by_flag, shortest};
use super::loaded::WithPast;
use super::weights::{Feed, Graph, Padding, Port, Signature};
use super::{Head, Weights};
use crate::run::{CaveatKind, OutputRole};
use crate::task::{Activation, Labelling, Output, Source, Sourced, Task, value_of};
use crate::util::{Failure, Result, files, limits, some_of};

pub struct HubFolder {
    path: PathBuf,
    /// Loaded lazily: it is slow to read, and the reports must first record that the run has started.
    graph: OnceLock<Result<Graph>>,
    with_past: Option<PathBuf>,
    opened: Vec<(String, PathBuf)>,
    config: Config,
    tokenizer: TokenizerFiles,
    pub chat_template: Option<Stated<String>>,
    modules: Modules,
}

impl HubFolder {
    /// `named` is the folder that the user gave, or `None` if they gave the graph itself.
    pub fn open(graph: &Path, named: Option<&Path>, options: &OpenOptions) -> Result<Self> {
        let mut layout = Layout::of(graph, named);
        let missing = |name: &str, next: &str| {
            Failure::invalid(format!("{} has no {name} in its folder or the parent folder", graph.display()), next)
        };
        let config = match layout.read("config", "config.json")? {
            None => layout.read("config", GENAI_CONFIG)?.as_ref().map(Config::of_genai).transpose()?,
            config => config,
        };
        let config = config.ok_or_else(|| {
            missing("config.json", "finish copying the model's folder, or pass --task tensors to give it arrays")
        })?;
        let tokenizer = match (layout.find("tokenizer", "tokenizer.json"), &options.tokenizer) {
            (Some(_), Some(_)) => {
                return Err(Failure::usage("the folder already has a tokenizer.json", "remove --tokenizer"));
            }
            (Some(own), None) => own,
            (None, Some(given)) => {
                layout.opened.push(("tokenizer".into(), given.clone()));
                given.clone()
            }
            (None, None) => {
                let next = "save one with transformers (AutoTokenizer's save_pretrained), or pass one with --tokenizer";
                return Err(missing("tokenizer.json", next));
            }
        };
        let tokenizer = TokenizerFiles::read(&mut layout, tokenizer, options.tokenizer.is_some())?;
        let chat_template = match layout.find("chat template", "chat_template.jinja") {
            Some(file) => {
                files::check_present(&file)?;
                // Match Python, which reads the file with universal newlines.
                let source = files::read_text(&file, &limits::SETTINGS_FILE)?.replace("\r\n", "\n");
                Some((source, "chat_template.jinja".into()))
            }
            None => tokenizer.chat_template().map(|source| (source.to_owned(), "tokenizer_config.json".into())),
        };
        let modules = Modules::read(&mut layout)?;
        let name = graph.file_name().unwrap_or_default().to_string_lossy();
        let with_past = name
            .strip_prefix("decoder_model")
            .map(|rest| graph.with_file_name(format!("decoder_with_past_model{rest}")));
        let with_past = with_past.filter(|path| path.symlink_metadata().is_ok());
        layout.opened.extend(with_past.clone().map(|path| ("decoder with past".into(), path)));
        let (path, graph, opened) = (graph.to_owned(), OnceLock::new(), layout.opened);
        Ok(Self { path, graph, with_past, opened, config, tokenizer, chat_template, modules })
    }

    fn graph(&self) -> Result<&Graph> {
        let read = || files::check_present(&self.path).and_then(|()| Graph::read(&self.path));
        self.graph.get_or_init(read).as_ref().map_err(Failure::clone)
    }

    /// The model's files, except external data: listing that requires reading the graph.
    pub fn files(&self) -> Vec<(String, PathBuf)> {
        [("weights".to_owned(), self.path.clone())].into_iter().chain(self.opened.clone()).collect()
    }

    pub fn external_data(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut all = external_data("weights", &self.path, self.graph()?)?;
        if let Some(path) = &self.with_past {
            all.extend(external_data("decoder with past", path, &Graph::read(path)?)?);
        }
        Ok(all)
    }

    fn load_with_past(&self, path: &Path) -> Result<WithPast> {
        let graph = Graph::read(path)?;
        let output = graph.output(&["logits"], 3).ok_or_else(|| graph.missing_output("per-token logits"));
        let signature = output.and_then(|output| Signature::of_text(&graph, output, self.config.cache_shape()));
        Ok(WithPast {
            signature: signature.map_err(|failure| failure.at(path.display()))?,
            path: path.to_owned(),
            graph,
        })
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        if options.task.is_none() {
            self.modules.check_kind()?;
        }
        let pools_itself = || {
            let output = self.graph().ok()?.outputs.iter().find(|port| port.name == "sentence_embedding")?;
            Some((Task::Embed, format!("the graph's output {}", output.name)))
        };
        let embeds = self.modules.embedder_evidence().map(|from| (Task::Embed, from));
        by_flag(options.task, "--task").or(embeds).or_else(|| self.config.task()).or_else(pools_itself).ok_or_else(
            || {
                let (path, architecture) = (self.path.display(), self.config.architecture());
                Failure::invalid(
                    format!("cannot detect the task of {path}: config.json has {architecture}"),
                    "pass --task classify, tag, rerank, next-token or tensors, or --task embed with --pooling",
                )
            },
        )
    }

    pub fn load(&self, task: Task, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let graph = self.graph()?;
        let at_graph = |failure: Failure| failure.at(self.path.display());
        // sentence-transformers does not tag or generate, so a folder that is checked for those is not served by it.
        if !task.is_per_token() {
            self.modules.check_keys()?;
            detected.preprocessing.prompt = detected.of_model("prompt", self.modules.prompt()?);
            detected.preprocessing.lower_case = detected.of_model("lower case", self.modules.lower_case());
        }
        let labelling = self.labelling(task, detected).map_err(at_graph)?;
        let template = self.chat_template.as_ref().filter(|_| task.is_causal());
        let chat =
            template.map(|(it, from)| detected.chat_template((it, from.clone()), self.tokenizer.special_tokens()));
        let output = self.output(task, graph, detected).map_err(at_graph)?;
        let signature = Signature::of_text(graph, output, self.config.cache_shape()).map_err(at_graph)?;
        let fixed = signature.fixed_tokens().map(|length| (length, "the graph's fixed length".to_owned()));
        let learned = self.config.positions().filter(|_| self.config.has_learned_positions());
        let usual = shortest([self.tokenizer.max_length(), self.config.positions()]);
        let max_length = detected.max_length(self.modules.max_length().or(usual), shortest([fixed, learned]))?;
        let fed = signature.inputs.iter().filter(|(_, feed)| *feed != Feed::Cache).map(|(port, _)| port);
        detected.note("inputs", (some_of(fed, 8), "the graph".into()));
        detected.note("output", (output, "the graph".into()));
        detected.outputs =
            graph.served_outputs().map(|port| (port.name.clone(), self.role_of(port, output, detected))).collect();

        let tokenizer = self.tokenizer.load(&self.config, max_length, detected.preprocessing.lower_case.is_some())?;
        let special = |name: &str| tokenizer.id(self.tokenizer.special_tokens().get(name)?);
        detected.end_tokens = self.config.end_tokens().into_iter().chain(special("eos_token")).collect();
        // Servers pad a decoder with any token, since the mask hides it.
        let id = self
            .config
            .pad_id()
            .or_else(|| special("pad_token"))
            .or(task.is_causal().then_some(0))
            .filter(|_| signature.port(Feed::Mask).is_some());
        // GroupQueryAttention takes each sequence's length from the mask, and so needs the padding on the right.
        let is_on_the_left = if task.is_causal() { !graph.has_group_query_attention } else { tokenizer.pads_left };
        let first_position = self.config.first_position();
        let padding = Padding {
            id,
            max_tokens: max_length,
            max_options: 0,
            first_position,
            is_on_the_left,
            only_in_batches: task.is_causal(),
        };
        let with_past =
            self.with_past.as_ref().filter(|_| task.is_causal()).map(|path| self.load_with_past(path)).transpose()?;
        let weights =
            Weights::Onnx { graph: graph.clone().into(), signature, padding, with_past: with_past.map(Box::new) };
        Ok((detected.head(task, labelling, chat, Some(tokenizer)), weights))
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

    /// A server such as TEI returns the graph's own pooled output, and sentence-transformers pools the token vectors.
    fn role_of(&self, port: &Port, main: &Port, detected: &DetectedConfig) -> OutputRole {
        let pooling = value_of(&detected.preprocessing.pooling);
        let stated = self.modules.pooling().unwrap_or_default().map(|(stated, _)| stated);
        let pools_alike = pooling.is_some() && pooling == stated && self.modules.extra_module().is_none();
        match port.name.as_str() {
            name if name == main.name => OutputRole::Main,
            "sentence_embedding" if pools_alike => OutputRole::Answer,
            _ => OutputRole::Other,
        }
    }

    fn labelling(&self, task: Task, detected: &mut DetectedConfig) -> Result<Labelling> {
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

    fn output<'a>(&self, task: Task, graph: &'a Graph, detected: &mut DetectedConfig) -> Result<&'a Port> {
        let logits = |rank: usize, wanted: &str, width: Option<usize>| {
            let output = graph.output(&["logits"], rank).ok_or_else(|| graph.missing_output(wanted))?;
            match output.fixed_length(rank - 1).zip(width) {
                Some((given, width)) if given != width => Err(Failure::invalid(
                    format!("its output {} has {given} values, but the task {task} needs {width}", output.name),
                    "use the config.json that belongs to this graph, or pass the right --task",
                )),
                _ => Ok(output),
            }
        };
        let labels = Some(self.config.label_count());
        match task.definition().output {
            Output::LabelLogits => logits(2, "classification logits", labels),
            Output::LabelLogitsPerToken => logits(3, "per-token logits", labels),
            Output::OneLogit => logits(2, "a relevance logit", Some(1)),
            Output::VocabularyLogits => logits(3, "per-token logits", self.config.vocab_size),
            Output::Embedding => self.embedding(graph, detected),
            Output::Declared | Output::Detections | Output::Tensors => {
                Err(graph.missing_output("the output that a decision manifest would declare"))
            }
        }
    }

    fn embedding<'a>(&self, graph: &'a Graph, detected: &mut DetectedConfig) -> Result<&'a Port> {
        let by_token =
            graph.output(&["last_hidden_state", "token_embeddings"], 3).filter(|it| it.name != "sentence_embedding");
        // Skip BERT's `pooler_output`, which embedding models do not use.
        let pooled =
            graph.output(&["sentence_embedding"], 2).filter(|it| it.name == "sentence_embedding" || by_token.is_none());
        let (stated, other_module) = (self.modules.pooling(), self.modules.extra_module());
        let can_pool = detected.options.pooling.is_some() || (matches!(stated, Ok(Some(_))) && other_module.is_none());
        let output = match (by_token, pooled, other_module) {
            (_, Some(pooled), _) if detected.options.pooling.is_none() && (by_token.is_none() || !can_pool) => {
                detected.note("pooling", ("by the graph", format!("its output {}", pooled.name)));
                pooled
            }
            (Some(_), _, Some(module)) if !can_pool => {
                return Err(Failure::invalid(
                    format!("modules.json has a {module} module, which the graph does not apply"),
                    "export the whole model with a sentence_embedding output, \
                     or pass --pooling to check the embeddings before that module",
                ));
            }
            (Some(by_token), ..) => detected.pooling(stated).map(|_| by_token)?,
            (None, ..) => return Err(graph.missing_output("token embeddings")),
        };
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
        Ok(output)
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

pub(super) fn external_data(role: &str, path: &Path, graph: &Graph) -> Result<Vec<(String, PathBuf)>> {
    for location in graph.external.keys() {
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            let message = format!("{} has external data '{location}' outside its folder", path.display());
            return Err(Failure::invalid(message, "export it again, with its external data in the same folder"));
        }
    }
    let paths = graph.external_files(path);
    paths.iter().try_for_each(|path| files::check_present(path))?;
    graph.check_external(path, &paths)?;
    Ok(graph.external.keys().map(|location| format!("{role} data {location}")).zip(paths).collect())
}
