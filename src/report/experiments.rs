//! What `--invariance` and `explain` found, as raw text.

use crate::gate::Comparison;
use crate::gate::Explanation;
use crate::text::{Table, count, scientific, shorten};
use crate::verdict::JudgedEffect;

fn invariance(comparison: &Comparison) -> Table {
    let skip = usize::from(comparison.hosts.len() == 1);
    let effects = comparison
        .hosts
        .iter()
        .flat_map(|host| host.verdict().invariance.iter().map(|effect| (&host.run().label, effect)));
    let rows = effects.map(|(host, JudgedEffect { effect, passed })| {
        let (result, worst) = match (passed, &effect.not_measured) {
            (true, Some(why)) => ("not measured", why),
            (true, None) => ("pass", &effect.worst),
            (false, _) => ("FAIL", &effect.worst),
        };
        [
            host,
            &effect.name,
            result,
            &effect.questions.to_string(),
            &scientific(effect.max_abs_dp),
            &effect.flips.to_string(),
            worst,
        ]
        .map(String::from)[skip..]
            .to_vec()
    });
    let header = ["host", "effect", "result", "questions", "max |dp|", "flips", "worst"];
    Table::new("Invariance: does an answer depend on anything but its question?", &header[skip..], rows)
}

fn experiments(explanation: &Explanation) -> Table {
    let rows = explanation.experiments.iter().map(|experiment| {
        vec![
            if experiment.args.is_empty() { "(the same again)".into() } else { experiment.args.join(" ") },
            format!("{} {}", if experiment.all_cases { "all" } else { "worst" }, experiment.questions),
            scientific(experiment.max_abs_dp),
            experiment.flips.to_string(),
            experiment.relative_speed.map_or("-".into(), |speed| format!("{speed:.2}×")),
            if experiment.passed {
                "pass".into()
            } else {
                experiment.problem.as_ref().map_or("fail".into(), |problem| shorten(problem, 60))
            },
        ]
    });
    Table::new("Experiments", &["setting", "questions", "max |dp|", "flips", "speed", "result"], rows)
}

pub fn tables(comparison: &Comparison) -> Vec<Table> {
    [invariance(comparison)].into_iter().chain(comparison.explanation.as_ref().map(experiments)).collect()
}

/// What `explain` concluded.
pub fn findings(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let Some(explanation) = &comparison.explanation else { return Vec::new() };
    if explanation.causes.is_empty() {
        let passed = comparison.hosts.iter().all(|host| host.verdict().passed);
        return passed.then(|| ("cause", "none: there is nothing to explain".to_owned())).into_iter().collect();
    }
    let causes = explanation
        .causes
        .iter()
        .flat_map(|cause| [("cause", format!("{}: {}", cause.name(), cause.evidence)), ("so", cause.next.clone())]);
    let shares = explanation.shares.map(|shares| {
        let (weights, kernels) = (scientific(shares.weights), scientific(shares.kernels));
        (
            "split",
            format!(
                "on {}: {weights} is left with these weights at float32, and {kernels} comes from the kernels",
                count(shares.questions, "question")
            ),
        )
    });
    let cure =
        explanation.cure.as_ref().map_or("none: no setting that was tried passes every case".to_owned(), |cure| {
            format!("{} passes every case, at max |dp| {}", cure.args.join(" "), scientific(cure.max_abs_dp))
        });
    causes.chain(shares).chain([("cure", cure)]).collect()
}

/// The cure as a server would set it, a setting on each line.
pub fn serve_with(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let cure = comparison.explanation.iter().flat_map(|explanation| &explanation.cure);
    cure.map(|cure| ("serve with", cure.server_settings.join("\n"))).collect()
}
