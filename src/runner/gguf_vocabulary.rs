//! A GGUF's own vocabulary, which only the worker has.

use std::sync::Mutex;

use super::worker::{Worker, order};
use crate::engine::protocol::{Order, Report};
use crate::task::{Encoded, Text, Vocabulary};
use crate::util::Result;

pub struct GgufVocabulary<'a> {
    pub worker: &'a Mutex<Worker>,
    pub max_length: usize,
}

impl Vocabulary for GgufVocabulary<'_> {
    fn encode(&self, text: Text) -> Result<Encoded> {
        let order = Order::Encode { text, max_length: self.max_length };
        order!(Worker::lock(self.worker), order, Report::Encoded(ids) => Encoded { ids, type_ids: Vec::new() })
    }

    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>> {
        order!(Worker::lock(self.worker), Order::Spell(ids.to_vec()), Report::Spelt(pieces) => pieces)
    }
}
