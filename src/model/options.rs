//! What the caller says about opening packages.

use std::path::PathBuf;

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub skip_hashes: bool,
    /// For an OpenJevX folder that has none.
    pub tokenizer: Option<PathBuf>,
}
