//! A progress bar on a terminal, and a line now and then in a log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::util::notice;

const STEPS_PER_CASE: f64 = 1000.0;
const LOG_EVERY: Duration = Duration::from_secs(30);

pub struct Progress {
    bar: ProgressBar,
    cases: usize,
    logged: Cell<Instant>,
}

impl Progress {
    pub fn new(cases: usize) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left").expect("the template is valid");
        let bar = ProgressBar::new((cases as f64 * STEPS_PER_CASE) as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self { bar: bar.with_message(format!("asking {cases} cases")), cases, logged: Cell::new(Instant::now()) }
    }

    /// It draws and logs nothing.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), cases: 0, logged: Cell::new(Instant::now()) }
    }

    pub fn reach(&self, cases_done: f64) {
        // Loading says nothing of the time left.
        if self.bar.position() == 0 {
            self.bar.reset_eta();
            self.logged.set(Instant::now());
        }
        self.bar.set_position((cases_done * STEPS_PER_CASE) as u64);
        if self.cases > 0 && self.bar.is_hidden() && self.logged.get().elapsed() > LOG_EVERY {
            self.logged.set(Instant::now());
            let percent = 100.0 * cases_done / self.cases as f64;
            notice(format_args!("{percent:.0}% of {} cases, about {} left", self.cases, HumanDuration(self.bar.eta())));
        }
    }
}
