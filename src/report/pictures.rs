//! The HTML page's thumbnails, with a detector's boxes on them.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{RgbImage, imageops};

use crate::run::CaseResult;
use crate::task::Answers;
use crate::task::images::ImageRequest;
use crate::util::plain;

/// The page stays under 5 MB, so that it can be sent by mail.
const MOST_BYTES: usize = 3_000_000;
const LONGEST_EDGE: u32 = 320;
const JPEG_QUALITY: u8 = 70;
/// Only so many of an image's other detections are drawn, faintly.
const OTHER_BOXES: usize = 12;

pub struct Picture {
    pub number: usize,
    /// As base64. Empty if an earlier picture on the page has the same pixels.
    pub jpeg: String,
    pub width: u32,
    pub height: u32,
    pub boxes: Vec<Outline>,
}

pub struct Outline {
    pub class: &'static str,
    /// Left, top, width and height.
    pub frame: [i32; 4],
    pub title: String,
}

/// The pictures of one page.
#[derive(Default)]
pub struct Album {
    /// Each image's number and size, by the hash of its request.
    shown: HashMap<String, (usize, u32, u32)>,
    bytes: usize,
    pub is_full: bool,
}

fn thumbnail(request: &ImageRequest) -> Option<RgbImage> {
    let ([rows, columns], [left, top, width, height]) = (request.size(), request.picture());
    let whole = RgbImage::from_raw(columns as u32, rows as u32, request.image.load().ok()?.bytes)?;
    let picture = imageops::crop_imm(&whole, left, top, width, height).to_image();
    let scaled = |edge: u32| (edge * LONGEST_EDGE / width.max(height).max(LONGEST_EDGE)).max(1);
    Some(image::DynamicImage::from(picture).thumbnail_exact(scaled(width), scaled(height)).into_rgb8())
}

impl Album {
    /// `None` if the case has no pixels, or the page has no more room.
    pub fn picture(&mut self, case: &CaseResult) -> Option<Picture> {
        let (request, mut jpeg) = (ImageRequest::of(case.request.as_ref()?).ok()?, Vec::new());
        if !self.shown.contains_key(&case.request_sha256) {
            self.is_full |= self.bytes > MOST_BYTES;
            let image = (!self.is_full).then(|| thumbnail(&request))??;
            JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode_image(&image).ok()?;
            self.shown.insert(case.request_sha256.clone(), (self.shown.len(), image.width(), image.height()));
        }
        let ((number, width, height), jpeg) = (self.shown[&case.request_sha256], BASE64_STANDARD.encode(jpeg));
        self.bytes += jpeg.len();
        Some(Picture { number, jpeg, width, height, boxes: Vec::new() })
    }
}

impl Picture {
    /// Draws one answer's boxes from the reference and from each host, over the reference's others.
    pub fn with_boxes<'a>(
        mut self,
        id: &str,
        expected: &'a Answers,
        observed: impl Iterator<Item = &'a Answers>,
    ) -> Self {
        let others = expected.iter().filter(|(other, _)| *other != id).take(OTHER_BOXES).map(|(_, it)| ("other", it));
        let own = expected
            .get(id)
            .map(|it| ("reference", it))
            .into_iter()
            .chain(observed.filter_map(|it| Some(("host", it.get(id)?))));
        for (class, answer) in others.chain(own) {
            for detection in answer.detections().into_iter().flat_map(|it| &it.found).take(OTHER_BOXES) {
                let [left, top, right, bottom] = std::array::from_fn(|edge| {
                    (detection.edges[edge].clamp(0.0, 1.0) * f64::from([self.width, self.height][edge % 2])).round()
                        as i32
                });
                let title = plain(&format!("{} {:.3}", detection.label, detection.score));
                self.boxes.push(Outline {
                    class,
                    frame: [left, top, (right - left).max(1), (bottom - top).max(1)],
                    title,
                });
            }
        }
        self
    }

    pub fn has_boxes(&self) -> bool {
        !self.boxes.is_empty()
    }
}
