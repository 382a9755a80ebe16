//! Pairs an observed answer with the reference's, to find the drift and the values that decide the prediction.

use std::collections::HashMap;

use super::arrays::{ElementGap, usual_sizes};
use super::matching::DetectionChange;
use super::moves::Move;
use super::numbers::{dot, sigmoid, softmax};
use super::{Answer, Figures, Probabilities, TOP_K, TopList, Values, length, ranking};
use crate::util::Spooled;

#[derive(Default)]
pub struct Pairing<'a> {
    /// The value that is compared with the tolerance.
    pub drift: f64,
    /// Competing options. The highest is the prediction.
    pub rivals: Vec<Move<'a>>,
    /// Probabilities that are independent of each other.
    pub levels: Vec<Move<'a>>,
    /// Whether each level is also a prediction, thresholded at 0.5.
    pub levels_decide: bool,
    /// A regression model's values.
    pub numbers: Vec<Move<'a>>,
    /// For a ranking, the documents of the top ten that changed places, from the top down.
    pub swaps: Option<Vec<Swap>>,
    /// An upper bound on the unmeasured drift of a token that is missing from a top-k list.
    pub hidden: f64,
    pub figures: Figures,
    /// For one of a graph's outputs.
    pub element: Option<Box<ElementGap>>,
    pub detections: Option<Box<DetectionChange>>,
}

/// A document that is now ranked below one that it was above.
pub struct Swap {
    pub fallen: usize,
    pub risen: usize,
    /// The rank that the first had, from 1.
    pub rank: usize,
    /// Its lead in the reference, in logits.
    pub gap: f64,
}

/// A client reads this many of a ranking's documents.
const TOP_RANKS: usize = 10;
/// Past this logit, a sigmoid in float64 no longer tells it.
const SATURATED: f64 = 30.0;

/// A candidate for an embedding's nearest neighbour: its case id, vector and norm.
type Neighbour<'a> = (&'a str, &'a [f32], f64);

impl<'a> Pairing<'a> {
    /// `None` if the two answers differ in kind or shape.
    fn of(was: &'a Answer, now: &'a Answer, neighbours: impl Iterator<Item = Neighbour<'a>>) -> Option<Self> {
        use Values::*;
        let is_regression = was.is_regression || now.is_regression;
        let pairing = match (&was.values, &now.values) {
            (Distribution(kind, was), Distribution(other, now)) if kind == other => {
                Self { rivals: by_position(was, now)?, ..Self::default() }
            }
            (Independent(was), Independent(now)) => {
                Self { levels: by_position(was, now)?, levels_decide: true, ..Self::default() }
            }
            // Sigmoids that happen to sum to 1 look like a softmax in a file, so both rules must hold.
            (Independent(was), Distribution(_, now)) | (Distribution(_, was), Independent(now)) => {
                let options = by_position(was, now)?;
                Self { rivals: options.clone(), levels: options, levels_decide: true, ..Self::default() }
            }
            (Scores(was), Scores(now)) if was.len() == now.len() => of_scores(was, now, is_regression),
            (Numbers(was), Numbers(now)) => Self { numbers: by_position(was, now)?, ..Self::default() },
            // Release 1f3c0be recorded a regression model through a sigmoid or a softmax.
            (Independent(was), Numbers(now)) => {
                let as_logit = |option: Move<'a>| Move {
                    was: (option.was / (1.0 - option.was)).ln().clamp(-SATURATED, SATURATED),
                    now: option.now.clamp(-SATURATED, SATURATED),
                    ..option
                };
                Self { numbers: by_position(was, now)?.into_iter().map(as_logit).collect(), ..Self::default() }
            }
            (Distribution(_, was), Numbers(now)) => {
                let now = now.keys().cloned().zip(softmax(now.values().copied().collect())).collect();
                Self { rivals: by_position(was, &now)?, ..Self::default() }
            }
            (Detections(was), Detections(now)) => {
                let (change, levels, numbers) = DetectionChange::between(was, now);
                return Some(Self {
                    drift: change.drift,
                    levels,
                    numbers,
                    detections: Some(change.into()),
                    ..Self::default()
                });
            }
            (Top(was), Top(now)) => of_top_lists(was, now),
            (Vector(was), Vector(now)) if was.len() == now.len() => return Some(of_vectors(was, now, neighbours)),
            _ => return None,
        };
        let drift = pairing.moves().map(Move::size).max_by(f64::total_cmp)?;
        Some(Self { drift, ..pairing })
    }

    pub fn moves(&self) -> impl Iterator<Item = &Move<'a>> {
        self.numbers.iter().chain(&self.levels).chain(&self.rivals)
    }

    /// The values that a caller would compare with a threshold.
    pub fn gauged(&self) -> &[Move<'a>] {
        [&self.levels, &self.rivals].into_iter().find(|moves| !moves.is_empty()).unwrap_or(&self.numbers)
    }

    /// The top option in the reference and in the run. The first one wins a tie.
    pub fn winners(&self) -> Option<(&Move<'a>, &Move<'a>)> {
        let highest = |value: fn(&Move) -> f64| {
            self.rivals.iter().reduce(|best, next| if value(next) > value(best) { next } else { best })
        };
        highest(|rival| rival.was).zip(highest(|rival| rival.now))
    }

    /// The levels that are predictions, thresholded at 0.5.
    pub fn sides(&self) -> &[Move<'a>] {
        if self.levels_decide { &self.levels } else { &[] }
    }

    /// The prediction in the reference and in the run.
    pub fn decisions(&self) -> (String, String) {
        if let Some(gap) = self.element.as_ref().filter(|gap| gap.is_discrete) {
            return (gap.expected.to_string(), gap.observed.to_string());
        }
        if let Some(change) = &self.detections {
            return change.labels.clone().into();
        }
        if let Some([swap, ..]) = self.swaps.as_deref() {
            return (swap.fallen.to_string(), swap.risen.to_string());
        }
        let holding = |value: fn(&Move) -> f64| {
            let labels: Vec<&str> = self.sides().iter().filter(|it| value(it) >= 0.5).map(|it| &*it.name).collect();
            format!("[{}]", labels.join(", "))
        };
        let sides = (holding(|level| level.was), holding(|level| level.now));
        match self.winners() {
            Some((was, now)) if sides.0 == sides.1 => (was.name.to_string(), now.name.to_string()),
            None if !self.levels_decide => Default::default(),
            _ => sides,
        }
    }

    /// The observed prediction's lead over the runner-up.
    pub fn margin(&self) -> f64 {
        if let Some(change) = &self.detections {
            return change.margin;
        }
        let lead = self.winners().map(|(_, winner)| {
            let others = self.rivals.iter().filter(|rival| rival.name != winner.name);
            winner.now - others.map(|rival| rival.now).reduce(f64::max).unwrap_or(0.0)
        });
        self.sides().iter().map(|level| (2.0 * level.now - 1.0).abs()).chain(lead).reduce(f64::min).unwrap_or(1.0)
    }
}

