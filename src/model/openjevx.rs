//! An OpenJevX folder. Its file names are fixed, and its config.json has a hash for the graph only.

use std::path::Path;

use super::manifest::verify_sha256;
use super::noulxp::check_format;
use super::weights::{Graph, OPENJEVX_NAMES, Signature};
use super::{Head, Model, OpenOptions, Weights};
use crate::run::ModelInfo;
use crate::settings::Engine;
use crate::task::decision::{Calibration, OpenJevXConfig, Profile};
use crate::util::{Failure, Result, files, limits};

pub const GRAPH: &str = "openjevx.w8.onnx";
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";

pub fn open(path: &Path) -> Result<(OpenJevXConfig, ModelInfo)> {
    let config: OpenJevXConfig = files::read_json(path, &limits::SETTINGS_FILE)?;
    let name = config.name.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "openjevx".into());
    Ok((config, ModelInfo { name, profile: "encoder-markers".into(), ..ModelInfo::default() }))
}

pub fn model(
    root: &Path,
    config: &OpenJevXConfig,
    calibration: Calibration,
    info: &ModelInfo,
    options: &OpenOptions,
) -> Result<Model> {
    let weights_path = options.weights.clone().unwrap_or_else(|| root.join(GRAPH));
    files::check_present(&weights_path)?;
    options.weights.iter().try_for_each(|path| check_format(path, Engine::Onnx))?;
    let is_verified = !options.skip_hashes && options.weights.is_none();
    let weights_sha256 = match config.sha256.as_deref().filter(|stated| !stated.is_empty() && is_verified) {
        Some(stated) => verify_sha256(&weights_path, Some(stated)).map(|()| stated.to_ascii_lowercase())?,
        None => files::sha256_of_file(&weights_path)?,
    };
    let graph = Graph::read(&weights_path)?;
    let signature = Signature::of_decisions(&graph, OPENJEVX_NAMES).map_err(|it| it.at(weights_path.display()))?;
    graph.check_external(&weights_path, &[])?;

    // The OpenJevX server also prefers the folder's tokenizer.
    let Some(tokenizer) = Some(root.join(TOKENIZER)).filter(|path| path.exists()).or(options.tokenizer.clone()) else {
        let message = format!("{} has no {TOKENIZER}, so its server uses a built-in one", root.display());
        return Err(Failure::invalid(message, "pass ModernBERT's tokenizer.json with --tokenizer FILE"));
    };
    let tokens = OpenJevXConfig::tokenizer(&files::read_text(&tokenizer, &limits::TOKENIZER_FILE)?);
    let profile = Profile::openjevx(config, tokens.map_err(|failure| failure.at(tokenizer.display()))?, calibration);
    let hashes = [
        ("weights", weights_sha256.clone()),
        ("tokenizer", files::sha256_of_file(&tokenizer)?),
        ("config", info.manifest_sha256.clone().unwrap_or_default()),
    ];
    let files = hashes.map(|(role, hash)| (role.to_owned(), hash)).into();
    let info = ModelInfo { weights_sha256: Some(weights_sha256), files, ..info.clone() };
    let weights = Weights::of_decision_graph(graph, signature, &profile);
    Ok(Model {
        head: Head::Decision(profile),
        preprocessing: Default::default(),
        weights_path,
        weights,
        info,
        hashing: Default::default(),
        caveats: Vec::new(),
        end_tokens: Vec::new(),
    })
}
