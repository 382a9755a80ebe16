//! Loads the model and the conformance file of a NoulXP or OpenDXP package.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::hashing::Hashing;
use super::manifest::{ConformanceEntry, FileEntry, Manifest, verify_sha256};
use super::weights::{Gguf, Graph, STANDARD_NAMES, Signature};
use super::{Head, Model, Weights};
use crate::run;
use crate::run::{ModelInfo, Run, TargetKind, flatten_provenance};
use crate::settings::{Decoding, Engine};
use crate::task::Tokens;
use crate::task::decision::{Calibration, Profile, Prompt};
use crate::util::{Failure, Result, files, limits};

fn within<T>(path: &Path, result: Result<T>) -> Result<T> {
    result.map_err(|failure| failure.at(path.display()))
}

/// Without this check, the parser would report a file in the other format as damaged.
pub fn check_format(weights: &Path, engine: Engine) -> Result<()> {
    files::check_present(weights)?;
    if files::start_of(weights).starts_with("GGUF") == (engine == Engine::Llama) {
        return Ok(());
    }
    let message =
        format!("--weights {} is in the wrong format: this package runs on {}", weights.display(), engine.name());
    Err(Failure::invalid(message, "pass another quantization of the package's weights"))
}

pub struct Folder<'a> {
    pub root: &'a Path,
    pub manifest: &'a Manifest,
    pub info: &'a ModelInfo,
    pub skip_hashes: bool,
    pub other_weights: Option<&'a Path>,
}

impl Folder<'_> {
    fn file(&self, entry: &FileEntry) -> PathBuf {
        self.root.join(&entry.path)
    }

    fn start_verifying(&self, entries: &[&FileEntry]) -> Hashing {
        let stated = entries.iter().filter(|_| !self.skip_hashes).map(|entry| (self.file(entry), entry.sha256.clone()));
        let stated = Vec::from_iter(stated);
        Hashing::start(move || {
            stated
                .par_iter()
                .find_map_first(|(path, hash)| verify_sha256(path, hash.as_deref()).err())
                .map_or(Ok(None), Err)
        })
    }

    pub fn calibration(&self) -> Result<Calibration> {
        let path = self.file(&self.manifest.calibration);
        files::check_present(&path)?;
        let calibration: Calibration = files::read_json(&path, &limits::SETTINGS_FILE)?;
        within(&path, calibration.checked())
    }

    pub fn model(&self) -> Result<Model> {
        let is_used = |(role, _): &(String, _)| self.other_weights.is_none() || !role.starts_with("weights");
        let entries: Vec<&FileEntry> = self.manifest.model_entries().filter(is_used).map(|(_, entry)| entry).collect();
        self.other_weights.into_iter().try_for_each(|path| check_format(path, self.manifest.engine()))?;
        entries.iter().try_for_each(|entry| files::check_present(&self.file(entry)))?;
        let hashing = self.start_verifying(&entries);
        // A hash mismatch takes priority over a parse error.
        self.parse_model(hashing.clone()).or_else(|failure| hashing.complete(self.info.clone()).and(Err(failure)))
    }

    fn parse_model(&self, hashing: Hashing) -> Result<Model> {
        let (manifest, calibration) = (self.manifest, self.calibration()?);
        let path = self.file(&manifest.tokenizer);
        let tokens = within(&path, Tokens::parse(&files::read_text(&path, &limits::TOKENIZER_FILE)?))?;
        let weights_path = self.other_weights.map_or_else(|| self.file(&manifest.weights.file), Path::to_owned);
        let path = self.file(manifest.wording()?.1);
        let (profile, weights) = match manifest.engine() {
            Engine::Onnx => {
                let template = files::read_json(&path, &limits::SETTINGS_FILE)?;
                let graph = Graph::read(&weights_path)?;
                let signature = within(&weights_path, Signature::of_decisions(&graph, STANDARD_NAMES))?;
                let data: Vec<PathBuf> = match self.other_weights {
                    Some(_) => graph.external_files(&weights_path),
                    None => manifest.weights.data.iter().map(|entry| self.file(entry)).collect(),
                };
                graph.check_external(&weights_path, &data)?;
                let profile = within(&path, Profile::encoder(template, tokens, manifest.limits, calibration))?;
                let weights = Weights::of_decision_graph(graph, signature, &profile);
                (profile, weights)
            }
            Engine::Torch => unreachable!("no profile of the standard is a checkpoint"),
            Engine::Llama => {
                let prompt: Prompt = files::read_json(&path, &limits::SETTINGS_FILE)?;
                let (decoding, header) = (Decoding::Declared(prompt.decode), Gguf::read(&weights_path)?);
                let profile = within(&path, Profile::causal(prompt, tokens, manifest.limits, calibration))?;
                let size = header.vocabulary_size();
                if let Some(id) = profile.label_ids().into_iter().find(|&id| u64::from(id) >= size) {
                    let message = format!("label token {id} is outside the vocabulary of {}", weights_path.display());
                    return Err(Failure::invalid(message, "use the tokenizer that belongs to these weights"));
                }
                (profile, Weights::Gguf { header: header.into(), decoding, later_shards: Vec::new() })
            }
        };
        let (head, info) = (Head::Decision(profile), self.info.clone());
        Ok(Model {
            head,
            preprocessing: Default::default(),
            weights_path,
            weights,
            info,
            hashing,
            caveats: Vec::new(),
            end_tokens: Vec::new(),
        })
    }

    pub fn conformance(&self, entry: &ConformanceEntry) -> Result<Run> {
        let path = self.file(&entry.file);
        files::check_present(&path)?;
        if !self.skip_hashes {
            verify_sha256(&path, entry.file.sha256.as_deref())?;
        }
        let mut run = run::read_run(&path)?;
        if run.runtime.target != TargetKind::Imported {
            let message = format!("{} is a run, not a conformance file", path.display());
            return Err(Failure::invalid(message, "pass a run with --reference instead"));
        }
        let counts = [
            ("cases", Some(entry.cases), run.results.len()),
            ("questions", entry.questions, run.results.iter().map(|result| result.answers.len()).sum()),
            ("errors", entry.errors, run.results.iter().filter(|result| result.refusal.is_some()).count()),
        ];
        for (name, stated, found) in counts {
            if let Some(stated) = stated.filter(|&stated| stated != found) {
                let message = format!("{} has {found} {name}, but the manifest says {stated}", path.display());
                let next = "download the package again, or record its conformance file again";
                return Err(Failure::invalid(message, next));
            }
        }
        run.label = entry.file.path.clone();
        run.package = self.info.clone();
        run.runtime.libraries = flatten_provenance(&entry.generated_by);
        Ok(run)
    }
}
