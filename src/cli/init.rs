//! `init`: a gate in `driftgate.toml`, and its first reference. The file is written only once that is recorded.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use toml_edit::{DocumentMut, Table, Value};

use super::arguments::{KeepArgs, Options, PolicyArgs, ReferenceArgs, RunArgs};
use super::config::{Config, FILE_NAME, is_name};
use super::gates::{ConfigArgs, Purpose};
use super::layers::{Entry, Layer, Shape};
use super::record::record;
use super::values::Written;
use crate::model;
use crate::report::terminal::Screen;
use crate::util::{Failure, Outcome, Result, files, limits, shell_line};

const INTRODUCTION: &str = "\
# `driftgate check` runs each gate below. The keys are its flags' names, and paths are relative to this file.
# A class of hosts has its own table, which `driftgate check --host a40` chooses:
#
#   [host.a40]
#   device = \"cuda\"
#   precision = \"exact\"
";

/// Every flag but the first two becomes a key of the gate.
#[derive(Clone, Args)]
pub struct Init {
    /// A model's folder, an .onnx or .gguf file, or a package's manifest
    #[arg(value_name = "MODEL")]
    package: PathBuf,
    /// The file of gates to write, or to add to
    #[arg(long, value_name = "FILE", default_value = FILE_NAME)]
    config: PathBuf,
    /// The gate's name [default: the model's]
    #[arg(long, value_name = "NAME")]
    gate: Option<String>,
    #[command(flatten)]
    keep: KeepArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

impl Init {
    pub fn run(&self) -> Result<Outcome> {
        let (name, path) = (self.name()?, &self.config);
        let earlier = path.exists().then(|| files::read_text(path, &limits::SETTINGS_FILE)).transpose()?;
        if let Some(text) = &earlier
            && Config::parse(text, path)?.gates(std::slice::from_ref(&name)).is_ok()
        {
            let next = "choose another name with --gate; `driftgate renew` records its reference again";
            return Err(Failure::usage(format!("{} has a gate {name} already", path.display()), next));
        }
        let mut document: DocumentMut = earlier.as_deref().unwrap_or_default().parse().map_err(anyhow::Error::from)?;
        let gates = document.entry("gate").or_insert_with(toml_edit::table);
        gates.as_table_mut().into_iter().for_each(|gates| gates.set_implicit(true));
        gates[&name] = self.table(&name).into();
        let text = if earlier.is_some() { document.to_string() } else { format!("{INTRODUCTION}\n{document}") };
        let config = Config::parse(&text, path)?;
        files::check_writable(path)?;

        let chosen = ConfigArgs { gate: vec![name.clone()], ..ConfigArgs::default() };
        chosen.merge_with(&config, Options::default(), Purpose::Check)?;
        let options = chosen.merge_with(&config, Options::default(), Purpose::Record)?.remove(0).options;
        let folder = path.with_file_name("references");
        fs::create_dir_all(&folder).map_err(|error| files::unwritable(&folder, &error))?;
        record(&options).inspect_err(|_| _ = fs::remove_dir(&folder))?;
        files::write_text(path, &text)?;

        let mut next = "driftgate check".to_owned();
        if path != Path::new(FILE_NAME) {
            next = shell_line(["driftgate", "check", "--config", &path.to_string_lossy()]);
        }
        let what = format!("the gate {name}, in {}", path.display());
        Screen::show(false, |screen| screen.done("WROTE", &what, &next))?;
        Ok(Outcome::Passed)
    }

    fn name(&self) -> Result<String> {
        let of_model = || {
            let name = model::model_name(&self.package);
            let stem = name.trim_end_matches(".gguf").trim_end_matches(".onnx");
            stem.replace(|c: char| !c.is_alphanumeric() && c != '_', "-").trim_matches('-').to_owned()
        };
        let name = self.gate.clone().unwrap_or_else(of_model);
        if !is_name(&name) {
            let next = "give --gate a name of letters, digits, '.', '_' and '-'";
            return Err(Failure::usage(format!("\"{name}\" cannot name a gate"), next));
        }
        Ok(name)
    }

    fn table(&self, name: &str) -> Table {
        let folder = std::path::absolute(&self.config).unwrap_or_default().with_file_name("");
        let value = |Written { text, is_path, .. }: Written| {
            if is_path && text != "-" {
                let whole = std::path::absolute(&text).unwrap_or_default();
                let below = whole.strip_prefix(&folder).unwrap_or(&whole).display().to_string();
                return Value::from(if below.is_empty() { "." } else { &below });
            }
            // A number or a boolean is written as one, if it reads back the same.
            let reads_back = text.parse::<toml::Value>().is_ok_and(|it| !it.is_str() && it.to_string() == text);
            text.parse().ok().filter(|_| reads_back).unwrap_or_else(|| Value::from(text))
        };
        let reference = Some(folder.join(format!("references/{name}.json")));
        let Self { package, keep, run, policy, .. } = self.clone();
        let against = ReferenceArgs { reference, ..ReferenceArgs::default() };
        let options = Options { model: Some(package), against, keep, run, policy, ..Options::default() };
        let mut table = Table::new();
        for Entry { key, shape, values, .. } in options.entries() {
            let mut values = values.into_iter().map(value);
            let item = if shape == Shape::Many { Some(values.collect()) } else { values.next() };
            table.extend(item.map(|it| (&key, it)));
        }
        table
    }
}
