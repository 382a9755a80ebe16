//! How an image becomes a graph's input. A model's files and `--image` both state it as the same keys.

use std::str::FromStr;

use strum::{Display, EnumString};

use crate::settings::Assignments;
use crate::util::{Failure, Result};

const LONGEST_EDGE: u32 = 8192;
/// Each key, and what it takes.
const KEYS: [(&str, &str); 12] = [
    ("size", "N, HEIGHTxWIDTH or original"),
    ("shortest_edge", "a length"),
    ("longest_edge", "a length"),
    ("letterbox", "N or HEIGHTxWIDTH"),
    ("resample", "nearest, box, bilinear, opencv-linear, hamming, bicubic or lanczos"),
    ("crop", "N or HEIGHTxWIDTH"),
    ("crop_pct", "a fraction from 0.1 to 2"),
    ("crop_rounding", "down or even"),
    ("rescale", "a number above 0, or 1/255"),
    ("mean", "one number or three"),
    ("std", "one number or three, none of them 0"),
    ("channels", "rgb or bgr"),
];
const WAYS_TO_SIZE: [&str; 3] = ["size", "shortest_edge", "letterbox"];

/// Sizes are a height and a width.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Original,
    Exact([u32; 2]),
    /// The second is a limit on the other edge.
    ShortestEdge(u32, Option<u32>),
    /// Scaled to fit, and padded with grey on both sides.
    Letterbox([u32; 2]),
}

#[derive(Clone, Copy, PartialEq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Resample {
    Nearest,
    Box,
    Bilinear,
    /// Bilinear with no antialiasing.
    OpencvLinear,
    Hamming,
    Bicubic,
    Lanczos,
}

#[derive(Clone)]
pub struct Transform {
    pub size: Size,
    pub resample: Resample,
    pub crop: Option<[u32; 2]>,
    /// Where the margin is odd, torchvision rounds the crop's offset to even, and transformers rounds it down.
    pub rounds_to_even: bool,
    pub is_bgr: bool,
    rescale: f64,
    /// In the order of the graph's channels.
    mean: [f64; 3],
    std: [f64; 3],
    pub keys: Assignments,
}

fn length(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|length| (1..=LONGEST_EDGE).contains(length))
}

fn height_and_width(text: &str) -> Option<[u32; 2]> {
    let (height, width) = text.split_once('x').unwrap_or((text, text));
    Some([length(height)?, length(width)?])
}

fn number(text: &str) -> Option<f64> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    Some(f64::from_str(above.trim()).ok()? / f64::from_str(below.trim()).ok()?).filter(|it| it.is_finite())
}

fn for_each_channel(text: &str) -> Option<[f64; 3]> {
    match text.split(',').map(number).collect::<Option<Vec<_>>>()?[..] {
        [all] => Some([all; 3]),
        ref each => each.try_into().ok(),
    }
}

fn one_of(text: &str, [no, yes]: [&str; 2]) -> Option<bool> {
    [no, yes].contains(&text).then_some(text == yes)
}

fn value<T>(keys: &Assignments, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let takes = KEYS.iter().find(|(name, _)| *name == key).map_or("", |(_, takes)| takes);
    let wrong = |text| Failure::invalid(format!("the image transform has {key}={text}"), format!("give {takes}"));
    keys.get(key).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
}

impl Transform {
    pub const HOW_TO_STATE: &str = "state it, as in --image shortest_edge=256 --image crop=224 --image resample=bilinear \
        --image mean=0.485,0.456,0.406 --image std=0.229,0.224,0.225 (docs/images.md has every key)";

    /// `flags` replace the keys that they name, and a size replaces the whole of the stated one.
    pub fn merge(mut stated: Assignments, flags: &Assignments) -> Result<Assignments> {
        if let Some(key) = flags.keys().find(|key| KEYS.iter().all(|(name, _)| name != key)) {
            let next = format!("use {}", KEYS.map(|(name, _)| name).join(", "));
            return Err(Failure::usage(format!("--image has no key {key}"), next));
        }
        if WAYS_TO_SIZE.iter().any(|key| flags.contains_key(*key)) {
            stated.retain(|key, _| {
                !WAYS_TO_SIZE.contains(&&**key) && !["longest_edge", "crop", "crop_pct"].contains(&&**key)
            });
        }
        stated.extend(flags.clone());
        Ok(stated)
    }

