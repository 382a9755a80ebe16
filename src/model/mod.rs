//! Packages on disk: NoulXP and OpenDXP folders, and OpenJevX folders.

mod discover;
mod hashes;
mod manifest;
mod noulxp;
mod openjevx;
mod store;

use std::fs;
use std::path::{Path, PathBuf};

pub use discover::{Found, Located, discover};
use manifest::Manifest;

use crate::failure::{Failure, Result};
use crate::run::{Narrowing, PackageInfo, Run};
use crate::settings::{Assignments, Baseline, Decode, Engine};
use crate::task::decision::{Calibration, OpenJevXConfig, Profile};
use crate::weights::{self, Gguf, Graph, Tensor, TensorNames};
use crate::{files, limits};

const MANIFEST_NAMES: [&str; 2] = ["noulxp.json", "odxp.json"];

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub skip_hashes: bool,
    /// For an OpenJevX folder that has none.
    pub tokenizer: Option<PathBuf>,
}

enum Format {
    NoulXp(Box<Manifest>),
    OpenJevX(OpenJevXConfig),
}

/// A package whose manifest has been read. Its model and its reference are read only when they are needed.
pub struct Package {
    root: PathBuf,
    manifest_path: PathBuf,
    format: Format,
    options: OpenOptions,
    pub info: PackageInfo,
}

pub enum Weights {
    Onnx { graph: Box<Graph>, names: TensorNames },
    Gguf { header: Gguf, decode: Decode },
}

/// Everything that a local run needs, verified.
pub struct Model {
    pub profile: Profile,
    pub calibration: Calibration,
    /// Never resolved: ONNX Runtime looks for external data beside the link, as a hub cache has it.
    pub weights_path: PathBuf,
    pub weights: Weights,
    pub info: PackageInfo,
}

impl Weights {
    pub fn engine(&self) -> Engine {
        match self {
            Self::Onnx { .. } => Engine::Onnx,
            Self::Gguf { .. } => Engine::Llama,
        }
    }

    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Onnx { graph, .. } => &graph.tensors,
            Self::Gguf { header, .. } => &header.tensors,
        }
    }

    pub fn baseline(&self) -> Baseline {
        match self {
            Self::Onnx { graph, .. } => Baseline {
                weight_only_int8: graph.dequantizes_weights && !graph.quantizes_activations,
                may_saturate: graph.quantizes_activations,
                ..Baseline::default()
            },
            Self::Gguf { decode, .. } => Baseline { decode: *decode, ..Baseline::default() },
        }
    }

    /// The types of the weight matrices: the narrow ones, if there are any.
    fn types(&self) -> Vec<String> {
        let narrow = weights::count_by_type(self.tensors().iter().filter(|tensor| tensor.is_narrow()));
        if narrow.is_empty() { vec!["F32".to_owned()] } else { narrow.into_keys().map(str::to_owned).collect() }
    }
}

fn manifest_in(folder: &Path) -> Option<PathBuf> {
    let present = |name: &str| Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
    MANIFEST_NAMES
        .into_iter()
        .find_map(present)
        .or_else(|| present(openjevx::GRAPH).map(|_| folder.join(openjevx::CONFIG)))
}

/// Whether `path` names a package and not a file of cases.
pub fn is_package(path: &Path) -> bool {
    if path.is_dir() { manifest_in(path).is_some() } else { MANIFEST_NAMES.iter().any(|name| path.ends_with(name)) }
}

/// The name of a package's folder, however the package was named.
pub fn folder_name(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let folder = if absolute.is_file() { absolute.parent().unwrap_or(&absolute) } else { &absolute };
    folder.file_name().map_or_else(|| "package".to_owned(), |name| name.to_string_lossy().into_owned())
}

/// The files that an output must not replace, as far as a possibly broken manifest tells.
pub fn files_of(path: &Path) -> Vec<PathBuf> {
    let manifest = if path.is_dir() { manifest_in(path) } else { Some(path.to_owned()) };
    let opened = manifest
        .iter()
        .filter(|path| is_package(path) || path.ends_with(openjevx::CONFIG))
        .flat_map(|path| Package::open(path, &OpenOptions::default()));
    opened.flat_map(|package| package.files()).chain(manifest.clone()).collect()
}

fn no_manifest(folder: &Path) -> Failure {
    if let Err(error) = fs::read_dir(folder) {
        return files::unreadable(folder, &error);
    }
    Failure::invalid(
        format!("{} has no noulxp.json, odxp.json or {}", folder.display(), openjevx::GRAPH),
        "finish copying the package, or name a package's folder, its manifest, or a folder of packages",
    )
}

