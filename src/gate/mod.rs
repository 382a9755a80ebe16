//! Loads a model and its reference, runs the cases, and builds the result that the reports print.

mod approve;
mod baseline;
mod check;
mod classes;
mod comparison;
mod explanation;
mod fleet;
mod gate_keys;
mod invariance;

mod overflow;
mod record;
mod run_files;
mod subject;

pub use approve::{Accepted, Approving};
pub use check::{Gate, Job};
pub use classes::{GateSpec, compare_classes};
pub use comparison::Comparison;
pub use explanation::{
    Cause, CauseKind, Certainty, ChangedTensor, Experiment, Explanation, Fix, Layers, RuledOut, Shares, TracedNode,
};
pub use fleet::compare_fleet;
pub use gate_keys::GateKeys;
pub use invariance::check_invariance;
pub use overflow::look_for_overflow;
pub use record::{Recorder, Recording, long_case};
pub use run_files::RunFiles;
pub use subject::{NewRequests, Selection, Sources, Subject, check_task};
