//! Rows to logits, with evidence of where they ran. This runs in the worker process, and holds all the `unsafe`.
#![allow(unsafe_code)]

mod backend;
mod cuda;
mod lanes;
pub mod library;
mod llama;
mod onnx;
mod probe;
pub mod protocol;
pub mod system;
pub mod trace;
mod vulkan;
mod worker;

pub use cuda::{cuda_libraries_of, cuda_major};
pub use llama::version as llama_version;
pub use worker::serve;
