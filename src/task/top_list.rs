//! The top-k next tokens at one position, as a flat array, since a run may have millions of them.

use borsh::{BorshDeserialize, BorshSerialize};
use indexmap::IndexMap;

/// Distinct token ids, each with its probability, in the order that they were given.
#[derive(Clone, Debug, Default, BorshSerialize, BorshDeserialize)]
pub struct TopList(Box<[(u32, f64)]>);

impl TopList {
    pub fn entries(&self) -> &[(u32, f64)] {
        &self.0
    }

    pub fn probabilities(&self) -> impl Iterator<Item = f64> + Clone {
        self.0.iter().map(|(_, probability)| *probability)
    }

    pub fn most_probable_first(&self) -> Vec<(u32, f64)> {
        let mut entries = self.0.to_vec();
        entries.sort_by(|a, b| b.1.total_cmp(&a.1));
        entries
    }

    /// A function from a token to its probability, if it is listed.
    pub fn lookup(&self) -> impl Fn(u32) -> Option<f64> + use<> {
        let mut by_id = self.0.to_vec();
        by_id.sort_unstable_by_key(|(id, _)| *id);
        move |token| by_id.binary_search_by_key(&token, |(id, _)| *id).ok().map(|place| by_id[place].1)
    }
}

/// A token that is given twice keeps its first place and its last probability, as in a JSON object.
impl FromIterator<(u32, f64)> for TopList {
    fn from_iter<I: IntoIterator<Item = (u32, f64)>>(entries: I) -> Self {
        Self(IndexMap::<u32, f64>::from_iter(entries).into_iter().collect())
    }
}
