//! Opening a subject, asking it, and the result that reports print.

mod asking;
mod classes;
mod comparison;
mod explanation;
mod fleet;
mod invariance;
mod job;
mod keeping;
mod record;
mod run_files;
mod subject;

pub use asking::Gate;
pub use classes::{Demand, compare_classes};
pub use comparison::Comparison;
pub use explanation::{
    Cause, CauseKind, Certainty, ChangedTensor, Experiment, Explanation, Fix, Layers, RuledOut, Shares, TracedNode,
};
pub use fleet::Fleet;
pub use invariance::check_invariance;
pub use job::Job;
pub use record::{Recorder, Recording};
pub use run_files::RunFiles;
pub use subject::{Selection, Sources, check_task};
