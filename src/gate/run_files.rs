//! Finds the run files for `diff`. Anything that might be a run is kept, so that it fails if it cannot be read.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::run::is_arrays_file;
use crate::util::files;
use crate::util::files::Visited;

/// The extensions of notes and reports that people keep next to their runs.
const DOCUMENTS: [&str; 7] = ["md", "txt", "html", "xml", "log", "png", "sha256"];

#[derive(Default)]
pub struct RunFiles {
    /// Each file appears once, even if it was given several times.
    pub runs: Vec<PathBuf>,
    /// The given folders that contain no runs.
    pub empty: Vec<PathBuf>,
    pub left_out: Vec<PathBuf>,
}

impl RunFiles {
    /// `not_runs` lists the command's other inputs, which are skipped if a folder or a glob includes them.
    pub fn find(paths: &[PathBuf], not_runs: &[PathBuf]) -> Self {
        let (mut found, mut visited) = (Self::default(), Visited::default());
        for path in paths {
            let mut runs = Vec::new();
            if path.is_dir() {
                found.folder(path, &mut Visited::default(), &mut runs)
            } else {
                runs.push(path.clone())
            }
            found.left_out.extend(runs.extract_if(.., |run| not_runs.iter().any(|other| files::same_file(run, other))));
            if path.is_dir() && runs.is_empty() {
                found.empty.push(path.clone());
            }
            found.runs.extend(runs.into_iter().filter(|run| visited.is_new(run)));
        }
        found
    }

    fn folder(&mut self, folder: &Path, visited: &mut Visited, runs: &mut Vec<PathBuf>) {
        if !visited.is_new(folder) {
            return;
        }
        let Ok(entries) = files::entries(folder) else { return runs.push(folder.to_owned()) };
        if entries.is_empty() {
            self.left_out.push(folder.to_owned());
        }
        for entry in entries {
            match entry.is_dir() {
                true => self.folder(&entry, visited, runs),
                false if is_arrays_file(&entry) => {}
                false if is_document(&entry) => self.left_out.push(entry),
                false => runs.push(entry),
            }
        }
    }
}

/// Checks both the extension and the first bytes, since a run may be saved under any name.
fn is_document(path: &Path) -> bool {
    let mut start = Vec::new();
    let named = path.extension().is_some_and(|extension| DOCUMENTS.iter().any(|known| extension == *known));
    let readable =
        named && path.is_file() && File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).is_ok();
    let (text, ..) = encoding_rs::UTF_8.decode(&start);
    let first = text.trim_start().chars().next();
    readable && !start.starts_with(files::GZIP_MAGIC) && first.is_some_and(|first| first != '{')
}