fn not_a_manifest(file: &Path) -> Option<Failure> {
    let (what, next) = match file.extension().and_then(|extension| extension.to_str()) {
        Some("onnx" | "gguf" | "safetensors") => (
            "a file of weights, not a package",
            "name the package's folder, which has a manifest; `noulxp export` makes one",
        ),
        _ if discover::is_archive(file) => {
            ("an archive, which may hold a model", "unpack it, or move it out of the folder")
        }
        _ => return None,
    };
    Some(Failure::invalid(format!("{} is {what}", file.display()), next))
}

impl Package {
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        let manifest_path = match fs::metadata(path).map_err(|error| files::unreadable(path, &error))?.is_dir() {
            false if path.ends_with(openjevx::GRAPH) => path.with_file_name(openjevx::CONFIG),
            false => not_a_manifest(path).map_or(Ok(path.to_owned()), Err)?,
            true => manifest_in(path).ok_or_else(|| no_manifest(path))?,
        };
        let (format, info) = if manifest_path.ends_with(openjevx::CONFIG) {
            openjevx::open(&manifest_path).map(|(config, info)| (Format::OpenJevX(config), info))?
        } else {
            Manifest::read(&manifest_path).map(|(manifest, info)| (Format::NoulXp(Box::new(manifest)), info))?
        };
        let info = PackageInfo {
            path: folder_name(path),
            manifest_sha256: Some(files::sha256_of_file(&manifest_path)?),
            ..info
        };
        Ok(Self { root: manifest_path.with_file_name(""), manifest_path, format, options: options.clone(), info })
    }

    pub fn engine(&self) -> Engine {
        match &self.format {
            Format::NoulXp(manifest) => manifest.engine(),
            Format::OpenJevX(_) => Engine::Onnx,
        }
    }

    /// The manifest, and every file that it names.
    pub fn files(&self) -> Vec<PathBuf> {
        let named = match &self.format {
            Format::NoulXp(manifest) => manifest.entries().map(|(_, entry)| self.root.join(&entry.path)).collect(),
            Format::OpenJevX(_) => [openjevx::GRAPH, openjevx::TOKENIZER].map(|name| self.root.join(name)).to_vec(),
        };
        [named, vec![self.manifest_path.clone()]].concat()
    }

    /// `run`, saying which package it is of.
    pub fn describe(&self, mut run: Run) -> Run {
        run.package = self.info.clone();
        run.runtime.profile = self.info.profile.clone();
        if let Format::NoulXp(manifest) = &self.format {
            run.standard = manifest.standard.clone();
        }
        if self.options.skip_hashes {
            run.narrowed.push(Narrowing::NoHashes);
        }
        run
    }

    pub fn model(&self) -> Result<Model> {
        let mut model = match &self.format {
            Format::NoulXp(manifest) => self.noulxp_model(manifest)?,
            Format::OpenJevX(config) => self.openjevx_model(config)?,
        };
        model.info.weight_types = model.weights.types();
        Ok(model)
    }

    pub fn calibration(&self) -> Result<Calibration> {
        let (path, calibration) = match &self.format {
            Format::NoulXp(manifest) => {
                let path = self.root.join(&manifest.calibration.path);
                hashes::check_present(&path)?;
                let calibration: Calibration = files::read_json(&path, &limits::SETTINGS_FILE)?;
                (path, calibration.checked())
            }
            Format::OpenJevX(config) => (self.manifest_path.clone(), config.calibration()),
        };
        calibration.map_err(|failure| failure.at(path.display()))
    }

    /// The package's own conformance file, if it has one.
    pub fn conformance(&self) -> Result<Option<Run>> {
        match &self.format {
            Format::NoulXp(manifest) => {
                manifest.conformance.as_ref().map(|entry| self.read_conformance(entry)).transpose()
            }
            Format::OpenJevX(_) => Ok(None),
        }
    }

    pub fn path(&self) -> &Path {
        if self.root.as_os_str().is_empty() { Path::new(".") } else { self.root.components().as_path() }
    }
}

/// Provenance in any shape, as names and texts.
pub fn flatten_provenance(provenance: &serde_json::Map<String, serde_json::Value>) -> Assignments {
    let mut flat = Assignments::new();
    for (name, value) in provenance {
        match value {
            serde_json::Value::Object(inner) => flat.extend(flatten_provenance(inner)),
            serde_json::Value::String(text) => _ = flat.insert(name.clone(), text.clone()),
            other => _ = flat.insert(name.clone(), other.to_string()),
        }
    }
    flat
}
