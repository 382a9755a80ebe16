//! timm's `config.json`.

use serde_json::Value;

use super::description::{Description, keys, numbers};
use crate::settings::Assignments;
use crate::task::Task;

pub fn describe(config: &Value) -> Description {
    let pretrained = &config["pretrained_cfg"];
    let classes = config["num_classes"].as_u64().or(pretrained["num_classes"].as_u64());
    let task = if classes == Some(0) { Task::Embed } else { Task::Classify };
    let names = config["label_names"].as_array().into_iter().flatten();
    Description {
        task: Some((task, "config.json: timm's num_classes".into())),
        labels: names.filter_map(|name| Some(name.as_str()?.to_owned())).collect(),
        transform: Some((transform(pretrained), "config.json".into())),
        ..Description::default()
    }
}

fn transform(config: &Value) -> Result<Assignments, String> {
    let stated = |key: &str| numbers(&config[key]).ok_or_else(|| format!("it has no {key}"));
    let edge = |axis: usize| config["input_size"][axis].as_u64().ok_or("it has no input_size");
    let (height, width, crop_pct) = (edge(1)?, edge(2)?, config["crop_pct"].as_f64().unwrap_or(0.875));
    let mut transform = match config["crop_mode"].as_str().unwrap_or("center") {
        "center" if height == width => keys([("size", height.to_string()), ("crop_pct", crop_pct.to_string())]),
        "squash" => {
            let [rows, columns] = [height, width].map(|edge| (edge as f64 / crop_pct) as u64);
            keys([("size", format!("{rows}x{columns}")), ("crop", format!("{height}x{width}"))])
        }
        mode => return Err(format!("its crop_mode is {mode}, at {height}x{width}")),
    };
    let resample = config["interpolation"].as_str().ok_or("it has no interpolation")?.to_owned();
    transform.extend(keys([
        ("crop_rounding", "even".into()),
        ("resample", resample),
        ("mean", stated("mean")?),
        ("std", stated("std")?),
    ]));
    Ok(transform)
}
