//! `driftgate.toml`: the gates and the host classes. Its keys are the names of the flags.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;
use toml::{Table, Value};

use super::arguments::{Options, RunArgs, ServerArgs, TrafficArgs};
use super::layers::{Entry, Layer, Shape, TableReader};
use super::values::Written;
use crate::gate::GateKeys;
use crate::settings::Assignments;
use crate::util::{Failure, Result, files, limits, shell_line, some_of, warn};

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

/// A gate's name is also used as a file name.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with(['.', '-']) && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

/// Every key with a string value, in any table, resolved as a path. Reads line by line, as the file may be invalid.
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
            let next = "fix that line; the valid tables are [gate.NAME], [host.CLASS] and [gate.NAME.host.CLASS]";
            Failure::invalid(format!("line {line}: {}", error.message()), next)
        });
        document.and_then(|it| Self::from_document(it, path)).map_err(|failure| failure.at(path.display()))
    }

    fn from_document(document: Document, path: &Path) -> Result<Self> {
        let folder = path.with_file_name("");
        let read = |table, place: String| read_table(table, &folder).map_err(|it| it.at(format!("[{place}]")));
        let read_classes = |tables: IndexMap<String, Table>, prefix: &str| -> Result<IndexMap<_, _>> {
            let read_class = |(class, table)| read(table, format!("{prefix}host.{class}")).map(|it| (class, it));
            tables.into_iter().map(read_class).collect()
        };
        let mut gates = IndexMap::new();
        for (name, mut table) in document.gate {
            if !is_name(&name) {
                let next = "use only letters, digits, '.', '_' and '-'";
                return Err(Failure::invalid(format!("invalid gate name \"{name}\""), next));
            }
            let by_class = table.remove("host").map(Value::try_into).transpose().map_err(|_| {
                let message = format!("[gate.{name}]: \"host\" is not a table");
                Failure::invalid(message, format!("write it as [gate.{name}.host.CLASS]"))
            })?;
            let by_class = read_classes(by_class.unwrap_or_default(), &format!("gate.{name}."))?;
            gates.insert(name.clone(), GateTables { own: read(table, format!("gate.{name}"))?, by_class });
        }

        let config = Self { path: path.to_owned(), gates, classes: read_classes(document.host, "")? };
        config.check_class_names().map(|()| config)
    }

    /// A misspelt class in `[gate.NAME.host.CLASS]` would be a class of its own, which no host selects.
    fn check_class_names(&self) -> Result<()> {
        let classes = self.classes();
        for (&class, &other) in
            classes.iter().flat_map(|class| classes.iter().map(move |other| (class, other))).filter(|(a, b)| a != b)
        {
            let [first, second] = [class, other].map(|name| name.to_lowercase());
            if first == second {
                let message = format!("the host classes {class} and {other} differ only in case");
                return Err(Failure::invalid(message, "spell them the same, or rename one of them"));
            }
            let is_near = strsim::damerau_levenshtein(&first, &second) <= 1 + usize::from(first.len() > 5);
            if is_near && !self.classes.contains_key(class) && self.classes.contains_key(other) {
                warn(format_args!(
                    "{}: there is no [host.{class}], and --host {other} does not apply its keys. Correct the spelling, or add an empty [host.{class}]",
                    self.path.display()
                ));
            }
        }
        Ok(())
    }

    pub fn at_gate(&self, gate: &str) -> impl Fn(Failure) -> Failure {
        move |failure| failure.at(format_args!("{}, gate {gate}", self.path.display()))
    }

    /// The options of every table whose values are valid.
    pub fn tables(&self) -> impl Iterator<Item = &Options> {
        let of_gates = self.gates.values().flat_map(|gate| [&gate.own].into_iter().chain(gate.by_class.values()));
        of_gates.chain(self.classes.values()).flatten()
    }

    pub fn classes(&self) -> indexmap::IndexSet<&String> {
        self.classes.keys().chain(self.gates.values().flat_map(|gate| gate.by_class.keys())).collect()
    }

    /// The names of the `chosen` gates, or of all gates if `chosen` is empty.
    pub fn gates(&self, chosen: &[String]) -> Result<Vec<&String>> {
        if self.gates.is_empty() {
            let init = shell_line(["driftgate", "init", "MODEL", "--config", &self.path.to_string_lossy()]);
            let message = format!("{}: no gate is defined", self.path.display());
            return Err(Failure::invalid(message, format!("add a [gate.NAME], or run `{init}`")));
        }
        if let Some(name) = chosen.iter().find(|name| !self.gates.contains_key(*name)) {
            let message = format!("{} has no [gate.{name}]", self.path.display());
            return Err(Failure::usage(message, format!("its gates are {}", some_of(self.gates.keys(), 20))));
        }
        Ok(self.gates.keys().filter(|name| chosen.is_empty() || chosen.contains(name)).collect())
    }

    /// Merges `[gate.NAME]`, `[host.CLASS]` and `[gate.NAME.host.CLASS]`. Later tables override earlier ones.
    pub fn options(&self, gate: &str, class: Option<&str>) -> Result<Options> {
        if let Some(class) = class.filter(|class| !self.classes().contains(&(*class).to_owned())) {
            let message = format!("{} has no [host.{class}]", self.path.display());
            return Err(Failure::usage(message, format!("its host classes are [{}]", some_of(self.classes(), 20))));
        }
        let GateTables { own, by_class } = &self.gates[gate];
        let overrides = [&self.classes, by_class].into_iter().filter_map(|tables| tables.get(class?));
        let merged =
            [own].into_iter().chain(overrides).try_fold(Options::default(), |lower, it| Ok(it.clone()?.over(lower)));
        let mut options = merged.map_err(self.at_gate(gate))?;
        // The gate's server keys are for its classes that name a server.
        let has_server = self.classes.values().chain(by_class.values()).flatten().any(|it| it.run.target.url.is_some());
        if has_server && class.is_some() && options.run.target.url.is_none() {
            options.run.target.server = ServerArgs::default();
        }
        Ok(options)
    }

    pub fn folder(&self) -> PathBuf {
        std::path::absolute(&self.path).unwrap_or_default().with_file_name("")
    }

    /// The keys that decide what runs. The policy is not among them, since `diff` applies its own.
    pub fn effective_keys(&self, options: &Options) -> Assignments {
        let mut run = RunArgs { traffic: TrafficArgs::default(), ..options.run.clone() };
        let target = &mut run.target;
        // A run states these itself.
        (target.device, target.local.precision, target.libraries.allow_software_device) = Default::default();
        // These say how to reach a host, and differ from one to the next.
        (target.label, target.timeout, target.server.wait, target.server.token_env) = Default::default();
        target.url = target.url.as_ref().map(|_| GateKeys::ANY_SERVER.into());
        let mut keys = Assignments::new();
        for Entry { key, shape, values, .. } in
            (Options { model: options.model.clone(), run, ..Options::default() }).entries()
        {
            for Written { shown, is_path, .. } in values {
                let (key, value) = match shown.split_once('=').filter(|_| shape == Shape::Many) {
                    Some((name, value)) => (format!("{key}.{name}"), value.to_owned()),
                    None if is_path => (key.clone(), relative_to(&self.folder(), Path::new(&shown))),
                    None if shape == Shape::Many => (format!("{key}.{shown}"), "true".into()),
                    None => (key.clone(), shown),
                };
                keys.insert(key, value);
            }
        }
        keys
    }
}

fn read_table(unread: Table, folder: &Path) -> Result<Parsed> {
    let mut reader = TableReader { unread, folder, known_keys: Vec::new(), bad_value: None };
    let options = Options::read("", &mut reader)?;
    if let Some(key) = reader.unread.keys().next() {
        let similarity = |name: &&String| (1e6 * strsim::jaro(name, &key.to_lowercase().replace('_', "-"))) as u32;
        let nearest = reader.known_keys.iter().max_by_key(similarity).expect("there are keys");
        let next = format!("did you mean \"{nearest}\"? Keys are flag names without the leading dashes");
        return Err(Failure::invalid(format!("unknown key \"{key}\""), next));
    }
    Ok(reader.bad_value.map_or(Ok(options), Err))
}

/// Absolute if `path` is outside `folder`.
pub fn relative_to(folder: &Path, path: &Path) -> String {
    let absolute: PathBuf = std::path::absolute(path).unwrap_or_default().components().collect();
    let relative = absolute.strip_prefix(folder).unwrap_or(&absolute).display().to_string();
    if relative.is_empty() { ".".into() } else { relative }
}
