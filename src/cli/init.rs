//! `init`: adds a gate to `driftgate.toml`. The file is written only after the gate's first reference is recorded.

use std::path::{Path, PathBuf};

use clap::Args;
use toml_edit::{DocumentMut, Table, Value};

use super::arguments::{DestinationArgs, KeepArgs, Options, Outputs, PolicyArgs, ReferenceArgs, RunArgs};
use super::config::{Config, FILE_NAME, is_name, relative_to};
use super::gates::{ConfigArgs, Purpose};
use super::layers::{Entry, Layer, Shape, Toggle};
use super::record::{record, save};
use super::values::Written;
use crate::model;
use crate::report::terminal::Screen;
use crate::runner::Server;
use crate::util::drafts::Draft;
use crate::util::{Failure, Outcome, Result, files, limits, shell_line, warn};

const INTRODUCTION: &str = "\
# `driftgate check` runs each gate below. Keys are flag names, and paths are relative to this file.
# Each host class can have its own table. `driftgate check --host a40` would apply this one:
#
#   [host.a40]
#   device = \"cuda\"
#   precision = \"exact\"
";

/// Every flag except `--config`, `--gate` and `--force` is saved as a key of the gate.
#[derive(Clone, Args)]
pub struct Init {
    /// The model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The config file to create, or to add the gate to
    #[arg(long, value_name = "FILE", default_value = FILE_NAME)]
    config: PathBuf,
    /// The name of the new gate [default: the model's name]
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
    /// Overwrite a file that is already at references/NAME.json
    #[arg(long, action = clap::ArgAction::SetTrue)]
    force: Toggle,
    /// Leave the text of the requests out of the reference and of every report. Each host then needs the requests file
    #[arg(long, action = clap::ArgAction::SetTrue)]
    redact: Toggle,
    #[command(flatten)]
    keep: KeepArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

impl Init {
    pub fn run(mut self) -> Result<Outcome> {
        // A branch may move, and the reference is of one commit.
        self.model = model::pinned(&self.model)?;
        let (name, path) = (self.name()?, &self.config);
        self.check_keys()?;
        let config = Config::parse(&self.text_with_gate(&name)?, path)?;
        files::check_writable(path)?;
        let chosen = ConfigArgs { gate: vec![name.clone()], config: Some(path.clone()), host: None };
        let for_check = chosen.merge_with(&config, Options::default(), Purpose::Check)?.remove(0);
        let typed =
            Options { destination: DestinationArgs { force: self.force, ..Default::default() }, ..Options::default() };
        let merged = chosen.merge_with(&config, typed, Purpose::Record)?.remove(0);
        let protected = chosen.protected(&[&merged]).and_paths(for_check.options.run.files.weights);
        let recorded = record(&merged.options, &protected)?;

        // Read the file again, since another `init` may have added its gate during the recording.
        let lock = files::lock(path);
        save(&[recorded], Some(Draft::new(path, true, files::text(&self.text_with_gate(&name)?))?))?;
        drop(lock);

        let redacts = |gate: &&String| config.options(gate, None).is_ok_and(|it| it.outputs.redact.is_on());
        if config.gates(&[])?.iter().any(|gate| redacts(gate) != self.redact.is_on()) {
            warn(
                "only some gates have `redact`, and gates share their reports: set it in all, or check one --gate at a time",
            );
        }
        let mut next = "driftgate check".to_owned();
        if path != Path::new(FILE_NAME) {
            next = shell_line(["driftgate", "check", "--config", &path.to_string_lossy()]);
        }
        let what = format!("the gate {name}, in {}", path.display());
        Screen::show(false, |screen| screen.done("WROTE", &what, &next))?;
        Ok(Outcome::Passed)
    }

    /// The config file as it is now, with the new gate added and its comments kept.
    fn text_with_gate(&self, name: &str) -> Result<String> {
        let path = &self.config;
        let earlier = path.exists().then(|| files::read_text(path, &limits::SETTINGS_FILE)).transpose()?;
        if let Some(text) = &earlier
            && Config::parse(text, path)?.gates(&[name.to_owned()]).is_ok()
        {
            let next = "choose another name with --gate; to record its reference again, run `driftgate renew`";
            return Err(Failure::usage(format!("{} already has a gate named {name}", path.display()), next));
        }
        let mut document: DocumentMut = earlier.as_deref().unwrap_or_default().parse().map_err(anyhow::Error::from)?;
        let gates = document.entry("gate").or_insert_with(toml_edit::table);
        gates.as_table_mut().into_iter().for_each(|gates| gates.set_implicit(true));
        gates[name] = self.table(name).into();
        Ok(if earlier.is_some() { document.to_string() } else { format!("{INTRODUCTION}\n{document}") })
    }

    /// The config file is meant to be committed, so it must hold no secret.
    fn check_keys(&self) -> Result<()> {
        self.run.target.url.iter().try_for_each(|url| Server::at(url, None).map(drop))?;
        if self.redact.is_on() && self.run.traffic.requests.as_deref().is_some_and(files::is_stdio) {
            return Err(Failure::usage(
                "a redacted gate reads its requests again, so they cannot come from stdin",
                "save them in a file",
            ));
        }
        let has_secret = |entry: &Entry| entry.values.iter().any(|value| value.shown != value.text);
        let Some(Entry { flag, .. }) = self.run.entries().into_iter().find(has_secret) else { return Ok(()) };
        let next = "export the secret, and write its variable in single quotes, as in 'API_KEY=$API_KEY ...'; \
                if it is not a secret, add that key to the file by hand";
        Err(Failure::usage(
            format!("--{flag} seems to hold a secret, which would be saved in {}", self.config.display()),
            next,
        ))
    }

    fn name(&self) -> Result<String> {
        let from_model = || {
            let name = model::model_name(&self.model);
            let stem = name.trim_end_matches(".gguf").trim_end_matches(".onnx");
            stem.replace(|c: char| !c.is_alphanumeric() && c != '_', "-").trim_matches('-').to_owned()
        };
        let name = self.gate.clone().unwrap_or_else(from_model);
        if !is_name(&name) {
            let next = "pass --gate with a name that has only letters, digits, '.', '_' and '-'";
            return Err(Failure::usage(format!("invalid gate name \"{name}\""), next));
        }
        Ok(name)
    }

    fn table(&self, name: &str) -> Table {
        let folder = std::path::absolute(&self.config).unwrap_or_default().with_file_name("");
        let value = |Written { text, is_path, .. }: Written| {
            if is_path && text != "-" {
                return Value::from(relative_to(&folder, Path::new(&text)));
            }
            // Write a number or a boolean without quotes, if it round-trips unchanged.
            let round_trips = text.parse::<toml::Value>().is_ok_and(|it| !it.is_str() && it.to_string() == text);
            text.parse().ok().filter(|_| round_trips).unwrap_or_else(|| Value::from(text))
        };
        let reference = Some(folder.join(format!("references/{name}.json")));
        let Self { model, redact, keep, run, policy, .. } = self.clone();
        let against = ReferenceArgs { reference, ..ReferenceArgs::default() };
        let outputs = Outputs { redact, ..Outputs::default() };
        let options = Options { model: Some(model), against, keep, run, policy, outputs, ..Options::default() };
        let mut table = Table::new();
        for Entry { key, shape, values, .. } in options.entries() {
            let is_list = shape == Shape::Many && (key != "tolerance" || values.len() > 1);
            let mut values = values.into_iter().map(value);
            let item = if is_list { Some(values.collect()) } else { values.next() };
            table.extend(item.map(|it| (&key, it)));
        }
        table
    }
}
