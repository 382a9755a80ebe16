//! Per-tensor hashes, so that two weights files can be compared later without access to either.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;
use rayon::prelude::*;

use super::{Gguf, Tensor, layer_named_in, onnx_nodes, onnx_proto as proto, tensors_in};
use crate::run::{Digests, TensorDigest};
use crate::util::{Result, files, limits};

/// In hexadecimal digits.
const DIGEST_LENGTH: usize = 16;

fn digest_of_part(path: &Path, start: u64, length: u64) -> Result<String> {
    let unreadable = |error| files::unreadable(path, &error);
    let mut file = File::open(path).map_err(unreadable)?;
    file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
    Ok(files::sha256_of_stream(file.take(length)).map_err(unreadable)?[..DIGEST_LENGTH].to_owned())
}

fn of_shards(shards: &[PathBuf], read: impl Fn(&Path) -> Result<Vec<(Tensor, Range<u64>)>>) -> Result<Digests> {
    let mut digests = Digests::new();
    for path in shards {
        let digest = |(Tensor { name, element, .. }, bytes): (Tensor, Range<u64>)| {
            let (sha256, layer) = (digest_of_part(path, bytes.start, bytes.end - bytes.start)?, layer_named_in(&name));
            Ok((name, TensorDigest { element, layer, sha256 }))
        };
        digests.extend(read(path)?.into_par_iter().map(digest).collect::<Result<Vec<_>>>()?);
    }
    Ok(digests)
}

pub fn of_gguf(shards: &[PathBuf]) -> Result<Digests> {
    of_shards(shards, |path| Gguf::read_shard(path).map(|it| it.tensors.into_iter().zip(it.byte_ranges).collect()))
}

pub fn of_checkpoint(shards: &[PathBuf]) -> Result<Digests> {
    of_shards(shards, tensors_in)
}

/// Decodes only the `raw_data` that `proto::File` skips.
#[derive(Message)]
struct RawFile {
    #[prost(message, optional, tag = "7")]
    graph: Option<RawGraph>,
}

#[derive(Message)]
struct RawGraph {
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<RawTensor>,
}

#[derive(Message)]
struct RawTensor {
    #[prost(bytes = "bytes", tag = "9")]
    raw_data: Bytes,
}

pub fn of_onnx(path: &Path) -> Result<Digests> {
    let bytes = Bytes::from(files::read_bytes(path, &limits::ONNX_FILE)?);
    let graphs = proto::File::decode(bytes.clone()).ok().zip(RawFile::decode(bytes).ok());
    let Some((graph, raw)) = graphs.and_then(|(file, raw)| file.graph.zip(raw.graph)) else {
        return Err(super::damaged(path, "is not a valid ONNX graph"));
    };
    let (nodes, folder) = (onnx_nodes(&graph), path.with_file_name(""));
    // Iterate in reverse, so that the first node that uses a tensor determines its layer.
    let layers: HashMap<&String, Option<usize>> =
        nodes.iter().rev().flat_map(|node| node.weights.iter().map(|name| (name, node.layer))).collect();
    let digest = |(tensor, raw): (&proto::Tensor, &RawTensor)| {
        let entry = |key: &str| tensor.external_data.iter().find(|it| it.key == key).map(|it| it.value.as_str());
        let number = |key: &str| entry(key).and_then(|value| value.parse().ok());
        let (offset, length) = (number("offset").unwrap_or(0), number("length").unwrap_or(u64::MAX));
        let sha256 = match entry("location") {
            Some(location) => digest_of_part(&folder.join(location), offset, length)?,
            None if raw.raw_data.is_empty() => files::sha256(tensor.encode_to_vec())[..DIGEST_LENGTH].to_owned(),
            None => files::sha256(&raw.raw_data)[..DIGEST_LENGTH].to_owned(),
        };
        let layer = layer_named_in(&tensor.name).or_else(|| *layers.get(&tensor.name)?);
        Ok((tensor.name.clone(), TensorDigest { element: proto::element_name(tensor.element), layer, sha256 }))
    };
    let digests = graph.initializers.par_iter().zip(&raw.initializers).map(digest).collect::<Result<Vec<_>>>()?;
    Ok(digests.into_iter().collect())
}
