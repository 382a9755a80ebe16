//! Decodes an image, and resizes it as the model's own library does.

use std::io::Cursor;
use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Rgb, RgbImage, imageops};

use crate::task::images::{Resample, Size, Transform};
use crate::util::{Failure, Result, files, limits, private};

const LETTERBOX_GREY: u8 = 114;

/// Upright, as 8-bit RGB. An alpha channel is dropped, as Pillow's `convert` drops it.
pub fn decode(path: &Path) -> Result<RgbImage> {
    let unreadable = |error: ImageError| {
        Failure::invalid(format!("cannot be read as an image: {error}"), "replace the file, or leave it out")
    };
    let bytes = files::check_present(path).and_then(|()| files::read_bytes(path, &limits::IMAGE_FILE));
    // Its message has the whole path.
    let bytes = bytes.map_err(|failure| Failure { message: private(&failure.message).to_string(), ..failure })?;
    if is_truncated_jpeg(&bytes) {
        return Err(Failure::invalid(
            "cannot be read as an image: the file is truncated",
            "copy it again, or leave it out",
        ));
    }
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(ImageError::from);
    let mut decoder = reader.and_then(ImageReader::into_decoder).map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    limits::IMAGE_PIXELS.admit(width as usize * height as usize)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The decoder would fill the rest with grey. The headers are skipped, since they may hold a whole thumbnail.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    while let [0xff, 0xe0..=0xef, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|marker| marker == b"\xff\xd9")
}

/// Also returns where the picture is inside a letterbox.
pub fn resize(image: RgbImage, transform: &Transform) -> Result<(RgbImage, Option<[u32; 4]>)> {
    let [height, width] = scaled_size([image.height(), image.width()], transform.size).map(|length| length.max(1));
    limits::IMAGE_PIXELS
        .admit(height.max(image.height()) as usize * width as usize)
        .map_err(|it| it.at("once resized"))?;
    let scaled = scale(image, [height, width], transform.resample);
    let (fill, [rows, columns]) = match (transform.size, transform.crop) {
        (Size::Letterbox(frame), _) => (LETTERBOX_GREY, frame),
        (_, Some(frame)) => (0, frame),
        (_, None) => return Ok((scaled, None)),
    };
    let offset = |own: u32, frame: u32| match (f64::from(own) - f64::from(frame)) / 2.0 {
        half if matches!(transform.size, Size::Letterbox(_)) => (-half).floor() as i64,
        half if transform.rounds_to_even => -half.round_ties_even() as i64,
        half => -half.floor() as i64,
    };
    let (mut framed, left, top) =
        (RgbImage::from_pixel(columns, rows, Rgb([fill; 3])), offset(width, columns), offset(height, rows));
    imageops::replace(&mut framed, &scaled, left, top);
    Ok((framed, matches!(transform.size, Size::Letterbox(_)).then_some([left as u32, top as u32, width, height])))
}

/// Each library rounds in its own way, and one pixel more would shift them all.
fn scaled_size(own: [u32; 2], size: Size) -> [u32; 2] {
    let [height, width] = own.map(f64::from);
    let (short, long) = (height.min(width), height.max(width));
    match size {
        Size::Original => own,
        Size::Exact(size) => size,
        Size::Letterbox([rows, columns]) => {
            let ratio = (f64::from(rows) / height).min(f64::from(columns) / width);
            [height, width].map(|length| (length * ratio).round_ties_even() as u32)
        }
        Size::ShortestEdge(wanted, most) => {
            let is_too_long = |most: &f64| long / short * f64::from(wanted) > *most;
            let wanted = most.map(f64::from).filter(is_too_long).map_or(wanted.into(), |most| most * short / long);
            let (new_short, new_long) = (wanted.round_ties_even(), wanted * long / short);
            match () {
                () if new_short == short => own,
                () if width < height => [new_long as u32, new_short as u32],
                () => [new_short as u32, new_long as u32],
            }
        }
    }
}

fn scale(image: RgbImage, [height, width]: [u32; 2], resample: Resample) -> RgbImage {
    let algorithm = match resample {
        Resample::Nearest => ResizeAlg::Nearest,
        Resample::OpencvLinear => ResizeAlg::Interpolation(FilterType::Bilinear),
        Resample::Box => ResizeAlg::Convolution(FilterType::Box),
        Resample::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Resample::Hamming => ResizeAlg::Convolution(FilterType::Hamming),
        Resample::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Resample::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
    };
    let pass = |from: RgbImage, (width, height)| {
        let (mut to, fits) = (RgbImage::new(width, height), "an image's buffer has its size");
        let source = TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from).expect(fits);
        let mut target = TypedImage::from_buffer(width, height, &mut to).expect(fits);
        Resizer::new().resize_typed(&source, &mut target, &ResizeOptions::new().resize_alg(algorithm)).expect(fits);
        to
    };
    // Pillow scales the width first, and clips the filter's overshoot in between.
    [(width, image.height()), (width, height)].into_iter().fold(image, pass)
}
