//! How a request is asked: its sequences, or why it has none.

use super::{Answers, Labelling, Refusal, Reply, Request, Sequence, Vocabulary};
use crate::util::Failure;

/// A task as one model does it.
pub trait Planner: Send + Sync {
    fn plan(&self, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'_>>;

    fn labelling(&self) -> Option<&Labelling> {
        None
    }
}

/// From the sequences and each one's numbers to the answers, or to the reason that they are none.
type Readout<'a> = Box<dyn Fn(&[Sequence], &[Vec<f32>]) -> Result<Answers, String> + Send + Sync + 'a>;

pub struct Plan<'a> {
    pub sequences: Vec<Sequence>,
    readout: Readout<'a>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        sequences: Vec<Sequence>,
        readout: impl Fn(&[Sequence], &[Vec<f32>]) -> Result<Answers, String> + Send + Sync + 'a,
    ) -> Self {
        Self { sequences, readout: Box::new(readout) }
    }

    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(|row| row.ids.len()).sum()
    }

    /// `numbers` holds a list for each row.
    pub fn reply(&self, numbers: &[Vec<f32>]) -> Reply {
        (self.readout)(&self.sequences, numbers).map_or_else(Reply::Fault, Reply::Answers)
    }
}

/// Why a request has no plan. Only `Refused` can match an expected refusal.
pub enum Unplanned {
    Refused(Refusal),
    Failed(Failure),
}

impl From<Refusal> for Unplanned {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Failure> for Unplanned {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub type Planned<T> = Result<T, Unplanned>;
