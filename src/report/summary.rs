//! A report's first lines, for a reader who is not an engineer: what happened, how much changed, and what to do.

use crate::gate::Comparison;
use crate::run::PathName;
use crate::util::{Outcome, count, some_of};
use crate::verdict::{JudgedRun, QuestionVerdict, Verdict};

/// To two significant digits: `8.6 percentage points`, or `8.6%` of a vector's length.
fn size(drift: f64, is_relative: bool) -> String {
    let percent = 100.0 * drift;
    let figure = format!("{percent:.1e}").parse::<f64>().unwrap_or(percent).to_string();
    match (is_relative, figure.as_str()) {
        (true, _) => format!("{figure}%"),
        (_, "1") => "1 percentage point".to_owned(),
        _ => format!("{figure} percentage points"),
    }
}

fn measured(host: &JudgedRun) -> String {
    let (Verdict { scores, policy, invariance, passed, .. }, words) = (host.verdict(), host.run().words());
    let those = |test: fn(&QuestionVerdict) -> bool| scores.questions().filter(|it| test(it)).count();
    let all = count(scores.argmax_agreement.total, words.prediction);
    let changed = match (scores.argmax_agreement.total - scores.argmax_agreement.agree, scores.ties_forgiven) {
        (0, 0) => format!("None of {all} changed."),
        (0, ties) => format!("None of {all} changed, apart from {}.", count(ties, "near tie")),
        (flips, 0) => format!("{flips} of {all} changed."),
        (flips, ties) => format!("{flips} of {all} changed, not counting {}.", count(ties, "near tie")),
    };
    let is_relative = words.is_relative || host.run().is_regression();
    let on_paths = scores.paths.iter().filter(|_| *passed).map(|path| path.max_abs_dp);
    let (largest, allowed) =
        (size(on_paths.fold(scores.max_abs_dp, f64::max), is_relative), size(policy.max_abs_dp, is_relative));
    let moved = match those(|it| it.over_tolerance) {
        0 if !policy.by_output.is_empty() => {
            format!("The largest drift is {largest}; each output is within its tolerance.")
        }
        over if !policy.by_output.is_empty() => format!("{} drifted past the tolerance.", count(over, words.unit)),
        0 => format!("The largest drift is {largest}; the tolerance is {allowed}."),
        over if largest == allowed => {
            format!("{} drifted just past the tolerance of {allowed}.", count(over, words.unit))
        }
        over => format!("{} drifted by up to {largest}; the tolerance is {allowed}.", count(over, words.unit)),
    };
    let baseline = scores.baseline.as_ref().filter(|it| it.covered > 0 || !passed);
    let ratio = baseline.and_then(|it| it.ratios.iter().find(|it| !it.holds() && !passed).or(it.ratios.first()));
    let failed = scores.failures.iter().filter(|case| case.reason.is_some()).count();
    // Showing only figures that are within the limits would make a failure look like a pass.
    let shows_figures = scores.questions > 0 && (failed == 0 || those(|it| !it.ok) > 0);
    let changed =
        Some(changed).filter(|_| !host.run().is_regression() || those(|it| !it.expected_argmax.is_empty()) > 0);
    let mut sentences = Vec::from_iter(
        changed.into_iter().filter(|_| scores.argmax_agreement.total > 0).chain([moved]).filter(|_| shows_figures),
    );
    if let Some(ratio) = ratio {
        let place = ratio.part.clone().or((ratio.path != PathName::Single).then(|| format!("the {} path", ratio.path)));
        sentences =
            vec![place.map_or(format!("The drift is {ratio}."), |place| format!("In {place}, the drift is {ratio}."))];
    }
    if let crossed @ 1.. = those(|it| !it.crossed.is_empty()) {
        sentences.push(format!("{} crossed a threshold.", count(crossed, words.unit)));
    }
    if failed > 0 {
        sentences.push(format!("{failed} of {} failed for the reasons listed below.", count(scores.cases, "case")));
    }
    if let paths @ [_, ..] = &scores.failing_paths()[..] {
        let paths = Vec::from_iter(paths.iter().map(|name| format!("the {name} path"))).join(" and ");
        let requests = if host.run().takes_text() { "Short requests" } else { "Requests" };
        sentences.insert(0, format!("{requests} that run alone are right, but answers changed in {paths}."));
    }
    let effects = Vec::from_iter(invariance.iter().filter(|it| !it.passed).map(|it| &it.effect.name));
    sentences.extend(
        (!effects.is_empty()).then(|| format!("Answers changed under --invariance: {}.", some_of(&effects, 9))),
    );
    sentences.extend((*passed && those(|it| it.within_budget) > 0).then(|| "That is within the budget.".to_owned()));
    sentences.join(" ")
}

