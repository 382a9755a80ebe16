//! Reading users' files and folders, hashing them, and writing ours atomically.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io};

use atomic_write_file::AtomicWriteFile;
use fancy_regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::private::private;
use crate::util::limits::Limit;
use crate::util::{Failure, Result};

pub const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// The first bytes of files that people keep requests in, each format's name, and what to do with it.
const BINARY_FORMATS: [(&[u8], &str, &str); 7] = [
    (b"PAR1", "a Parquet file", "export it as CSV or JSON Lines, as pandas' `read_parquet(FILE).to_csv(OUT)` does"),
    (b"ARROW1", "an Arrow file", "export it as CSV or JSON Lines"),
    (b"PK\x03\x04", "an xlsx workbook or another zip archive", "save the sheet as CSV, or unpack the archive"),
    (b"\xd0\xcf\x11\xe0", "an xls workbook", "save the sheet as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "decompress it with `zstd -d`, or compress it with gzip"),
    (b"\xfd7zXZ", "compressed with xz", "decompress it with `xz -d`, or compress it with gzip"),
    (b"BZh", "compressed with bzip2", "decompress it with `bzip2 -d`, or compress it with gzip"),
];
const LFS_MAGIC: &[u8] = b"version https://git-lfs";

/// `-` means stdin or stdout.
pub fn is_stdio(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn is_stdout(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|name| path.as_os_str() == *name)
}

/// The first KiB of a regular file, or an empty string for anything else.
pub fn start_of(path: &Path) -> String {
    let mut start = Vec::new();
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    }
    String::from_utf8_lossy(&start).into_owned()
}

/// Rejects a pipe, which would hang the reader, and a Git LFS pointer, whose parse error would hide the cause.
pub fn check_present(path: &Path) -> Result<()> {
    let unreadable = |error| unreadable(path, &error);
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(Failure::invalid(
            format!("{} is not a file", path.display()),
            "replace it with a regular file, or download it again",
        ));
    }
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start)).map_err(unreadable)?;
    refuse_lfs_pointer(path, &start)
}

/// Follows a chain of symlinks to its end, even if the target does not exist yet.
pub fn link_target(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let follow = |path: &PathBuf| Some(path.with_file_name("").join(fs::read_link(path).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).last().unwrap_or_default()
}

pub fn unreadable(path: &Path, error: &io::Error) -> Failure {
    let next = match error.kind() {
        io::ErrorKind::NotFound => "check the path, or download the file again",
        _ => "check the file and its permissions",
    };
    Failure::invalid(format!("cannot read {}: {error}", path.display()), next)
}

/// Reads a file or stdin, and decompresses it if it is gzipped.
pub fn read_bytes(path: &Path, limit: &Limit) -> Result<Vec<u8>> {
    let unreadable = |error| unreadable(path, &error);
    let admit = |size| limit.admit(size).map_err(|failure| failure.at(path.display()));
    let source: Box<dyn Read> = if is_stdio(path) {
        Box::new(io::stdin())
    } else {
        admit(fs::metadata(path).map_err(unreadable)?.len() as usize)?;
        Box::new(File::open(path).map_err(unreadable)?)
    };
    let mut source = BufReader::new(source);
    let is_gzip = source.fill_buf().map_err(unreadable)?.starts_with(GZIP_MAGIC);
    let source: Box<dyn Read> =
        if is_gzip { Box::new(flate2::bufread::MultiGzDecoder::new(source)) } else { Box::new(source) };
    let mut bytes = Vec::new();
    source.take(limit.most as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    admit(bytes.len())?;
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

pub fn read_text(path: &Path, limit: &Limit) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        if let Some((_, format, next)) = BINARY_FORMATS.iter().find(|(magic, ..)| bytes.starts_with(magic)) {
            return Err(Failure::invalid(
                format!("{} is {format}, which driftgate does not read", path.display()),
                *next,
            ));
        }
        let line = text.split(['\u{fffd}', '\0']).next().map_or(0, |valid| valid.matches('\n').count()) + 1;
        let message = format!("{} line {line}: not {} text", path.display(), encoding.name());
        return Err(Failure::invalid(message, "save the file as UTF-8"));
    }
    Ok(text.into_owned())
}

fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if !start.starts_with(LFS_MAGIC) {
        return Ok(());
    }
    let pointer = String::from_utf8_lossy(start);
    let size = pointer.lines().find_map(|line| line.strip_prefix("size ")).unwrap_or("?").trim();
    Err(Failure::invalid(
        format!("{} is a Git LFS pointer of {} bytes, not the file of {size} bytes", path.display(), start.len()),
        "run `git lfs pull` in the repository that holds it",
    ))
}

