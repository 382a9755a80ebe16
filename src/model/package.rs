//! A package in any of its formats.

use std::fs;
use std::path::{Path, PathBuf};

use super::loaded::Model;
use super::manifest::Manifest;
use super::names::{folder_name, is_archive, is_package, manifest_in};
use super::noulxp::Folder;
use super::openjevx;
use super::options::OpenOptions;
use crate::failure::{Failure, Result};
use crate::files;
use crate::run::{Narrowing, PackageInfo, Run};
use crate::settings::Engine;
use crate::task::decision::{Calibration, OpenJevXConfig};

pub(super) enum Format {
    NoulXp(Box<Manifest>),
    OpenJevX(OpenJevXConfig),
}

/// A package whose manifest has been read. Its model and its reference are read only when they are needed.
pub struct Package {
    pub(super) root: PathBuf,
    pub(super) manifest_path: PathBuf,
    pub(super) format: Format,
    options: OpenOptions,
    pub info: PackageInfo,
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
        _ if is_archive(file) => ("an archive, which may hold a model", "unpack it, or move it out of the folder"),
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

    fn folder<'a>(&'a self, manifest: &'a Manifest) -> Folder<'a> {
        Folder { root: &self.root, manifest, info: &self.info, skip_hashes: self.options.skip_hashes }
    }

    pub fn model(&self) -> Result<Model> {
        let mut model = match &self.format {
            Format::NoulXp(manifest) => self.folder(manifest).model()?,
            Format::OpenJevX(config) => {
                openjevx::model(self.path(), config, self.calibration()?, &self.info, &self.options)?
            }
        };
        model.info.weight_types = model.weights.types();
        Ok(model)
    }

    pub fn calibration(&self) -> Result<Calibration> {
        match &self.format {
            Format::NoulXp(manifest) => self.folder(manifest).calibration(),
            Format::OpenJevX(config) => {
                config.calibration().map_err(|failure| failure.at(self.manifest_path.display()))
            }
        }
    }

    /// The package's own conformance file, if it has one.
    pub fn conformance(&self) -> Result<Option<Run>> {
        match &self.format {
            Format::NoulXp(manifest) => {
                manifest.conformance.as_ref().map(|entry| self.folder(manifest).conformance(entry)).transpose()
            }
            Format::OpenJevX(_) => Ok(None),
        }
    }

    pub fn path(&self) -> &Path {
        if self.root.as_os_str().is_empty() { Path::new(".") } else { self.root.components().as_path() }
    }
}
