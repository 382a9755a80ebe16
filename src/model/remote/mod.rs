//! Models on the Hugging Face hub: which of a repository's files are the model, and which others it needs.

mod cache;
mod client;

use std::path::{Path, PathBuf};

use cache::Snapshot;
use serde_json::Value;

use super::checkpoint::is_read_by_its_library;
use super::hub::with_past_of;
use super::hub_id::HubId;
use super::manifest::Manifest;
use super::paths::MANIFEST_NAMES;
use super::weights::{CHECKPOINT_FILES, Graph, shards_of};
use super::{openjevx, shards};
use crate::run::{Caveat, CaveatKind};
use crate::util::{Failure, Result, files, limits, note, some_of};

const CONFIG_FILES: [&str; 10] = [
    "config.json",
    "genai_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "modules.json",
    "config_sentence_transformers.json",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    AnyModel,
    Checkpoint,
}

pub struct Fetched {
    /// In the cache.
    pub path: PathBuf,
    /// With its commit.
    pub id: HubId,
    pub caveat: Option<Caveat>,
}

pub fn fetch(id: &HubId, wanted: Wanted) -> Result<Fetched> {
    let fetch = || {
        let snapshot = Snapshot::of(id)?;
        let name = choose(&snapshot, id, wanted)?;
        fetch_model(&snapshot, &name)?;
        snapshot.mark_as(id.revision.as_deref().unwrap_or("main"));
        let stale =
            |why| CaveatKind::CachedRevision.because(format!("{id} may have moved past its cached commit: {why}"));
        let (path, caveat) = (snapshot.path(&name), snapshot.unreachable().map(stale));
        Ok(Fetched { path, caveat, id: HubId { revision: Some(snapshot.commit().to_owned()), ..id.clone() } })
    };
    fetch().map_err(|failure: Failure| failure.at(id))
}

/// A hub id with no revision gets today's commit. Anything else stays as it is.
pub fn pinned(path: &Path) -> Result<PathBuf> {
    let Some(id) = HubId::of(path).transpose()?.filter(|id| id.revision.is_none()) else { return Ok(path.to_owned()) };
    let revision = Some(Snapshot::of(&id).map_err(|failure| failure.at(&id))?.commit().to_owned());
    Ok(HubId { revision, ..id }.to_string().into())
}

fn has_extension(name: &str, extension: &str) -> bool {
    Path::new(name).extension().is_some_and(|it| it.eq_ignore_ascii_case(extension))
}

/// A package or a checkpoint is what its repository's id means. Otherwise there must be one graph or GGUF.
fn choose(snapshot: &Snapshot, id: &HubId, wanted: Wanted) -> Result<String> {
    let (folder, has) = (Path::new(&id.file), |path: &Path| snapshot.names().any(|name| Path::new(name) == path));
    let first_of = |names: &[&str]| {
        names.iter().map(|name| folder.join(name)).find(|it| has(it)).map(|it| it.display().to_string())
    };
    let checkpoint = first_of(&CHECKPOINT_FILES).filter(|_| has(&folder.join("config.json")));
    let is_weights = |name: &&str| {
        has_extension(name, "onnx")
            || (has_extension(name, "gguf") && shards::first(Path::new(name)) == Path::new(name))
    };
    let weights =
        Vec::from_iter(snapshot.names().filter(is_weights).filter(|name| Path::new(name).starts_with(folder)));
    if wanted == Wanted::Checkpoint {
        let named =
            (has(folder) && CHECKPOINT_FILES.iter().any(|name| folder.ends_with(name))).then(|| id.file.clone());
        let next = "name the repository that the model was exported from, or a recorded reference";
        return named
            .or(checkpoint)
            .ok_or_else(|| Failure::invalid("it has no PyTorch checkpoint to be a reference", next));
    }
    if let Some(name) = has(folder).then(|| id.file.clone()).or_else(|| first_of(&MANIFEST_NAMES)) {
        return Ok(name);
    }
    match (checkpoint, &weights[..]) {
        (Some(checkpoint), []) => Ok(checkpoint),
        (Some(checkpoint), [first, ..]) => {
            note(format_args!(
                "{id} is its PyTorch checkpoint; to run an export, name it, as in {}",
                id.with_file(first)
            ));
            Ok(checkpoint)
        }
        (None, [only]) => Ok((*only).to_owned()),
        (None, []) => Err(Failure::invalid(
            "there is no checkpoint, ONNX graph or GGUF file there",
            format!("the repository has {}", some_of(snapshot.names(), 30)),
        )),
        (None, several) => Err(Failure::invalid(
            format!("it has several weights files: {}", some_of(several, 60)),
            format!("name the one to check, such as {}", id.with_file(several[0])),
        )),
    }
}

