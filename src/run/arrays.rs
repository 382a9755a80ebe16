//! The binary file beside a reference, which holds its large inputs and outputs one after the other.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Run;
use crate::task::images::{ImageRequest, is_image};
use crate::task::tensors::inputs_of;
use crate::util::drafts::Draft;
use crate::util::{Failure, Result, blobs, files, limits};

const EXTENSION: &str = "arrays";

pub fn arrays_file(reference: &Path) -> PathBuf {
    reference.with_added_extension(EXTENSION)
}

/// Whether this is the file of arrays of a reference that is beside it.
pub fn is_arrays_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION) && path.with_extension("").is_file()
}

impl Run {
    /// The files of a reference, to be installed together.
    pub fn drafts(&self, path: &Path, may_replace: bool) -> Result<Vec<Draft>> {
        if self.takes_text() {
            return Ok(vec![Draft::new(path, may_replace, files::json(self))?]);
        }
        let run = self.clone().with_arrays_detached()?;
        if run.arrays.is_empty() {
            return Ok(vec![Draft::new(path, may_replace, files::json(&run))?]);
        }
        if files::is_stream(path) {
            let message = "this reference has large arrays, which go in a second file beside it";
            return Err(Failure::usage(message, "give --output a regular file"));
        }
        let write = |sink: &mut dyn Write| {
            run.arrays.keys().try_for_each(|sha256| sink.write_all(&blobs::read(sha256).map_err(io::Error::other)?))
        };
        Ok(vec![Draft::new(&arrays_file(path), may_replace, write)?, Draft::new(path, may_replace, files::json(&run))?])
    }

    fn with_arrays_detached(mut self) -> Result<Self> {
        let mut hashes = Vec::new();
        for result in &mut self.results {
            let mut inputs = match &result.request {
                Some(request) if is_image(request) => vec![ImageRequest::of(request)?.image],
                Some(request) => inputs_of(request)?.into_values().collect(),
                None => Vec::new(),
            };
            let outputs = result.answers.values_mut().filter_map(|answer| answer.tensor_mut());
            hashes.extend(inputs.iter_mut().chain(outputs).filter_map(|array| array.detach().map(str::to_owned)));
        }
        let with_length = |sha256: String| blobs::length(&sha256).map(|length| (sha256, length));
        Ok(Self { arrays: hashes.into_iter().filter_map(with_length).collect(), ..self })
    }

    /// Verifies the arrays of a run that was read from `path`, and makes them available.
    pub fn with_arrays_beside(self, path: &Path) -> Result<Self> {
        if self.arrays.is_empty() {
            return Ok(self);
        }
        let (path, next) = (arrays_file(path), "copy the reference's two files together, and keep their names alike");
        let unreadable = |error| Failure { next: next.into(), ..files::unreadable(&path, &error) };
        let other =
            || Failure::invalid(format!("{} is incomplete, or belongs to another recording", path.display()), next);
        files::check_present(&path)
            .map_err(|failure| if path.exists() { failure } else { Failure { next: next.into(), ..failure } })?;
        let (file, mut offset) = (Arc::new(File::open(&path).map_err(unreadable)?), 0);
        let total = self.arrays.values().fold(0_u64, |total, &length| total.saturating_add(length as u64));
        if file.metadata().map_err(unreadable)?.len() != total {
            return Err(other());
        }
        for (sha256, &length) in &self.arrays {
            limits::ARRAY_FILE.admit(length)?;
            blobs::adopt(sha256, &file, offset, length).map_err(unreadable)?.then_some(()).ok_or_else(other)?;
            offset += length as u64;
        }
        // A copy of the run, such as a report, has no such file beside it.
        Ok(Self { arrays: Default::default(), ..self })
    }
}
