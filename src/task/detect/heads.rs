//! Reads DETR's and YOLO's outputs as their own libraries do.

use crate::task::detection::{Detection, MIN_SCORE};
use crate::task::images::ImageRequest;
use crate::task::matching::overlap;
use crate::task::numbers::{sigmoid, softmax};

/// The defaults of Ultralytics' `predict`.
const NMS_OVERLAP: f64 = 0.7;
const MOST_DETECTIONS: usize = 300;

pub enum DetectorHead {
    /// The outputs `logits` and `pred_boxes`.
    Detr,
    /// One output, with or without NMS.
    Yolo(String),
}

/// A label's index, a score and a box.
type Candidate = (usize, f64, [f64; 4]);

fn corners([x, y, width, height]: [f64; 4]) -> [f64; 4] {
    [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0]
}

fn best(scores: impl Iterator<Item = f64>) -> (usize, f64) {
    scores.enumerate().fold((0, f64::MIN), |best, next| if next.1 > best.1 { next } else { best })
}

impl DetectorHead {
    pub fn outputs(&self) -> Vec<&str> {
        if let Self::Yolo(output) = self { vec![output] } else { vec!["logits", "pred_boxes"] }
    }

    /// The detections, or else the best candidate under the cut-off.
    pub fn read<'a>(
        &self,
        row_of: impl Fn(&str) -> Result<(&'a [usize], Vec<f64>), String>,
        names: &[String],
        request: &ImageRequest,
    ) -> Result<Vec<Detection>, String> {
        let (mut candidates, needs_nms) = match self {
            Self::Detr => (of_detr(row_of("logits")?, row_of("pred_boxes")?, names.len(), request.size())?, false),
            Self::Yolo(output) => of_yolo(row_of(output)?, names.len())?,
        };
        if let Some((_, score, _)) = candidates.iter().find(|(_, score, _)| !(0.0..=1.0).contains(score)) {
            return Err(format!("a detection has the score {score}, which is outside 0 to 1"));
        }
        candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
        candidates.truncate(candidates.partition_point(|it| it.1 > request.min_score.unwrap_or(MIN_SCORE)).max(1));
        let name = |label: usize| names.get(label).cloned().unwrap_or_else(|| format!("LABEL_{label}"));
        let kept = if needs_nms { suppress(candidates) } else { candidates };
        Ok(kept.into_iter().map(|(label, score, edges)| Detection { label: name(label), score, edges }).collect())
    }
}

/// With one more logit than labels, it is a softmax whose last class is "no object". DETR's successors use sigmoids.
fn of_detr(
    (shape, logits): (&[usize], Vec<f64>),
    (box_shape, boxes): (&[usize], Vec<f64>),
    labels: usize,
    [height, width]: [usize; 2],
) -> Result<Vec<Candidate>, String> {
    let classes = match (shape, box_shape) {
        (&[queries, classes], &[rows, 4]) if queries == rows && (labels..=labels + 1).contains(&classes) => classes,
        _ => {
            return Err(format!(
                "logits {shape:?} and pred_boxes {box_shape:?} do not fit a detector of {labels} labels"
            ));
        }
    };
    let mut candidates = Vec::new();
    for (row, &centred) in logits.chunks(classes).zip(boxes.as_chunks::<4>().0) {
        let edges: [f64; 4] = std::array::from_fn(|edge| corners(centred)[edge] * [width, height][edge % 2] as f64);
        if classes == labels {
            candidates.extend(row.iter().enumerate().map(|(label, &logit)| (label, sigmoid(logit), edges)));
        } else {
            let (label, score) = best(softmax(row.to_vec()).into_iter().take(labels));
            candidates.push((label, score, edges));
        }
    }
    Ok(candidates)
}

/// Also returns whether NMS is still to do. `labels` is 0 if the graph does not name them.
fn of_yolo((shape, values): (&[usize], Vec<f64>), labels: usize) -> Result<(Vec<Candidate>, bool), String> {
    match *shape {
        [_, 6] => {
            // Rows of zeros pad the output to its fixed length.
            let rows = values.as_chunks::<6>().0.iter().filter(|row| row[4] != 0.0);
            let candidate = |&[left, top, right, bottom, score, label]: &[f64; 6]| {
                let is_known = label >= 0.0 && label.fract() == 0.0 && (labels == 0 || label < labels as f64);
                is_known
                    .then_some((label as usize, score, [left, top, right, bottom]))
                    .ok_or(format!("a detection has the class {label}"))
            };
            Ok((rows.map(candidate).collect::<Result<_, _>>()?, false))
        }
        [rows, anchors] if rows > 4 && (rows == labels + 4 || (labels == 0 && rows < anchors)) => {
            let candidate = |anchor: usize| {
                let (label, score) = best((4..rows).map(|row| values[row * anchors + anchor]));
                (label, score, corners(std::array::from_fn(|row| values[row * anchors + anchor])))
            };
            Ok(((0..anchors).map(candidate).collect(), true))
        }
        _ => Err(format!(
            "the output {shape:?} is not YOLO's [4 + labels, anchors] or [detections, 6]; --task tensors compares any output"
        )),
    }
}

/// The candidates are sorted by score.
fn suppress(candidates: Vec<Candidate>) -> Vec<Candidate> {
    let mut kept: Vec<Candidate> = Vec::new();
    for next in candidates {
        if kept.len() < MOST_DETECTIONS && kept.iter().all(|it| it.0 != next.0 || overlap(it.2, next.2) <= NMS_OVERLAP)
        {
            kept.push(next);
        }
    }
    kept
}
