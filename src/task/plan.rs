//! The plan for a request: the sequences to run, and how to read their outputs.

use super::{Answers, ChatTemplate, Labelling, Planned, Reply, Request, Sequence, Vocabulary};

/// Plans requests for one model and its task.
pub trait Planner: Send + Sync {
    fn plan(&self, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'_>>;

    fn labelling(&self) -> Option<&Labelling> {
        None
    }

    fn chat_template(&self) -> Option<&ChatTemplate> {
        None
    }
}

/// Turns the sequences and their outputs into answers, or explains why the outputs are invalid.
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
        self.sequences.iter().map(|it| it.ids.len()).sum()
    }

    /// `numbers` has the output of each sequence.
    pub fn reply(&self, numbers: &[Vec<f32>]) -> Reply {
        (self.readout)(&self.sequences, numbers).map_or_else(Reply::Fault, Reply::Answers)
    }
}
