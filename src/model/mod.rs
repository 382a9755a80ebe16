//! Models on disk: NoulXP, OpenDXP and OpenJevX packages, Hugging Face folders, checkpoints and GGUF files.

mod bare;
mod checkpoint;
mod detection;
mod discover;
mod gguf;
mod graph;
mod hashing;
mod hub;
mod hub_id;
mod loaded;
mod manifest;
mod noulxp;
mod openjevx;
mod package;
mod paths;
mod remote;
mod shards;
mod store;
mod test_data;
mod vision;
pub mod weights;

pub use detection::OpenOptions;
pub use discover::{Found, Located, discover, may_belong_to_a_model, variants};
pub use hub_id::is_hub_id;
pub use loaded::{Head, Model, Weights};
pub use package::{StoredModel, files_of};
pub use paths::{holds_own_reference, is_package, model_name, names_a_checkpoint};
pub use remote::pinned;
pub use shards::read as read_shards;
