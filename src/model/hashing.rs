//! Hashes a model's files on another thread, so that a run can load the model meanwhile.

use std::sync::{Arc, LazyLock};

use crate::run::ModelInfo;
use crate::settings::Assignments;
use crate::util::{Result, files};

/// The hash of each file by its role, or `None` if a manifest lists them and they matched.
type Hashes = Result<Option<Assignments>>;
type Work = Box<dyn FnOnce() -> Hashes + Send>;

/// The default has nothing left to do.
#[derive(Clone, Default)]
pub struct Hashing(Option<Arc<LazyLock<Hashes, Work>>>);

impl Hashing {
    pub fn start(work: impl FnOnce() -> Hashes + Send + 'static) -> Self {
        let hashes = Arc::new(LazyLock::new(Box::new(work) as Work));
        let shared = Arc::clone(&hashes);
        std::thread::spawn(move || _ = LazyLock::force(&shared));
        Self(Some(hashes))
    }

    /// Waits for the hashes, and adds them to `info`.
    pub fn complete(&self, info: ModelInfo) -> Result<ModelInfo> {
        let hashes = self.0.as_deref().map_or(Ok(None), |hashes| LazyLock::force(hashes).clone());
        let Some(files) = hashes? else { return Ok(info) };
        let in_digest = files.iter().filter(|(role, _)| ModelInfo::is_in_digest(role));
        let listed: String = in_digest.map(|(role, hash)| format!("{hash}  {role}\n")).collect();
        let (manifest_sha256, weights_sha256) = (Some(files::sha256(listed)), files.get("weights").cloned());
        Ok(ModelInfo { manifest_sha256, weights_sha256, files, ..info })
    }
}
