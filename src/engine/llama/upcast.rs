//! Copies a GGUF file with every float tensor converted to F32. llama.cpp's own quantizer skips some tensors.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{io, ptr, slice};

use llama_cpp_sys_2 as sys;

use super::dequantizing::type_traits;
use crate::engine::backend::Progress;
use crate::engine::protocol::GgufFile;
use crate::engine::system::c_path;
use crate::util::Failure;

/// How many values are converted at a time. Every type's block length divides it.
const PIECE: usize = 1 << 20;

/// A tensor's type, and its location in the file's data section.
struct Stored {
    element: sys::ggml_type,
    offset: u64,
    bytes: usize,
}

/// Merges all shards into one anonymous file, which the operating system removes however the process ends.
pub fn upcast(file: &GgufFile, progress: Progress) -> Result<File, Failure> {
    write_copy(file, progress).map_err(|error| {
        let message = format!("cannot convert {} to F32: {error}", file.path.display());
        Failure::could_not_run(message, "set TMPDIR to a folder with more room")
    })
}

fn write_copy(file: &GgufFile, progress: Progress) -> io::Result<File> {
    let (copy, mut header) = (tempfile::tempfile()?, Header::read(&file.path)?);
    let mut shards = vec![(File::open(&file.path)?, header.data_start(), header.tensors())];
    for path in &file.later_shards {
        let shard = Header::read(path)?;
        shards.push((File::open(path)?, shard.data_start(), shard.tensors()));
        header.join(&shard);
    }
    header.set_types_to_f32();
    let new_header = header.bytes();
    copy.write_all_at(&new_header, 0)?;
    let old_tensors =
        shards.iter().flat_map(|(source, start, tensors)| tensors.iter().map(move |old| (source, start, old)));
    for ((source, start, old), new) in old_tensors.zip(header.tensors()) {
        copy_tensor(old, (source, start + old.offset), (&copy, new_header.len() as u64 + new.offset))?;
        progress(0, 1);
    }
    Ok(copy)
}

fn copy_tensor(tensor: &Stored, (source, from): (&File, u64), (copy, mut to): (&File, u64)) -> io::Result<()> {
    let traits = type_traits(tensor.element);
    let block_length = traits.blck_size as usize;
    let piece_bytes = PIECE / block_length * traits.type_size;
    for start in (0..tensor.bytes).step_by(piece_bytes) {
        let mut piece = vec![0u8; piece_bytes.min(tensor.bytes - start)];
        source.read_exact_at(&mut piece, from + start as u64)?;
        let mut values;
        let bytes = match traits.to_float {
            // SAFETY: `piece` holds whole blocks, `values` has room for all their values, and any float is four bytes.
            Some(to_float) => unsafe {
                values = vec![0f32; piece.len() / traits.type_size * block_length];
                to_float(piece.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64);
                slice::from_raw_parts(values.as_ptr().cast(), size_of_val(&values[..]))
            },
            None => &piece[..],
        };
        copy.write_all_at(bytes, to)?;
        to += bytes.len() as u64;
    }
    Ok(())
}

/// A GGUF header in ggml's memory, and its tensors without their data. Both are valid until it is dropped.
struct Header(*mut sys::gguf_context, *mut sys::ggml_context);

impl Header {
    fn read(path: &Path) -> io::Result<Self> {
        let (path, mut tensors) = (c_path(path)?, ptr::null_mut());
        // SAFETY: the path is a C string, and `tensors` outlives the call.
        let header = unsafe {
            sys::gguf_init_from_file(path.as_ptr(), sys::gguf_init_params { no_alloc: true, ctx: &mut tensors })
        };
        if header.is_null() { Err(io::Error::other("ggml cannot read its header")) } else { Ok(Self(header, tensors)) }
    }

    /// Appends a later shard's tensors, and marks this header as unsharded.
    fn join(&mut self, shard: &Self) {
        // SAFETY: both headers are live, each name belongs to a tensor in the shard, and ggml copies its arguments.
        unsafe {
            for index in 0..sys::gguf_get_n_tensors(shard.0) {
                sys::gguf_add_tensor(self.0, sys::ggml_get_tensor(shard.1, sys::gguf_get_tensor_name(shard.0, index)));
            }
            sys::gguf_remove_key(self.0, c"split.count".as_ptr());
        }
    }

    fn data_start(&self) -> u64 {
        // SAFETY: the header is live.
        unsafe { sys::gguf_get_data_offset(self.0) as u64 }
    }

    fn tensors(&self) -> Vec<Stored> {
        // SAFETY: the header is live, and each index is below its count.
        unsafe {
            let stored = |index| Stored {
                element: sys::gguf_get_tensor_type(self.0, index),
                offset: sys::gguf_get_tensor_offset(self.0, index) as u64,
                bytes: sys::gguf_get_tensor_size(self.0, index),
            };
            (0..sys::gguf_get_n_tensors(self.0)).map(stored).collect()
        }
    }

    /// Integers have no conversion to float, and keep their type. ggml moves the later tensors' offsets itself.
    fn set_types_to_f32(&mut self) {
        for (index, tensor) in (0..).zip(self.tensors()) {
            if type_traits(tensor.element).to_float.is_some() {
                // SAFETY: the header is live, and owns the name.
                unsafe {
                    sys::gguf_set_tensor_type(self.0, sys::gguf_get_tensor_name(self.0, index), sys::GGML_TYPE_F32)
                };
            }
        }
    }

    /// The serialized header, including the padding before the data.
    fn bytes(&self) -> Vec<u8> {
        // SAFETY: the buffer has the size that ggml asked for.
        unsafe {
            let mut bytes = vec![0u8; sys::gguf_get_meta_size(self.0)];
            sys::gguf_get_meta_data(self.0, bytes.as_mut_ptr().cast());
            bytes
        }
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: each is freed once.
        unsafe {
            sys::gguf_free(self.0);
            sys::ggml_free(self.1);
        }
    }
}
