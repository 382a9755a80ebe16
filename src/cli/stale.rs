//! A command that exits before writing its reports must not leave an earlier passing report in their place.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Command;

use super::config;
use super::protected::Protected;
use crate::gate::Comparison;
use crate::report::{Format, ReportFiles};
use crate::run::RunContext;
use crate::util::{Failure, files};
use crate::verdict::Policy;
use crate::{model, run};

/// Overwrites earlier passing reports with `failure`, and touches no other file. It works from the raw arguments,
/// because the command line may not have parsed.
pub fn retract_passes(definition: &Command, words: &[OsString], failure: &Failure) {
    let kind = match words.get(1).and_then(|command| command.to_str()) {
        Some("check" | "explain" | "renew") => ReportFiles::OneRun,
        Some("diff") => ReportFiles::Diff,
        _ => return,
    };
    let flags = flag_values(words);
    let config = flags.iter().rfind(|(flag, _)| flag == "config").map_or(config::FILE_NAME, |(_, path)| path);
    let uses_gates = kind != ReportFiles::Diff && is_for_gates(definition, words);
    let config_values = if uses_gates { config::strings_in(Path::new(config)) } else { Vec::new() };
    let as_output = |(flag, value): &(String, String)| Some((Format::of_flag(flag)?, PathBuf::from(value)));
    let outputs = Vec::from_iter(flags.iter().chain(&config_values).filter_map(as_output));
    // Any other argument may be an input.
    let mut others: Vec<PathBuf> = words[2..].iter().map(|word| without_flag(word).into()).collect();
    for (_, output) in &outputs {
        if let Some(index) = others.iter().position(|other| other == output) {
            others.swap_remove(index);
        }
    }
    let protected = Protected::of_gates(Some(Path::new(config)));
    let is_input = |path: &Path| {
        let reads_folders = kind == ReportFiles::Diff || flags.iter().any(|(flag, _)| flag == "reference");
        let mut places = path.ancestors().take(if reads_folders { usize::MAX } else { 1 });
        places.any(|place| others.iter().any(|other| files::same_file(place, other)))
            || protected.check_report(path).is_err()
    };
    let chosen: Vec<&String> = flags.iter().filter(|(flag, _)| flag == "gate").map(|(_, name)| name).collect();
    let failed = [Comparison::failed("driftgate".into(), RunContext::now(None), failure.clone(), &Policy::default())];
    for (format, output) in &outputs {
        let paths = match (output.is_dir(), uses_gates) {
            (true, true) => [reports_of_gates(output, &chosen), reports_in(output, &others)].concat(),
            (true, false) => reports_in(output, &others),
            (false, _) => vec![output.clone()],
        };
        for path in paths.iter().filter(|path| format.holds_a_pass(path) && !is_input(path)) {
            let _ = format.write(path, &failed, kind);
        }
    }
}

fn without_flag(word: &OsString) -> OsString {
    let value = word.to_str().filter(|word| word.starts_with("--")).and_then(|word| word.split_once('='));
    value.map_or(word.clone(), |(_, value)| value.into())
}

/// The config file may be invalid, so the gates' reports are found by their contents instead of by name.
fn reports_of_gates(folder: &Path, chosen: &[&String]) -> Vec<PathBuf> {
    let is_chosen = |gate: String| chosen.is_empty() || chosen.contains(&&gate);
    let is_gate_report = |path: &PathBuf| run::read_saved(path).is_ok_and(|run| run.gate.is_some_and(is_chosen));
    files::entries(folder).unwrap_or_default().into_iter().filter(is_gate_report).collect()
}

/// The files that a check of `paths` would have written in `folder`.
fn reports_in(folder: &Path, paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut reports = Vec::new();
    for found in model::discover(paths).packages {
        let per_gpu = (0..).map(|gpu| folder.join(format!("{}.cuda{gpu}.json", found.name)));
        reports.extend(per_gpu.take_while(|path| path.exists()).chain([folder.join(format!("{}.json", found.name))]));
    }
    reports
}

/// Whether the command would have used the config file's gates, judging by as much of it as parses.
fn is_for_gates(definition: &Command, words: &[OsString]) -> bool {
    let matches = definition.clone().ignore_errors(true).try_get_matches_from(words);
    let Some((_, matches)) = matches.ok().and_then(|mut matches| matches.remove_subcommand()) else { return false };
    let has = |id: &str| matches.ids().any(|given| given == id);
    has("config") || !(has("model") || has("models") || (has("reference") && (has("url") || has("command"))))
}

/// Each flag in `words` with its value, from either `--flag value` or `--flag=value`.
pub fn flag_values(words: &[OsString]) -> Vec<(String, String)> {
    let words =
        Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--"));
    let pair = |(index, word): (usize, &String)| {
        let flag = word.strip_prefix("--")?;
        let (flag, value) = flag.split_once('=').or_else(|| Some((flag, words.get(index + 1)?.as_str())))?;
        Some((flag.to_owned(), value.to_owned()))
    };
    words.iter().enumerate().filter_map(pair).collect()
}
