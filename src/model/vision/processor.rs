//! transformers' `preprocessor_config.json` and `config.json`.

use serde_json::Value;

use super::description::{Description, keys, numbers};
use crate::settings::Assignments;
use crate::task::{Pooling, Task};

pub const FILE: &str = "preprocessor_config.json";

/// Pillow's filters, by their numbers.
const FILTERS: [&str; 6] = ["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"];
/// With any of these set, a processor takes a step that we do not.
const OTHER_STEPS: [&str; 5] = ["keep_aspect_ratio", "pad_size", "size_divisor", "rescale_offset", "use_square_size"];

/// What a processor does where its file is silent.
#[derive(Clone, Copy)]
struct Family {
    /// A size that is one number is both edges, and not the shortest.
    is_square: bool,
    resample: u64,
    crops: bool,
    normalizes: bool,
}

fn family(name: &str) -> Option<Family> {
    let (is_square, resample, crops, normalizes) = match name {
        "vit" | "segformer" => (true, 2, false, true),
        "siglip" | "dpt" => (true, 3, false, true),
        "deit" | "beit" => (true, 3, true, true),
        "bit" | "clip" => (false, 3, true, true),
        "mobilenetv1" | "mobilenetv2" => (false, 2, true, true),
        "mobilevit" => (false, 2, true, false),
        "convnext" | "detr" | "conditionaldetr" | "deformabledetr" => (false, 2, false, true),
        "rtdetr" => (false, 2, false, false),
        _ => return None,
    };
    Some(Family { is_square, resample, crops, normalizes })
}

pub fn describe(config: &Value, processor: Option<&Value>) -> Description {
    let (name, model_type) =
        (config["architectures"][0].as_str().unwrap_or_default(), config["model_type"].as_str().unwrap_or_default());
    let has_class_token = ["dinov2", "dinov2_with_registers"].contains(&model_type);
    let task = match name {
        _ if name.contains("ForImageClassification") => Some(Task::Classify),
        _ if name.ends_with("ForObjectDetection") => Some(Task::Detect),
        _ if name.ends_with("VisionModelWithProjection") || (has_class_token && name.ends_with("Model")) => {
            Some(Task::Embed)
        }
        _ => None,
    };
    let names = &config["id2label"];
    let label = |index: usize| names[index.to_string()].as_str().map_or(format!("LABEL_{index}"), str::to_owned);
    Description {
        task: task.map(|task| (task, format!("config.json: {name}"))),
        labels: (0..names.as_object().map_or(0, |names| names.len())).map(label).collect(),
        is_multi_label: config["problem_type"] == "multi_label_classification",
        pooling: has_class_token.then(|| (Pooling::Cls, format!("config.json: {model_type}"))),
        transform: processor.map(|file| (transform(file, model_type), FILE.into())),
    }
}

fn transform(file: &Value, model_type: &str) -> Result<Assignments, String> {
    let class = file["image_processor_type"].as_str().or(file["feature_extractor_type"].as_str()).unwrap_or(model_type);
    let name = ["Fast", "Pil", "ImageProcessor", "FeatureExtractor"]
        .into_iter()
        .fold(class, |name, end| name.trim_end_matches(end));
    let name = name.to_lowercase().replace('_', "");
    let family = family(&name).ok_or_else(|| format!("the processor is \"{class}\""))?;
    let is_set = |key: &&str| !file[key].is_null() && file[key] != false;
    // DETR pads only to the largest image of a batch.
    if let Some(key) = OTHER_STEPS.into_iter().chain((!name.ends_with("detr")).then_some("do_pad")).find(is_set) {
        return Err(format!("it sets {key}"));
    }
    let is_on = |key: &str, default: bool| file[key].as_bool().unwrap_or(default);
    let stated = |key: &str| numbers(&file[key]).ok_or_else(|| format!("it has no {key}"));
    let mut transform =
        if is_on("do_resize", true) { resizing(file, &name, family)? } else { keys([("size", "original".into())]) };
    if name != "convnext" && is_on("do_center_crop", family.crops) {
        transform.insert("crop".into(), both_edges(&file["crop_size"]).ok_or("it has no crop_size")?);
    }
    let factor = file["rescale_factor"].as_f64().filter(|&factor| factor != 1.0 / 255.0);
    let rescale =
        if is_on("do_rescale", true) { factor.map_or("1/255".into(), |it| it.to_string()) } else { "1".into() };
    let (mean, std) = match is_on("do_normalize", family.normalizes) {
        true => (stated("image_mean")?, stated("image_std")?),
        false => ("0".into(), "1".into()),
    };
    let channels = if is_on("do_flip_channel_order", name == "mobilevit") { "bgr" } else { "rgb" };
    transform.extend(keys([("rescale", rescale), ("mean", mean), ("std", std), ("channels", channels.into())]));
    Ok(transform)
}

fn both_edges(size: &Value) -> Option<String> {
    let edge = |name: &str, index: usize| size.as_u64().or(size[name].as_u64()).or(size[index].as_u64());
    Some(format!("{}x{}", edge("height", 0)?, edge("width", 1)?))
}

fn resizing(file: &Value, name: &str, family: Family) -> Result<Assignments, String> {
    let size = &file["size"];
    let shortest = size["shortest_edge"].as_u64().or(size.as_u64().filter(|_| !family.is_square));
    let mut resizing = match (shortest, name) {
        (Some(edge @ ..384), "convnext") => {
            keys([("size", edge.to_string()), ("crop_pct", numbers(&file["crop_pct"]).unwrap_or("0.875".into()))])
        }
        (Some(edge), "convnext") => keys([("size", edge.to_string())]),
        (Some(edge), _) => keys([("shortest_edge", edge.to_string())]),
        (None, _) => keys([("size", both_edges(size).ok_or_else(|| format!("its size is {size}"))?)]),
    };
    let longest = size["longest_edge"]
        .as_u64()
        .or(size.as_u64().filter(|_| name.ends_with("detr")).map(|_| file["max_size"].as_u64().unwrap_or(1333)));
    resizing.extend(longest.map(|edge| ("longest_edge".to_owned(), edge.to_string())));
    let filter = if file["resample"].is_null() { Some(family.resample) } else { file["resample"].as_u64() };
    let filter = filter
        .and_then(|number| FILTERS.get(number as usize))
        .ok_or_else(|| format!("its resample is {}", file["resample"]))?;
    resizing.insert("resample".into(), (*filter).into());
    Ok(resizing)
}
