//! One value in the reference and in a run.

use std::borrow::Cow;

/// An option's probability, or a neighbour's cosine, in the reference and in the run.
#[derive(Clone)]
pub struct Move<'a> {
    pub name: Cow<'a, str>,
    pub was: f64,
    pub now: f64,
}

impl Move<'_> {
    /// The change, relative to the reference's value where that is above 1. A probability's is absolute.
    pub fn size(&self) -> f64 {
        (self.was - self.now).abs() / self.was.abs().max(1.0)
    }
}
