//! What a model is asked to do, free of I/O: a request becomes rows, and the rows' numbers become answers.

mod answer;
pub mod decision;
mod plan;
pub mod prefixes;
pub mod rounding;
mod row;
mod tokens;

pub use answer::{Answer, Reply};
pub use plan::Unplanned;
pub use row::Row;
pub use tokens::Tokens;
