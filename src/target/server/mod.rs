//! `--url`: one file for each API.

mod systemone;

pub use systemone::{Client, Server};
