//! Finds, hashes and loads a "bare" model, which has no manifest: a Hugging Face folder, an ONNX graph or a GGUF file.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rayon::prelude::*;

use super::checkpoint::CheckpointFolder;
use super::detection::{DetectedConfig, Stated};
use super::gguf::BareGguf;
use super::graph::BareGraph;
use super::hashing::Hashing;
use super::hub::{HubFolder, Layout};
use super::paths::{Contents, is_checkpoint_file, is_weights};
use super::vision::{PROCESSOR_FILE, VisionFiles};
use super::weights::matrix_types;
use super::{Model, OpenOptions, model_name, shards, test_data};
use crate::run::{ModelInfo, Run};
use crate::settings::Engine;
use crate::task::Task;
use crate::task::arrays::Interface;
use crate::util::{Failure, Result, files, some_of};

enum Format {
    Hub(Box<HubFolder>),
    Gguf(Box<BareGguf>),
    Graph(Box<BareGraph>),
    Checkpoint(Box<CheckpointFolder>),
}

impl Format {
    fn vision(&self) -> Option<&VisionFiles> {
        match self {
            Self::Graph(graph) => graph.vision.as_ref(),
            Self::Checkpoint(folder) => folder.vision(),
            Self::Hub(_) | Self::Gguf(_) => None,
        }
    }
}

pub struct Bare {
    format: Format,
    weights_path: PathBuf,
    task: Stated<Task>,
    /// The weights file that was picked, if the user gave a folder.
    chosen: Option<Stated<String>>,
    name: String,
    hashing: OnceLock<Result<Hashing>>,
}

