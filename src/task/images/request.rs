//! A request that is an image.

use serde::{Deserialize, Serialize};

use super::transform::Transform;
use crate::task::arrays::{DType, SavedArray, StoredArray};
use crate::task::{Request, Source};
use crate::util::{Failure, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct ImageRequest<T = StoredArray> {
    /// Rows of RGB pixels.
    pub image: T,
    /// Relative to the folder or the file of requests.
    pub file: String,
    /// How the pixels were made from the file.
    pub resized: String,
    /// Where the picture is inside a letterbox: left, top, width and height.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<[u32; 4]>,
    /// For `detect`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_score: Option<f64>,
}

/// What turns an image file into a request.
#[derive(Clone)]
pub struct ImageForm {
    pub transform: Transform,
    pub source: Source,
    pub min_score: Option<f64>,
}

/// A text's request may have a data set's `image` column beside it.
pub fn is_image(request: &Request) -> bool {
    let members = request.members();
    members.contains_key("image") && members.contains_key("resized") && !members.contains_key("text")
}

impl ImageRequest {
    pub fn of(request: &Request) -> Result<Self> {
        if !is_image(request) {
            let next = "use requests and a reference of images, or pass --task tensors to give the graph arrays";
            return Err(Failure::invalid("the model takes images, but this request is not one", next));
        }
        let parsed: Self = request.parse()?;
        let fits = |[left, top, width, height]: [u32; 4], [rows, columns]: [usize; 2]| {
            let is_inside = |start: u32, length: u32, most| length > 0 && start as usize + length as usize <= most;
            is_inside(left, width, columns) && is_inside(top, height, rows)
        };
        match (parsed.image.dtype, &parsed.image.shape[..]) {
            (DType::Uint8, &[rows @ 1..=65_535, columns @ 1..=65_535, 3])
                if parsed.window.is_none_or(|it| fits(it, [rows, columns])) =>
            {
                Ok(parsed)
            }
            _ => Err(Failure::invalid("the image is not rows of 8-bit RGB pixels", "record it again")),
        }
    }

    /// Its height and width.
    pub fn size(&self) -> [usize; 2] {
        [self.image.shape[0], self.image.shape[1]]
    }

    /// The picture without its letterbox: left, top, width and height.
    pub fn picture(&self) -> [u32; 4] {
        self.window.unwrap_or([0, 0, self.size()[1] as u32, self.size()[0] as u32])
    }

    /// With every pixel, for a command.
    pub fn whole(self) -> Result<ImageRequest<SavedArray>> {
        let Self { image, file, resized, window, min_score } = self;
        Ok(ImageRequest { image: SavedArray::whole(&image.load()?), file, resized, window, min_score })
    }
}
