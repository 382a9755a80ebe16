//! The temperature for a question, by its type and option count (section 7 of the NoulXP specification).

use std::collections::HashMap;

use serde::Deserialize;

use super::standard::require;
use crate::task::Kind;
use crate::util::Result;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Bucket {
    #[serde(rename = "type")]
    kind: Kind,
    min: usize,
    max: Option<usize>,
    temperature: f64,
}

impl Bucket {
    fn key(&self) -> String {
        format!("temperature.{}.{}-{}", self.kind, self.min, self.max.map(|max| max.to_string()).unwrap_or_default())
    }
}

#[derive(Clone, Deserialize)]
pub struct Calibration {
    temperature: HashMap<Kind, f64>,
    #[serde(default)]
    by_option_count: Vec<Bucket>,
}

impl Calibration {
    pub fn by_kind(temperature: HashMap<Kind, f64>) -> Result<Self> {
        Self { temperature, by_option_count: Vec::new() }.checked()
    }

    pub fn checked(self) -> Result<Self> {
        let buckets = &self.by_option_count;
        let mut temperatures = self.temperature.values().chain(buckets.iter().map(|bucket| &bucket.temperature));
        require(temperatures.all(|&value| value > 0.0), "every temperature must be above 0")?;
        let ordered = buckets.iter().all(|bucket| bucket.max.is_none_or(|max| bucket.min <= max));
        require(ordered, "by_option_count: max is below min")?;
        Ok(self)
    }

    fn bucket(&self, kind: Kind, options: usize) -> Option<&Bucket> {
        let mut of_kind = self.by_option_count.iter().filter(|bucket| bucket.kind == kind);
        of_kind.find(|bucket| (bucket.min..=bucket.max.unwrap_or(usize::MAX)).contains(&options))
    }

    pub fn temperature(&self, kind: Kind, options: usize) -> f64 {
        let bucket = self.bucket(kind, options).map(|bucket| bucket.temperature);
        bucket.or(self.temperature.get(&kind).copied()).unwrap_or(1.0)
    }

    /// The `--set` key of the temperature that applies to such a question.
    pub fn key(&self, kind: Kind, options: usize) -> String {
        self.bucket(kind, options).map_or_else(|| format!("temperature.{kind}"), Bucket::key)
    }

    /// Replaces the temperature for `key`. Returns false if there is no such key.
    pub fn set(&mut self, key: &str, temperature: f64) -> bool {
        if let Some(kind) = key.strip_prefix("temperature.").and_then(|name| name.parse().ok()) {
            self.temperature.insert(kind, temperature);
            return true;
        }
        let bucket = self.by_option_count.iter_mut().find(|bucket| bucket.key() == key);
        bucket.map(|bucket| bucket.temperature = temperature).is_some()
    }
}
