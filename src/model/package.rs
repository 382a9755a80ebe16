//! Opens a model in any supported format.

use std::fs;
use std::path::{Path, PathBuf};

use super::bare::Bare;
use super::hub_id::HubId;
use super::manifest::Manifest;
use super::noulxp::Folder;
use super::paths::{checkpoint_at, folder_name, is_archive, is_package, is_weights, manifest_in};
use super::remote::{Fetched, Wanted};
use super::vision::VisionFiles;
use super::{Model, OpenOptions, openjevx, remote};
use crate::input;
use crate::run::{Caveat, CaveatKind, ModelInfo, Run, RunContext};
use crate::settings::Engine;
use crate::task::decision::{Calibration, OpenJevXConfig};
use crate::task::{Case, RequestForm, Task};
use crate::util::{Failure, Result, files};

pub(super) enum Format {
    NoulXp(Box<Manifest>),
    OpenJevX(OpenJevXConfig),
    Bare(Box<Bare>),
}

/// A model on disk whose metadata has been read. Its weights and its conformance file are loaded on demand.
pub struct StoredModel {
    pub(super) root: PathBuf,
    /// For a Hugging Face folder or GGUF file, the path that the user gave.
    pub(super) manifest_path: PathBuf,
    pub(super) format: Format,
    options: OpenOptions,
    pub info: ModelInfo,
    caveat: Option<Caveat>,
}

/// The model's files, which an output must not overwrite. If the manifest is broken, the list may be incomplete.
pub fn files_of(path: &Path) -> Vec<PathBuf> {
    // The task does not affect the list of files.
    let any_task = OpenOptions { task: Some(Task::Embed), ..OpenOptions::default() };
    let open = |options: &OpenOptions| Bare::open(path, options).ok().flatten();
    if let Some(bare) = (!is_package(path)).then(|| open(&any_task).or_else(|| open(&OpenOptions::default()))).flatten()
    {
        return bare.files();
    }
    let manifest = if path.is_dir() { manifest_in(path) } else { Some(path.to_owned()) };
    let manifests = manifest.iter().filter(|path| is_package(path) || path.ends_with(openjevx::CONFIG));
    let opened = manifests.flat_map(|path| StoredModel::open(path, &OpenOptions::default()));
    opened.flat_map(|package| package.files()).chain(manifest.clone()).collect()
}

fn missing(path: &Path, error: &std::io::Error) -> Failure {
    let failure = files::unreadable(path, error);
    let may_be_an_id = path.is_relative() && path.iter().count() == 2 && !path.with_file_name(".").exists();
    let on_hub = || format!("{}; for a model on the Hugging Face hub, write hf:{}", failure.next, path.display());
    if may_be_an_id { Failure { next: on_hub(), ..failure.clone() } } else { failure }
}

fn no_manifest(folder: &Path) -> Failure {
    if let Err(error) = fs::read_dir(folder) {
        return files::unreadable(folder, &error);
    }
    let (folder, graph) = (folder.display(), openjevx::GRAPH);
    Failure::invalid(
        format!("{folder} has no noulxp.json, odxp.json, {graph}, model.onnx, GGUF file or checkpoint"),
        "finish copying it, or pass a model folder, an .onnx or .gguf file, a manifest, or a folder of models",
    )
}

fn not_a_manifest(file: &Path) -> Option<Failure> {
    let (what, next) = match file.extension().and_then(|extension| extension.to_str()) {
        Some("onnx") => ("a weights file, not a package", "pass the package folder, which contains the manifest"),
        Some("safetensors") => ("not a file that transformers loads", "pass the folder of a checkpoint"),
        Some("csv" | "tsv" | "jsonl") => ("not a model", "pass a model folder or file; requests go after --requests"),
        _ if is_archive(file) => ("an archive, which may contain a model", "unpack it, or move it out of the folder"),
        _ => return None,
    };
    Some(Failure::invalid(format!("{} is {what}", file.display()), next))
}

