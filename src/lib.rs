//! driftgate: a deploy gate for models. CONTRIBUTING.md has the map of the code.

mod cli;
mod diagnose;
mod engine;
mod gate;
mod input;
mod model;
mod report;
mod run;
mod runner;
mod settings;
mod task;
mod util;
mod verdict;

pub use cli::{command, main};

/// The parsers that `scripts/fuzz` drives.
#[cfg(feature = "fuzz")]
pub mod parsers {
    pub use crate::input::{Traffic, builtin_cases};
    pub use crate::model::{OpenOptions, StoredModel, weights};
    pub use crate::run::read_saved;
    pub use crate::task::{Reply, Task, Tokens, case, decision};
    pub use crate::util::files;
    pub use crate::verdict::{JudgedRun, Policy, Reference};
}
