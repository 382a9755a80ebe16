//! The metadata that Ultralytics' exporter writes into a graph. Its values are in Python's syntax.

use fancy_regex::Regex;

use super::description::{Description, keys};
use crate::settings::Assignments;
use crate::task::Task;

const SOURCE: &str = "Ultralytics' metadata";

pub fn describe(metadata: &Assignments) -> Option<Description> {
    let [task, size, names] = ["task", "imgsz", "names"].map(|key| metadata.get(key));
    let (task, names, [height, width]) = (task?.as_str(), names?, serde_json::from_str::<[u32; 2]>(size?).ok()?);
    let is_rt_detr = ["head", "description"]
        .iter()
        .filter_map(|key| metadata.get(*key))
        .any(|it| it.to_uppercase().replace('-', "").contains("RTDETR"));
    let (size, linear) = (format!("{height}x{width}"), ("resample", "opencv-linear".to_owned()));
    let (known_task, mut transform) = match task {
        _ if is_rt_detr => (None, keys([("size", size), linear])),
        "classify" => {
            let crop = [("crop", size), ("crop_rounding", "even".into()), ("resample", "bilinear".into())];
            let resize = if height == width {
                ("shortest_edge", height.to_string())
            } else {
                ("size", format!("{height}x{width}"))
            };
            (Some(Task::Classify), keys([resize]).into_iter().chain(keys(crop)).collect())
        }
        _ => ((task == "detect").then_some(Task::Detect), keys([("letterbox", size), linear])),
    };
    transform.extend(keys([("mean", "0".into()), ("std", "1".into())]));
    let entry = Regex::new(r#"\d+: (['"])((?:\\.|(?!\1).)*)\1"#).expect("it is a valid pattern");
    Some(Description {
        task: known_task.map(|task| (task, SOURCE.into())),
        labels: entry
            .captures_iter(names)
            .flatten()
            .filter_map(|it| Some(it.get(2)?.as_str().replace("\\'", "'")))
            .collect(),
        transform: Some((Ok(transform), SOURCE.into())),
        ..Description::default()
    })
}
