//! A GGUF that is split into files named `NAME-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use super::weights::Gguf;
use crate::util::{Failure, Result, files};

/// The name that the shards share, this one's number, and their count.
fn split_name(path: &Path) -> Option<(&str, u32, u32)> {
    let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (name, number) = rest.rsplit_once('-')?;
    let five_digits = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    Some((name, five_digits(number)?, five_digits(count)?))
}

/// Every file of the model that `path` is a file of, by their names alone.
pub fn all(path: &Path) -> Vec<PathBuf> {
    let Some((name, _, count @ 1..)) = split_name(path) else { return vec![path.to_owned()] };
    (1..=count).map(|number| path.with_file_name(format!("{name}-{number:05}-of-{count:05}.gguf"))).collect()
}

pub fn first(path: &Path) -> PathBuf {
    all(path).swap_remove(0)
}

/// The first shard's header, with the tensors of all.
pub fn read(path: &Path) -> Result<Gguf> {
    let shards = all(path);
    if shards[0] != path {
        let message = format!("{} is a later shard, and llama.cpp loads a model from its first", path.display());
        return Err(Failure::invalid(message, format!("name {}", shards[0].display())));
    }
    files::check_present(path)?;
    let mut header = Gguf::read_shard(path)?;
    let (stated, named) = (header.shards(), shards.len());
    if stated != named as u64 {
        let message = format!("{} is of a model in {stated} shards, and its name says {named}", path.display());
        let next =
            format!("name the first under its own name, NAME-00001-of-{stated:05}.gguf; a link's target has lost that");
        return Err(Failure::invalid(message, next));
    }
    for (number, shard) in (0..).zip(&shards) {
        if !shard.exists() {
            let message = format!("shard {} of {} is missing: {}", number + 1, shards.len(), shard.display());
            return Err(Failure::invalid(message, "download it, and put it beside the first"));
        }
        files::check_present(shard)?;
        let part = if number == 0 { &header } else { &Gguf::read_shard(shard)? };
        if part.number("split.no").unwrap_or(0) != number || part.shards() != stated {
            let message = format!("{} is not shard {} of this model", shard.display(), number + 1);
            return Err(Failure::invalid(message, "download the shards again, under their own names"));
        }
        let later = if number == 0 { Vec::new() } else { part.tensors.clone() };
        header.tensors.extend(later);
    }
    Ok(header)
}
