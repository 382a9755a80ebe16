//! `init`: a gate in `driftgate.toml`, and its first reference. The file is written only once that is recorded.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches};
use toml::{Table, Value};

use super::arguments::{PackageArgs, PolicyArgs, TargetArgs, TrafficArgs};
use super::config::{self, Config, MODEL, is_name, is_path, key_of};
use super::gates::Typed;
use super::record::{KeepArgs, Record};
use crate::failure::{Failure, Outcome, Result};
use crate::report::terminal::Screen;
use crate::text::shell_line;
use crate::{files, limits, model};

const INTRODUCTION: &str = "\
# `driftgate check` runs each gate below. The keys are its flags' names, and paths are relative to this file.
# A class of hosts has its own table, which `driftgate check --host a40` chooses:
#
#   [host.a40]
#   device = \"cuda\"
#   precision = \"exact\"
";

/// Every flag but the first two becomes a key of the gate.
#[derive(Args)]
pub struct Init {
    /// A model's folder, an .onnx or .gguf file, or a package's manifest
    #[arg(value_name = "MODEL")]
    package: PathBuf,
    /// The file of gates to write, or to add to
    #[arg(long, value_name = "FILE", default_value = config::FILE_NAME)]
    config: PathBuf,
    /// The gate's name [default: the model's]
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
    #[command(flatten)]
    _traffic: TrafficArgs,
    #[command(flatten)]
    _keep: KeepArgs,
    #[command(flatten)]
    _target: TargetArgs,
    #[command(flatten)]
    _policy: PolicyArgs,
    #[command(flatten)]
    _files: PackageArgs,
}

impl Init {
    pub fn run(&self, cli: &Command, matches: &ArgMatches) -> Result<Outcome> {
        let (name, path) = (self.name()?, &self.config);
        let earlier = path.exists().then(|| files::read_text(path, &limits::SETTINGS_FILE)).transpose()?;
        if let Some(text) = &earlier
            && Config::parse(text, path, cli)?.gates(std::slice::from_ref(&name)).is_ok()
        {
            let next = "choose another name with --gate; `driftgate renew` records its reference again";
            return Err(Failure::usage(format!("{} has a gate {name} already", path.display()), next));
        }
        let table = Table::from_iter([(name.clone(), self.keys(cli, matches, &name).into())]);
        let table =
            toml::to_string(&Table::from_iter([("gate".to_owned(), table.into())])).map_err(anyhow::Error::from)?;
        let text = format!("{}\n\n{table}", earlier.as_deref().unwrap_or(INTRODUCTION).trim_end());
        let config = Config::parse(&text, path, cli)?;
        files::check_writable(path)?;

        let expand = |command: &str| {
            let words = ["driftgate", command].map(OsString::from);
            Typed::read(cli, &words).expect("it takes gates").expand(&config, &name, None)
        };
        expand("check")?;
        let record = expand("record")?.matches;
        let record = Record::from_arg_matches(record.subcommand_matches("record").expect("it is that command"));
        let folder = path.with_file_name("references");
        fs::create_dir_all(&folder).map_err(|error| files::unwritable(&folder, &error))?;
        record.map_err(anyhow::Error::from)?.run().inspect_err(|_| _ = fs::remove_dir(&folder))?;
        files::write_text(path, &text)?;

        let named = ["--config", &path.to_string_lossy()].map(str::to_owned).into_iter();
        let next = ["driftgate", "check"]
            .map(str::to_owned)
            .into_iter()
            .chain(named.filter(|_| path != Path::new(config::FILE_NAME)));
        Screen::show(false, |screen| {
            screen.done("WROTE", &format!("the gate {name}, in {}", path.display()), &shell_line(next))
        })?;
        Ok(Outcome::Passed)
    }

    fn name(&self) -> Result<String> {
        let of_model = || {
            let name = model::model_name(&self.package);
            let stem = name.trim_end_matches(".gguf").trim_end_matches(".onnx");
            stem.replace(|c: char| !c.is_alphanumeric() && c != '_', "-").trim_matches('-').to_owned()
        };
        let name = self.gate.clone().unwrap_or_else(of_model);
        let unfit = || {
            Failure::usage(
                format!("\"{name}\" cannot name a gate"),
                "give --gate a name of letters, digits, '.', '_' and '-'",
            )
        };
        is_name(&name).then(|| name.clone()).ok_or_else(unfit)
    }

    fn keys(&self, cli: &Command, matches: &ArgMatches, name: &str) -> Table {
        let folder = std::path::absolute(&self.config).unwrap_or_default().with_file_name("");
        let from_file = |path: &Path| {
            let whole = std::path::absolute(path).unwrap_or_default();
            let below = whole.strip_prefix(&folder).unwrap_or(&whole).display().to_string();
            Value::from(if path == Path::new("-") {
                "-"
            } else if below.is_empty() {
                "."
            } else {
                &below
            })
        };
        let mut keys = Table::from_iter([
            (MODEL.to_owned(), from_file(&self.package)),
            ("reference".to_owned(), format!("references/{name}.json").into()),
        ]);
        for argument in cli.find_subcommand("init").into_iter().flat_map(Command::get_arguments) {
            let id = argument.get_id().as_str();
            let is_key = |_: &&str| {
                !["config", "gate", "help"].contains(&id) && matches.value_source(id) == Some(ValueSource::CommandLine)
            };
            let Some(flag) = argument.get_long().filter(is_key) else { continue };
            let value = |raw: &std::ffi::OsStr| {
                let text = raw.to_string_lossy();
                let number = text.parse::<Value>().ok().filter(|it| !it.is_str() && it.to_string() == text);
                if is_path(argument) { from_file(raw.as_ref()) } else { number.unwrap_or_else(|| Value::from(&*text)) }
            };
            let mut values: Vec<Value> = matches.get_raw(id).into_iter().flatten().map(value).collect();
            let repeats = matches!(argument.get_action(), ArgAction::Append);
            keys.extend(
                if repeats { Some(values.into()) } else { values.pop() }.map(|it| (key_of(flag).to_owned(), it)),
            );
        }
        keys
    }
}
