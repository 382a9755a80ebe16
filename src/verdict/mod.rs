//! Compares a run with a reference, under a policy. Opens no file itself.

mod approved;
mod baseline;
mod between;
mod budget;
mod case;
mod changed_files;
mod claims;
mod coverage;
mod drift;
mod elements;
mod generation;
mod judge;
mod notes;
mod output_bounds;
mod outputs;
mod paths;
mod placement;
mod policy;
mod ratio;
mod reference;
mod scores;
mod server;
mod summary;
mod thresholds;
mod tolerances;

pub use approved::{any_drift, baseline_of};
pub use baseline::BaselineSource;
pub use between::{changed, differences, distance, mean_error};
pub use budget::Budget;
pub use case::{CaseVerdict, QuestionVerdict, Rounding, Rules};
pub use changed_files::changed_files;
pub use drift::{Drift, Group, NearFlip};
pub use elements::{ElementTotals, OutputVerdict, WorstElement};
pub use judge::{JudgedEffect, JudgedRun, Verdict};
pub use notes::{only_the_longest_fail, truncated_texts};

pub use paths::PathVerdict;
pub use placement::{describe_placement, judge_placement};
pub use policy::{MaxAge, Policy};
pub use ratio::DriftRatio;
pub use reference::{Origin, Reference, ReferenceKind, mostly_refusals, weakness};
pub use thresholds::{QuestionRef, Threshold};
pub use tolerances::Tolerance;

#[cfg(test)]
mod tests;
