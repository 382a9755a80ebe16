//! The vectors among which an embedding's nearest neighbour is its decision.

use crate::run::Run;
use crate::task::{Answer, Neighbour, Pairing, Values, length};

/// Each embedding is compared with this many, so that the time grows in proportion to the cases.
const MOST_NEIGHBOURS: usize = 1000;

/// The reference's first vectors, each with its case's id and its length. Other tasks have none.
#[derive(Default)]
pub struct Neighbours(Vec<(String, Box<[f32]>, f64)>);

impl Neighbours {
    pub const NONE: &'static Self = &Self(Vec::new());

    pub fn of(reference: &Run) -> Self {
        let vectors = reference.results.iter().filter_map(|result| match &result.answers.first()?.1.values {
            Values::Vector(vector) => Some((result.id.clone(), vector.clone(), length(vector))),
            _ => None,
        });
        Self(vectors.take(MOST_NEIGHBOURS).collect())
    }

    /// Two answers to a question of `case`, which is no neighbour of its own.
    pub fn pair<'a>(&'a self, case: &str, was: &'a Answer, now: &'a Answer) -> Option<Pairing<'a>> {
        let others = self.0.iter().filter(|(id, ..)| id != case);
        Pairing::of(&was.values, &now.values, others.map(|(id, vector, length)| -> Neighbour { (id, vector, *length) }))
    }
}
