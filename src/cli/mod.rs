//! The command line. Its commands, flags and exit codes only ever grow.

mod arguments;
mod check;
mod config;
mod deliver;
mod diff;
mod examine;
mod gates;
mod given;
mod init;
mod record;
mod renew;
mod stale;
mod sweep;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::gates::Typed;
use self::given::{Given, Stems};
use crate::failure::{Failure, Outcome, Result};
use crate::run::Run;
use crate::settings::{Baseline, Engine};
use crate::target::{LocalOptions, worker};
use crate::{engine, files, library};

const EXIT_CODES: &str = "Exit codes: 0 passed, 1 the answers differ, 2 wrong usage, 3 it did not run as asked, 4 an input is invalid, 5 it could not run.";
/// For questions to a driver or a runtime that involve no model.
const QUICK: Duration = Duration::from_secs(60);

/// A deploy gate for models: replays recorded answers, and fails on CPU fallback, a flipped decision or drift.
#[derive(Parser)]
#[command(name = "driftgate", after_help = EXIT_CODES, args_override_self = true, arg_required_else_help = true, max_term_width = 120)]
struct Cli {
    /// Print the version, and those of both runtimes
    #[arg(short = 'V', long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Set up a gate: write driftgate.toml, and record a first reference
    Init(init::Init),
    /// Ask the model its reference's requests on this host, and fail if the answers moved
    #[command(after_help = EXIT_CODES)]
    Check(check::Check),
    /// Record a reference: the model's answers, computed in float32
    Record(record::Record),
    /// Show what a new version of the model changes, and with --accept replace its reference
    Renew(renew::Renew),
    /// Judge saved runs against a reference, side by side
    Diff(diff::Diff),
    /// Find why a check fails, and a setting that passes
    Explain(check::Explain),
    /// Compare files and precisions: drift, speed, memory and size. It never gates
    Sweep(sweep::Sweep),
    /// Check a model's files with no inference
    Validate(examine::Validate),
    /// Measure what this host can really run
    Doctor(examine::Doctor),
    /// Manage ONNX Runtime
    #[command(subcommand)]
    Runtime(RuntimeCommand),
    /// Print the JSON Schema of a run file
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker { scratch: PathBuf },
}

#[derive(Subcommand)]
enum RuntimeCommand {
    /// Fetch ONNX Runtime's official wheel with pip, and keep its libraries in your data folder
    Install {
        /// A GPU build that suits this host's driver
        #[arg(long)]
        cuda: bool,
        /// This version, such as 1.23.2, and not the newest that suits
        #[arg(long, value_name = "V")]
        version: Option<String>,
    },
}

pub fn run() -> Result<Outcome> {
    let (words, mut definition): (Vec<OsString>, _) = (std::env::args_os().collect(), Cli::command());
    definition.build();
    let typed = Typed::read(&definition, &words);
    let retract =
        |failure: &Failure| stale::retract_passes(&words, typed.as_ref().is_some_and(Typed::is_for_gates), failure);
    run_words(&definition, &words, typed.as_ref(), &retract).inspect_err(retract)
}

fn run_words(
    definition: &clap::Command,
    words: &[OsString],
    typed: Option<&Typed>,
    retract: &dyn Fn(&Failure),
) -> Result<Outcome> {
    let lines: Vec<(Option<String>, ArgMatches)> = match typed.map(Typed::config).transpose()?.flatten().zip(typed) {
        Some((config, typed)) if typed.name() == "diff" => return diff::Diff::run_gates(typed, &config),
        Some((config, typed)) => typed.each_gate(&config)?.into_iter().map(|it| (Some(it.gate), it.matches)).collect(),
        None => vec![(None, parse(definition, words, retract))],
    };
    let mut all = Vec::new();
    for (gate, matches) in &lines {
        let short_form = typed.zip(gate.as_ref()).and_then(|(typed, gate)| typed.short_form(gate));
        let mut given = Given { gate: gate.clone(), short_form, ..Given::default() };
        if let Some((command, own)) =
            matches.subcommand().and_then(|(name, own)| Some((definition.find_subcommand(name)?, own)))
        {
            given.stems = Stems::of(command, own, definition.find_subcommand("record").unwrap_or(command));
            all.is_empty().then(|| given::warn_of_overridden(command, words));
        }
        all.push((Cli::from_arg_matches(matches).unwrap_or_else(|error| error.exit()), given));
    }
    dispatch(&all, definition, &lines[0].1)
}

