//! Finds the files of requests in a folder, at any depth.

use std::path::{Path, PathBuf};

use crate::util::files::Visited;
use crate::util::{Result, files, private, some_of, warn};

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

#[derive(Default)]
pub struct Listing {
    pub found: Vec<PathBuf>,
    left_out: Vec<PathBuf>,
    visited: Visited,
}

impl Listing {
    pub fn of(folder: &Path, is_wanted: fn(&Path) -> bool) -> Result<Self> {
        let mut listing = Self::default();
        listing.add(folder, is_wanted).map(|()| listing)
    }

    fn add(&mut self, folder: &Path, is_wanted: fn(&Path) -> bool) -> Result<()> {
        let entries = if self.visited.is_new(folder) { files::entries(folder) } else { Ok(Vec::new()) };
        for entry in entries.map_err(|error| files::unreadable(folder, &error))? {
            // macOS puts a `._NAME` beside each file that it copies.
            let is_hidden = entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            match () {
                () if !is_hidden && entry.is_dir() => self.add(&entry, is_wanted)?,
                () if !is_hidden && is_wanted(&entry) => self.found.push(entry),
                () => self.left_out.push(entry),
            }
        }
        Ok(())
    }

    /// `wanted` is as in "a PNG file".
    pub fn warn_of_others(&self, wanted: &str) {
        if !self.left_out.is_empty() {
            let names = private(some_of(self.left_out.iter().map(|path| path.display()), 20));
            warn(format_args!("left out, since that is not {wanted}: {names}"));
        }
    }
}
