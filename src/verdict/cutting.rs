//! Whether a server's or a command's failures come from where it cuts a long text.

use super::scores::Scores;
use crate::run::{Run, TargetKind};
use crate::task::Unit;
use crate::util::{count, some_of};

/// A shorter text is past no model's limit.
const LONG_TEXT: usize = 200;
/// Fewer cases may be the shortest by chance.
const FEWEST_PASSING: usize = 4;

pub fn cut_texts(run: &Run, scores: &Scores) -> Option<String> {
    // An answer for each token shows truncation for certain.
    if run.runtime.target == TargetKind::Local || run.task.definition().unit != Unit::Request {
        return None;
    }
    let results = run.by_id();
    let failing: Vec<_> = scores.failures.iter().filter_map(|case| results.get(case.id.as_str())).collect();
    let passing = || scores.judged.iter().filter(|case| case.ok).filter_map(|case| results.get(case.id.as_str()));
    let (shortest, longest_passing) =
        (failing.iter().map(|it| it.characters).min()?, passing().map(|it| it.characters).max()?);
    let ids = some_of(failing.iter().map(|result| &result.id), 3);
    if failing.iter().all(|result| result.cut_by_server) {
        return Some(format!(
            "the server cut {} as too long, and just those fail ({ids})",
            count(failing.len(), "text")
        ));
    }
    let is_telling = failing.iter().all(|result| !result.answers.is_empty()) && passing().count() >= FEWEST_PASSING;
    (is_telling && shortest > longest_passing && (shortest >= LONG_TEXT || shortest >= 2 * longest_passing)).then(|| {
        format!("only the longest texts fail ({ids}), so they are most likely cut at another length than the reference's, in silence")
    })
}
