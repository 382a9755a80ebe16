//! `--url`: one file for each API.

mod http;

pub use http::{Client, Server};
