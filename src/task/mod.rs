//! What a model is asked to do, free of I/O: a request becomes rows, and the rows' numbers become answers.

mod answer;
pub mod decision;
mod numbers;
mod pairing;
mod plan;
pub mod prefixes;
pub mod rounding;
mod row;
mod tokens;

pub use answer::{Answer, Answers, Pieces, Probabilities, Reply, Values};
pub use numbers::{length, normalised};
pub use pairing::{Figures, Move, Neighbour, Pairing};
pub use plan::{Plan, Planner, Unplanned};
pub use row::{Read, Row};
pub use tokens::Tokens;
