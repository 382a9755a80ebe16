//! The command line. Commands, flags and exit codes may be added, but are never changed or removed.

mod approve;
mod arguments;
mod check;
mod config;
mod diff;
mod examine;
mod gates;
mod init;
mod layers;
mod outputs;
mod protected;
mod record;
mod renew;
mod resolve;
mod stale;
mod sweep;
mod values;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};

use crate::engine;
use crate::report::terminal::Screen;
use crate::run::Run;
use crate::runner::{LocalOptions, worker};
use crate::settings::{Engine, ModelDefaults};
use crate::util::{Failure, Outcome, Result, files, warn};

const EXIT_CODES: &str = "Exit codes: 0 passed, 1 the answers differ, 2 wrong usage, \
    3 it did not run as asked, 4 an input is invalid, 5 it could not run.";
/// The timeout for driver and runtime queries that do not load a model.
const QUICK: Duration = Duration::from_secs(60);

/// A deploy gate for ONNX and GGUF models: compares their answers with a float32 reference, and fails on drift, flipped
/// predictions or CPU fallback.
#[derive(Parser)]
#[command(name = "driftgate", after_help = EXIT_CODES, max_term_width = 120)]
#[command(args_override_self = true, arg_required_else_help = true)]
struct Cli {
    /// Print the versions of driftgate, llama.cpp and ONNX Runtime
    #[arg(short = 'V', long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Set up a gate: add it to driftgate.toml and record its first reference
    Init(init::Init),
    /// Run the reference's requests on this host, and fail if the answers have drifted
    #[command(after_help = EXIT_CODES)]
    Check(check::Check),
    /// Record a reference: the model's answers, computed in float32
    Record(record::Record),
    /// Show how a new version of the model changes the answers, and with --accept replace its reference
    Renew(renew::Renew),
    /// Accept this host's drift as a gate's baseline, for a quantized model that cannot meet the strict rule
    Approve(approve::Approve),
    /// Compare saved runs with a reference, side by side
    Diff(diff::Diff),
    /// Find out why a check fails, and look for a setting that passes
    Explain(check::Explain),
    /// Compare model variants and precisions by drift, speed, memory and size. Drift does not fail this command
    Sweep(sweep::Sweep),
    /// Check a model's files without running it
    Validate(examine::Validate),
    /// Test which devices and runtimes work on this host
    Doctor(examine::Doctor),
    /// Manage the ONNX Runtime library
    #[command(subcommand)]
    Runtime(RuntimeCommand),
    /// Print the JSON Schema of a run file
    Schema,
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker { scratch: PathBuf },
}

#[derive(Subcommand)]
enum RuntimeCommand {
    /// Download the official ONNX Runtime wheel with pip, and install its libraries in your data folder
    Install {
        /// Install a CUDA build that is compatible with this host's driver
        #[arg(long)]
        cuda: bool,
        /// Install this version, such as 1.23.2 [default: the newest compatible version]
        #[arg(long)]
        version: Option<String>,
    },
}

/// The definition of every command and flag.
pub fn command() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    let bug = || Err(Failure::could_not_run("driftgate itself failed", "please report this bug with the output above"));
    let outcome = std::panic::catch_unwind(run).unwrap_or_else(|_| bug()).unwrap_or_else(|failure| {
        let _ = Screen::show(true, |screen| screen.failure(&failure, None));
        failure.outcome
    });
    outcome.exit_code().into()
}

fn run() -> Result<Outcome> {
    let (words, mut definition): (Vec<OsString>, _) = (std::env::args_os().collect(), Cli::command());
    definition.build();
    let retract = |failure: &Failure| stale::retract_passes(&definition, &words, failure);
    let cli = Cli::try_parse_from(&words).unwrap_or_else(|error| {
        if error.use_stderr() {
            retract(&Failure::usage("the command line is invalid", "fix its arguments; see --help"));
        }
        error.exit()
    });
    words.get(1).and_then(|name| definition.find_subcommand(name)).inspect(|it| warn_of_overridden(it, &words));
    dispatch(cli).inspect_err(retract)
}

