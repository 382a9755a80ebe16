//! The last step of `check`, `explain` and `diff`: writing the reports and showing the result.

use crate::failure::{Outcome, Result};
use crate::gate::Comparison;
use crate::report::terminal::Screen;
use crate::report::{self, Outputs, ReportFiles};

/// A report that cannot be written fails the command, and the others then say so.
pub fn deliver(mut comparisons: Vec<Comparison>, outputs: &Outputs, kind: ReportFiles) -> Result<Outcome> {
    if outputs.redact {
        comparisons = comparisons.into_iter().map(Comparison::redacted).collect();
    }
    if let Err(failure) = outputs.write(&comparisons, kind) {
        comparisons = comparisons.into_iter().map(|comparison| comparison.with_failure(&failure)).collect();
        let _ = outputs.reserve(&comparisons, kind);
    }
    let shown = Screen::show(outputs.takes_stdout(), |screen| screen.comparisons(&comparisons));
    let outcome = report::outcome(&comparisons);
    shown.map(|()| outcome).or_else(|failure| if outcome > failure.outcome { Ok(outcome) } else { Err(failure) })
}
