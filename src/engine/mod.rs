//! Runs sequences through a model in the worker process, recording where each node ran. The `unsafe` code is here.
#![allow(unsafe_code)]

mod backend;
mod cuda;
pub mod frames;
mod lanes;
pub mod library;
mod llama;
mod onnx;
pub mod protocol;
mod self_test;
pub mod system;
pub mod torch;
pub mod trace;
mod vulkan;
mod worker;

pub use cuda::{cuda_libraries_of, cuda_major, explain_cuda_crash};
pub use llama::version as llama_version;
pub use worker::serve;
