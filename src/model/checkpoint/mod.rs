//! A PyTorch checkpoint: a folder that transformers, sentence-transformers or timm loads.

mod text;
mod vision;

use std::path::{Path, PathBuf};

use vision::VisionCheckpoint;

use super::detection::{DetectedConfig, OpenOptions, Stated};
use super::hub::{Config, Layout, TextFiles, TokenizerFiles};
use super::paths::Contents;
use super::vision::VisionFiles;
use super::weights::{Checkpoint, shards_of, tensors_in};
use super::{Head, Weights};
use crate::task::Task;
use crate::task::arrays::Interface;
use crate::util::{Failure, Result, files};

enum Kind {
    Text(Box<TextFiles>),
    Vision(Box<VisionCheckpoint>),
}

pub struct CheckpointFolder {
    path: PathBuf,
    shards: Vec<PathBuf>,
    opened: Vec<(String, PathBuf)>,
    kind: Kind,
    has_own_code: bool,
}

/// Whether a checkpoint's library may read a file of this name, which driftgate itself does not.
pub fn is_read_by_its_library(name: &str) -> bool {
    ["vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "adapter_config.json"].contains(&name)
        || name.starts_with("adapter_model.")
        || [".model", ".tiktoken", ".spm"].iter().any(|extension| name.ends_with(extension))
}

impl CheckpointFolder {
    /// `path` is the weights file, or the index of its shards.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        let folder = path.with_file_name(".");
        let Some(loaded) = Contents::of(&folder).checkpoint else {
            let message = format!("{} has no config.json beside it", path.display());
            return Err(Failure::invalid(message, "finish copying the model's folder"));
        };
        if loaded.file_name() != path.file_name() {
            let message = format!("transformers would load {}, and not {}", loaded.display(), path.display());
            return Err(Failure::invalid(message, "pass that file, or move it out of the folder"));
        }
        if options.tokenizer.is_some() {
            return Err(Failure::usage("a checkpoint uses its own tokenizer", "remove --tokenizer"));
        }
        let mut layout = Layout::of(path, Some(&path.with_file_name("")));
        let config: Config = layout.read("config", "config.json")?.expect("a checkpoint has one");
        let mut has_own_code = config.has_own_code();
        let kind = match VisionCheckpoint::open(path)? {
            Some(vision) => {
                layout.opened.clone_from(&vision.files.opened);
                Kind::Vision(vision.into())
            }
            None => {
                let tokenizer =
                    layout.find("tokenizer", "tokenizer.json").unwrap_or(path.with_file_name("tokenizer.json"));
                let tokenizer = TokenizerFiles::read(&mut layout, tokenizer, false)?;
                has_own_code |= tokenizer.has_own_code();
                Kind::Text(TextFiles::read(&mut layout, config, tokenizer)?.into())
            }
        };
        let mut own =
            Self { path: path.to_owned(), shards: shards_of(path)?, opened: layout.opened, kind, has_own_code };
        own.opened.extend(own.other_files());
        Ok(own)
    }

    /// Their roles are their names.
    fn other_files(&self) -> Vec<(String, PathBuf)> {
        let folder = self.path.with_file_name(".");
        let entries = |inner: &str| files::entries(&folder.join(inner)).unwrap_or_default();
        let name = |path: &PathBuf| path.strip_prefix(&folder).unwrap_or(path).display().to_string();
        let is_read =
            |path: &PathBuf| is_read_by_its_library(&name(path)) || (self.has_own_code && name(path).ends_with(".py"));
        let mut all = Vec::from_iter(entries("").into_iter().filter(is_read));
        if let Kind::Text(text) = &self.kind {
            let with_weights = text.modules.listed().skip(1).filter(|(class, _)| !class.ends_with(".Pooling"));
            all.extend(with_weights.filter(|(_, inner)| !inner.is_empty()).flat_map(|(_, inner)| entries(inner)));
        }
        all.into_iter().filter(|path| !path.is_dir()).map(|path| (name(&path), path)).collect()
    }

    pub fn files(&self) -> Vec<(String, PathBuf)> {
        let shards = self.shards.iter().filter(|shard| **shard != self.path).zip(1..);
        let shards = shards.map(|(shard, number)| (format!("weights shard {number}"), shard.clone()));
        [("weights".to_owned(), self.path.clone())].into_iter().chain(shards).chain(self.opened.clone()).collect()
    }

    pub fn vision(&self) -> Option<&VisionFiles> {
        if let Kind::Vision(vision) = &self.kind { Some(&vision.files) } else { None }
    }

    pub fn interface(&self) -> Option<Interface> {
        if let Kind::Vision(vision) = &self.kind { Some(vision.interface.clone()) } else { None }
    }

    pub fn has_chat_template(&self) -> bool {
        matches!(&self.kind, Kind::Text(text) if text.chat_template.is_some())
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        let task = match &self.kind {
            Kind::Text(files) => text::task(files, options),
            Kind::Vision(vision) => vision.task(options),
        };
        task.map_err(|failure| failure.at(self.path.display()))
    }

    pub fn load(&self, task: Task, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let tensors = self.shards.iter().map(|shard| tensors_in(shard)).collect::<Result<Vec<_>>>()?;
        let tensors = tensors.into_iter().flatten().map(|(tensor, _)| tensor).collect();
        let folder = std::path::absolute(&self.path).unwrap_or_default().with_file_name("");
        let ((head, loader), vocabulary_size) = match &self.kind {
            Kind::Text(files) => (text::load(files, folder, task, detected)?, files.config.vocab_size.unwrap_or(0)),
            Kind::Vision(vision) => (vision.load(folder, task, detected)?, 0),
        };
        Ok((
            head,
            Weights::Torch(
                Checkpoint {
                    loader,
                    shards: self.shards.clone(),
                    tensors,
                    vocabulary_size,
                    has_own_code: self.has_own_code,
                }
                .into(),
            ),
        ))
    }
}