/// Requires the same options in the same order, since the order is part of a decision model's input.
fn by_position<'a>(was: &'a Probabilities, now: &Probabilities) -> Option<Vec<Move<'a>>> {
    let options = was.iter().zip(now.values()).map(|((name, &was), &now)| Move { name: name.into(), was, now });
    was.keys().eq(now.keys()).then(|| options.collect())
}

fn of_scores<'a>(was: &[f64], now: &[f64], is_regression: bool) -> Pairing<'a> {
    let through = |squash: fn(&[f64]) -> Vec<f64>| {
        let pairs = squash(was).into_iter().zip(squash(now)).enumerate();
        pairs.map(|(document, (was, now))| Move { name: document.to_string().into(), was, now }).collect()
    };
    let ranks_changed = ranking(was).into_iter().zip(ranking(now)).filter(|(was, now)| was != now).count();
    Pairing {
        numbers: if is_regression { through(<[f64]>::to_vec) } else { Vec::new() },
        swaps: Some(swaps(was, now)),
        rivals: through(|scores| softmax(scores.to_vec())),
        levels: through(|scores| scores.iter().copied().map(sigmoid).collect()),
        figures: Figures { ranks_changed: Some(ranks_changed), ..Figures::default() },
        ..Pairing::default()
    }
}

/// Pairs that changed order, of which the fallen document was in the top ten or the risen one now is.
fn swaps(was: &[f64], now: &[f64]) -> Vec<Swap> {
    let (before, after) = (ranking(was), ranking(now));
    let mut rank_now = vec![0; now.len()];
    after.iter().enumerate().for_each(|(rank, &document)| rank_now[document] = rank);
    let mut swaps = Vec::new();
    for (rank, &fallen) in before.iter().enumerate() {
        let above = &after[..if rank < TOP_RANKS { rank_now[fallen] } else { rank_now[fallen].min(TOP_RANKS) }];
        let risen =
            above.iter().filter(|&&other| was[other] < was[fallen] || (was[other] == was[fallen] && other > fallen));
        swaps.extend(risen.map(|&risen| Swap { fallen, risen, rank: rank + 1, gap: was[fallen] - was[risen] }));
    }
    swaps
}

