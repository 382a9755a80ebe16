//! What `--invariance` and `explain` found, as raw text.

use super::facts::{Facts, Label};
use super::layers;
use super::tables::drift_columns;
use crate::gate::{CauseKind, Certainty, Comparison, Explanation};
use crate::task::{Task, Words};
use crate::util::{Table, count, scientific, shorten};
use crate::verdict::JudgedEffect;

fn invariance(comparison: &Comparison) -> Table {
    let skip = usize::from(comparison.hosts.len() == 1);
    let effects = comparison
        .hosts
        .iter()
        .flat_map(|host| host.verdict().invariance.iter().map(|effect| (&host.run().label, effect)));
    let failed = effects.clone().map(|(_, effect)| (!effect.passed).then_some(false));
    let rows = effects.map(|(host, JudgedEffect { effect, passed })| {
        let (result, worst) = match (passed, &effect.not_measured) {
            (true, Some(why)) => ("not measured", why),
            (true, None) => ("pass", &effect.worst),
            (false, _) => ("FAIL", &effect.worst),
        };
        let [answers, flips] = [effect.questions, effect.flips].map(|it| it.to_string());
        [host, &effect.name, result, &answers, &scientific(effect.max_abs_dp), &flips, worst].map(String::from)[skip..]
            .to_vec()
    });
    let [max, _] = drift_columns(comparison.task());
    let header = ["host", "condition", "result", "answers", &max, "flips", "worst"];
    Table::new("Invariance: does an answer depend on anything but its request?", &header[skip..], rows)
        .with_results(2 - skip, failed)
}

fn experiments(explanation: &Explanation, task: Task) -> Table {
    let rows = explanation.experiments.iter().filter(|it| it.error_against_server.is_none()).map(|experiment| {
        vec![
            if experiment.args.is_empty() { "(the same settings again)".into() } else { experiment.args.join(" ") },
            format!("{} {}", if experiment.all_cases { "all" } else { "the worst" }, experiment.questions),
            scientific(experiment.max_abs_dp),
            experiment.flips.to_string(),
            experiment
                .relative_speed
                .zip(experiment.speed_spread)
                .map_or("-".into(), |(speed, spread)| format!("{speed:.2}× ±{:.0}%", (100.0 * spread).ceil())),
            if experiment.passed {
                "pass".into()
            } else {
                experiment.problem.as_ref().map_or("fail".into(), |problem| shorten(problem, 60))
            },
        ]
    });
    Table::new("Experiments", &["setting", "answers tried", &drift_columns(task)[0], "flips", "speed", "result"], rows)
}

fn reproductions(explanation: &Explanation) -> Table {
    let rows = explanation.experiments.iter().filter_map(|experiment| {
        let setting = Some(experiment.args.join(" ")).filter(|args| !args.is_empty()).unwrap_or("(none)".into());
        Some(vec![setting, scientific(experiment.error_against_server?)])
    });
    Table::new("The model run here, against the server's answers", &["setting", "mean error"], rows)
}

pub fn tables(comparison: &Comparison) -> Vec<Table> {
    let explained = comparison.explanation.iter().flat_map(|it| {
        let tensors = it.changed_tensors.as_deref().map(layers::changed_tensors);
        [
            Some(reproductions(it)),
            Some(experiments(it, comparison.task())),
            tensors,
            it.layers.as_ref().map(layers::by_depth),
        ]
    });
    [invariance(comparison)].into_iter().chain(explained.flatten()).collect()
}

/// What `explain` concluded.
pub fn findings(comparison: &Comparison) -> Facts {
    let Some(explanation) = &comparison.explanation else { return Vec::new() };
    let Words { unit, drift, .. } =
        comparison.reference.as_ref().map_or(comparison.task().words(), |it| it.run.words());
    let traced = explanation.layers.iter().flat_map(layers::findings);
    if explanation.causes.is_empty() {
        let passed = comparison.hosts.iter().all(|host| host.verdict().passed);
        return passed
            .then(|| (Label::Cause, "none: there is nothing to explain".to_owned()))
            .into_iter()
            .chain(traced)
            .collect();
    }
    let causes = explanation.causes.iter().flat_map(|cause| {
        let how_sure = match cause.certainty {
            Certainty::Confirmed => "confirmed by an experiment",
            Certainty::Likely => "likely: the difference was measured, but no experiment could undo it",
            Certainty::Suspected => "suspected: no experiment could confirm it",
        };
        let how_sure = (cause.kind != CauseKind::Unknown).then(|| (Label::Plain("confidence"), how_sure.to_owned()));
        let named = (Label::Cause, format!("{}: {}", cause.kind, cause.evidence));
        [Some(named), how_sure, Some((Label::Plain("what to do"), cause.next.clone()))].into_iter().flatten()
    });
    let ruled_out = explanation.ruled_out.chunk_by(|a, b| a.evidence == b.evidence).map(|alike| {
        let kinds: Vec<String> = alike.iter().map(|it| it.kind.to_string()).collect();
        (Label::Plain("ruled out"), format!("{}: {}", kinds.join(" and "), alike[0].evidence))
    });
    let shares = explanation.shares.map(|shares| {
        let ([weights, kernels], sample) =
            ([shares.weights, shares.kernels].map(scientific), count(shares.questions, unit));
        (
            Label::Plain("breakdown"),
            format!("on {sample}, the weights alone drift by {weights}, and the kernels alone by {kernels}"),
        )
    });
    let fix = explanation.fix.as_ref().map_or("none: no setting that was tried passes every case".to_owned(), |fix| {
        format!("{} passes every case, with max {drift} {}", fix.args.join(" "), scientific(fix.max_abs_dp))
    });
    // A server's settings cannot be tried from here.
    let is_server = comparison.hosts.iter().any(|host| host.run().runtime.api.is_some());
    let keys = explanation.fix.iter().filter(|_| comparison.gate_arguments.is_some()).map(|fix| as_keys(&fix.args));
    let keys = keys.map(|keys| (Label::Plain("to keep it"), format!("add to driftgate.toml: {keys}")));
    causes
        .chain(traced)
        .chain(ruled_out)
        .chain(shares)
        .chain(Some((Label::Fix, fix)).filter(|_| !is_server))
        .chain(keys)
        .collect()
}

/// Formats flags and their values as driftgate.toml keys.
fn as_keys(arguments: &[String]) -> String {
    let (sets, others): (Vec<_>, Vec<_>) = arguments.chunks_exact(2).partition(|pair| pair[0] == "--set");
    let key = |pair: &[String]| format!("{} = {:?}", pair[0].trim_start_matches('-'), pair[1]);
    let set = format!("set = {:?}", sets.iter().map(|pair| &pair[1]).collect::<Vec<_>>());
    others.into_iter().map(key).chain(Some(set).filter(|_| !sets.is_empty())).collect::<Vec<_>>().join(" and ")
}

/// The fix as a server would set it, one setting per line.
pub fn serve_with(comparison: &Comparison) -> Facts {
    let fix = comparison.explanation.iter().flat_map(|explanation| &explanation.fix);
    fix.map(|fix| (Label::ServeWith, fix.server_settings.join("\n"))).collect()
}