fn parse(definition: &clap::Command, words: &[OsString], retract: &dyn Fn(&Failure)) -> ArgMatches {
    definition.clone().try_get_matches_from(words).unwrap_or_else(|error| {
        if error.use_stderr() {
            retract(&Failure::usage("the command line was not understood", "correct it"));
        }
        error.exit()
    })
}

/// `all` holds one command line, or one for each gate. They are of the same command.
fn dispatch(all: &[(Cli, Given)], definition: &clap::Command, matches: &ArgMatches) -> Result<Outcome> {
    macro_rules! each {
        ($command:ident) => {
            all.iter().filter_map(|(cli, given)| match &cli.command {
                Some(Command::$command(arguments)) => Some((arguments, given)),
                _ => None,
            })
        };
    }
    let (cli, given) = &all[0];
    let stdout = Path::new("-");
    if cli.version && cli.command.is_some() {
        return Err(Failure::usage("--version runs no command", "give one or the other"));
    }
    if !matches!(cli.command, Some(Command::Worker { .. })) {
        engine::system::exit_on_abort(Outcome::CouldNotRun.exit_code());
    }
    match &cli.command {
        Some(Command::Check(_)) => {
            return check::run(&each!(Check).map(|(it, given)| it.work(given)).collect::<Vec<_>>());
        }
        Some(Command::Explain(explain)) => return check::run(&[explain.work(given)?]),
        Some(Command::Init(init)) => {
            return init.run(definition, matches.subcommand_matches("init").unwrap_or(matches));
        }
        Some(Command::Record(_)) => each!(Record).try_for_each(|(record, _)| record.run().map(drop))?,
        Some(Command::Renew(_)) => return renew::run(&each!(Renew).collect::<Vec<_>>()),
        Some(Command::Sweep(sweep)) => return sweep.run(),
        Some(Command::Diff(diff)) => return diff.run(),
        Some(Command::Validate(validate)) => return validate.run(),
        Some(Command::Doctor(doctor)) => return doctor.run(),
        Some(Command::Runtime(RuntimeCommand::Install { cuda, version })) => install(*cuda, version.as_deref())?,
        Some(Command::Schema) => files::write_json(stdout, &schemars::schema_for!(Run))?,
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "driftgate", &mut script);
            files::write_with(stdout, |out| out.write_all(&script))?;
        }
        Some(Command::Man) => files::write_with(stdout, manual)?,
        Some(Command::Worker { scratch }) => engine::serve(scratch.clone())?,
        None => files::write_text(stdout, &versions())?,
    }
    Ok(Outcome::Passed)
}

fn versions() -> String {
    let started = LocalOptions::default().start(Engine::Onnx, Baseline::default(), QUICK);
    let onnx = started.map_or("onnxruntime: not found; run `driftgate runtime install`".to_owned(), |(.., started)| {
        format!("{} ({})", started.backend, started.library.unwrap_or_default())
    });
    format!("{}\n{}\n{onnx}\n", crate::run::IMPLEMENTATION, engine::llama_version())
}

fn install(cuda: bool, version: Option<&str>) -> Result<()> {
    let host = cuda.then(|| worker::survey_cuda(QUICK)).transpose()?;
    let installed = library::install(host.as_ref(), version)?;
    let used = library::OrtLibrary::find(None);
    if used.path != installed {
        crate::text::notice(format_args!(
            "warning: {} comes first, from {}; --ort-lib chooses another",
            used.path.display(),
            used.source
        ));
    }
    files::write_text(Path::new("-"), &format!("{}\n", installed.display()))
}

/// One page, with a part for each command.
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
