//! The text of each token, by its id. It is flat, since every run of a fleet has thousands.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "BTreeMap<u32, String>")]
pub struct Pieces {
    /// In ascending order, each with the end of its text.
    ids: Vec<(u32, usize)>,
    text: String,
}

impl Pieces {
    pub const NONE: &'static Self = &Self { ids: Vec::new(), text: String::new() };

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub fn get(&self, id: u32) -> Option<&str> {
        self.ids.binary_search_by_key(&id, |(id, _)| *id).ok().map(|place| self.at(place))
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &str)> {
        self.ids.iter().enumerate().map(|(place, (id, _))| (*id, self.at(place)))
    }

    fn at(&self, place: usize) -> &str {
        &self.text[place.checked_sub(1).map_or(0, |before| self.ids[before].1)..self.ids[place].1]
    }
}

impl<T: AsRef<str>> From<BTreeMap<u32, T>> for Pieces {
    fn from(pieces: BTreeMap<u32, T>) -> Self {
        let mut text = String::new();
        let add = |(id, piece): (u32, T)| {
            text.push_str(piece.as_ref());
            (id, text.len())
        };
        Self { ids: pieces.into_iter().map(add).collect(), text }
    }
}

impl<T: AsRef<str>> FromIterator<(u32, T)> for Pieces {
    fn from_iter<I: IntoIterator<Item = (u32, T)>>(pieces: I) -> Self {
        BTreeMap::from_iter(pieces).into()
    }
}

impl Serialize for Pieces {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_id_keeps_its_own_text() {
        let pieces: Pieces = serde_json::from_str(r#"{"10": "é", "2": "", "7": " a"}"#).unwrap();
        assert_eq!([2, 7, 10, 3].map(|id| pieces.get(id)), [Some(""), Some(" a"), Some("é"), None]);
        assert_eq!(serde_json::to_string(&pieces).unwrap(), r#"{"2":"","7":" a","10":"é"}"#);
    }
}
