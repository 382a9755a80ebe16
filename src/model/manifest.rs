//! The noulxp.json manifest (section 4.2 of the NoulXP specification), and verification of its hashes.

use std::fs;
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
        // Check the version first, since a newer manifest may not parse at all.
        let members: Map<String, Value> = files::parse_json(text)?;
        if let Some(standard) = members.get("standard").filter(|&standard| Standard::deserialize(standard).is_err()) {
            let message = format!("the package uses {standard}, but this driftgate supports noulxp/0.1 and noulxp/0.2");
            return Err(Failure::invalid(message, "upgrade driftgate, or export the package for noulxp/0.2"));
        }
        let manifest: Self = files::parse_json(text)?;
        let (profile, format) = match manifest.profile {
            ProfileName::EncoderMarkers => ("encoder-markers", "onnx"),
            ProfileName::CausalLetters => ("causal-letters", "gguf"),
        };
        if manifest.weights.format.as_ref().is_some_and(|stated| stated != format) {
            let message = format!("weights.format must be \"{format}\" for {profile}");
            return Err(Failure::invalid(message, "correct the manifest"));
        }
        manifest.wording()?;
        for (role, entry) in manifest.entries() {
            let path = &entry.path;
            let escapes = path.starts_with('/') || path.split('/').any(|part| part == "..");
            if escapes || path.is_empty() || path.contains(['\\', ':', '\0']) {
                let message = format!("{role}: '{path}' is not a path inside the package");
                return Err(Failure::invalid(message, "use a relative path with / separators and no '..'"));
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

    /// The template file or the prompt file, depending on the profile.
    pub fn wording(&self) -> Result<(&'static str, &FileEntry)> {
        let (role, entry) =
            if self.engine() == Engine::Onnx { ("template", &self.template) } else { ("prompt", &self.prompt) };
        let missing = || Failure::invalid(format!("the manifest has no {role} entry"), "export the package again");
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

pub fn verify_sha256(path: &Path, stated: Option<&str>) -> Result<()> {
    let name = path.display();
    let Some(stated) = stated else {
        let message = format!("{name} has no sha256 in the manifest");
        return Err(Failure::invalid(message, "add its sha256, or pass --no-hashes to skip verification"));
    };
    let actual = files::sha256_of_file(path)?;
    if actual.eq_ignore_ascii_case(stated) {
        return Ok(());
    }
    let size = fs::metadata(path).map_or(0, |metadata| metadata.len());
    let text = (size <= limits::TOKENIZER_FILE.most as u64).then(|| fs::read_to_string(path).ok()).flatten();
    let unix = text.map(|text| text.replace("\r\n", "\n"));
    if unix.is_some_and(|unix| files::sha256(&unix) == stated || files::sha256(unix.replace('\n', "\r\n")) == stated) {
        let message =
            format!("{name} does not match its sha256: its line endings were converted, as by git's autocrlf");
        return Err(Failure::invalid(message, "put `* -text` in the package's .gitattributes, and check it out again"));
    }
    Err(Failure::invalid(
        format!(
            "{name} ({size} bytes) does not match its sha256: it is incomplete or was modified \
             (expected {stated}, found {actual})"
        ),
        "download the file again; if you changed it on purpose, put the new sha256 in the manifest",
    ))
}