/// Parses JSON. An error includes the path of the invalid field.
pub fn parse_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    let invalid = |message: String| Failure::invalid(message, "correct the file, or download it again");
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| invalid(describe_json_error(&error)))?;
    json.end().map_err(|error| invalid(format!("not JSON: {error}")))?;
    Ok(value)
}

/// serde quotes the value that it did not expect, and a path may hold the keys of a map.
fn describe_json_error(error: &serde_path_to_error::Error<serde_json::Error>) -> String {
    let (inner, text) = (error.inner(), error.inner().to_string());
    let place = error.path().iter().next().map_or(String::new(), |_| format!("{}: ", private(error.path())));
    match (inner.is_data(), text.rsplit_once(", expected ")) {
        (false, _) => format!("not JSON: {place}{text}"),
        (true, Some((found, expected))) => format!("{place}{}, expected {expected}", private(found)),
        (true, None) => format!("{place}{text}"),
    }
}

pub fn read_json<T: for<'a> Deserialize<'a>>(path: &Path, limit: &Limit) -> Result<T> {
    parse_json(&read_text(path, limit)?).map_err(|failure| failure.at(path.display()))
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn sha256_of_file(path: &Path) -> Result<String> {
    File::open(path).and_then(sha256_of_stream).map_err(|error| unreadable(path, &error))
}

pub fn sha256_of_stream(stream: impl Read) -> io::Result<String> {
    copy_and_hash(stream, &mut io::sink())
}

pub fn copy_and_hash(stream: impl Read, copy: &mut dyn Write) -> io::Result<String> {
    let (mut stream, mut hasher) = (BufReader::with_capacity(1 << 18, stream), Sha256::new());
    while let block @ [_, ..] = stream.fill_buf()? {
        hasher.update(block);
        copy.write_all(block)?;
        let length = block.len();
        stream.consume(length);
    }
    Ok(hex::encode(hasher.finalize()))
}

pub fn same_file(a: &Path, b: &Path) -> bool {
    // A file that does not exist yet is identified by its folder and its name.
    let in_folder =
        |path: &Path| Some(fs::canonicalize(std::path::absolute(path).ok()?.parent()?).ok()?.join(path.file_name()?));
    let resolved = |path: &Path| fs::canonicalize(path).ok().or_else(|| in_folder(path));
    a == b || resolved(a).is_some_and(|a| Some(a) == resolved(b))
}

/// Whether `path` is a device or a pipe. These are written once and in place, since a rename would replace them.
pub fn is_stream(path: &Path) -> bool {
    is_stdout(path) || path.starts_with("/dev/fd") || path.parent() == Some(Path::new("/dev")) || {
        fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
    }
}

pub fn unwritable(path: &Path, error: &io::Error) -> Failure {
    let message = format!("cannot write {}: {error}", path.display());
    Failure::could_not_run(message, "check that its folder is writable and has free space")
}

/// Creates nothing. A missing folder is writable if its nearest existing ancestor is.
pub fn check_writable(path: &Path) -> Result<()> {
    let target = link_target(path);
    let is_missing = |path: &&Path| !path.as_os_str().is_empty() && path.symlink_metadata().is_err();
    let first_missing = target.ancestors().take_while(is_missing).last().unwrap_or(&target);
    let opened = match is_stream(path) {
        true if path.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        true => Ok(()),
        false => AtomicWriteFile::open(first_missing).and_then(AtomicWriteFile::discard),
    };
    opened.map_err(|error| unwritable(path, &error))
}

/// Returns the folder of `file`, which is created if it is missing.
pub(super) fn make_folder_for(file: &Path) -> io::Result<PathBuf> {
    let folder = std::path::absolute(file)?.with_file_name("");
    fs::create_dir_all(&folder).map(|()| folder)
}

/// Writes a file's contents.
pub trait Fill: FnOnce(&mut dyn Write) -> io::Result<()> {}
impl<F: FnOnce(&mut dyn Write) -> io::Result<()>> Fill for F {}

pub fn text(text: &str) -> impl Fill {
    |sink: &mut dyn Write| sink.write_all(text.as_bytes())
}

pub fn json(value: &impl Serialize) -> impl Fill {
    move |sink: &mut dyn Write| {
        serde_json::to_writer_pretty(&mut *sink, value)?;
        sink.write_all(b"\n")
    }
}

pub(super) fn buffered(sink: &mut dyn Write, fill: impl Fill) -> io::Result<()> {
    let mut sink = BufWriter::new(sink);
    fill(&mut sink)?;
    sink.flush()
}

/// Writes a regular file atomically: readers see either the old contents or the new.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = if is_stdout(path) {
        buffered(&mut io::stdout().lock(), fill)
    } else if is_stream(path) {
        open_stream(path).and_then(|mut file| buffered(&mut file, fill))
    } else {
        let target = link_target(path);
        let file = make_folder_for(&target).and_then(|_| AtomicWriteFile::open(&target));
        file.and_then(|mut file| buffered(&mut file, fill).and_then(|()| file.commit()))
    };
    written.map_err(|error| unwritable(path, &error))
}

