//! A case's answers or verdicts, which move to a temporary file once the process has made many.
//!
//! It can be used as the map that it holds, which reads that map back and keeps it. A pass over a whole run must use
//! `peek`, `each` or `entries` instead, which keep nothing.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use borsh::{BorshDeserialize, BorshSerialize};
use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::blobs::{self, Location};

/// A process keeps its first maps in memory, up to this size when encoded, so a usual gate writes no file.
/// Unit tests keep none, so that they all go through the file.
const BYTES_IN_MEMORY: usize = if cfg!(test) { 0 } else { 8 << 20 };

type Map<V> = IndexMap<String, V>;

pub trait Spoolable: BorshSerialize + BorshDeserialize + Clone {}

impl<V: BorshSerialize + BorshDeserialize + Clone> Spoolable for V {}

/// Makes a type part of a spoolable one, whose values stay in memory whenever they have this part.
macro_rules! stays_in_memory {
    ($type:ty) => {
        impl borsh::BorshSerialize for $type {
            fn serialize<W: std::io::Write>(&self, _: &mut W) -> std::io::Result<()> {
                Err(std::io::ErrorKind::Unsupported.into())
            }
        }

        impl borsh::BorshDeserialize for $type {
            fn deserialize_reader<R: std::io::Read>(_: &mut R) -> std::io::Result<Self> {
                Err(std::io::ErrorKind::Unsupported.into())
            }
        }
    };
}
pub(crate) use stays_in_memory;

#[derive(Debug)]
pub struct Spooled<V> {
    held: OnceLock<Box<Map<V>>>,
    /// Where the map is, and its length. With neither this nor `held`, it is empty.
    on_disk: Option<(Location, usize)>,
}

impl<V: Spoolable> Spooled<V> {
    pub fn len(&self) -> usize {
        self.on_disk.as_ref().map_or_else(|| self.held().map_or(0, Map::len), |(_, length)| *length)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The map, if it is in memory now.
    pub fn held(&self) -> Option<&Map<V>> {
        self.held.get().map(Box::as_ref)
    }

    pub fn peek(&self) -> Cow<'_, Map<V>> {
        self.held().map_or_else(|| Cow::Owned(self.read()), Cow::Borrowed)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, V>)> + Clone {
        let read = self.held().is_none().then(|| self.read()).into_iter().flatten();
        let held = self.held().into_iter().flatten().map(|(id, value)| (id.into(), Cow::Borrowed(value)));
        held.chain(read.map(|(id, value)| (id.into(), Cow::Owned(value))))
    }

    pub fn each(&self) -> impl Iterator<Item = Cow<'_, V>> + Clone {
        self.entries().map(|(_, value)| value)
    }

    /// Lets go of the map again after a change, if the process holds too many.
    pub fn spool(&mut self) {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let size = self.held().filter(|_| self.on_disk.is_none()).and_then(|map| borsh::object_length(map).ok());
        if size.is_some_and(|size| MADE.fetch_add(size, Ordering::Relaxed) + size > BYTES_IN_MEMORY) {
            self.move_to_disk();
        }
    }

    /// A map that cannot be written stays in memory, where it is as good.
    fn move_to_disk(&mut self) {
        let bytes = self.held().filter(|map| !map.is_empty()).and_then(|map| borsh::to_vec(map).ok());
        if let Some(location) = bytes.and_then(|bytes| blobs::append(&bytes).ok()) {
            *self = Self { on_disk: Some((location, self.len())), held: OnceLock::new() };
        }
    }

    fn read(&self) -> Map<V> {
        let read = |(location, _): &(Location, _)| location.read().and_then(|bytes| borsh::from_slice(&bytes));
        self.on_disk.as_ref().map(read).transpose().expect("the temporary file can be read back").unwrap_or_default()
    }
}

impl<V> Default for Spooled<V> {
    fn default() -> Self {
        Self { held: OnceLock::new(), on_disk: None }
    }
}

impl<V: Spoolable> From<Map<V>> for Spooled<V> {
    fn from(map: Map<V>) -> Self {
        let mut spooled = Self::default();
        if !map.is_empty() {
            spooled.held = Box::new(map).into();
            spooled.spool();
        }
        spooled
    }
}

impl<V: Clone> Clone for Spooled<V> {
    fn clone(&self) -> Self {
        let held = if self.on_disk.is_some() { OnceLock::new() } else { self.held.clone() };
        Self { held, on_disk: self.on_disk.clone() }
    }
}

impl<V: Spoolable> Deref for Spooled<V> {
    type Target = Map<V>;

    fn deref(&self) -> &Map<V> {
        self.held.get_or_init(|| self.read().into())
    }
}

impl<V: Spoolable> DerefMut for Spooled<V> {
    fn deref_mut(&mut self) -> &mut Map<V> {
        self.held.get_or_init(|| self.read().into());
        self.on_disk = None;
        self.held.get_mut().expect("it was just read")
    }
}

impl<V: Spoolable + Serialize> Serialize for Spooled<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Serialize::serialize(&self.peek(), serializer)
    }
}

impl<'de, V: Spoolable + Deserialize<'de>> Deserialize<'de> for Spooled<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <Map<V> as Deserialize>::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_disk(entries: &[(&str, f64)]) -> Spooled<f64> {
        Map::from_iter(entries.iter().map(|&(id, value)| (id.to_owned(), value))).into()
    }

    #[test]
    fn a_pass_keeps_the_order_and_the_bits_and_holds_nothing() {
        let spooled = on_disk(&[("10", 0.1), ("9", f64::MIN_POSITIVE), ("2", -0.0)]);
        assert_eq!(serde_json::to_string(&spooled).unwrap(), r#"{"10":0.1,"9":2.2250738585072014e-308,"2":-0.0}"#);
        assert_eq!((spooled.len(), spooled.each().count(), spooled.peek()["10"]), (3, 3, 0.1));
        assert!(spooled.held().is_none());
    }

    #[test]
    fn a_change_outlives_the_copy_on_disk_and_spares_a_clone() {
        let mut changed = on_disk(&[("a", 1.0)]);
        let earlier = changed.clone();
        changed.insert("b".into(), 2.0);
        assert_eq!((changed.len(), changed.clone().len(), earlier.len()), (2, 2, 1));
        changed.spool();
        assert_eq!(Vec::from_iter(changed.each().map(|value| *value)), [1.0, 2.0]);
    }

    #[test]
    fn what_cannot_be_encoded_stays_in_memory() {
        assert!(on_disk(&[("a", f64::NAN)]).held().is_some_and(|map| map["a"].is_nan()));
    }
}
