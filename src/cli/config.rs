//! `driftgate.toml`: a team's gates, and its classes of host. Its keys are the flags' names.

use std::path::{Path, PathBuf};

use clap::{Arg, Command};
use indexmap::IndexMap;
use serde::Deserialize;
use toml::{Table, Value};

use crate::failure::{Failure, Result};
use crate::text::some_of;
use crate::{files, limits};

pub const FILE_NAME: &str = "driftgate.toml";
/// A key for the model's path. A server's `--model` is `server-model`.
pub const MODEL: &str = "model";
/// These choose among the file's tables, and so are no keys of one.
const NO_KEYS: [&str; 4] = ["config", "host", "gate", "help"];
/// Each holds settings of its own, so a later table adds to an earlier one's.
const ADDED_UP: [&str; 2] = ["set", "provider-option"];

/// Each key's values, as a command line spells them. Paths are from the current folder.
pub type Flags = IndexMap<String, Vec<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    gate: IndexMap<String, Table>,
    #[serde(default)]
    host: IndexMap<String, Table>,
}

struct GateTables {
    own: Flags,
    by_class: IndexMap<String, Flags>,
}

pub struct Config {
    pub path: PathBuf,
    gates: IndexMap<String, GateTables>,
    classes: IndexMap<String, Flags>,
}

pub fn key_of(flag: &str) -> &str {
    if flag == "model" { "server-model" } else { flag }
}

pub fn is_on(flags: &Flags, switch: &str) -> bool {
    flags.get(switch).is_some_and(|values| values == &["true"])
}

pub fn is_path(argument: &Arg) -> bool {
    argument.get_value_names().is_some_and(|names| ["FILE", "FOLDER"].contains(&names[0].as_str()))
}

/// It becomes the name of a file.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with(['.', '-']) && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

/// Each key whose value is a string, as a path, wherever it is. For a file that may not be a sound one.
pub fn strings_in(path: &Path) -> Vec<(String, String)> {
    let text = files::read_text(path, &limits::SETTINGS_FILE).unwrap_or_default();
    let pairs = text.lines().flat_map(|line| line.parse::<Table>().unwrap_or_default());
    let from_file = |value: &str| path.with_file_name("").join(value).display().to_string();
    pairs.filter_map(|(key, value)| Some((key, from_file(value.as_str()?)))).collect()
}

impl Config {
    /// `cli` is the whole command line's definition.
    pub fn read(path: &Path, cli: &Command) -> Result<Self> {
        Self::parse(&files::read_text(path, &limits::SETTINGS_FILE)?, path, cli)
    }

    pub fn parse(text: &str, path: &Path, cli: &Command) -> Result<Self> {
        let parse = || {
            let document: Document = toml::from_str(text).map_err(|error| {
                let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
                let next = "correct it: the file holds tables [gate.NAME], [host.CLASS] and [gate.NAME.host.CLASS]";
                Failure::invalid(format!("line {line}: {}", error.message()), next)
            })?;
            Reader { folder: path.parent().unwrap_or(Path::new("")), cli }.tables(document)
        };
        let (gates, classes) = parse().map_err(|failure| failure.at(path.display()))?;
        Ok(Self { path: path.to_owned(), gates, classes })
    }

    pub fn classes(&self) -> indexmap::IndexSet<&String> {
        self.classes.keys().chain(self.gates.values().flat_map(|gate| gate.by_class.keys())).collect()
    }

    /// All, if none is `chosen`.
    pub fn gates(&self, chosen: &[String]) -> Result<Vec<&String>> {
        if let Some(name) = chosen.iter().find(|name| !self.gates.contains_key(*name)) {
            let message = format!("{} has no [gate.{name}]", self.path.display());
            return Err(Failure::usage(message, format!("its gates are {}", some_of(self.gates.keys(), 20))));
        }
        Ok(self.gates.keys().filter(|name| chosen.is_empty() || chosen.contains(name)).collect())
    }

    pub fn flags(&self, gate: &str, class: Option<&str>) -> Result<Flags> {
        if let Some(class) = class.filter(|class| !self.classes().contains(&(*class).to_owned())) {
            let message = format!("{} has no [host.{class}]", self.path.display());
            return Err(Failure::usage(message, format!("its classes are [{}]", some_of(self.classes(), 20))));
        }
        let gate = &self.gates[gate];
        let of_class = [&self.classes, &gate.by_class].into_iter().filter_map(|tables| tables.get(class?));
        let mut flags = gate.own.clone();
        for (key, values) in of_class.flatten() {
            let earlier = flags.entry(key.clone()).or_default();
            earlier.retain(|_| ADDED_UP.contains(&key.as_str()));
            earlier.extend(values.iter().cloned());
        }
        Ok(flags)
    }

