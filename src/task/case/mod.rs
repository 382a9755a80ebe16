//! Cases: recorded requests and, for decision models, the questions in them.

mod json;
pub mod lines;
mod question;
mod request;

pub use json::Json;
pub use question::{Asking, Kind, NOUL_KEYS, Question, Refusal};
pub use request::{Outline, Request};

#[derive(Clone, Debug)]
pub struct Case {
    pub id: String,
    pub tags: Vec<String>,
    pub request: Request,
}
