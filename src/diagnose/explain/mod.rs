//! Finds out why a run fails: runs experiments, infers the causes, and looks for a fix.

mod arithmetic;
mod causes;
mod experimenter;
mod experiments;
mod optimizer;
mod remainder;
mod reproduce;
mod sample;
mod server;
mod temperature;
mod tokenizer;
mod trials;

pub use experiments::explain;
pub use tokenizer::mismatches;
