//! One command line for each gate of `driftgate.toml`: its flags first, and then those that were typed.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};

use super::config::{self, Config, Flags, MODEL, is_on, key_of};
use super::given::flags_to_repeat;
use crate::failure::{Failure, Result};
use crate::files;
use crate::text::{notice, some_of};

/// A reference is the model's own answers at float32 on a CPU, wherever its gate then runs, so `record` and `renew`
/// take only these.
const FOR_RECORDING: [&str; 22] = [
    MODEL,
    "reference",
    "requests",
    "field",
    "questions",
    "keep",
    "threshold",
    "tolerance",
    "tie-margin",
    "task",
    "pooling",
    "normalize",
    "max-length",
    "tokenizer",
    "no-hashes",
    "expect-sha256",
    "redact",
    "allow-refusals",
    "threads",
    "ort-lib",
    "backends",
    "timeout",
];
const TRAFFIC: [&str; 3] = ["requests", "field", "questions"];
/// These name a host's own reports, which `diff` must not replace.
const OUTPUTS: [&str; 4] = ["report", "junit", "markdown", "html"];

#[derive(Args)]
#[command(next_help_heading = "Gates")]
pub struct ConfigArgs {
    /// The file of gates [default: driftgate.toml, when no model is named]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Use the settings of [host.CLASS] in that file
    #[arg(long, value_name = "CLASS")]
    pub host: Option<String>,
    /// Only this gate of that file (repeatable)
    #[arg(long, value_name = "NAME")]
    pub gate: Vec<String>,
}

/// The command line as it was typed, read before it is whole.
pub struct Typed<'a> {
    cli: &'a Command,
    command: &'a Command,
    matches: ArgMatches,
    words: &'a [OsString],
}

/// One gate's whole command line.
pub struct Expanded {
    pub gate: String,
    pub matches: ArgMatches,
}

impl<'a> Typed<'a> {
    /// `None` for a command that takes no gates.
    pub fn read(cli: &'a Command, words: &'a [OsString]) -> Option<Self> {
        let (name, matches) = cli.clone().ignore_errors(true).try_get_matches_from(words).ok()?.remove_subcommand()?;
        let command = cli.find_subcommand(name).filter(|it| it.get_arguments().any(|it| it.get_id() == "host"))?;
        Some(Self { cli, command, matches, words })
    }

    pub fn name(&self) -> &str {
        self.command.get_name()
    }

    fn has(&self, id: &str) -> bool {
        self.command.get_arguments().any(|it| it.get_id() == id)
            && self.matches.value_source(id) == Some(ValueSource::CommandLine)
    }

    fn names_a_model(&self) -> bool {
        self.name() != "diff" && (self.has("package") || self.has("packages"))
    }

    fn asks_a_server(&self) -> bool {
        self.has("url") || self.has("command")
    }

    /// Whether its reports are those of gates, even if no file of them can be read.
    pub fn is_for_gates(&self) -> bool {
        self.has("config") || !self.is_whole()
    }

    fn is_whole(&self) -> bool {
        match self.name() {
            "diff" => true,
            "record" => self.names_a_model() || (self.has("output") && self.asks_a_server()),
            _ => self.names_a_model() || (self.has("reference") && self.asks_a_server()),
        }
    }

    /// The file of gates, if this command line is to use one.
    pub fn config(&self) -> Result<Option<Config>> {
        // A mistake in the typed flags is told as it is with no file.
        let mistake = self.cli.clone().try_get_matches_from(self.words).err();
        if mistake.is_some_and(|error| error.kind() != ErrorKind::MissingRequiredArgument) {
            return Ok(None);
        }
        let here = Some(PathBuf::from(config::FILE_NAME)).filter(|path| path.symlink_metadata().is_ok());
        if here.is_some() && !self.is_for_gates() && self.name() == "check" {
            notice("note: driftgate.toml is not used here; to check its gates, leave out the model or give --config");
        }
        match self.matches.get_one::<PathBuf>("config").cloned().or(here.filter(|_| !self.is_whole())) {
            Some(path) => Config::read(&path, self.cli).map(Some),
            None if self.has("host") || self.has("gate") => Err(Failure::usage(
                "--host and --gate choose from a driftgate.toml, and none is in use",
                "name it with --config, or leave out the model and run this in its folder",
            )),
            None if !self.is_whole() && !self.asks_a_server() => Err(Failure::usage(
                "no model is named, and this folder has no driftgate.toml",
                "name a model, or set up a gate with `driftgate init MODEL`",
            )),
            None => Ok(None),
        }
    }

    /// The flags that choose this gate, and the other typed ones. `None` where a typed model or reference outranks it.
    pub fn short_form(&self, gate: &str) -> Option<[Vec<String>; 2]> {
        let typed = |id: &str| Some(self.matches.get_raw(id)?.next()?.to_string_lossy().into_owned());
        let pairs = [("--config", typed("config")), ("--gate", Some(gate.to_owned())), ("--host", typed("host"))];
        let choice = pairs.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten().collect();
        let others = flags_to_repeat(self.command, &self.matches, &|_| true);
        (!self.names_a_model() && !self.has("reference")).then_some([choice, others])
    }

