//! Finding out why: experiments on a failing run, on a host, and on a package.

mod arithmetic;
mod causes;
mod doctor;
mod explain;
mod invariance;
mod remainder;
mod sample;
mod temperature;
mod trials;
mod validate;
mod vocabulary;

use serde::Serialize;

pub use doctor::examine_host;
pub use explain::{Explanation, explain};
pub use invariance::check_invariance;
pub use validate::examine_package;

use crate::failure::{Failure, Outcome};
use crate::text::Table;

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
    fn fact(&mut self, name: &str, value: impl Into<String>) {
        self.facts.insert(name.to_owned(), value.into());
    }

    pub fn outcome(&self) -> Outcome {
        self.problems.iter().map(|problem| problem.outcome).max().unwrap_or(Outcome::Passed)
    }
}
