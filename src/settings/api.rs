//! The APIs that `--url` speaks.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys::spelling;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    Systemone,
    LlamaServer,
    Ollama,
    Vllm,
    Tei,
    /// Any server's /v1/embeddings
    Openai,
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&spelling(self))
    }
}
