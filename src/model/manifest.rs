//! noulxp.json (SPEC.md 4.2).

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::run::ModelInfo;
use crate::settings::Engine;
use crate::task::decision::{RequestLimits, Standard};
use crate::util::{Failure, Result, files, limits};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ProfileName {
    EncoderMarkers,
    CausalLetters,
}

#[derive(Deserialize)]
pub struct FileEntry {
    pub path: String,
    pub sha256: Option<String>,
}

#[derive(Deserialize)]
pub struct WeightsEntry {
    #[serde(flatten)]
    pub file: FileEntry,
    format: Option<String>,
    #[serde(default)]
    pub data: Vec<FileEntry>,
}

#[derive(Deserialize)]
pub struct ConformanceEntry {
    #[serde(flatten)]
    pub file: FileEntry,
    pub cases: usize,
    pub questions: Option<usize>,
    pub errors: Option<usize>,
    #[serde(default)]
    pub generated_by: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct Manifest {
    pub standard: String,
    name: String,
    profile: ProfileName,
    pub weights: WeightsEntry,
    pub tokenizer: FileEntry,
    template: Option<FileEntry>,
    prompt: Option<FileEntry>,
    pub calibration: FileEntry,
    pub limits: RequestLimits,
    pub conformance: Option<ConformanceEntry>,
}

impl Manifest {
    pub fn read(path: &Path) -> Result<(Self, ModelInfo)> {
        let text = files::read_text(path, &limits::SETTINGS_FILE)?;
        Self::parse(&text).map_err(|failure| failure.at(path.display()))
    }

    fn parse(text: &str) -> Result<(Self, ModelInfo)> {
        // The version comes first: a newer manifest may differ in any other way.
        let members: Map<String, Value> = files::parse_json(text)?;
        if let Some(standard) = members.get("standard").filter(|&standard| Standard::deserialize(standard).is_err()) {
            return Err(Failure::invalid(
                format!(
                    "the package follows the standard {standard}, and this driftgate runs noulxp/0.1 and noulxp/0.2"
                ),
                "upgrade driftgate, or export the package for noulxp/0.2",
            ));
        }
        let manifest: Self = files::parse_json(text)?;
        let (profile, format) = match manifest.profile {
            ProfileName::EncoderMarkers => ("encoder-markers", "onnx"),
            ProfileName::CausalLetters => ("causal-letters", "gguf"),
        };
        if manifest.weights.format.as_ref().is_some_and(|stated| stated != format) {
            return Err(Failure::invalid(
                format!("weights.format must be \"{format}\" for {profile}"),
                "correct the manifest",
            ));
        }
        manifest.wording()?;
        for (role, entry) in manifest.entries() {
            let path = &entry.path;
            if path.is_empty()
                || path.starts_with('/')
                || path.contains(['\\', ':', '\0'])
                || path.split('/').any(|part| part == "..")
            {
                return Err(Failure::invalid(
                    format!("{role}: '{path}' is not a path inside the package"),
                    "use a relative path with / between its parts, and no '..'",
                ));
            }
        }
        let hashes = manifest.model_entries().filter_map(|(role, entry)| Some((role, entry.sha256.clone()?)));
        let info = ModelInfo {
            name: manifest.name.clone(),
            profile: profile.to_owned(),
            weights_sha256: manifest.weights.file.sha256.clone(),
            conformance_sha256: manifest.conformance.as_ref().and_then(|entry| entry.file.sha256.clone()),
            files: hashes.collect(),
            ..ModelInfo::default()
        };
        Ok((manifest, info))
    }

    pub fn engine(&self) -> Engine {
        if self.profile == ProfileName::EncoderMarkers { Engine::Onnx } else { Engine::Llama }
    }

    /// The template or the prompt, whichever the profile has.
    pub fn wording(&self) -> Result<(&'static str, &FileEntry)> {
        let (role, entry) =
            if self.engine() == Engine::Onnx { ("template", &self.template) } else { ("prompt", &self.prompt) };
        let missing = || Failure::invalid(format!("the manifest names no {role}"), "export the package again");
        Ok((role, entry.as_ref().ok_or_else(missing)?))
    }

    /// Every file that a local run opens, by role.
    pub fn model_entries(&self) -> impl Iterator<Item = (String, &FileEntry)> {
        let data = self.weights.data.iter().enumerate().map(|(index, entry)| (format!("weights.data[{index}]"), entry));
        let others =
            [("weights", &self.weights.file), ("tokenizer", &self.tokenizer), ("calibration", &self.calibration)];
        others.into_iter().chain(self.wording().ok()).map(|(role, entry)| (role.to_owned(), entry)).chain(data)
    }

    pub fn entries(&self) -> impl Iterator<Item = (String, &FileEntry)> {
        self.model_entries().chain(self.conformance.iter().map(|entry| ("conformance".to_owned(), &entry.file)))
    }
}
