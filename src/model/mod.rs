//! Models on disk: NoulXP, OpenDXP and OpenJevX packages, Hugging Face folders, and GGUF files.

mod bare;
mod contents;
mod detection;
mod discover;
mod gguf;
mod hashes;
mod hub;
mod loaded;
mod manifest;
mod names;
mod noulxp;
mod openjevx;
mod options;
mod package;
mod provenance;
mod shards;
mod store;
pub mod weights;

pub use discover::{Found, Located, discover, variants};
pub use loaded::{Head, Model, Weights};
pub use names::{is_package, model_name};
pub use options::OpenOptions;
pub use package::{Package, files_of};
pub use provenance::flatten_provenance;
pub use shards::read as read_shards;