pub fn happened(host: &JudgedRun) -> String {
    match host.verdict().outcome {
        Outcome::Passed | Outcome::Differs if host.verdict().problems.is_empty() => measured(host),
        Outcome::Differs if host.run().runtime.api.is_some() => {
            "The server is not set up as the reference needs.".to_owned()
        }
        Outcome::Passed | Outcome::Differs => "The run failed for a reason other than its answers.".to_owned(),
        Outcome::NotAsAsked => "The model did not run on the device, or in the way, that you asked for.".to_owned(),
        Outcome::CouldNotRun => "The check did not finish.".to_owned(),
        Outcome::Invalid => {
            "The model, the reference or another input is missing, damaged or does not match.".to_owned()
        }
        Outcome::Usage => "The options are not valid, so nothing was checked.".to_owned(),
    }
}

fn advice(comparison: &Comparison) -> &'static str {
    let has_fix = comparison.explanation.as_ref().map(|explanation| explanation.fix.is_some());
    match (comparison.outcome(), has_fix) {
        (Outcome::Passed, _) if comparison.hosts.iter().any(|host| !host.verdict().caveats.is_empty()) => {
            "Read the caveats below before you rely on this pass."
        }
        (Outcome::Passed, _) => "",
        (Outcome::Differs, _) if comparison.renewal == Some(true) => "The changes are listed below.",
        (Outcome::Differs, _) if comparison.renewal.is_some() => {
            "Read the changes below. The reference is replaced only with --accept."
        }
        (_, Some(true)) => "Do not deploy it as it is. A setting fixes it: see 'fix' and 'serve with' below.",
        (Outcome::Differs, Some(false)) if comparison.hosts.iter().any(|it| it.run().runtime.api.is_some()) => {
            "Do not deploy it. See 'cause' below."
        }
        (Outcome::Differs, Some(false)) => "Do not deploy it. No setting fixes it: see 'cause' below.",
        (Outcome::Differs, None) if comparison.hosts.iter().all(|it| it.verdict().problems.is_empty()) => {
            "Do not deploy what failed. To find out why, see 'next' below."
        }
        _ => "Do not deploy what failed. See 'error' below.",
    }
}

pub fn lines(comparison: &Comparison) -> Vec<String> {
    let rank = |host: &JudgedRun| (host.verdict().outcome, host.verdict().scores.max_abs_dp.to_bits());
    let Some(worst) = comparison.hosts.iter().max_by_key(|host| rank(host)) else { return Vec::new() };
    let failed: Vec<&String> =
        comparison.hosts.iter().filter(|it| !it.verdict().passed).map(|it| &it.run().label).collect();
    let which = match (comparison.hosts.len(), failed.len()) {
        (1, _) => String::new(),
        (_, 0 | 1) => format!("The worst is {}. ", worst.run().label),
        _ => format!("These failed: {}. The worst is {}. ", some_of(&failed, 5), worst.run().label),
    };
    [which + &happened(worst), advice(comparison).to_owned()].into_iter().filter(|it| !it.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drift_is_shown_in_percentage_points() {
        let sizes = [0.0864, 0.01, 0.000_25, 3e-7, 1.0].map(|drift| size(drift, false));
        let figures = sizes.each_ref().map(|it| it.split(" percentage").next().unwrap());
        assert_eq!(figures, ["8.6", "1", "0.025", "0.00003", "100"]);
    }
}