impl Bare {
    /// Returns `None` if `path` is not a Hugging Face folder, an ONNX file or a GGUF file.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Option<Self>> {
        let (weights, chosen) = if path.is_dir() {
            let Some(weights) = choose_weights(path)? else { return Ok(None) };
            let chosen = describe_choice(path, &weights);
            (weights, Some(chosen))
        } else {
            (path.to_owned(), None)
        };
        let (format, task) = if is_weights(&weights, "gguf") {
            if let Some(task @ (Task::Tensors | Task::Detect)) = options.task {
                return Err(Failure::usage(
                    format!("--task {task} is for ONNX graphs, and this is a GGUF file"),
                    "remove the flag",
                ));
            }
            let file = BareGguf::open(&weights, options)?;
            let task = file.task(options)?;
            (Format::Gguf(file.into()), task)
        } else if is_weights(&weights, "onnx") {
            open_onnx(&weights, chosen.as_ref().map(|_| path), options)?
        } else if is_checkpoint_file(&weights) {
            let folder = CheckpointFolder::open(&weights, options)?;
            let task = folder.task(options)?;
            (Format::Checkpoint(folder.into()), task)
        } else {
            return Ok(None);
        };
        if let Some(flag) = options.embedding_flag().filter(|_| !task.0.gives_vectors()) {
            let message =
                format!("{flag} is only for embedding models, but this model's task is {} ({})", task.0, task.1);
            return Err(Failure::usage(message, "remove the flag, or pass --task embed"));
        }
        let takes_images = format.vision().is_some();
        if let Some(flag) = options.image_flag().filter(|_| !takes_images) {
            return Err(Failure::usage(
                format!("{flag} is only for a graph whose input is an image"),
                "remove the flag",
            ));
        }
        if options.min_score.is_some() && task.0 != Task::Detect {
            let message =
                format!("--min-score is only for detectors, but this model's task is {} ({})", task.0, task.1);
            return Err(Failure::usage(message, "remove the flag, or pass --task detect"));
        }
        Ok(Some(Self { format, weights_path: weights, task, chosen, name: model_name(path), hashing: OnceLock::new() }))
    }

    pub fn task(&self) -> Task {
        self.task.0
    }

    pub fn engine(&self) -> Engine {
        match self.format {
            Format::Gguf(_) => Engine::Llama,
            Format::Checkpoint(_) => Engine::Torch,
            Format::Hub(_) | Format::Graph(_) => Engine::Onnx,
        }
    }

    pub fn interface(&self) -> Result<Option<Interface>> {
        match &self.format {
            Format::Graph(graph) => graph.interface().map(Some),
            Format::Checkpoint(folder) => Ok(folder.interface()),
            Format::Hub(_) | Format::Gguf(_) => Ok(None),
        }
    }

    pub fn vision(&self) -> Option<&VisionFiles> {
        self.format.vision()
    }

    pub fn test_data(&self) -> Result<Option<Run>> {
        self.interface()?
            .filter(|_| self.task().takes_tensors() && self.engine() == Engine::Onnx)
            .map_or(Ok(None), |interface| test_data::read(&self.weights_path.with_file_name(""), &interface))
    }

    pub fn has_chat_template(&self) -> bool {
        match &self.format {
            _ if !self.task().is_causal() => false,
            Format::Hub(folder) => folder.text.chat_template.is_some(),
            Format::Gguf(file) => file.has_chat_template(),
            Format::Checkpoint(folder) => folder.has_chat_template(),
            Format::Graph(_) => false,
        }
    }

    fn files_by_role(&self) -> Vec<(String, PathBuf)> {
        match &self.format {
            Format::Hub(folder) => folder.files(),
            Format::Gguf(file) => file.files(),
            Format::Graph(graph) => graph.files(),
            Format::Checkpoint(folder) => folder.files(),
        }
    }

    /// The files that an output must not overwrite. Any file next to a graph, except a report, may be external data.
    pub fn files(&self) -> Vec<PathBuf> {
        let beside = files::entries(&self.weights_path.with_file_name(".")).unwrap_or_default().into_iter();
        let is_data =
            |path: &PathBuf| self.engine() == Engine::Onnx && !files::start_of(path).starts_with(['{', '<', '#']);
        let data = beside.filter(|path| path.metadata().is_ok_and(|it| it.len() > 0)).filter(is_data);
        self.files_by_role().into_iter().map(|(_, path)| path).chain(data).collect()
    }

    fn start_hashing(&self) -> Result<Hashing> {
        let mut all = self.files_by_role();
        all.extend(match &self.format {
            Format::Hub(folder) => folder.external_data()?,
            Format::Graph(graph) => graph.external_data()?,
            Format::Gguf(_) | Format::Checkpoint(_) => Vec::new(),
        });
        all.iter().try_for_each(|(_, path)| files::check_present(path))?;
        let hash = |(role, path): (String, PathBuf)| Ok((role, files::sha256_of_file(&path)?));
        Ok(Hashing::start(move || {
            all.into_par_iter().map(hash).collect::<Vec<_>>().into_iter().collect::<Result<_>>().map(Some)
        }))
    }

    fn hashing(&self) -> Result<Hashing> {
        self.hashing.get_or_init(|| self.start_hashing()).clone()
    }

    /// What is known without reading the files.
    pub fn outline(&self) -> ModelInfo {
        let (name, path) = (self.name.clone(), self.name.clone());
        let is_checkpoint = self.engine() == Engine::Torch;
        ModelInfo { name, path, profile: self.task().to_string(), is_checkpoint, ..ModelInfo::default() }
    }

    pub fn info(&self) -> Result<ModelInfo> {
        self.hashing()?.complete(self.info_without_hashes()?)
    }

    fn info_without_hashes(&self) -> Result<ModelInfo> {
        let name = |(role, path): (String, PathBuf)| {
            let depth = if role == "pooling" { 2 } else { 1 };
            (
                role,
                PathBuf::from_iter(path.iter().skip(path.iter().count().saturating_sub(depth))).display().to_string(),
            )
        };
        let file_names = self.files_by_role().into_iter().map(name).collect();
        let (weight_types, weight_bytes) = match &self.format {
            Format::Gguf(file) => (matrix_types(&file.header.tensors), file.header.weight_bytes()),
            Format::Hub(_) | Format::Graph(_) | Format::Checkpoint(_) => Default::default(),
        };
        Ok(ModelInfo { file_names, weight_types, weight_bytes, interface: self.interface()?, ..self.outline() })
    }

    pub fn model(&self, options: &OpenOptions, reference: Option<&Run>) -> Result<Model> {
        let (hashing, info) = (self.hashing()?, self.info_without_hashes()?);
        let (noted, preprocessing, caveats, outputs, end_tokens) = Default::default();
        let mut detected = DetectedConfig { options, reference, caveats, outputs, end_tokens, noted, preprocessing };
        let task = detected.note("task", self.task.clone());
        self.chosen.clone().map(|chosen| detected.note("weights", chosen));
        let (head, weights) = match &self.format {
            Format::Hub(folder) => folder.load(task, &mut detected)?,
            Format::Gguf(file) => file.load(task, &mut detected)?,
            Format::Graph(graph) => graph.load(task, &mut detected)?,
            Format::Checkpoint(folder) => folder.load(task, &mut detected)?,
        };
        let (weights_path, info) =
            (self.weights_path.clone(), ModelInfo { inferred: detected.noted, outputs: detected.outputs, ..info });
        Ok(Model {
            head,
            weights_path,
            weights,
            info,
            hashing,
            preprocessing: detected.preprocessing,
            caveats: detected.caveats,
            end_tokens: detected.end_tokens,
        })
    }
}

