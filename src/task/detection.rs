//! A detector's answers, as a run holds them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MIN_SCORE: f64 = 0.25;
/// The id of the answer that holds every detection that the reference lacks.
pub const OTHERS: &str = "others";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Detection {
    pub label: String,
    pub score: f64,
    /// Left, top, right and bottom, as shares of the image.
    #[serde(rename = "box")]
    pub edges: [f64; 4],
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Detections {
    pub found: Vec<Detection>,
    pub min_score: f64,
    /// The image's top score, so that something is compared even where nothing is detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best_score: Option<f64>,
}

impl Detections {
    pub fn is_valid(&self) -> bool {
        let is_valid =
            |it: &Detection| (self.min_score..=1.0).contains(&it.score) && it.edges.iter().all(|edge| edge.is_finite());
        self.found.iter().all(is_valid) && self.best_score.is_none_or(|score| score <= 1.0)
    }
}
