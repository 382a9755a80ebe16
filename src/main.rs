//! driftgate: a deploy gate for models. CONTRIBUTING.md has the map of the code.

mod cli;
mod diagnose;
mod engine;
mod gate;
mod input;
mod model;
mod report;
mod run;
mod runner;
mod settings;
mod task;
mod util;
mod verdict;

use std::process::ExitCode;

use report::terminal::Screen;

use crate::util::Failure;

fn main() -> ExitCode {
    let bug = || Err(Failure::could_not_run("driftgate itself failed", "please report this bug, with the lines above"));
    let outcome = std::panic::catch_unwind(cli::run).unwrap_or_else(|_| bug()).unwrap_or_else(|failure| {
        let _ = Screen::show(true, |screen| screen.failure(&failure, None));
        failure.outcome
    });
    outcome.exit_code().into()
}
