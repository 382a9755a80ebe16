//! Opening a subject, asking it, and the result that reports print.

mod asking;
mod comparison;
mod explanation;
mod fleet;
mod invariance;
mod subject;

pub use asking::Gate;
pub use comparison::Comparison;
pub use explanation::{Cause, CauseKind, Cure, Experiment, Explanation, Shares};
pub use fleet::Fleet;
pub use invariance::check_invariance;
pub use subject::{Selection, Sources, Subject};