    pub fn chosen_gates<'c>(&self, config: &'c Config) -> Result<Vec<&'c String>> {
        let chosen: Vec<String> = self.matches.get_many("gate").into_iter().flatten().cloned().collect();
        let gates = config.gates(&chosen)?;
        let of_one = ["reference", "output", "url", "command", "weights"].into_iter().any(|id| self.has(id));
        if gates.len() > 1 && self.name() != "diff" && (of_one || self.names_a_model() || self.name() == "explain") {
            let message = format!("this command is for one gate, and {} has several", config.path.display());
            return Err(Failure::usage(message, format!("choose with --gate: {}", some_of(gates, 20))));
        }
        Ok(gates)
    }

    pub fn each_gate(&self, config: &Config) -> Result<Vec<Expanded>> {
        let class = self.matches.get_one::<String>("host").map(String::as_str);
        let gates = self.chosen_gates(config)?;
        if self.name() == "record" || self.has("accept") {
            Self::check_own_references(config, &gates, class)?;
        }
        gates.into_iter().map(|gate| self.expand(config, gate, class)).collect()
    }

    /// Gates may share a reference, as a model and its quantized copy do. The last to write it would then win.
    fn check_own_references(config: &Config, gates: &[&String], class: Option<&str>) -> Result<()> {
        let mut earlier: Vec<(&String, PathBuf)> = Vec::new();
        for &gate in gates {
            let Some(path) = config.flags(gate, class)?.get("reference").map(|it| PathBuf::from(&it[0])) else {
                continue;
            };
            if let Some((other, _)) = earlier.iter().find(|(_, it)| *it == path || files::same_file(it, &path)) {
                let message = format!("the gates {other} and {gate} would both write {}", path.display());
                return Err(Failure::usage(message, "choose the one whose model is the original, with --gate"));
            }
            earlier.push((gate, path));
        }
        Ok(())
    }

    pub fn expand(&self, config: &Config, gate: &str, class: Option<&str>) -> Result<Expanded> {
        let mut flags = config.flags(gate, class)?;
        self.suit(&mut flags);
        let mut words = self.words[..2].to_vec();
        let model = flags.get(MODEL).into_iter().flatten().filter(|_| !self.names_a_model() && self.name() != "diff");
        words.extend(model.map(|path| if path.starts_with('-') { format!("./{path}") } else { path.clone() }.into()));
        for argument in self.command.get_arguments() {
            let Some((flag, values)) = argument.get_long().and_then(|it| Some((it, flags.get(key_of(it))?))) else {
                continue;
            };
            if self.has(argument.get_id().as_str()) && !Config::is_added_up(flag) {
                continue;
            }
            let word = |value: &String| match argument.get_action().takes_values() {
                true => Some(format!("--{flag}={value}").into()),
                false => (value == "true").then(|| format!("--{flag}").into()),
            };
            words.extend(values.iter().filter_map(word).collect::<Vec<OsString>>());
        }
        words.extend_from_slice(&self.words[2..]);
        let matches = self.cli.clone().try_get_matches_from(&words).map_err(|error| {
            let said = error.render().to_string();
            let problem = said.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            let problem = problem.split_whitespace().collect::<Vec<_>>().join(" ");
            Failure::usage(
                format!("{}, gate {gate}: {problem}", config.path.display()),
                "correct that key, or the flag",
            )
        })?;
        let own = matches.subcommand_matches(self.name()).expect("it is this command");
        let mut written = OUTPUTS.iter().chain(&["output"]).filter_map(|id| own.try_get_one::<PathBuf>(id).ok()?);
        if written.any(|path| files::same_file(path, &config.path)) {
            let message = format!("{} is the file of gates, and would be replaced", config.path.display());
            return Err(Failure::usage(message, "write to a file of its own"));
        }
        Ok(Expanded { gate: gate.to_owned(), matches })
    }

    /// Leaves what this command takes of a gate's keys.
    fn suit(&self, flags: &mut Flags) {
        if self.has("reference") && self.name() != "diff" {
            flags.shift_remove("against-float32");
        }
        if self.has("against_float32") {
            flags.shift_remove("reference");
        }
        // A reference holds its requests, so a host does not need the traffic.
        let needs_traffic = self.name() == "record"
            || ["against-float32", "redact"].iter().any(|key| is_on(flags, key))
            || ["against_float32", "requests"].iter().any(|id| self.has(id));
        flags.retain(|key, _| needs_traffic || !TRAFFIC.contains(&key.as_str()));
        match self.name() {
            "record" | "renew" => flags.retain(|key, _| FOR_RECORDING.contains(&key.as_str())),
            "diff" => flags.retain(|key, _| !OUTPUTS.contains(&key.as_str())),
            _ => {}
        }
        if let Some(reference) =
            flags.get("reference").cloned().filter(|_| self.name() == "record" && !self.has("into_package"))
        {
            flags.insert("output".into(), reference);
        }
    }
}
