//! One commit of a repository, in the cache that huggingface_hub keeps too.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::client::{Client, Listing, Sibling, home, is_on, variable};
use crate::model::hub_id::{HubId, is_commit};
use crate::util::{Failure, Outcome, Result, files, limits};

const OFFLINE: &str = "HF_HUB_OFFLINE";

/// By repository and revision. A branch that moves during a command must not give it two commits.
static LISTED: Mutex<BTreeMap<(String, String), Listing>> = Mutex::new(BTreeMap::new());

pub struct Snapshot {
    repository: String,
    /// The repository's folder in the cache.
    root: PathBuf,
    listing: Listing,
    client: Client,
}

fn not_cached(what: &str) -> Failure {
    let next = format!("run this once without {OFFLINE}, or copy the cache from a host that has");
    Failure::could_not_run(format!("{what} is not in the cache, and {OFFLINE} is set"), next)
}

fn names_under(folder: &Path, prefix: &str) -> Vec<String> {
    let names = |path: PathBuf| {
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
        if path.is_dir() { names_under(&path, &format!("{name}/")) } else { vec![name] }
    };
    files::entries(folder).unwrap_or_default().into_iter().flat_map(names).collect()
}

/// The hub's own listing, if one was saved, so that a model is chosen alike online and offline.
fn saved_listing(root: &Path, commit: &str) -> Option<Listing> {
    files::read_json(&listing_file(root, commit), &limits::SETTINGS_FILE).ok()
}

fn listing_file(root: &Path, commit: &str) -> PathBuf {
    root.join(format!("driftgate/{commit}.json"))
}

fn cached_listing(root: &Path, revision: &str) -> Option<Listing> {
    let of_branch = || Some(fs::read_to_string(root.join("refs").join(revision)).ok()?.trim().to_owned());
    let sha = is_commit(revision).then(|| revision.to_owned()).or_else(of_branch).filter(|sha| is_commit(sha))?;
    saved_listing(root, &sha).or_else(|| {
        let names = names_under(&root.join("snapshots").join(&sha), "");
        let siblings = Vec::from_iter(names.into_iter().map(|rfilename| Sibling { rfilename }));
        (!siblings.is_empty()).then_some(Listing { sha, siblings, unreachable: None })
    })
}

fn list(client: &Client, root: &Path, repository: &str, revision: &str) -> Result<Listing> {
    if is_on(OFFLINE) {
        return cached_listing(root, revision).ok_or_else(|| not_cached("this revision"));
    }
    if let Some(listing) = is_commit(revision).then(|| saved_listing(root, revision)).flatten() {
        return Ok(listing);
    }
    match client.list(repository, revision) {
        Ok(listing) => {
            // A read-only cache may already have every file.
            let _ = files::write_json(&listing_file(root, &listing.sha), &listing);
            Ok(listing)
        }
        Err(failure) if failure.outcome == Outcome::CouldNotRun => {
            let listing = cached_listing(root, revision).ok_or_else(|| failure.clone())?;
            Ok(Listing { unreachable: (!is_commit(revision)).then_some(failure.message), ..listing })
        }
        Err(failure) => Err(failure),
    }
}

impl Snapshot {
    pub fn of(id: &HubId) -> Result<Self> {
        let cache =
            variable("HF_HUB_CACHE").or(variable("HUGGINGFACE_HUB_CACHE")).map_or(home().join("hub"), PathBuf::from);
        let (repository, revision) = (id.repository.clone(), id.revision.as_deref().unwrap_or("main"));
        let (root, client) = (cache.join(format!("models--{}", repository.replace('/', "--"))), Client::new());
        let (mut listed, key) = (LISTED.lock().expect("no holder panics"), (repository.clone(), revision.to_owned()));
        let listing = listed.get(&key).cloned().map_or_else(|| list(&client, &root, &repository, revision), Ok)?;
        listed.insert(key, listing.clone());
        Ok(Self { repository, root, listing, client })
    }

    pub fn commit(&self) -> &str {
        &self.listing.sha
    }

    pub fn unreachable(&self) -> Option<&String> {
        self.listing.unreachable.as_ref()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.listing.siblings.iter().map(|file| file.rfilename.as_str())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join("snapshots").join(self.commit()).join(name)
    }

    /// Call this once the files are there, so that a failed download leaves the older commit usable offline.
    pub fn mark_as(&self, revision: &str) {
        if !is_commit(revision) {
            let _ = files::write_text(&self.root.join("refs").join(revision), self.commit());
        }
    }

    /// Downloads each file that `is_needed`, unless the cache has it.
    pub fn fetch(&self, is_needed: impl Fn(&str) -> bool) -> Result<()> {
        self.names()
            .filter(|name| is_needed(name) && !self.path(name).exists())
            .try_for_each(|name| self.download(name))
    }

    fn download(&self, name: &str) -> Result<()> {
        if is_on(OFFLINE) {
            return Err(not_cached(name));
        }
        let (file, path) =
            (self.client.find(&self.repository, self.commit(), name).map_err(|it| it.at(name))?, self.path(name));
        let Some(sha256) = &file.sha256 else { return self.client.download(&file, name, &path) };
        // Commits share their large files.
        let blob = Path::new("blobs").join(sha256);
        if !self.root.join(&blob).exists() {
            self.client.download(&file, name, &self.root.join(&blob))?;
        }
        let up = PathBuf::from("../".repeat(2 + name.matches('/').count()));
        let linked = fs::create_dir_all(path.with_file_name("")).and_then(|()| symlink(up.join(blob), &path));
        // Another process may have made the link meanwhile.
        linked.or_else(|error| if path.exists() { Ok(()) } else { Err(files::unwritable(&path, &error)) })
    }
}
