//! Matches detections by label and overlap, never by order.

use crate::task::detection::{Detection, Detections, OTHERS};
use crate::task::{Answers, Move, Values};

/// Two boxes of one label are the same object from this intersection over union on.
const SAME_OBJECT: f64 = 0.5;
/// So are two whose edges are this close. Thin boxes hardly overlap.
const SAME_PLACE: f64 = 0.01;
const EDGES: [&str; 4] = ["left edge", "top edge", "right edge", "bottom edge"];

pub struct DetectionChange {
    pub drift: f64,
    /// The labels on each side.
    pub labels: [String; 2],
    /// How far over the cut-off the best detection is that only one side has.
    pub unmatched_by: f64,
    /// How far the weakest observed detection is from vanishing.
    pub margin: f64,
}

/// Intersection over union.
pub(super) fn overlap(a: [f64; 4], b: [f64; 4]) -> f64 {
    let area = |[left, top, right, bottom]: [f64; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// `None` if they are different objects.
fn drift(was: &Detection, now: &Detection) -> Option<f64> {
    let moved = was.edges.iter().zip(now.edges).map(|(was, now)| (was - now).abs()).fold(0.0, f64::max);
    let is_same = was.label == now.label && (moved <= SAME_PLACE || overlap(was.edges, now.edges) >= SAME_OBJECT);
    is_same.then(|| moved.max((was.score - now.score).abs()))
}

/// For each of `now`, its partner in `was`. The closest pairs are made first.
fn partners(was: &[Detection], now: &[Detection]) -> Vec<Option<usize>> {
    let all = (0..was.len()).flat_map(|a| (0..now.len()).filter_map(move |b| Some((drift(&was[a], &now[b])?, a, b))));
    let mut pairs = Vec::from_iter(all);
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut is_taken, mut partners) = (vec![false; was.len()], vec![None; now.len()]);
    for (_, a, b) in pairs {
        if !is_taken[a] && partners[b].is_none() {
            (is_taken[a], partners[b]) = (true, Some(a));
        }
    }
    // In a crowd, the closest pair can leave two that are far apart, so partners swap while that lowers their drift.
    let cost = |a: Option<usize>, b: usize| a.and_then(|a| drift(&was[a], &now[b])).unwrap_or(f64::MAX);
    let mut has_swapped = true;
    while std::mem::take(&mut has_swapped) {
        for (b, c) in (0..now.len()).flat_map(|b| (0..b).map(move |c| (b, c))) {
            let (of_b, of_c) = (partners[b], partners[c]);
            if cost(of_c, b).max(cost(of_b, c)) < cost(of_b, b).max(cost(of_c, c)) {
                partners.swap(b, c);
                has_swapped = true;
            }
        }
    }
    partners
}

/// Files each observed detection under the id of the reference's that it matches, and the rest under `others`.
pub fn match_detections(expected: &Answers, observed: &mut Answers) {
    let Some(others) = observed.get(OTHERS).and_then(|it| it.detections()).cloned() else { return };
    let flat = |answers: &Answers| -> (Vec<String>, Vec<Detection>) {
        let lists = answers.iter().filter_map(|(id, answer)| Some((id, answer.detections()?)));
        lists.flat_map(|(id, list)| list.found.iter().map(move |it| (id.clone(), it.clone()))).unzip()
    };
    let ((ids, was), (_, now)) = (flat(expected), flat(observed));
    let partners = partners(&was, &now);
    let answer = |id: &String| {
        let belongs = |(_, partner): &(_, &Option<usize>)| partner.map_or(OTHERS, |index| &ids[index]) == id;
        let found = now.iter().zip(&partners).filter(belongs).map(|(it, _)| it.clone()).collect();
        let best_score = others.best_score.filter(|_| id == OTHERS);
        (id.clone(), Values::Detections(Detections { found, best_score, ..others }.into()).into())
    };
    *observed = expected.keys().map(answer).collect();
}

impl DetectionChange {
    /// Also returns the scores, and the edges of the boxes.
    pub fn between<'a>(was: &'a Detections, now: &'a Detections) -> (Self, Vec<Move<'a>>, Vec<Move<'a>>) {
        let (mut scores, mut numbers) = (Vec::new(), Vec::new());
        let (partners, mut largest, mut unmatched_by) = (partners(&was.found, &now.found), 0_f64, 0_f64);
        let vanished = (0..was.found.len()).filter(|&index| !partners.contains(&Some(index)));
        let observed =
            now.found.iter().zip(&partners).map(|(it, partner)| (partner.map(|index| &was.found[index]), Some(it)));
        for (before, after) in observed.chain(vanished.map(|index| (Some(&was.found[index]), None))) {
            let either = before.or(after).expect("one side has it");
            let [was_score, now_score] = [before, after].map(|it| it.map_or(0.0, |it| it.score));
            scores.push(Move { name: either.label.as_str().into(), was: was_score, now: now_score });
            let Some((before, after)) = before.zip(after) else {
                // Its score on the other side is unknown, but at most the cut-off.
                unmatched_by = unmatched_by.max(either.score - was.min_score);
                continue;
            };
            largest = largest.max(drift(before, after).expect("they are partners"));
            let edge = |edge: usize| Move {
                name: format!("{}: {}", before.label, EDGES[edge]).into(),
                was: before.edges[edge],
                now: after.edges[edge],
            };
            numbers.extend((0..4).map(edge));
        }
        // Above the cut-off, the top score is a detection's.
        if let Some((before, after)) = was.best_score.zip(now.best_score).filter(|it| it.0.max(it.1) <= was.min_score) {
            numbers.push(Move { name: "the top score".into(), was: before, now: after });
            largest = largest.max((before - after).abs());
        }
        let labels = [was, now].map(|side| {
            let mut labels = Vec::from_iter(side.found.iter().map(|it| it.label.as_str()));
            labels.sort_unstable();
            if labels.is_empty() { "nothing".to_owned() } else { labels.join(", ") }
        });
        let margin = now.found.iter().map(|it| it.score - now.min_score).fold(1.0, f64::min);
        (Self { drift: largest.max(unmatched_by), labels, unmatched_by, margin }, scores, numbers)
    }
}
