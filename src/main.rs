//! driftgate: a deploy gate for models. CONTRIBUTING.md has the map of the code.

mod case;
mod cli;
mod doctor;
mod engine;
mod examination;
mod explain;
mod failure;
mod files;
mod gate;
mod library;
mod limits;
mod model;
mod placement;
mod report;
mod run;
mod secrets;
mod settings;
mod target;
mod task;
mod text;
mod traffic;
mod validate;
mod verdict;
mod walk;
mod weights;

use std::process::ExitCode;

use failure::Failure;
use report::terminal::Screen;

fn main() -> ExitCode {
    let bug = || Err(Failure::could_not_run("driftgate itself failed", "please report this bug, with the lines above"));
    let outcome = std::panic::catch_unwind(cli::run).unwrap_or_else(|_| bug()).unwrap_or_else(|failure| {
        let _ = Screen::show(true, |screen| screen.failure(&failure, None));
        failure.outcome
    });
    outcome.exit_code().into()
}
