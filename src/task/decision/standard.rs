//! The standard's versions, and the failure of a file that breaks it.

use serde::Deserialize;

use crate::util::{Failure, Result};

/// A file of the package that breaks the standard.
pub fn malformed(message: impl Into<String>) -> Failure {
    Failure::invalid(message, "export the package again, or correct the file and its sha256 in the manifest")
}

pub fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(malformed(message)) }
}

/// The versions of the standard that we run, under both of its names.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
pub enum Standard {
    #[serde(rename = "noulxp/0.1", alias = "odxp/0.1")]
    V01,
    #[serde(rename = "noulxp/0.2", alias = "odxp/0.2")]
    V02,
}