fn fetch_model(snapshot: &Snapshot, name: &str) -> Result<()> {
    let (path, folder) = (snapshot.path(name), Path::new(name).with_file_name(""));
    let fetch_paths = |paths: &[PathBuf]| snapshot.fetch(|other| paths.contains(&snapshot.path(other)));
    let is_one_of = |names: &[&str]| names.iter().any(|it| path.ends_with(it));
    if has_extension(name, "gguf") {
        return snapshot.fetch(|other| shards::first(Path::new(other)) == shards::first(Path::new(name)));
    }
    if is_one_of(&MANIFEST_NAMES) {
        snapshot.fetch(|other| other == name)?;
        let (manifest, _) = Manifest::read(&path)?;
        return fetch_paths(&Vec::from_iter(manifest.entries().map(|(_, entry)| path.with_file_name(&entry.path))));
    }
    if is_one_of(&CHECKPOINT_FILES) {
        fetch_configuration(snapshot, &folder, Wanted::Checkpoint)?;
        return snapshot.fetch(|other| other == name).and_then(|()| fetch_paths(&shards_of(&path)?));
    }
    if !has_extension(name, "onnx") {
        return Err(Failure::invalid("that file is not a model", "name a checkpoint, an .onnx file or a .gguf file"));
    }
    folder.ancestors().take(2).try_for_each(|folder| fetch_configuration(snapshot, folder, Wanted::AnyModel))?;
    fetch_paths(&[path.with_file_name(openjevx::CONFIG)])?;
    for graph in [Some(path.clone()), with_past_of(&path)].into_iter().flatten() {
        fetch_paths(std::slice::from_ref(&graph))?;
        if graph.exists() {
            fetch_paths(&Graph::read(&graph)?.external_files(&graph))?;
        }
    }
    Ok(())
}

fn fetch_configuration(snapshot: &Snapshot, folder: &Path, wanted: Wanted) -> Result<()> {
    let fetch_inside = |is_needed: &dyn Fn(&str) -> bool| {
        snapshot.fetch(|name| Path::new(name).strip_prefix(folder).ok().and_then(Path::to_str).is_some_and(is_needed))
    };
    let read = |name: &str| {
        let text =
            files::read_text(&snapshot.path("").join(folder).join(name), &limits::SETTINGS_FILE).unwrap_or_default();
        serde_json::from_str::<Value>(&files::without_python_floats(&text)).unwrap_or_default()
    };
    fetch_inside(&|name| {
        CONFIG_FILES.contains(&name) || (name.starts_with("sentence_") && name.ends_with("_config.json"))
    })?;
    let modules = read("modules.json");
    let has_own_code = ["config.json", "tokenizer_config.json"].iter().any(|name| !read(name)["auto_map"].is_null());
    let modules = modules.as_array().into_iter().flatten().filter_map(|module| module["path"].as_str());
    let modules = Vec::from_iter(modules.chain(["1_Pooling"]));
    fetch_inside(&|name| match (name.split_once('/'), wanted) {
        (Some((inner, file)), _) => modules.contains(&inner) && (wanted == Wanted::Checkpoint || file == "config.json"),
        (None, Wanted::Checkpoint) => is_read_by_its_library(name) || (has_own_code && name.ends_with(".py")),
        (None, Wanted::AnyModel) => false,
    })
}
