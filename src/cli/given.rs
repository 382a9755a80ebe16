//! The flags as they were typed: for suggesting the next command, and for warning of those that do nothing.

use std::collections::HashSet;
use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command};

use crate::gate::{Comparison, Sources};
use crate::secrets::without_secrets;
use crate::text::notice;

/// The flags that were given, less those that name a package or an output: the stem of a suggested next command.
#[derive(Default)]
pub struct Stems {
    pub check: Vec<String>,
    pub record: Vec<String>,
}

/// What is known of one command line beyond its arguments.
#[derive(Default)]
pub struct Given {
    /// The gate of `driftgate.toml` that it was made for.
    pub gate: Option<String>,
    /// The flags that choose that gate, and the other typed ones, if those alone run it again.
    pub short_form: Option<[Vec<String>; 2]>,
    pub stems: Stems,
}

impl Given {
    /// With the words that suggest its next step. `is_alone` unless a gate's model is a folder of several.
    pub fn complete(&self, sources: &Sources, is_alone: bool, comparison: Comparison) -> Comparison {
        let short_form = self.short_form.clone().filter(|_| is_alone);
        let long_form = || [sources.arguments(), self.stems.check.clone()];
        Comparison {
            gate_arguments: short_form.clone().map(|[choice, _]| choice),
            arguments: short_form.unwrap_or_else(long_form).concat(),
            record_arguments: [sources.record_arguments(), self.stems.record.clone()].concat(),
            ..comparison
        }
    }
}

impl Stems {
    pub fn of(command: &Command, matches: &ArgMatches, record: &Command) -> Self {
        let takes = |flag: &str| flag != "precision" && record.get_arguments().any(|it| it.get_long() == Some(flag));
        Self { check: flags_to_repeat(command, matches, &|_| true), record: flags_to_repeat(command, matches, &takes) }
    }
}

pub fn flags_to_repeat(command: &Command, matches: &ArgMatches, wanted: &dyn Fn(&str) -> bool) -> Vec<String> {
    const LEFT_OUT: [&str; 14] = [
        "report",
        "junit",
        "markdown",
        "html",
        "from",
        "reference",
        "fail-fast",
        "invariance",
        "layers",
        "against",
        "config",
        "host",
        "gate",
        "accept",
    ];
    let mut words = Vec::new();
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let typed = |flag: &&str| {
            !LEFT_OUT.contains(flag) && wanted(flag) && matches.value_source(id) == Some(ValueSource::CommandLine)
        };
        let Some(flag) = argument.get_long().filter(typed) else { continue };
        for value in matches.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy().into_owned()) {
            match flag {
                _ if !argument.get_action().takes_values() => words.push(format!("--{flag}")),
                "command" => words.extend([format!("--{flag}"), without_secrets(&value)]),
                // As a word of its own, it would be read as a flag.
                _ if value.starts_with('-') => words.push(format!("--{flag}={value}")),
                _ => words.extend([format!("--{flag}"), value]),
            }
        }
    }
    words
}

/// Each flag among `words` with the value that follows it, written either way.
pub fn flag_values(words: &[OsString]) -> Vec<(String, String)> {
    let words: Vec<String> =
        words.iter().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--").collect();
    let pair = |(index, word): (usize, &String)| {
        let flag = word.strip_prefix("--")?;
        let (flag, value) = flag.split_once('=').or_else(|| Some((flag, words.get(index + 1)?.as_str())))?;
        Some((flag.to_owned(), value.to_owned()))
    };
    words.iter().enumerate().filter_map(pair).collect()
}

/// The last value of a flag wins, so that a suggested command can add to an earlier one.
pub fn warn_of_overridden(command: &Command, words: &[OsString]) {
    let given = flag_values(words);
    let single = command.get_arguments().filter(|argument| matches!(argument.get_action(), ArgAction::Set));
    for flag in single.filter_map(clap::Arg::get_long) {
        let values: HashSet<&String> = given.iter().filter(|(name, _)| name == flag).map(|(_, value)| value).collect();
        if values.len() > 1 {
            notice(format_args!("warning: --{flag} was given {} values, and only the last one counts", values.len()));
        }
    }
}
