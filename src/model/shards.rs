//! A GGUF that is split into files named `NAME-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use super::weights::Gguf;
use crate::util::{Failure, Result, files};

/// Returns the common prefix, the shard number and the shard count.
fn split_name(path: &Path) -> Option<(&str, u32, u32)> {
    let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (name, number) = rest.rsplit_once('-')?;
    let five_digits = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    Some((name, five_digits(number)?, five_digits(count)?))
}

/// All shards of the model that `path` belongs to, derived from its name. They may not exist.
pub fn all(path: &Path) -> Vec<PathBuf> {
    let Some((name, _, count @ 1..)) = split_name(path) else { return vec![path.to_owned()] };
    (1..=count).map(|number| path.with_file_name(format!("{name}-{number:05}-of-{count:05}.gguf"))).collect()
}

pub fn first(path: &Path) -> PathBuf {
    all(path).swap_remove(0)
}

/// Reads the first shard's header, and appends the tensors of the other shards.
pub fn read(path: &Path) -> Result<Gguf> {
    let shards = all(path);
    if shards[0] != path {
        let message = format!("{} is not the first shard, which is the one that llama.cpp loads", path.display());
        return Err(Failure::invalid(message, format!("pass {}", shards[0].display())));
    }
    files::check_present(path)?;
    let mut header = Gguf::read_shard(path)?;
    let (stated, named) = (header.shards(), shards.len());
    if stated != named as u64 {
        let message =
            format!("{} belongs to a model with {stated} shards, but its name implies {named}", path.display());
        let next = format!("pass the first shard as NAME-00001-of-{stated:05}.gguf, without resolving symlinks");
        return Err(Failure::invalid(message, next));
    }
    for (number, shard) in (0..).zip(&shards) {
        if !shard.exists() {
            let message = format!("shard {} of {} is missing: {}", number + 1, shards.len(), shard.display());
            return Err(Failure::invalid(message, "download it, and put it next to the first shard"));
        }
        files::check_present(shard)?;
        let part = if number == 0 { &header } else { &Gguf::read_shard(shard)? };
        if part.number("split.no").unwrap_or(0) != number || part.shards() != stated {
            let message = format!("{} is not shard {} of this model", shard.display(), number + 1);
            return Err(Failure::invalid(message, "download the shards again, and keep their names"));
        }
        let later = if number == 0 { Vec::new() } else { part.tensors.clone() };
        header.tensors.extend(later);
    }
    Ok(header)
}
