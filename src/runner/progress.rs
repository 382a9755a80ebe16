//! A progress bar on a terminal, and elsewhere a line in the log now and then.

use std::cell::Cell;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::util::notice;

const STEPS: f64 = 1e9;
const LOG_EVERY: Duration = Duration::from_secs(30);

pub struct Progress {
    bar: ProgressBar,
    /// `None` if nothing is logged.
    what: Option<String>,
    total: usize,
    logged: Cell<Instant>,
}

impl Progress {
    /// `what` names the work, as in "52 cases" or "the batch path".
    pub fn new(what: String, total: usize) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left").expect("the template is valid");
        let bar = ProgressBar::new(STEPS as u64).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_style(style).with_message(format!("running {what}"));
        bar.tick();
        Self { bar, what: Some(what), total, logged: Cell::new(Instant::now()) }
    }

    /// A bar that draws and logs nothing.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), what: None, total: 1, logged: Cell::new(Instant::now()) }
    }

    /// `done` counts up to the total.
    pub fn reach(&self, done: f64) {
        // Load time would distort the estimate of the time left.
        if self.bar.position() == 0 {
            self.bar.reset_eta();
            self.logged.set(Instant::now());
        }
        let share = done / self.total.max(1) as f64;
        self.bar.set_position((share * STEPS) as u64);
        let is_due = self.bar.is_hidden() && self.logged.get().elapsed() > LOG_EVERY && share < 1.0;
        if let Some(what) = self.what.as_ref().filter(|_| is_due) {
            self.logged.set(Instant::now());
            notice(format_args!("{:.0}% of {what}, about {} left", 100.0 * share, HumanDuration(self.bar.eta())));
        }
    }
}
