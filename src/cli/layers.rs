//! Layered options. Each group of flags is also a group of keys in `driftgate.toml`, and layers merge key by key.

use std::path::Path;
use std::str::FromStr;

use toml::Value;

use super::values::{Scalar, Written};
use crate::util::{Failure, Result, warn};

pub trait Layer: Clone + Default {
    /// Removes this option, or every option of this group, from the table and parses it.
    fn read(key: &str, table: &mut TableReader) -> Result<Self>;

    /// `self` wins wherever it has a value.
    fn over(self, lower: Self) -> Self;

    fn list(&self, key: &str, flag: &str, entries: &mut Vec<Entry>);

    /// The options that have a value.
    fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.list("", "", &mut entries);
        entries.retain(|entry| !entry.values.is_empty());
        entries
    }

    /// The options as command-line arguments. They are printed in suggested commands, so secrets are masked.
    fn as_flags(&self) -> Vec<String> {
        let mut words = Vec::new();
        for Entry { flag, values, shape, .. } in self.entries() {
            for value in values {
                match value.shown {
                    _ if shape == Shape::Switch => words.push(format!("--{flag}")),
                    // As a separate argument, this value would be parsed as a flag.
                    text if text.starts_with('-') => words.push(format!("--{flag}={text}")),
                    text => words.extend([format!("--{flag}"), text]),
                }
            }
        }
        words
    }

    fn warn_unless(&self, has_effect: bool, problem: &str) {
        for Entry { flag, .. } in self.entries().iter().filter(|_| !has_effect) {
            warn(format_args!("--{flag} {problem}"));
        }
    }

    /// Unless `is_allowed`, fails with a usage error that names the first option given.
    fn only_if(&self, is_allowed: bool, problem: &str, next: &str) -> Result<()> {
        match self.entries().first().filter(|_| !is_allowed) {
            Some(Entry { flag, .. }) => Err(Failure::usage(format!("--{flag} {problem}"), next)),
            None => Ok(()),
        }
    }
}

/// Declares groups of flags. Each field's name is its key.
macro_rules! options {
    ($($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$attribute:meta])* $visibility:vis $field:ident: $kind:ty,)+
    })+) => {$(
        #[derive(Clone, Default, clap::Args)]
        $(#[$meta])*
        pub struct $name { $($(#[$attribute])* $visibility $field: $kind),+ }

        impl Layer for $name {
            fn read(_: &str, table: &mut $crate::cli::layers::TableReader) -> Result<Self> {
                Ok(Self { $($field: Layer::read(&stringify!($field).replace('_', "-"), table)?),+ })
            }

            fn over(self, lower: Self) -> Self {
                Self { $($field: self.$field.over(lower.$field)),+ }
            }

            fn list(&self, _: &str, _: &str, entries: &mut Vec<$crate::cli::layers::Entry>) {
                let command = <Self as clap::Args>::augment_args(clap::Command::new(""));
                let flag = |id| command.get_arguments().find(|it| it.get_id() == id).and_then(clap::Arg::get_long);
                $(
                    let id = stringify!($field);
                    self.$field.list(&id.replace('_', "-"), flag(id).unwrap_or(""), entries);
                )+
            }
        }
    )+};
}
pub(super) use options;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    One,
    Many,
    Switch,
}

pub struct Entry {
    pub key: String,
    pub flag: String,
    pub shape: Shape,
    pub values: Vec<Written>,
}

impl Entry {
    fn of<'a, T: Scalar + 'a>(key: &str, flag: &str, shape: Shape, values: impl IntoIterator<Item = &'a T>) -> Self {
        Self { key: key.to_owned(), flag: flag.to_owned(), shape, values: values.into_iter().map(T::write).collect() }
    }
}

pub struct TableReader<'a> {
    /// The keys that no option has read yet.
    pub unread: toml::Table,
    /// The folder that relative paths start from.
    pub folder: &'a Path,
    pub known_keys: Vec<String>,
    /// The first invalid value. It fails only the gates that use this table, so parsing continues.
    pub bad_value: Option<Failure>,
}

impl TableReader<'_> {
    fn take<T: Scalar>(&mut self, key: &str, shape: Shape) -> Result<Option<Vec<T>>> {
        self.known_keys.push(key.to_owned());
        let text = |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
        let texts: Vec<String> = match self.unread.remove(key) {
            None => return Ok(None),
            Some(Value::Array(items)) => items.into_iter().map(text).collect(),
            Some(Value::Table(pairs)) => pairs.into_iter().map(|(name, it)| format!("{name}={}", text(it))).collect(),
            Some(value) => vec![text(value)],
        };
        let values: std::result::Result<Vec<T>, _> = texts.iter().map(|text| T::parse(text, self.folder)).collect();
        let has_conflict =
            |all: &Vec<T>| (0..all.len()).any(|at| all[..at].iter().any(|it| it.conflicts_with(&all[at])));
        if (shape != Shape::Many && texts.len() != 1)
            || values.as_ref().is_ok_and(has_conflict)
            || (shape == Shape::Switch && values.is_err())
        {
            let wanted = if shape == Shape::Switch { "true or false" } else { "one value" };
            return Err(Failure::invalid(format!("\"{key}\" takes {wanted}"), "fix that key's value"));
        }
        if let Err(why) = &values {
            let message = format!("invalid value '{}' for \"{key}\": {why}", texts.join(", "));
            self.bad_value.get_or_insert(Failure::usage(message, "fix that key's value"));
        }
        Ok(values.ok())
    }
}

impl<T: Scalar> Layer for Option<T> {
    fn read(key: &str, table: &mut TableReader) -> Result<Self> {
        Ok(table.take(key, Shape::One)?.and_then(|mut values| values.pop()))
    }

    fn over(self, lower: Self) -> Self {
        self.or(lower)
    }

    fn list(&self, key: &str, flag: &str, entries: &mut Vec<Entry>) {
        entries.push(Entry::of(key, flag, Shape::One, self));
    }
}

/// A repeatable flag. An empty list counts as a value, so that a host class can clear a gate's list.
impl<T: Scalar> Layer for Option<Vec<T>> {
    fn read(key: &str, table: &mut TableReader) -> Result<Self> {
        table.take(key, Shape::Many)
    }

    fn over(self, lower: Self) -> Self {
        match (self, lower) {
            (Some(upper), Some(lower)) if T::APPENDS => Some([lower, upper].concat()),
            (upper, lower) => upper.or(lower),
        }
    }

    fn list(&self, key: &str, flag: &str, entries: &mut Vec<Entry>) {
        entries.push(Entry::of(key, flag, Shape::Many, self.iter().flatten()));
    }
}

/// A flag with no value. A table can also turn off what a lower layer turned on.
#[derive(Clone, Copy, Default)]
pub struct Toggle(Option<bool>);

impl Toggle {
    pub fn is_on(self) -> bool {
        self.0 == Some(true)
    }
}

/// For clap, whose "false" means that the flag was not given.
impl FromStr for Toggle {
    type Err = std::str::ParseBoolError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        Ok(Self(text.parse::<bool>()?.then_some(true)))
    }
}

impl Layer for Toggle {
    fn read(key: &str, table: &mut TableReader) -> Result<Self> {
        Ok(Self(table.take(key, Shape::Switch)?.and_then(|mut values| values.pop())))
    }

    fn over(self, lower: Self) -> Self {
        Self(self.0.or(lower.0))
    }

    fn list(&self, key: &str, flag: &str, entries: &mut Vec<Entry>) {
        entries.push(Entry::of(key, flag, Shape::Switch, &self.0.filter(|&is_on| is_on)));
    }
}
