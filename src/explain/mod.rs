//! Finding out why a run fails: experiments, their causes, and a cure.

mod arithmetic;
mod causes;
mod evidence;
mod experiments;
mod remainder;
mod sample;
mod server;
mod temperature;
mod trials;
mod vocabulary;

pub use experiments::explain;
pub use vocabulary::mismatches;