/// A repeated flag is only a warning: the last value wins, so that a suggested command can extend an earlier one.
fn warn_of_overridden(command: &clap::Command, words: &[OsString]) {
    let given = stale::flag_values(words);
    let single = command.get_arguments().filter(|argument| matches!(argument.get_action(), clap::ArgAction::Set));
    // `--tolerance` is repeatable, but only with a name for each output.
    for flag in single.filter_map(clap::Arg::get_long).chain(["tolerance"]) {
        let values = given.iter().filter(|(name, _)| name == flag).map(|(_, value)| value);
        let values: HashSet<&String> = values.filter(|value| flag != "tolerance" || !value.contains('=')).collect();
        if values.len() > 1 {
            warn(format_args!("--{flag} was given {} values, and only the last is used", values.len()));
        }
    }
}

fn dispatch(cli: Cli) -> Result<Outcome> {
    let stdout = Path::new("-");
    if cli.version && cli.command.is_some() {
        return Err(Failure::usage("--version cannot be used with a command", "give one or the other"));
    }
    if !matches!(cli.command, Some(Command::Worker { .. })) {
        engine::system::exit_on_abort(Outcome::CouldNotRun.exit_code());
    }
    match cli.command {
        Some(Command::Check(check)) => return check.run(),
        Some(Command::Explain(explain)) => return explain.run(),
        Some(Command::Init(init)) => return init.run(),
        Some(Command::Record(record)) => return record.run(),
        Some(Command::Renew(renew)) => return renew.run(),
        Some(Command::Approve(approve)) => return approve.run(),
        Some(Command::Sweep(sweep)) => return sweep.run(),
        Some(Command::Diff(diff)) => return diff.run(),
        Some(Command::Validate(validate)) => return validate.run(),
        Some(Command::Doctor(doctor)) => return doctor.run(),
        Some(Command::Runtime(RuntimeCommand::Install { cuda, version })) => install(cuda, version.as_deref())?,
        Some(Command::Schema) => files::write_json(stdout, &schemars::schema_for!(Run))?,
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "driftgate", &mut script);
            files::write_with(stdout, |out| out.write_all(&script))?;
        }
        Some(Command::Man) => files::write_with(stdout, manual)?,
        Some(Command::Worker { scratch }) => engine::serve(scratch)?,
        None => files::write_text(stdout, &versions())?,
    }
    Ok(Outcome::Passed)
}

fn versions() -> String {
    let started = LocalOptions::default().start(Engine::Onnx, ModelDefaults::default(), QUICK);
    let onnx = started.map_or("onnxruntime: not found; run `driftgate runtime install`".to_owned(), |(.., started)| {
        format!("{} ({})", started.backend, started.library.unwrap_or_default())
    });
    format!("{}\n{}\n{onnx}\n", crate::run::IMPLEMENTATION, engine::llama_version())
}

fn install(cuda: bool, version: Option<&str>) -> Result<()> {
    let host = cuda.then(|| worker::survey_cuda(QUICK)).transpose()?;
    let installed = engine::library::install(host.as_ref(), version)?;
    let used = engine::library::OrtLibrary::find(None);
    if used.path != installed {
        let (path, source) = (used.path.display(), used.source);
        warn(format_args!("{path} (from {source}) takes precedence; use --ort-lib to override it"));
    }
    files::write_text(Path::new("-"), &format!("{}\n", installed.display()))
}

/// Writes one man page, with a section for each command.
fn manual(out: &mut dyn std::io::Write) -> std::io::Result<()> {
    let mut command =
        Cli::command().version(env!("CARGO_PKG_VERSION")).disable_version_flag(true).disable_help_subcommand(true);
    command.build();
    clap_mangen::Man::new(command.clone()).render(out)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (name, mut part) = (subcommand.get_name().to_uppercase(), Vec::new());
        let page = clap_mangen::Man::new(subcommand.clone());
        page.render_synopsis_section(&mut part).and_then(|()| page.render_options_section(&mut part))?;
        write!(out, ".SH \"DRIFTGATE {name}\"\n{}", String::from_utf8_lossy(&part).replace(".SH ", ".SS "))?;
    }
    Ok(())
}
