//! The one rule for what an output may replace: nothing that the command, its config file or any gate uses.

use std::fs;
use std::path::{Path, PathBuf};

use super::arguments::Options;
use super::config::{Config, FILE_NAME, strings_in};
use crate::cli::layers::Layer;
use crate::report::Format;
use crate::util::{Failure, Result, files};
use crate::{input, model, run};

#[derive(Default)]
pub struct Protected {
    configs: Vec<PathBuf>,
    /// Files, and folders of models.
    inputs: Vec<PathBuf>,
    /// The gates' references, which only recording may replace.
    references: Vec<PathBuf>,
}

impl Options {
    /// Each path that is not an output or the reference, and any script that `--command` names.
    fn input_paths(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let (outputs, destination, against) = Default::default();
        let values =
            Self { outputs, destination, against, ..self.clone() }.entries().into_iter().flat_map(|it| it.values);
        let words = self.run.target.command.as_ref().and_then(|command| shlex::split(&command.0)).unwrap_or_default();
        let scripts = words.into_iter().map(PathBuf::from).filter(|word| word.is_file());
        values.filter(|value| value.is_path).map(|value| value.text.into()).chain(scripts)
    }
}

impl Protected {
    /// The gates of this folder's `driftgate.toml` are protected even if the command does not use them.
    pub fn of_gates(config: Option<&Path>) -> Self {
        let configs = Vec::from_iter(config.into_iter().chain([Path::new(FILE_NAME)]).map(Path::to_owned));
        let mut protected = Self { configs: configs.clone(), ..Self::default() };
        for path in configs.iter().filter(|path| path.is_file()) {
            protected = Config::read(path).iter().flat_map(Config::tables).fold(protected, Self::and);
            // A table with a mistake in it still names its files.
            for (key, value) in
                strings_in(path).into_iter().filter(|(key, _)| Format::of_flag(key).is_none() && key != "output")
            {
                if key == "reference" { &mut protected.references } else { &mut protected.inputs }.push(value.into());
            }
        }
        protected
    }

    pub fn and(mut self, options: &Options) -> Self {
        self.references.extend(options.against.reference.clone());
        self.and_paths(options.input_paths())
    }

    pub fn and_paths(mut self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        self.inputs.extend(paths);
        self
    }

    pub fn check_reference(&self, output: &Path) -> Result<()> {
        if files::is_stream(output) {
            return Ok(());
        }
        if self.configs.iter().any(|config| files::same_file(output, config)) || output.ends_with(FILE_NAME) {
            return Err(would_overwrite(output, "the config file", "choose a different output file"));
        }
        if model::names_a_checkpoint(output) {
            return Err(would_overwrite(output, "a checkpoint", "choose a different output file"));
        }
        check_against(output, &self.inputs)
    }

    pub fn check_report(&self, output: &Path) -> Result<()> {
        if holds_cases(output) {
            let next = "use --reference to check against it, or write elsewhere";
            return Err(would_overwrite(output, "a reference or requests file", next));
        }
        self.check_reference(output).and_then(|()| check_against(output, &self.references))
    }
}

pub fn would_overwrite(output: &Path, what: &str, next: &str) -> Failure {
    Failure::usage(format!("{} is {what}, and would be overwritten", output.display()), next)
}

fn check_against(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    match inputs.iter().find(|input| !files::is_stream(output) && is_part_of(output, input)) {
        None => Ok(()),
        Some(input) if files::same_file(output, input) => {
            Err(would_overwrite(output, "an input", "choose a different output file"))
        }
        Some(model) => Err(would_overwrite(
            output,
            &format!("an input (part of {})", model.display()),
            "choose a different output file",
        )),
    }
}

fn is_part_of(output: &Path, input: &Path) -> bool {
    let is_inside = || {
        let folder = fs::canonicalize(output.with_file_name(".")).unwrap_or_default();
        fs::canonicalize(input).is_ok_and(|input| folder.starts_with(input))
    };
    // A server may read more of a model's files than driftgate does.
    let is_for_a_server = || is_inside() && model::may_belong_to_a_model(output) && !is_ours(output);
    let is_opened = || model::files_of(input).iter().any(|file| files::same_file(output, file));
    let is_its_arrays = || files::same_file(output, &run::arrays_file(input));
    files::same_file(output, input) || (output.exists() && (is_its_arrays() || is_for_a_server() || is_opened()))
}

/// Whether this JSON file starts as a report or a reference of any release does.
fn is_ours(path: &Path) -> bool {
    let start = files::start_of(path);
    ["passed", "format_version", "reference"].iter().any(|key| start.starts_with(&format!("{{\n  \"{key}\"")))
}

/// Whether this is a reference or a requests file, which mistyping `--report` for `--reference` would destroy.
fn holds_cases(path: &Path) -> bool {
    let is_report = files::start_of(path).starts_with("{\n  \"passed\"");
    let is_input = || match run::read_saved(path) {
        Ok(run) => run.summary.is_none() && run.own_outcome.is_none(),
        Err(_) => input::holds_requests(path),
    };
    !files::is_stream(path) && !is_report && is_input()
}