/// A graph takes arrays or images, unless it takes token ids or its folder is that of a text model.
fn open_onnx(path: &Path, named: Option<&Path>, options: &OpenOptions) -> Result<(Format, Stated<Task>)> {
    let of_graph = |graph: BareGraph| graph.task(options).map(|task| (Format::Graph(graph.into()), task));
    if matches!(options.task, Some(Task::Tensors | Task::Detect)) {
        return of_graph(BareGraph::open(path, named)?);
    }
    let text_model = HubFolder::open(path, named, options).and_then(|folder| Ok((folder.task(options)?, folder)));
    // Reading a graph is slow, and only a folder such as CLIP's has both a tokenizer and an image processor.
    let may_be_vision = text_model.is_err() || Layout::of_vision_graph(path, named).find("", PROCESSOR_FILE).is_some();
    match (may_be_vision.then(|| BareGraph::open(path, named)), text_model) {
        (Some(Ok(graph)), _) if graph.vision.is_some() => of_graph(graph),
        (_, Ok((task, folder))) => Ok((Format::Hub(folder.into()), task)),
        (Some(Ok(graph)), _) if options.task.is_none() && !graph.takes_tokens() => of_graph(graph),
        (Some(Err(failure)), _) if options.task.is_none() => Err(failure),
        (_, Err(failure)) => Err(failure),
    }
}

fn choose_weights(folder: &Path) -> Result<Option<PathBuf>> {
    let contents = Contents::of(folder);
    if contents.is_a_broken_package {
        return Ok(None);
    }
    let names = ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"];
    let mut usual = names.into_iter().flat_map(|name| [folder.join(name), folder.join("onnx").join(name)]);
    let all = if contents.graphs.is_empty() { &contents.ggufs } else { &contents.graphs };
    match (usual.find(|graph| all.contains(graph)), &all[..]) {
        (Some(graph), _) => Ok(Some(graph)),
        (None, [only]) => Ok(Some(only.clone())),
        (None, []) => Ok(contents.checkpoint),
        (None, several) => Err(Failure::invalid(
            format!("{} contains several weights files: {}", folder.display(), relative(folder, several)),
            format!("pass the one to check, such as {}", several[0].display()),
        )),
    }
}

/// Also lists the folder's other weights files, so that nobody assumes that they were checked.
fn describe_choice(folder: &Path, chosen: &Path) -> Stated<String> {
    let inside = files::entries(folder).unwrap_or_default().into_iter().filter(|entry| entry.is_dir());
    let contents = [folder.to_owned()].into_iter().chain(inside).map(|folder| Contents::of(&folder));
    let mut others: Vec<PathBuf> =
        contents.flat_map(|it| [it.graphs, it.ggufs, Vec::from_iter(it.checkpoint)].concat()).collect();
    others.retain(|other| shards::first(other) != chosen);
    others.sort();
    others.dedup();
    let from = match others.is_empty() {
        true => "the only one".to_owned(),
        false => format!("not checked: {}", relative(folder, &others)),
    };
    (relative(folder, &[chosen.to_owned()]), from)
}

fn relative(folder: &Path, paths: &[PathBuf]) -> String {
    some_of(paths.iter().map(|path| path.strip_prefix(folder).unwrap_or(path).display()), 12)
}
