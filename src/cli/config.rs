//! `driftgate.toml`: a team's gates, and its classes of host. Its keys are the flags' names.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;
use toml::{Table, Value};

use super::arguments::Options;
use super::layers::{Layer, TableReader};
use crate::util::{Failure, Result, files, limits, some_of};

pub const FILE_NAME: &str = "driftgate.toml";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    gate: IndexMap<String, Table>,
    #[serde(default)]
    host: IndexMap<String, Table>,
}

/// A table's options, or the first value in it that does not parse.
type Parsed = Result<Options>;

struct GateTables {
    own: Parsed,
    by_class: IndexMap<String, Parsed>,
}

pub struct Config {
    pub path: PathBuf,
    gates: IndexMap<String, GateTables>,
    classes: IndexMap<String, Parsed>,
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
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path, &limits::SETTINGS_FILE)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let document = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            let next = "correct it: the file holds tables [gate.NAME], [host.CLASS] and [gate.NAME.host.CLASS]";
            Failure::invalid(format!("line {line}: {}", error.message()), next)
        });
        document.and_then(|document| Self::of(document, path)).map_err(|failure| failure.at(path.display()))
    }

    fn of(document: Document, path: &Path) -> Result<Self> {
        let folder = path.with_file_name("");
        let read = |table, place: String| read_table(table, &folder).map_err(|it| it.at(format!("[{place}]")));
        let read_classes = |tables: IndexMap<String, Table>, prefix: &str| -> Result<IndexMap<_, _>> {
            let read_class = |(class, table)| read(table, format!("{prefix}host.{class}")).map(|it| (class, it));
            tables.into_iter().map(read_class).collect()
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
            let by_class = read_classes(by_class.unwrap_or_default(), &format!("gate.{name}."))?;
            gates.insert(name.clone(), GateTables { own: read(table, format!("gate.{name}"))?, by_class });
        }
        if gates.is_empty() {
            return Err(Failure::invalid("it has no gate", "add a [gate.NAME], as `driftgate init MODEL` does"));
        }
        Ok(Self { path: path.to_owned(), gates, classes: read_classes(document.host, "")? })
    }

    pub fn at_gate(&self, gate: &str) -> impl Fn(Failure) -> Failure {
        move |failure| failure.at(format_args!("{}, gate {gate}", self.path.display()))
    }

    pub fn check_not_replaced(&self, options: &Options) -> Result<()> {
        if options.outputs.paths().chain(&options.destination.output).any(|path| files::same_file(path, &self.path)) {
            let message = format!("{} is the file of gates, and would be replaced", self.path.display());
            return Err(Failure::usage(message, "write to a file of its own"));
        }
        Ok(())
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

    /// The gate on that class of host: its own table, under the class's, under its table for that class.
    pub fn options(&self, gate: &str, class: Option<&str>) -> Result<Options> {
        if let Some(class) = class.filter(|class| !self.classes().contains(&(*class).to_owned())) {
            let message = format!("{} has no [host.{class}]", self.path.display());
            return Err(Failure::usage(message, format!("its classes are [{}]", some_of(self.classes(), 20))));
        }
        let GateTables { own, by_class } = &self.gates[gate];
        let of_class = [&self.classes, by_class].into_iter().filter_map(|tables| tables.get(class?));
        let merged =
            [own].into_iter().chain(of_class).try_fold(Options::default(), |lower, it| Ok(it.clone()?.over(lower)));
        merged.map_err(self.at_gate(gate))
    }
}

fn read_table(unread: Table, folder: &Path) -> Result<Parsed> {
    let mut reader = TableReader { unread, folder, known_keys: Vec::new(), bad_value: None };
    let options = Options::read("", &mut reader)?;
    if let Some(key) = reader.unread.keys().next() {
        let likeness = |name: &&String| (1e6 * strsim::jaro(name, &key.to_lowercase().replace('_', "-"))) as u32;
        let nearest = reader.known_keys.iter().max_by_key(likeness).expect("there are keys");
        let next = format!("did you mean \"{nearest}\"? The keys are the flags' names, with no dashes before them");
        return Err(Failure::invalid(format!("\"{key}\" is no key"), next));
    }
    Ok(reader.bad_value.map_or(Ok(options), Err))
}
