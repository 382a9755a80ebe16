//! An ONNX graph in a Hugging Face folder, with no manifest.

mod config;
mod layout;
mod modules;
mod text;
mod tokenizer;

use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

pub use config::Config;
use config::GENAI_CONFIG;
pub use layout::Layout;
pub use text::TextFiles;
pub use tokenizer::TokenizerFiles;

use super::detection::{DetectedConfig, OpenOptions, Stated};
use super::loaded::WithPast;
use super::weights::{Feed, Graph, Padding, Port, Signature};
use super::{Head, Weights};
use crate::run::OutputRole;
use crate::task::{Output, Task, value_of};
use crate::util::{Failure, Result, files, some_of};

pub struct HubFolder {
    path: PathBuf,
    /// Loaded lazily: it is slow to read, and the reports must first record that the run has started.
    graph: OnceLock<Result<Graph>>,
    with_past: Option<PathBuf>,
    opened: Vec<(String, PathBuf)>,
    pub text: TextFiles,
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

        let text = TextFiles::read(&mut layout, config, tokenizer)?;
        let with_past = with_past_of(graph).filter(|path| path.symlink_metadata().is_ok());
        layout.opened.extend(with_past.clone().map(|path| ("decoder with past".into(), path)));
        let (path, graph, opened) = (graph.to_owned(), OnceLock::new(), layout.opened);
        Ok(Self { path, graph, with_past, opened, text })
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
        let signature = output.and_then(|output| Signature::of_text(&graph, output, self.text.config.cache_shape()));
        Ok(WithPast {
            signature: signature.map_err(|failure| failure.at(path.display()))?,
            path: path.to_owned(),
            graph,
        })
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        let pools_itself = || {
            let output = self.graph().ok()?.outputs.iter().find(|port| port.name == "sentence_embedding")?;
            Some((Task::Embed, format!("the graph's output {}", output.name)))
        };
        self.text.task(options)?.or_else(pools_itself).ok_or_else(|| {
            let (path, architecture) = (self.path.display(), self.text.config.architecture());
            Failure::invalid(
                format!("cannot detect the task of {path}: config.json has {architecture}"),
                "pass --task classify, tag, rerank, next-token or tensors, or --task embed with --pooling",
            )
        })
    }

    pub fn load(&self, task: Task, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let graph = self.graph()?;
        let at_graph = |failure: Failure| failure.at(self.path.display());
        self.text.detect_prompt(task, detected)?;
        let labelling = self.text.labelling(task, detected).map_err(at_graph)?;
        let chat = self.text.chat(task, detected);
        let output = self.output(task, graph, detected).map_err(at_graph)?;
        let signature = Signature::of_text(graph, output, self.text.config.cache_shape()).map_err(at_graph)?;
        let fixed = signature.fixed_tokens().map(|length| (length, "the graph's fixed length".to_owned()));
        let max_length = self.text.max_length(fixed, detected)?;
        let fed = signature.inputs.iter().filter(|(_, feed)| *feed != Feed::Cache).map(|(port, _)| port);
        detected.note("inputs", (some_of(fed, 8), "the graph".into()));
        detected.note("output", (output, "the graph".into()));
        detected.outputs =
            graph.served_outputs().map(|port| (port.name.clone(), self.role_of(port, output, detected))).collect();

        let tokenizer =
            self.text.tokenizer.load(&self.text.config, max_length, detected.preprocessing.lower_case.is_some())?;
        let special = |name: &str| tokenizer.id(self.text.tokenizer.special_tokens().get(name)?);
        detected.end_tokens = self.text.config.end_tokens().into_iter().chain(special("eos_token")).collect();
        // Servers pad a decoder with any token, since the mask hides it.
        let id = self
            .text
            .config
            .pad_id()
            .or_else(|| special("pad_token"))
            .or(task.is_causal().then_some(0))
            .filter(|_| signature.port(Feed::Mask).is_some());
        // GroupQueryAttention takes each sequence's length from the mask, and so needs the padding on the right.
        let is_on_the_left = if task.is_causal() { !graph.has_group_query_attention } else { tokenizer.pads_left };
        let first_position = self.text.config.first_position();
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

    /// A server such as TEI returns the graph's own pooled output, and sentence-transformers pools the token vectors.
    fn role_of(&self, port: &Port, main: &Port, detected: &DetectedConfig) -> OutputRole {
        let pooling = value_of(&detected.preprocessing.pooling);
        let stated = self.text.modules.pooling().unwrap_or_default().map(|(stated, _)| stated);
        let pools_alike = pooling.is_some() && pooling == stated && self.text.modules.extra_module().is_none();
        match port.name.as_str() {
            name if name == main.name => OutputRole::Main,
            "sentence_embedding" if pools_alike => OutputRole::Answer,
            _ => OutputRole::Other,
        }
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
        let labels = Some(self.text.config.label_count());
        match task.definition().output {
            Output::LabelLogits => logits(2, "classification logits", labels),
            Output::LabelLogitsPerToken => logits(3, "per-token logits", labels),
            Output::OneLogit => logits(2, "a relevance logit", Some(1)),
            Output::VocabularyLogits => logits(3, "per-token logits", self.text.config.vocab_size),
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
        let (stated, other_module) = (self.text.modules.pooling(), self.text.modules.extra_module());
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
        self.text.finish_embedding(detected).map(|()| output)
    }
}

/// Where the second graph of a decoder would be.
pub(super) fn with_past_of(graph: &Path) -> Option<PathBuf> {
    let rest = graph.file_name()?.to_str()?.strip_prefix("decoder_model")?;
    Some(graph.with_file_name(format!("decoder_with_past_model{rest}")))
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
