//! Makes requests from image files: a folder of them, or a list of their paths.

mod generated;
mod pixels;

use std::path::{Path, PathBuf};

pub use generated::generated_cases;
use image::RgbImage;
use rayon::prelude::*;

use super::folder::{Listing, has_extension};
use crate::task::arrays::{Array, DType, StoredArray};
use crate::task::images::{ImageForm, ImageRequest};
use crate::task::{Case, Request};
use crate::util::{Failure, Result, private};

const IMAGE_FILES: [&str; 5] = ["jpg", "jpeg", "jfif", "png", "webp"];

pub fn is_image_file(path: &Path) -> bool {
    has_extension(path, &IMAGE_FILES)
}

/// A case that is still to be read. Its id is never the file's name, since ids stay in a redacted run.
pub struct Listed {
    pub id: String,
    pub tags: Vec<String>,
    /// Relative to the folder that it was listed from.
    pub file: PathBuf,
}

/// The images in a folder, or one image.
pub fn read_path(path: &Path, form: &ImageForm) -> Result<Vec<Case>> {
    let (folder, files) = match path.is_dir() {
        true => {
            let listing = Listing::of(path, is_image_file)?;
            listing.warn_of_others("a JPEG, PNG or WebP file");
            (path.to_owned(), listing.found)
        }
        false => (path.with_file_name(""), vec![path.to_owned()]),
    };
    let listed = |file: &PathBuf| Listed {
        id: String::new(),
        tags: Vec::new(),
        file: file.strip_prefix(&folder).unwrap_or(file).into(),
    };
    read_listed(&folder, files.iter().map(listed).collect(), form)
}

pub fn read_listed(folder: &Path, listed: Vec<Listed>, form: &ImageForm) -> Result<Vec<Case>> {
    if listed.is_empty() {
        let next = "give JPEG, PNG or WebP files, or pass --task tensors to give the graph arrays";
        return Err(Failure::invalid("there are no images in it", next));
    }
    let read = |(index, Listed { id, tags, file }): (usize, Listed)| {
        let request = pixels::decode(&folder.join(&file)).and_then(|it| request_of(it, &file.to_string_lossy(), form));
        let id = if id.is_empty() { format!("request-{}", index + 1) } else { id };
        Ok(Case { id, tags, request: request.map_err(|failure| failure.at(private(file.display())))? })
    };
    // Collected in order, so that the first bad file is the one reported.
    listed.into_par_iter().enumerate().map(read).collect::<Vec<_>>().into_iter().collect()
}

fn request_of(original: RgbImage, file: &str, ImageForm { transform, min_score, .. }: &ImageForm) -> Result<Request> {
    let (pixels, window) = pixels::resize(original, transform)?;
    let shape = vec![pixels.height() as usize, pixels.width() as usize, 3];
    let mut image = StoredArray::new(Array::new(DType::Uint8, shape, pixels.into_raw())?)?;
    image.detach();
    Request::of(&ImageRequest {
        image,
        file: file.into(),
        resized: transform.resizing(),
        window,
        min_score: *min_score,
    })
}
