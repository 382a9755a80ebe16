//! Seeded drawings, for a model that comes with no images.

use fastrand::Rng;
use image::{Rgb, RgbImage};

use super::request_of;
use crate::task::Case;
use crate::task::images::{GENERATED_TAG, ImageForm};
use crate::util::Result;

const IMAGES: u64 = 16;
const WIDTH: i32 = 400;
const HEIGHT: i32 = 300;

pub fn generated_cases(form: &ImageForm) -> Result<Vec<Case>> {
    let case = |seed| {
        let id = format!("generated-{seed}");
        Ok(Case {
            request: request_of(draw(&mut Rng::with_seed(seed)), &id, form)?,
            id,
            tags: vec![GENERATED_TAG.into()],
        })
    };
    (1..=IMAGES).map(case).collect()
}

/// Shaded and striped shapes before a horizon. It uses only integers, so that every host draws the same pixels.
fn draw(random: &mut Rng) -> RgbImage {
    let (mut image, horizon) = (RgbImage::new(WIDTH as u32, HEIGHT as u32), random.i32(HEIGHT / 4..HEIGHT * 3 / 4));
    paint(&mut image, [0, 0, WIDTH, horizon], false, random);
    paint(&mut image, [0, horizon, WIDTH, HEIGHT - horizon], false, random);
    for rank in 1..=random.i32(2..12) {
        let [width, height] = [WIDTH, HEIGHT].map(|whole| random.i32(12..=12 + whole * 2 / (rank + 2)));
        let frame = [random.i32(0..=WIDTH - width), random.i32(0..=HEIGHT - height), width, height];
        paint(&mut image, frame, random.bool(), random);
    }
    image
}

fn paint(image: &mut RgbImage, [left, top, width, height]: [i32; 4], is_round: bool, random: &mut Rng) {
    let [upper, lower] = [(); 2].map(|()| [(); 3].map(|()| random.i32(0..256)));
    let (slope, period, contrast, grain) =
        (random.i32(0..4), random.i32(3..24), random.i32(-60..60).max(0), random.i32(1..24));
    for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
        let (across, down) = ((2 * x - width) * 100 / width, (2 * y - height) * 100 / height);
        if !is_round || across * across + down * down <= 100 * 100 {
            let texture = (x + slope * y) / period % 2 * contrast + random.i32(-grain..=grain);
            let level = |channel: usize| (upper[channel] * (height - y) + lower[channel] * y) / height - texture;
            image.put_pixel(
                (left + x) as u32,
                (top + y) as u32,
                Rgb([0, 1, 2].map(|it| level(it).clamp(0, 255) as u8)),
            );
        }
    }
}
