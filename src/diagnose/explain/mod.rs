//! Finding out why a run fails: experiments, the causes that they show, and a fix.

mod arithmetic;
mod causes;
mod experiments;
mod lab;
mod optimizer;
mod remainder;
mod sample;
mod server;
mod temperature;
mod tokenizer;
mod trials;

pub use experiments::explain;
pub use tokenizer::mismatches;
