//! Large arrays stay on disk, where they are found by their SHA-256, so that memory does not grow with the requests.
//!
//! A hash names one content, whichever run or file it came from, so one index serves the whole process.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use super::{Failure, Result, files};

#[derive(Clone, Debug)]
pub(super) struct Location {
    file: Arc<File>,
    offset: u64,
    length: usize,
}

#[derive(Default)]
struct Index {
    locations: HashMap<String, Location>,
    /// A temporary file with no name, and its length.
    spool: Option<(Arc<File>, u64)>,
}

fn index() -> MutexGuard<'static, Index> {
    static INDEX: LazyLock<Mutex<Index>> = LazyLock::new(Mutex::default);
    INDEX.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Location {
    pub(super) fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.file.read_exact_at(&mut bytes, self.offset).map(|()| bytes)
    }
}

impl Index {
    fn append(&mut self, bytes: &[u8]) -> io::Result<Location> {
        let (file, end) = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert((tempfile::tempfile()?.into(), 0)),
        };
        file.write_all_at(bytes, *end)?;
        let offset = std::mem::replace(end, *end + bytes.len() as u64);
        Ok(Location { file: file.clone(), offset, length: bytes.len() })
    }
}

/// For bytes that are found by their location, and need no hash.
pub(super) fn append(bytes: &[u8]) -> io::Result<Location> {
    index().append(bytes)
}

/// Keeps the bytes until the process ends, and returns their hash.
pub fn keep(bytes: &[u8]) -> Result<String> {
    let (sha256, mut index) = (files::sha256(bytes), index());
    if !index.locations.contains_key(&sha256) {
        let location = index.append(bytes).map_err(|error| {
            let message = format!("cannot write an array to {}: {error}", std::env::temp_dir().display());
            Failure::could_not_run(message, "set TMPDIR to a folder with more free space")
        })?;
        index.locations.insert(sha256.clone(), location);
    }
    Ok(sha256)
}

/// Adds a part of a file to the index. Returns false if that part does not have this hash.
pub fn adopt(sha256: &str, file: &Arc<File>, offset: u64, length: usize) -> io::Result<bool> {
    let location = Location { file: file.clone(), offset, length };
    let is_intact = files::sha256(location.read()?) == sha256;
    index().locations.extend(is_intact.then(|| (sha256.to_owned(), location)));
    Ok(is_intact)
}

pub fn length(sha256: &str) -> Option<usize> {
    index().locations.get(sha256).map(|location| location.length)
}

pub fn read(sha256: &str) -> Result<Vec<u8>> {
    let location = index().locations.get(sha256).cloned().ok_or_else(|| {
        let message = "an array is given only by its hash, since a report does not hold large inputs";
        Failure::invalid(message, "use a reference from `driftgate record`, or pass the same inputs with --requests")
    })?;
    let next = "do not overwrite a reference while it is in use";
    location.read().map_err(|error| Failure::could_not_run(format!("cannot read an array again: {error}"), next))
}
