//! What one library's files state about a vision model.

use std::collections::HashSet;

use serde_json::Value;

use crate::model::detection::Stated;
use crate::settings::Assignments;
use crate::task::{Pooling, Task};

#[derive(Default)]
pub struct Description {
    pub task: Option<Stated<Task>>,
    pub labels: Vec<String>,
    pub is_multi_label: bool,
    pub pooling: Option<Stated<Pooling>>,
    /// The keys of the transform, or what is unknown about it.
    pub transform: Option<Stated<Result<Assignments, String>>>,
}

pub fn keys<const N: usize>(pairs: [(&str, String); N]) -> Assignments {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// A number or a list of them, as a key's value.
pub fn numbers(value: &Value) -> Option<String> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().map(|number| Some(number.as_f64()?.to_string())).collect::<Option<Vec<_>>>().map(|it| it.join(","))
}

/// ImageNet has two labels named "crane". The later one gets its index too.
pub fn distinct(labels: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    labels
        .iter()
        .zip(0..)
        .map(|(it, index)| if seen.insert(it) { it.clone() } else { format!("{it} ({index})") })
        .collect()
}
