//! Requests that are images. A request holds the resized pixels, so that every host and framework gets the same ones.

mod request;
mod transform;

pub use request::{ImageForm, ImageRequest, is_image};
pub use transform::{Resample, Size, Transform};

/// The tag of a case whose image was drawn, and not photographed.
pub const GENERATED_TAG: &str = "generated-images";