impl StoredModel {
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        HubId::of(path)
            .map_or_else(|| Self::open_local(path, options), |id| Self::fetch(&id?, Wanted::AnyModel, options))
    }

    fn fetch(id: &HubId, wanted: Wanted, options: &OpenOptions) -> Result<Self> {
        let Fetched { path, id, caveat } = remote::fetch(id, wanted)?;
        let mut stored = Self::open_local(&path, options)?;
        (stored.info.hub, stored.caveat) = (Some(id.to_string()), caveat);
        Ok(stored)
    }

    fn open_local(path: &Path, options: &OpenOptions) -> Result<Self> {
        let is_folder = match fs::metadata(path) {
            // A missing GGUF shard gets a more specific message later.
            Err(error) if !is_weights(path, "gguf") => return Err(missing(path, &error)),
            metadata => metadata.is_ok_and(|metadata| metadata.is_dir()),
        };
        // A package's ONNX graph is unusable without the package, but its GGUF also works as a plain language model.
        let is_in_package = is_package(path) || (is_weights(path, "onnx") && is_package(&path.with_file_name(".")));
        if !is_in_package && let Some(bare) = Bare::open(path, options)? {
            if options.weights.is_some() {
                let message =
                    format!("--weights is only for decision packages, but {} has no manifest", path.display());
                return Err(Failure::usage(message, "pass the other .onnx or .gguf file as the model instead"));
            }
            let (info, format) = (bare.outline(), Format::Bare(bare.into()));
            let root = path.to_owned();
            return Ok(Self {
                root,
                manifest_path: path.to_owned(),
                format,
                options: options.clone(),
                info,
                caveat: None,
            });
        }
        let manifest_path = match is_folder {
            false if path.ends_with(openjevx::GRAPH) => path.with_file_name(openjevx::CONFIG),
            false => not_a_manifest(path).map_or(Ok(path.to_owned()), Err)?,
            true => manifest_in(path).ok_or_else(|| no_manifest(path))?,
        };
        if let Some(flag) = options.inference_flag() {
            let message = format!("{flag} does not apply to {}, which is a decision package", path.display());
            return Err(Failure::usage(message, "remove the flag"));
        }
        let (format, info) = if manifest_path.ends_with(openjevx::CONFIG) {
            openjevx::open(&manifest_path).map(|(config, info)| (Format::OpenJevX(config), info))?
        } else {
            Manifest::read(&manifest_path).map(|(manifest, info)| (Format::NoulXp(Box::new(manifest)), info))?
        };
        let manifest_sha256 = Some(files::sha256_of_file(&manifest_path)?);
        let info = ModelInfo { path: folder_name(path), manifest_sha256, ..info };
        Ok(Self {
            root: manifest_path.with_file_name(""),
            manifest_path,
            format,
            options: options.clone(),
            info,
            caveat: None,
        })
    }

    /// Opens the PyTorch weights at `path`, even if an export is beside them.
    pub fn open_checkpoint(path: &Path, options: &OpenOptions) -> Result<Self> {
        let local = || Self::open_local(&checkpoint_at(path).unwrap_or(path.to_owned()), options);
        HubId::of(path).map_or_else(local, |id| Self::fetch(&id?, Wanted::Checkpoint, options))
    }

    pub fn engine(&self) -> Engine {
        match &self.format {
            Format::NoulXp(manifest) => manifest.engine(),
            Format::OpenJevX(_) => Engine::Onnx,
            Format::Bare(bare) => bare.engine(),
        }
    }

    pub fn task(&self) -> Task {
        if let Format::Bare(bare) = &self.format { bare.task() } else { Task::Decision }
    }

    /// The cases in the package's conformance file, or else the task's built-in cases, generated images or random arrays.
    pub fn usual_cases(&self) -> Result<Vec<Case>> {
        let with_chats = matches!(&self.format, Format::Bare(bare) if bare.has_chat_template());
        let has_transform = self.vision().is_some_and(|it| it.has_transform(&self.options));
        let RequestForm { interface, images } = self.request_form(None)?;
        let images =
            images.filter(|_| !self.task().takes_tensors() || (has_transform && self.options.shapes.is_empty()));
        match (self.conformance()?, interface) {
            (None, _) if let Some(form) = images => {
                self.options.refuse_shapes("the model takes images").and_then(|()| input::generated_cases(&form?))
            }
            (None, Some(interface)) => input::random_cases(&interface, &self.options.shapes),
            (Some(own), _) => self.options.refuse_shapes("the model has its own requests").and_then(|()| own.cases()),
            (None, None) => self
                .options
                .refuse_shapes("the model takes text")
                .map(|()| input::builtin_cases(self.task(), with_chats)),
        }
    }

    fn vision(&self) -> Option<&VisionFiles> {
        if let Format::Bare(bare) = &self.format { bare.vision() } else { None }
    }

    /// `reference` supplies an image transform that the model's files lack.
    pub fn request_form(&self, reference: Option<&Run>) -> Result<RequestForm> {
        let Format::Bare(bare) = &self.format else { return Ok(RequestForm::default()) };
        let images = self.vision().map(|vision| vision.form(self.task(), &self.options, reference));
        Ok(RequestForm { interface: bare.interface()?, images })
    }

    /// Hashes a Hugging Face folder or GGUF file, since nothing else identifies it. A manifest already has hashes.
    pub fn identify(&self) -> Result<ModelInfo> {
        let Format::Bare(bare) = &self.format else { return Ok(self.info.clone()) };
        Ok(ModelInfo { hub: self.info.hub.clone(), ..bare.info()? })
    }

    /// The manifest, and every file that it lists.
    pub fn files(&self) -> Vec<PathBuf> {
        let named = match &self.format {
            Format::NoulXp(manifest) => manifest.entries().map(|(_, entry)| self.root.join(&entry.path)).collect(),
            Format::OpenJevX(_) => [openjevx::GRAPH, openjevx::TOKENIZER].map(|name| self.root.join(name)).to_vec(),
            Format::Bare(bare) => return bare.files(),
        };
        [named, vec![self.manifest_path.clone()]].concat()
    }

    /// Adds this model's identity and caveats to a run's context.
    pub fn describe(&self, context: RunContext) -> RunContext {
        RunContext { package: self.identify().unwrap_or_else(|_| self.info.clone()), ..self.outline(context) }
    }

    /// Like `describe`, but without hashing the files.
    pub fn outline(&self, context: RunContext) -> RunContext {
        let other_weights = self.options.weights.as_ref().map(|path| {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            CaveatKind::OtherWeights.because(format!("--weights {file}: not the package's own weights"))
        });
        let no_hashes = (self.options.skip_hashes && self.task().has_questions())
            .then(|| CaveatKind::NoHashes.because("--no-hashes: the package's files were not verified"));
        RunContext {
            task: self.task(),
            standard: if let Format::NoulXp(manifest) = &self.format { Some(manifest.standard.clone()) } else { None },
            package: self.info.clone(),
            caveats: context.caveats.and(other_weights.into_iter().chain(no_hashes).chain(self.caveat.clone())),
            ..context
        }
    }

    fn folder<'a>(&'a self, manifest: &'a Manifest) -> Folder<'a> {
        let OpenOptions { skip_hashes, ref weights, .. } = self.options;
        Folder { root: &self.root, manifest, info: &self.info, skip_hashes, other_weights: weights.as_deref() }
    }

    /// `reference` supplies the preprocessing that the model's format has no place for.
    pub fn model(&self, reference: Option<&Run>) -> Result<Model> {
        let model = self.model_while_hashing(reference)?;
        Ok(Model { info: model.identify()?, ..model })
    }

    /// Like `model`, but it returns before the files are hashed. A local run waits for them once it has loaded the model.
    pub fn model_while_hashing(&self, reference: Option<&Run>) -> Result<Model> {
        let mut model = match &self.format {
            Format::Bare(bare) => bare.model(&self.options, reference)?,
            Format::NoulXp(manifest) => self.folder(manifest).model()?,
            Format::OpenJevX(config) => {
                openjevx::model(self.path(), config, self.calibration_of(config)?, &self.info, &self.options)?
            }
        };
        if self.options.weights.is_some() {
            model.hash_weights()?;
        }
        (model.info.weight_types, model.info.hub) = (model.weights.types(), self.info.hub.clone());
        Ok(model)
    }

    /// Returns `None` if the model has no calibration or it cannot be read.
    pub fn calibration(&self) -> Option<Calibration> {
        match &self.format {
            Format::NoulXp(manifest) => self.folder(manifest).calibration().ok(),
            Format::OpenJevX(config) => self.calibration_of(config).ok(),
            Format::Bare(_) => None,
        }
    }

    fn calibration_of(&self, config: &OpenJevXConfig) -> Result<Calibration> {
        config.calibration().map_err(|failure| failure.at(self.manifest_path.display()))
    }

    /// The package's own conformance file, or the test data beside a graph, if there is any.
    pub fn conformance(&self) -> Result<Option<Run>> {
        match &self.format {
            Format::NoulXp(manifest) => {
                manifest.conformance.as_ref().map(|entry| self.folder(manifest).conformance(entry)).transpose()
            }
            Format::Bare(bare) => bare.test_data(),
            Format::OpenJevX(_) => Ok(None),
        }
    }

    pub fn path(&self) -> &Path {
        if self.root.as_os_str().is_empty() { Path::new(".") } else { self.root.components().as_path() }
    }
}
