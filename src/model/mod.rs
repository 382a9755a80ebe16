//! Packages on disk: NoulXP and OpenDXP folders, and OpenJevX folders.

mod discover;
mod hashes;
mod loaded;
mod manifest;
mod names;
mod noulxp;
mod openjevx;
mod options;
mod package;
mod provenance;
mod store;

pub use discover::{Found, Located, discover};
pub use loaded::{Model, Weights};
pub use names::{folder_name, is_package};
pub use options::OpenOptions;
pub use package::{Package, files_of};
pub use provenance::flatten_provenance;
