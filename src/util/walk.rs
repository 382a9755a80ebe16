//! Listing a folder without losing anything: an entry that cannot be read is an entry too.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Kept by tools, and never a model or a run.
const HOUSEKEEPING: [&str; 6] = [".git", ".gitattributes", ".gitignore", ".gitkeep", ".DS_Store", "lost+found"];

/// A folder's entries, in order. One error fails the whole listing, since a part of it would look complete.
pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.retain(|path| !HOUSEKEEPING.iter().any(|name| path.ends_with(name)));
    entries.sort();
    Ok(entries)
}

/// Files and folders that have been seen, by whatever links they were reached.
#[derive(Default)]
pub struct Visited(HashSet<PathBuf>);

impl Visited {
    pub fn is_new(&mut self, path: &Path) -> bool {
        self.0.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()))
    }
}