    pub fn new(keys: Assignments) -> Result<Self> {
        let lacks = |what: &str| Failure::invalid(format!("the image transform has no {what}"), Self::HOW_TO_STATE);
        let exact = |text: &str| {
            if text == "original" { Some(Size::Original) } else { height_and_width(text).map(Size::Exact) }
        };
        let (longest, mut crop) = (value(&keys, "longest_edge", length)?, value(&keys, "crop", height_and_width)?);
        let sizes = [
            value(&keys, "size", exact)?,
            value(&keys, "shortest_edge", length)?.map(|shortest| Size::ShortestEdge(shortest, longest)),
            value(&keys, "letterbox", height_and_width)?.map(Size::Letterbox),
        ];
        let crop_pct = value(&keys, "crop_pct", |text| number(text).filter(|it| (0.1..=2.0).contains(it)))?;
        let size = match (&Vec::from_iter(sizes.into_iter().flatten())[..], crop_pct, crop, longest) {
            ([], ..) => return Err(lacks("size, shortest_edge or letterbox")),
            (&[Size::Exact([side, width])], Some(share), None, None) if side == width => {
                crop = Some([side; 2]);
                Size::ShortestEdge((f64::from(side) / share) as u32, None)
            }
            (&[size @ Size::ShortestEdge(..)], None, ..) | (&[size], None, None, None) => size,
            (&[size @ (Size::Exact(_) | Size::Original)], None, _, None) => size,
            _ => {
                let next = "give one of size, shortest_edge and letterbox; longest_edge goes with shortest_edge, \
                            crop_pct with a square size, and crop with no letterbox or crop_pct";
                return Err(Failure::invalid("the image transform's sizes do not go together", next));
            }
        };
        let resample = value(&keys, "resample", |text| text.parse().ok())?;
        let std = value(&keys, "std", |text| for_each_channel(text).filter(|it| !it.contains(&0.0)))?;
        Ok(Self {
            size,
            crop,
            resample: resample
                .or((size == Size::Original).then_some(Resample::Nearest))
                .ok_or_else(|| lacks("resample"))?,
            rounds_to_even: value(&keys, "crop_rounding", |text| one_of(text, ["down", "even"]))?.unwrap_or(false),
            is_bgr: value(&keys, "channels", |text| one_of(text, ["rgb", "bgr"]))?.unwrap_or(false),
            rescale: value(&keys, "rescale", |text| number(text).filter(|it| *it > 0.0))?.unwrap_or(1.0 / 255.0),
            mean: value(&keys, "mean", for_each_channel)?.ok_or_else(|| lacks("mean"))?,
            std: std.ok_or_else(|| lacks("std"))?,
            keys,
        })
    }

    /// The steps that a request has already been through. Two transforms give the same pixels if this is the same.
    pub fn resizing(&self) -> String {
        let (resample, even) = (self.resample, if self.rounds_to_even { " at an even offset" } else { "" });
        let size = match self.size {
            Size::Original => "not resized".to_owned(),
            Size::Exact([height, width]) => format!("{height}x{width}, {resample}"),
            Size::ShortestEdge(shortest, None) => format!("shortest edge {shortest}, {resample}"),
            Size::ShortestEdge(shortest, Some(most)) => format!("shortest edge {shortest} within {most}, {resample}"),
            Size::Letterbox([height, width]) => format!("letterbox {height}x{width}, {resample}"),
        };
        self.crop.map_or(size.clone(), |[height, width]| format!("{size}, centre crop {height}x{width}{even}"))
    }

    pub fn normalization(&self) -> String {
        let stated = |key: &str| self.keys.get(key).map(|value| format!("{key}={value}"));
        Vec::from_iter(["rescale", "mean", "std", "channels"].into_iter().filter_map(stated)).join(" ")
    }

    /// The size of every result, if they all have the same.
    pub fn fixed_size(&self) -> Option<[u32; 2]> {
        self.crop.or(if let Size::Exact(size) | Size::Letterbox(size) = self.size { Some(size) } else { None })
    }

    /// The graph's value for each level of one of its channels.
    pub fn levels(&self, channel: usize) -> [f32; 256] {
        std::array::from_fn(|level| ((level as f64 * self.rescale - self.mean[channel]) / self.std[channel]) as f32)
    }
}
