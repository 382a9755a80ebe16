//! A classifier's or a tagger's labels, and how its logits become their probabilities.

use serde_json::Value;

use super::answer::Probabilities;
use super::numbers::{sigmoid, softmax};

#[derive(Clone, Default)]
pub struct Labelling {
    /// In the model's own order.
    pub names: Vec<String>,
    /// A sigmoid for each label, and no softmax.
    pub multi_label: bool,
}

impl Labelling {
    pub fn probabilities(&self, logits: Vec<f64>) -> Vec<f64> {
        if self.multi_label || logits.len() == 1 { logits.into_iter().map(sigmoid).collect() } else { softmax(logits) }
    }

    pub(super) fn named(&self, logits: Vec<f64>) -> Probabilities {
        by_name(self.names.iter().cloned().zip(self.probabilities(logits)))
    }

    /// As another program's answer lists them, which is the model's own order unless it sorted them.
    pub fn order_in(answer: &Value) -> Vec<String> {
        let labels = &answer["probabilities"];
        labels.as_object().or(labels[0].as_object()).into_iter().flat_map(|it| it.keys().cloned()).collect()
    }
}

pub(super) fn by_name(labelled: impl IntoIterator<Item = (String, f64)>) -> Probabilities {
    let mut labels: Probabilities = labelled.into_iter().collect();
    labels.sort_keys();
    labels
}
