//! One result, written for a terminal and as JSON, JUnit, Markdown and HTML.

mod charts;
mod experiments;
mod failing;
mod html;
mod json;
mod junit;
mod layers;
mod markdown;
mod naming;
mod outputs;
mod plain_words;
mod readings;
pub mod sweep;
mod tables;
pub mod terminal;
mod wording;

pub use outputs::{Format, Outputs, ReportFiles};
pub use wording::outcome;
