//! Finding out why a run fails: experiments, their causes, a cure, and the layer where it starts. And `sweep`.

mod arithmetic;
mod causes;
mod evidence;
mod experiments;
mod lab;
mod layers;
mod optimizer;
mod remainder;
mod ruled_out;
mod sample;
mod server;
mod sweep;
mod temperature;
mod tensors;
mod texts;
mod trials;
mod vocabulary;

pub use experiments::explain;
pub use layers::trace;
pub use sweep::{Bench, Sweep, Variant};
pub use vocabulary::mismatches;