/// A token that is missing from one list gets that list's lowest probability, or its own if that is lower.
fn of_top_lists<'a>(was: &TopList, now: &TopList) -> Pairing<'a> {
    let lowest = |list: &TopList| list.probabilities().fold(1.0, f64::min);
    let (min_was, min_now, in_was, in_now) = (lowest(was), lowest(now), was.lookup(), now.lookup());
    let (mut rivals, mut missing) = (Vec::with_capacity(was.entries().len()), Vec::new());
    for &(token, p) in was.entries() {
        let name = token.to_string().into();
        match in_now(token) {
            Some(now) => rivals.push(Move { name, was: p, now }),
            None => missing.push(Move { name, was: p, now: min_now.min(p) }),
        }
    }
    let kl_divergence = Some(divergence(&rivals));
    // A new top token cannot tie with the old one if the reference's unlisted probability mass is too small for that.
    let (top_now, room) = (now.probabilities().fold(0.0, f64::max), (1.0 - was.probabilities().sum::<f64>()).max(0.0));
    let stand_in = |p: f64| min_was.min(if p == top_now { p.min(room) } else { p });
    let only_now = now.entries().iter().filter(|(token, _)| in_was(*token).is_none());
    // Slightly lower, so that it never outranks a token that the reference does list.
    let only_now =
        only_now.map(|&(token, p)| Move { name: token.to_string().into(), was: stand_in(p).next_down(), now: p });
    let missing: Vec<Move> = only_now.chain(missing).collect();
    // A short list may also hide the drift of a token that is in neither list.
    let unlisted = [was, now].into_iter().filter(|list| list.entries().len() < TOP_K);
    let unlisted = unlisted.map(|list| lowest(list).min(1.0 - list.probabilities().sum::<f64>()));
    let hidden = missing.iter().map(|token| token.was.min(token.now)).chain(unlisted).fold(0.0, f64::max);
    rivals.extend(missing);
    Pairing { rivals, hidden, figures: Figures { kl_divergence, ..Figures::default() }, ..Pairing::default() }
}

pub(super) fn divergence(shared: &[Move]) -> f64 {
    // In a float32 sum, a smaller probability is indistinguishable from 0.
    const FLOOR: f64 = 1e-7;
    let rest = shared.iter().fold((1.0, 1.0), |(was, now), token| (was - token.was, now - token.now));
    let shares = shared.iter().map(|token| (token.was, token.now)).chain([rest]);
    // The last two terms sum to 0 overall, and keep rounding from making any summand negative.
    shares.map(|(p, q): (f64, f64)| (p.max(FLOOR), q.max(FLOOR))).map(|(p, q)| p * (p / q).ln() - p + q).sum()
}

fn of_vectors<'a>(was: &[f32], now: &[f32], neighbours: impl Iterator<Item = Neighbour<'a>>) -> Pairing<'a> {
    let cosine = |a: &[f32], b: &[f32], lengths: f64| if lengths > 0.0 { dot(a, b) / lengths } else { 0.0 };
    let (was_length, now_length) = (length(was), length(now));
    let gap = was.iter().zip(now).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt();
    let similarity = |(id, other, other_length): Neighbour<'a>| Move {
        name: id.into(),
        was: cosine(was, other, was_length * other_length),
        now: cosine(now, other, now_length * other_length),
    };
    Pairing {
        // A model may output zeros for an empty text. Any other vector then has a drift of 1.
        drift: if was_length > 0.0 { gap / was_length } else { f64::from(u8::from(gap != 0.0)) },
        rivals: neighbours.filter(|(_, other, _)| other.len() == was.len()).map(similarity).collect(),
        figures: Figures {
            cosine: Some(if gap == 0.0 { 1.0 } else { cosine(was, now, was_length * now_length) }),
            ..Figures::default()
        },
        ..Pairing::default()
    }
}

/// Each embedding is compared with at most this many, so that the time is linear in the number of cases.
const MAX_NEIGHBOURS: usize = 1000;

/// What an answer is judged beside: the reference's other answers.
#[derive(Default)]
pub struct Neighbours {
    /// The first embeddings, each with its case id and norm.
    embeddings: Vec<(String, Box<[f32]>, f64)>,
    /// A small size for each of a graph's short outputs.
    usual_sizes: Option<HashMap<String, f64>>,
}

impl Neighbours {
    pub const NONE: &'static Self = &Self { embeddings: Vec::new(), usual_sizes: None };

    pub fn of<'a>(cases: impl Iterator<Item = (&'a String, &'a Spooled<Answer>)> + Clone) -> Self {
        // Arrays are never spooled.
        let held = cases.clone().filter_map(|(_, answers)| answers.held()).flatten();
        let usual_sizes = Some(usual_sizes(held.filter_map(|(id, it)| Some((id, it.tensor()?)))));
        let vectors = cases.filter_map(|(id, answers)| match &answers.each().next()?.values {
            Values::Vector(vector) => Some((id.clone(), vector.clone(), length(vector))),
            _ => None,
        });
        Self { embeddings: vectors.take(MAX_NEIGHBOURS).collect(), usual_sizes }
    }

    /// Pairs two answers that have this `id` in `case`, which is excluded from its own neighbours.
    pub fn pair<'a>(&'a self, [case, id]: [&str; 2], was: &'a Answer, now: &'a Answer) -> Option<Pairing<'a>> {
        if let Some((was, now)) = was.tensor().zip(now.tensor()) {
            let usual = self.usual_sizes.as_ref().and_then(|sizes| sizes.get(id).copied());
            let gap = ElementGap::between(was, now, usual).ok()?;
            let (drift, rivals) = (gap.drift, gap.rivals.clone());
            return Some(Pairing { drift, rivals, element: Some(gap.into()), ..Pairing::default() });
        }
        let others = self.embeddings.iter().filter(|(id, ..)| id != case);
        Pairing::of(was, now, others.map(|(id, vector, length)| -> Neighbour { (id, vector, *length) }))
    }
}
