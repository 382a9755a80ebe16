//! The weights files of a PyTorch checkpoint, and the tensors that their headers list.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Padding, Tensor, damaged};
use crate::util::{Failure, Result, files, limits};

/// In the order that transformers looks for them.
pub const CHECKPOINT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
/// The limit of the safetensors format.
const LONGEST_HEADER: u64 = 100_000_000;

pub struct Checkpoint {
    pub loader: CheckpointLoader,
    pub shards: Vec<PathBuf>,
    /// Empty for `pytorch_model.bin`, a pickle that only PyTorch reads.
    pub tensors: Vec<Tensor>,
    pub vocabulary_size: usize,
    /// Its configuration names Python files of the model's own.
    pub has_own_code: bool,
}

/// What the worker needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckpointLoader {
    pub folder: PathBuf,
    pub library: Library,
    /// One of transformers' `Auto` classes. Without one, the class is the architecture that config.json names.
    pub class: Option<String>,
    pub padding: Padding,
}

/// By its name for pip.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Library {
    Transformers,
    SentenceTransformers,
    Timm,
}

/// The files that hold the tensors: those that an index lists, or else `path` itself.
pub fn shards_of(path: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![path.to_owned()]);
    }
    let Index { weight_map } = files::read_json(path, &limits::TOKENIZER_FILE)?;
    let names = BTreeSet::from_iter(weight_map.into_values());
    if names.is_empty() || !names.iter().flat_map(|name| name.components()).all(|it| matches!(it, Component::Normal(_)))
    {
        let message = format!("{} lists no shard, or one outside its folder", path.display());
        return Err(Failure::invalid(message, "save the checkpoint again"));
    }
    Ok(names.iter().map(|name| path.with_file_name(name)).collect())
}

/// Each tensor of a shard, with the place of its bytes in that file.
pub fn tensors_in(shard: &Path) -> Result<Vec<(Tensor, Range<u64>)>> {
    files::check_present(shard)?;
    if shard.extension().is_none_or(|extension| extension != "safetensors") {
        return Ok(Vec::new());
    }
    let mut file = File::open(shard).map_err(|error| files::unreadable(shard, &error))?;
    let mut read = || -> anyhow::Result<_> {
        let (size, mut length) = (file.metadata()?.len(), [0; 8]);
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length).min(LONGEST_HEADER);
        let header: safetensors::tensor::Metadata =
            serde_json::from_reader(std::io::BufReader::new(file.by_ref().take(length)))?;
        anyhow::ensure!(
            size.checked_sub(8 + length) == Some(header.data_len() as u64),
            "its size is not that of its tensors"
        );
        Ok((header, 8 + length))
    };
    let (header, start) =
        read().map_err(|error| damaged(shard, format_args!("is not a valid safetensors file: {error}")))?;
    let tensor = |name: String| {
        let info = header.info(&name).expect("the name came from the header");
        let (dimensions, (first, end)) = (info.shape.iter().map(|&length| length as u64).collect(), info.data_offsets);
        (Tensor { name, element: info.dtype.to_string(), dimensions }, start + first as u64..start + end as u64)
    };
    Ok(header.offset_keys().into_iter().map(tensor).collect())
}
