//! Reads NumPy's `.npy` and `.npz` files. Nothing is ever unpickled.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr};

use crate::task::arrays::{Array, Arrays, DType, element_count};
use crate::util::{Failure, Result, files, limits, private};

fn damaged(problem: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("not a valid NumPy file: {}", private(problem)), "save it again with numpy.savez")
}

pub fn pickled() -> Failure {
    let next = "save plain arrays with numpy.savez, converting objects with .astype(str) or .astype('float32')";
    Failure::invalid("this is a pickle, which driftgate never loads, since a pickle can run any code", next)
}

fn dtype_of(stored: &TypeStr) -> Option<DType> {
    let family = match stored.type_char() {
        TypeChar::Bool => return Some(DType::Bool),
        TypeChar::ByteStr | TypeChar::UnicodeStr => return Some(DType::String),
        TypeChar::Float => "float",
        TypeChar::Int => "int",
        TypeChar::Uint => "uint",
        _ => return None,
    };
    format!("{family}{}", 8 * stored.size_field()).parse().ok()
}

/// `room` is how many more bytes the file may unpack to.
pub fn read_npy(mut source: impl Read, room: &mut usize) -> Result<Array> {
    let header = NpyHeader::from_reader(&mut source).map_err(damaged)?;
    let unsupported = || {
        let next = "save it as floats, integers, booleans or strings; use safetensors for bfloat16 and float8";
        Failure::invalid(format!("the NumPy type {} is not supported", private(header.dtype().descr())), next)
    };
    let stored = match header.dtype() {
        _ if header.uses_pickled_array() => return Err(pickled()),
        npyz::DType::Plain(stored) => stored,
        _ => return Err(unsupported()),
    };
    let (dtype, width) = dtype_of(&stored).zip(stored.num_bytes().filter(|&it| it > 0)).ok_or_else(unsupported)?;
    let shape = Vec::from_iter(header.shape().iter().map(|&length| length as usize));
    let length = element_count(&shape)?.saturating_mul(width);
    limits::ARRAY_FILE.admit((limits::ARRAY_FILE.most - *room).saturating_add(length))?;
    *room -= length;
    // Reading to the end also verifies an archive's checksum.
    let mut bytes = Vec::new();
    source.take(length as u64 + 1).read_to_end(&mut bytes).map_err(damaged)?;
    if bytes.len() != length {
        return Err(damaged(format_args!("its data is not the {length} bytes of one array of {dtype} {shape:?}")));
    }
    let is_unicode = stored.type_char() == TypeChar::UnicodeStr;
    if stored.endianness() == Endianness::Big && (is_unicode || dtype != DType::String) {
        bytes.chunks_mut(if is_unicode { 4 } else { width }).for_each(<[u8]>::reverse);
    }
    let array = match dtype {
        DType::String => {
            Array::of_strings(shape, bytes.chunks(width).map(|it| text_of(it, is_unicode)).collect::<Result<Vec<_>>>()?)
        }
        _ => Array::new(dtype, shape, bytes),
    };
    if header.order() == Order::Fortran { array?.into_c_order() } else { array }
}

/// NumPy pads each string with zeros.
fn text_of(padded: &[u8], is_unicode: bool) -> Result<String> {
    let text = match is_unicode {
        true => padded.as_chunks().0.iter().map(|&code| char::from_u32(u32::from_le_bytes(code))).collect(),
        false => String::from_utf8(padded.to_vec()).ok(),
    };
    Ok(text.ok_or_else(|| damaged("a string is not valid Unicode"))?.trim_end_matches('\0').to_owned())
}

pub fn read_npz(path: &Path) -> Result<Arrays> {
    let file = File::open(path).map_err(|error| files::unreadable(path, &error))?;
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    limits::ARRAY_FILE.admit(archive.decompressed_size().unwrap_or(0).min(usize::MAX as u128) as usize)?;
    let (mut arrays, mut room) = (Arrays::new(), limits::ARRAY_FILE.most);
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(damaged)?;
        let file_name = member.name().map_err(damaged)?.to_string();
        let name = match file_name.strip_suffix(".npy") {
            Some(name) => name.to_owned(),
            None if file_name.ends_with(".pkl") => return Err(pickled()),
            None => return Err(damaged(format_args!("it holds {file_name}"))),
        };
        let array = read_npy(member, &mut room).map_err(|failure| failure.at(private(&name)))?;
        arrays.insert(name, array);
    }
    Ok(arrays)
}
