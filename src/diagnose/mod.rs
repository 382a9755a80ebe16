//! Diagnostics: `explain` and its layer trace, `sweep`, `doctor` and `validate`.

pub mod doctor;
pub mod explain;
mod layers;
mod sweep;
pub mod validate;

pub use layers::trace;
use serde::Serialize;
pub use sweep::{Bench, Sweep, Variant};

use crate::util::{Failure, Outcome, Table};

/// What `doctor` or `validate` found.
#[derive(Default, Serialize)]
pub struct Examination {
    pub subject: String,
    pub facts: indexmap::IndexMap<String, String>,
    pub tables: Vec<Table>,
    pub warnings: Vec<String>,
    pub problems: Vec<Failure>,
}

impl Examination {
    pub fn fact(&mut self, name: &str, value: impl Into<String>) {
        self.facts.insert(name.to_owned(), value.into());
    }

    pub fn outcome(&self) -> Outcome {
        self.problems.iter().map(|problem| problem.outcome).max().unwrap_or(Outcome::Passed)
    }
}