/// Opens with a timeout, since opening a FIFO blocks forever if it has no reader.
fn open_stream(path: &Path) -> io::Result<File> {
    const READER_WAIT: Duration = Duration::from_secs(3);
    let began = Instant::now();
    loop {
        match File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path) {
            // Holding this open keeps the reader connected, so the second open does not block.
            Ok(_held) => return File::options().append(true).open(path),
            Err(error) if error.raw_os_error() != Some(libc::ENXIO) => return Err(error),
            Err(_) if began.elapsed() > READER_WAIT => return Err(io::Error::other("nothing is reading from it")),
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

pub fn write_text(path: &Path, contents: &str) -> Result<()> {
    write_with(path, text(contents))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_with(path, json(value))
}

/// Entries that tools create, which are never a model or a run.
const HOUSEKEEPING: [&str; 6] = [".git", ".gitattributes", ".gitignore", ".gitkeep", ".DS_Store", "lost+found"];

/// Lists a folder, sorted. Any error fails the whole listing, since a partial one would look complete.
pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.retain(|path| !HOUSEKEEPING.iter().any(|name| path.ends_with(name)));
    entries.sort();
    Ok(entries)
}

/// The files and folders seen so far, with symlinks resolved.
#[derive(Default)]
pub struct Visited(HashSet<PathBuf>);

impl Visited {
    pub fn is_new(&mut self, path: &Path) -> bool {
        self.0.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()))
    }
}

/// Waits for any other driftgate that is editing `path`, and holds it off until the result is dropped. The lock is on
/// the folder, since writing replaces the file. Some network filesystems have no such locks.
pub fn lock(path: &Path) -> Option<File> {
    let folder = File::open(make_folder_for(&link_target(path)).ok()?).ok()?;
    folder.lock().ok().map(|()| folder)
}

/// Python writes `NaN` and `Infinity`, which are not JSON. This replaces them with null, except inside strings.
pub fn without_python_floats(text: &str) -> Cow<'_, str> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"("(?:[^"\\]|\\.)*")|-?Infinity|NaN"#).expect("the pattern is valid"));
    TOKEN.replace_all(text, |found: &Captures<str>| found.get(1).map_or("null", |string| string.as_str()).to_owned())
}
