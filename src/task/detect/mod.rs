//! `detect`: an image gets labelled boxes. Each detection is an answer, and `others` holds those that the reference lacks.

mod heads;

pub use super::matching::match_detections;
pub use heads::DetectorHead;
use serde::Deserialize;
use serde_json::Value;

use super::answer::{Answer, Answers, Reply, Values};
use super::definition::{Definition, Output, USUAL, Unit};
pub use super::detection::{Detection, Detections, MIN_SCORE, OTHERS};
use super::images::ImageRequest;
use super::{Request, Words};

pub const DEFINITION: Definition = Definition {
    name: "detect",
    keys: &[],
    request: r#"{"image": PATH}"#,
    answer: r#"{"detections": [{"label": LABEL, "score": p, "box": [LEFT, TOP, RIGHT, BOTTOM]}, ...]}"#,
    builtin_requests: &[],
    check_request: |request| ImageRequest::of(request).map(drop),
    read_answer,
    format_version: 3,
    unit: Unit::Detection,
    output: Output::Detections,
    words: Words {
        unit: "detection",
        prediction: "detection",
        flipped: "changed",
        option: "value",
        mark: "the score of each detection",
        changes_title: "Detections that appeared or vanished",
        ..Words::LABELS
    },
    ..USUAL
};

/// Whether these are two `others` that agree, of an image whose detections are its answers.
pub fn has_no_others(was: &Answer, now: &Answer) -> bool {
    let is_empty = |it: &Detections| it.found.is_empty();
    was.detections().is_some_and(|it| is_empty(it) && it.best_score > Some(it.min_score))
        && now.detections().is_some_and(is_empty)
}

/// `candidates` have their boxes in the request's pixels, and may be under the cut-off.
pub(super) fn answers(request: &ImageRequest, mut candidates: Vec<Detection>) -> Answers {
    candidates.sort_by(|a, b| b.score.total_cmp(&a.score));
    let (min_score, best_score) = (request.min_score.unwrap_or(MIN_SCORE), candidates.first().map(|it| it.score));
    let [left, top, width, height] = request.picture().map(f64::from);
    let as_shares = |detection: Detection| {
        let share = |edge: usize| (detection.edges[edge] - [left, top][edge % 2]) / [width, height][edge % 2];
        // A box that reaches into the letterbox is clipped, as Ultralytics does.
        let edges =
            std::array::from_fn(
                |edge| if request.window.is_some() { share(edge).clamp(0.0, 1.0) } else { share(edge) },
            );
        Detection { edges, ..detection }
    };
    let answer = |found, best_score| Values::Detections(Detections { found, min_score, best_score }.into()).into();
    let found = candidates.into_iter().take_while(|it| it.score > min_score).map(as_shares).zip(1..);
    let each = found.map(|(detection, rank)| (format!("{rank}"), answer(vec![detection], None)));
    each.chain([(OTHERS.to_owned(), answer(Vec::new(), best_score))]).collect()
}

fn read_answer(request: &Request, reply: &Value) -> Option<Reply> {
    let (listed, request) = (reply.get("detections")?, ImageRequest::of(request).ok()?);
    Some(match Vec::<Detection>::deserialize(listed) {
        Ok(found) => Reply::Answers(answers(&request, found)),
        Err(_) => Reply::Fault("a detection lacks its label, or a finite score or box (NaN)".into()),
    })
}