    pub fn is_added_up(key: &str) -> bool {
        ADDED_UP.contains(&key)
    }
}

struct Reader<'a> {
    folder: &'a Path,
    cli: &'a Command,
}

impl Reader<'_> {
    fn tables(&self, document: Document) -> Result<(IndexMap<String, GateTables>, IndexMap<String, Flags>)> {
        let each = |tables: IndexMap<String, Table>, start: &str| {
            let read = |(class, table): (String, Table)| {
                Ok((class.clone(), self.flags(table, &format!("{start}host.{class}"))?))
            };
            tables.into_iter().map(read).collect::<Result<IndexMap<_, _>>>()
        };
        let mut gates = IndexMap::new();
        for (name, mut table) in document.gate {
            if !is_name(&name) {
                return Err(Failure::invalid(
                    format!("a gate is named \"{name}\""),
                    "use letters, digits, '.', '_' and '-'",
                ));
            }
            let by_class = table.remove("host").map(Value::try_into).transpose().map_err(|_| {
                Failure::invalid(
                    format!("[gate.{name}]: \"host\" is no table"),
                    format!("write [gate.{name}.host.CLASS]"),
                )
            })?;
            let by_class = each(by_class.unwrap_or_default(), &format!("gate.{name}."))?;
            gates.insert(name.clone(), GateTables { own: self.flags(table, &format!("gate.{name}"))?, by_class });
        }
        if gates.is_empty() {
            return Err(Failure::invalid("it has no gate", "add a [gate.NAME], as `driftgate init MODEL` does"));
        }
        Ok((gates, each(document.host, "")?))
    }

    fn arguments(&self) -> impl Iterator<Item = (&str, &Arg)> {
        let commands = ["check", "record", "diff"].into_iter().filter_map(|name| self.cli.find_subcommand(name));
        let flags = commands.flat_map(Command::get_arguments).filter_map(|it| Some((key_of(it.get_long()?), it)));
        flags.filter(|(key, _)| !NO_KEYS.contains(key))
    }

    fn flags(&self, table: Table, place: &str) -> Result<Flags> {
        let flag = |(key, value): (String, Value)| {
            let values = self.values(&key, value).map_err(|failure| failure.at(format_args!("[{place}]")))?;
            Ok((key, values))
        };
        table.into_iter().map(flag).collect()
    }

    fn values(&self, key: &str, value: Value) -> Result<Vec<String>> {
        let argument = self.arguments().find(|(name, _)| *name == key).map(|(_, argument)| argument);
        if argument.is_none() && key != MODEL {
            let likeness = |name: &&str| (1e6 * strsim::jaro(name, &key.to_lowercase().replace('_', "-"))) as u32;
            let nearest = self.arguments().map(|(name, _)| name).chain([MODEL]).max_by_key(likeness);
            let next = format!(
                "did you mean \"{}\"? The keys are the flags' names, with no dashes before them",
                nearest.unwrap_or(MODEL)
            );
            return Err(Failure::invalid(format!("\"{key}\" is no key"), next));
        }
        let spelt = |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
        let values: Vec<String> = match value {
            Value::Array(items) => items.into_iter().map(spelt).collect(),
            Value::Table(pairs) => pairs.into_iter().map(|(name, value)| format!("{name}={}", spelt(value))).collect(),
            value => vec![spelt(value)],
        };
        let repeats = argument.is_some_and(|it| matches!(it.get_action(), clap::ArgAction::Append));
        let is_switch = argument.is_some_and(|it| !it.get_action().takes_values());
        if (!repeats && values.len() != 1) || (is_switch && values[0].parse::<bool>().is_err()) {
            let wanted = if is_switch { "true or false" } else { "one value" };
            return Err(Failure::invalid(format!("\"{key}\" takes {wanted}"), "correct it"));
        }
        let from_file =
            |value: String| if value == "-" { value } else { self.folder.join(value).display().to_string() };
        Ok(if argument.is_none_or(is_path) { values.into_iter().map(from_file).collect() } else { values })
    }
}
