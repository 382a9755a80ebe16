//! A report's first lines, for a reader who is no engineer: what happened, how much it touches, and what to do.

use crate::gate::Comparison;
use crate::task::Task;
use crate::util::{Outcome, count, some_of};
use crate::verdict::{JudgedRun, QuestionVerdict};

/// To two figures: `8.6 percentage points`, or for a vector `8.6%` of its length.
fn size(drift: f64, task: Task) -> String {
    let percent = 100.0 * drift;
    let figure = format!("{percent:.1e}").parse::<f64>().unwrap_or(percent).to_string();
    match (task.words().is_relative, figure.as_str()) {
        (true, _) => format!("{figure}%"),
        (_, "1") => "1 percentage point".to_owned(),
        _ => format!("{figure} percentage points"),
    }
}

/// What one run measured.
fn measured(host: &JudgedRun, task: Task) -> String {
    let (scores, policy) = (&host.verdict().scores, &host.verdict().policy);
    let those = |test: fn(&QuestionVerdict) -> bool| scores.questions().filter(|it| test(it)).count();
    let all = count(scores.questions, task.words().prediction);
    let changed = match (scores.argmax_agreement.total - scores.argmax_agreement.agree, scores.ties_forgiven) {
        (0, 0) => format!("None of {all} changed."),
        (0, ties) => format!("None of {all} changed, apart from {}.", count(ties, "near tie")),
        (flips, _) => format!("{flips} of {all} changed."),
    };
    let (what, largest) = (task.words().answer, size(scores.max_abs_dp, task));
    let moved = match those(|it| it.over_tolerance) {
        0 => format!("The furthest that any {what} moved is {largest}."),
        over if largest == size(policy.max_abs_dp, task) => {
            format!("{} moved a little further than the {largest} that is allowed.", count(over, what))
        }
        over => format!(
            "{} moved too far: by up to {largest}, where {} is allowed.",
            count(over, what),
            size(policy.max_abs_dp, task)
        ),
    };
    let others = [
        (those(|it| !it.crossed.is_empty()), "answer", "crossed a threshold"),
        (scores.failures.iter().filter(|case| case.reason.is_some()).count(), "request", "failed outright"),
        (
            host.verdict().invariance.iter().filter(|effect| !effect.passed).count(),
            "other way",
            "of asking changed the answers",
        ),
    ];
    let others =
        others.into_iter().filter(|it| it.0 > 0).map(|(number, noun, verb)| format!("{} {verb}.", count(number, noun)));
    let is_covered = host.verdict().passed && those(|it| it.within_budget) > 0;
    let budget = is_covered.then(|| "That is within the budget.".to_owned());
    [changed, moved]
        .into_iter()
        .filter(|_| scores.questions > 0)
        .chain(others)
        .chain(budget)
        .collect::<Vec<_>>()
        .join(" ")
}

fn happened(host: &JudgedRun, task: Task) -> String {
    match host.verdict().outcome {
        Outcome::Passed | Outcome::Differs if host.verdict().problems.is_empty() => measured(host, task),
        Outcome::Passed | Outcome::Differs => "The run failed a check of its own.".to_owned(),
        Outcome::NotAsAsked => {
            "The model did not run on the hardware or in the way that was asked for, so none of its answers counts."
                .to_owned()
        }
        Outcome::CouldNotRun => "The check could not be finished, so the answers are not all known.".to_owned(),
        Outcome::Invalid => "A file is missing, damaged or not the right one, so no answer counts.".to_owned(),
        Outcome::Usage => "The command asked for something that cannot be done, so no answer was judged.".to_owned(),
    }
}

fn advice(comparison: &Comparison) -> &'static str {
    let has_fix = comparison.explanation.as_ref().map(|explanation| explanation.fix.is_some());
    match (comparison.outcome(), has_fix) {
        (Outcome::Passed, _) if comparison.hosts.iter().any(|host| !host.verdict().caveats.is_empty()) => {
            "This pass has limits: read the lines marked 'narrowed' before you rely on it."
        }
        (Outcome::Passed, _) => "There is nothing to do.",
        (Outcome::Differs, _) if comparison.renewal == Some(true) => "The changes are listed below.",
        (Outcome::Differs, _) if comparison.renewal.is_some() => {
            "Read the changes below. The reference is replaced only with --accept."
        }
        (_, Some(true)) => "Do not deploy it as it is. A setting cures it: see 'cure' and 'serve with' below.",
        (Outcome::Differs, Some(false)) => "Do not deploy it. No setting cures it: see 'cause' below.",
        (Outcome::Differs, None) => "Do not deploy what failed. The step marked 'next' finds out why.",
        _ => "Do not deploy what failed. The line marked 'error' says what to do.",
    }
}

pub fn lines(comparison: &Comparison) -> Vec<String> {
    let task = comparison.reference.as_ref().map(|reference| reference.run.task).unwrap_or_default();
    let rank = |host: &JudgedRun| (host.verdict().outcome, host.verdict().scores.max_abs_dp.to_bits());
    let Some(worst) = comparison.hosts.iter().max_by_key(|host| rank(host)) else { return Vec::new() };
    let failed: Vec<&String> =
        comparison.hosts.iter().filter(|it| !it.verdict().passed).map(|it| &it.run().label).collect();
    let which = match (comparison.hosts.len(), failed.len()) {
        (1, _) => String::new(),
        (_, 0 | 1) => format!("The worst is {}. ", worst.run().label),
        _ => format!("These failed: {}. The worst is {}. ", some_of(&failed, 5), worst.run().label),
    };
    vec![which + &happened(worst, task), advice(comparison).to_owned()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drift_is_told_in_percentage_points() {
        let told = [0.0864, 0.01, 0.000_25, 3e-7, 1.0].map(|drift| size(drift, Task::Decision));
        let figures = told.each_ref().map(|it| it.split(" percentage").next().unwrap());
        assert_eq!(figures, ["8.6", "1", "0.025", "0.00003", "100"]);
    }
}
