//! Parses a GGUF header. Many of the files that this rejects with a message would make llama.cpp abort.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::path::Path;

use super::{GgmlType, Tensor, damaged};
use crate::settings::Assignments;
use crate::util::{Failure, Result, files};

const FLOAT32: u32 = 6;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// Far larger than any valid header. It stops a corrupt count from making us read the whole file into memory.
const MAX_HEADER_BYTES: u64 = 256 << 20;

#[derive(Clone, Default)]
pub struct Gguf {
    pub tensors: Vec<Tensor>,
    /// The byte range of each tensor that is stored in this shard.
    pub(super) byte_ranges: Vec<Range<u64>>,
    pub vocabulary: Vec<String>,
    /// Scalar metadata. Arrays other than the vocabulary are skipped.
    numbers: HashMap<String, u64>,
    texts: HashMap<String, String>,
    /// The keys whose number is the bits of a float32.
    floats: HashSet<String>,
    /// Where the last tensor ends.
    size: u64,
}

impl Gguf {
    /// Reads a single-file model, and rejects a sharded one.
    pub fn read(path: &Path) -> Result<Self> {
        let gguf = Self::read_shard(path)?;
        if let shards @ 2.. = gguf.shards() {
            let message = format!("{} is one of {shards} shards, but a manifest can list only one", path.display());
            return Err(Failure::invalid(message, "merge them with `llama-gguf-split --merge`"));
        }
        Ok(gguf)
    }

    pub fn read_shard(path: &Path) -> Result<Self> {
        let unreadable = |error| files::unreadable(path, &error);
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let gguf = Header(BufReader::new(file).take(MAX_HEADER_BYTES)).parse().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged(path, "is truncated inside its GGUF header"),
            _ => damaged(path, format_args!("is not a valid GGUF file ({error})")),
        })?;
        if size < gguf.size {
            return Err(damaged(path, format_args!("is truncated: it has {size} of {} bytes", gguf.size)));
        }
        Ok(gguf)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.numbers.get(key).copied()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.texts.get(key).map(String::as_str)
    }

    /// The architecture's own keys, sorted.
    pub fn attributes(&self) -> Assignments {
        let shown = |key, bits: u64| {
            if self.floats.contains(key) { f32::from_bits(bits as u32).to_string() } else { bits.to_string() }
        };
        let numbers = self.numbers.iter().map(|(key, &bits)| (key.clone(), shown(key, bits)));
        let prefix = format!("{}.", self.text("general.architecture").unwrap_or_default());
        let sorted: BTreeMap<String, String> =
            numbers.chain(self.texts.clone()).filter(|(key, _)| key.starts_with(&prefix)).collect();
        sorted.into_iter().collect()
    }

    pub fn shards(&self) -> u64 {
        self.number("split.count").unwrap_or(1).max(1)
    }

    pub fn weight_bytes(&self) -> Option<u64> {
        (self.shards() == 1).then(|| self.byte_ranges.iter().map(|range| range.end - range.start).sum())
    }

    /// The size in bytes with every weight converted to F32.
    pub fn upcast_size(&self) -> u64 {
        self.tensors.iter().fold(0, |bytes, tensor| tensor.elements().saturating_mul(4).saturating_add(bytes))
    }

    /// How many tokens the model can embed.
    pub fn vocabulary_size(&self) -> u64 {
        let embeddings = self.tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
        embeddings.and_then(|tensor| tensor.dimensions.get(1).copied()).unwrap_or(self.vocabulary.len() as u64)
    }
}

struct Header<R>(io::Take<R>);

impl<R: Read + Seek> Header<R> {
    fn parse(mut self) -> io::Result<Gguf> {
        if self.number(4)? != u64::from(u32::from_le_bytes(*b"GGUF")) || !(2..=3).contains(&self.number(4)?) {
            return Err(io::Error::other("it does not start with GGUF version 2 or 3"));
        }
        let (tensor_count, key_count) = (self.number(8)?, self.number(8)?);
        let mut gguf = Gguf::default();
        for _ in 0..key_count {
            match (self.string()?.as_str(), self.number(4)? as u32) {
                (key, ARRAY) => {
                    let (kind, length) = (self.number(4)? as u32, self.number(8)?);
                    for _ in 0..length {
                        match (key, kind) {
                            ("tokenizer.ggml.tokens", STRING) => gguf.vocabulary.push(self.string()?),
                            _ => _ = self.scalar(kind)?,
                        }
                    }
                }
                (key, STRING) => _ = gguf.texts.insert(key.to_owned(), self.string()?),
                (key, kind) => {
                    gguf.floats.extend((kind == FLOAT32).then(|| key.to_owned()));
                    gguf.numbers.insert(key.to_owned(), self.scalar(kind)?);
                }
            }
        }
        let alignment = gguf.number("general.alignment").unwrap_or(32);
        for _ in 0..tensor_count {
            let (tensor, range) = self.tensor()?;
            gguf.tensors.push(tensor);
            gguf.byte_ranges.push(range);
        }
        let data_start = self.0.get_mut().stream_position()?.checked_next_multiple_of(alignment);
        let data_start = data_start.ok_or_else(|| io::Error::other("its alignment is invalid"))?;
        for range in &mut gguf.byte_ranges {
            *range = range.start.saturating_add(data_start)..range.end.saturating_add(data_start);
        }
        gguf.size = gguf.byte_ranges.iter().map(|range| range.end).fold(data_start, u64::max);
        Ok(gguf)
    }

    /// Returns a tensor and its byte range, relative to the start of the data section.
    fn tensor(&mut self) -> io::Result<(Tensor, Range<u64>)> {
        let (name, rank) = (self.string()?, self.number(4)?);
        if name.is_empty() || rank > 4 {
            return Err(io::Error::other("a tensor has no name, or more than 4 dimensions"));
        }
        let dimensions = (0..rank).map(|_| self.number(8)).collect::<io::Result<_>>()?;
        let (kind, offset) = (self.number(4)? as u32, self.number(8)?);
        let element = GgmlType::numbered(kind)
            .ok_or_else(|| io::Error::other(format!("tensor {name} has the unknown type {kind}")))?;
        let tensor = Tensor { name, element: element.name, dimensions };
        let end = (tensor.elements() / element.block_length).saturating_mul(element.block_bytes).saturating_add(offset);
        Ok((tensor, offset..end))
    }

    /// Returns a value's raw bits. A string is skipped and gives 0.
    fn scalar(&mut self, kind: u32) -> io::Result<u64> {
        match kind {
            0 | 1 | 7 => self.number(1),
            2 | 3 => self.number(2),
            4..=6 => self.number(4),
            10..=12 => self.number(8),
            STRING => self.string().map(|_| 0),
            _ => Err(io::Error::other(format!("a value has the unknown type {kind}"))),
        }
    }

    fn number(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn string(&mut self) -> io::Result<String> {
        let (length, mut bytes) = (self.number(8)?, Vec::new());
        if (self.0.by_ref().take(length).read_to_end(&mut bytes)? as u64) < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
