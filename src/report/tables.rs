//! The tables that every format shows, as unescaped text.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::facts::ran_on;
use super::metrics;
use super::naming::Names;
use super::ranking::{FailedAnswer, failures, worst_first};
use crate::gate::Comparison;
use crate::run::{Agreement, Run};
use crate::settings::Key;
use crate::task::{Task, Unit, Words};
use crate::util::{Table, count, plain, scientific, shorten, some_of};
use crate::verdict;
use crate::verdict::{Drift, Group, JudgedRun, NearFlip, Verdict};

const MOST_PAIRED: usize = 8;
const MOST_TAGS: usize = 12;

/// The distribution of drift, the flip rate and the task's own metrics, one line each.
pub fn drift_line(host: &JudgedRun, names: &Names) -> Option<String> {
    let (verdict, drift) = (host.verdict(), host.verdict().scores.drift.as_ref()?);
    let [mean, p50, p90, p99] = [verdict.scores.mean_abs_dp, drift.p50, drift.p90, drift.p99].map(scientific);
    let ties = if verdict.scores.ties_forgiven > 0 {
        format!("; {} forgiven", count(verdict.scores.ties_forgiven, "tie"))
    } else {
        String::new()
    };
    let copies =
        if drift.questions < verdict.scores.argmax_agreement.total { "; duplicate requests count once" } else { "" };
    let spread = format!("{} mean {mean}, median {p50}, p90 {p90}, p99 {p99}", names.words.drift);
    let flips = flip_sentence(drift, names.task).map(|sentence| sentence + &ties + copies);
    let lines = [spread].into_iter().chain(flips).chain(metrics::lines(host, names));
    // A token's text may hold a line break.
    Some(lines.map(|line| plain(&line)).collect::<Vec<_>>().join("\n"))
}

pub fn flip_sentence(drift: &Drift, task: Task) -> Option<String> {
    let chosen =
        "the reference keeps only close calls (record --keep), so this is not the flip rate of your traffic".to_owned();
    let rate = drift
        .flip_bound()
        .map_or(chosen, |bound| format!("with this many, the true flip rate may be {bound} (95% confidence)"));
    (drift.questions > 0)
        .then(|| format!("{} of {} changed: {rate}", drift.flips, count(drift.questions, task.words().prediction)))
}

/// Only for a single run. With several, `differences` shows where they disagree.
pub fn inferred(comparison: &Comparison) -> Option<Table> {
    comparison.hosts.first().filter(|_| comparison.hosts.len() == 1).map(|host| host.run().package.table_of_inferred())
}

pub fn hosts(comparison: &Comparison) -> Table {
    let metric = |host: &JudgedRun| host.verdict().scores.drift.as_ref()?.metrics.headline();
    let heading = comparison.hosts.iter().find_map(metric).map(|(heading, _)| heading);
    let row = |host: &JudgedRun| {
        let Verdict { scores, passed, exit_code, .. } = host.verdict();
        let (Agreement { agree, total }, drift) = (scores.argmax_agreement, scores.drift.as_ref());
        let (flips, answers) = drift.map_or((total.saturating_sub(agree), total), |it| (it.flips, it.questions));
        let [max, mean] = [scores.max_abs_dp, scores.mean_abs_dp].map(scientific);
        let numbers = [format!("{}/{}", scores.cases_passed, scores.cases), max, mean, format!("{flips}/{answers}")];
        let result = if *passed { "PASS".to_owned() } else { format!("FAIL (exit {exit_code})") };
        let mut cells = vec![host.run().label.clone(), result];
        cells.extend(numbers.map(|value| if scores.questions > 0 { value } else { "-".into() }));
        cells.push(drift.and_then(Drift::flip_bound).unwrap_or("-".into()));
        cells.extend(heading.map(|_| metric(host).map_or("-".into(), |(_, value)| value)));
        [cells, vec![ran_on(host.run())]].concat()
    };
    let [max, mean] = drift_columns(comparison.task());
    let header = [&["host", "result", "cases", &max, &mean, "flips", "flip rate"], heading.as_slice(), &["ran on"]];
    let results = comparison.hosts.iter().map(|host| Some(host.verdict().passed));
    Table::new("Against the reference", &header.concat(), comparison.hosts.iter().map(row)).with_results(1, results)
}

/// Each fact that differs, with its values and the runs that have each. Its width does not grow with the hosts.
pub fn differences(comparison: &Comparison) -> Table {
    let hosts = comparison.hosts.iter().map(|host| (host.run().label.as_str(), host.run()));
    let all = comparison.reference.iter().map(|reference| ("the reference", &reference.run)).chain(hosts);
    let started = all.filter(|(_, run)| !run.runtime.backend.is_empty() || !run.runtime.libraries.is_empty());
    let (labels, runs): (Vec<&str>, Vec<&Run>) = started.unzip();
    let types = Vec::from_iter(runs.iter().flat_map(|run| &run.package.weight_types));
    let applies = |name: &str| match Key::named(name) {
        Some(Key::Int8Activations | Key::Int8Saturation | Key::Activations) => {
            types.iter().any(|it| !["F32", "F16", "BF16"].contains(&it.as_str()))
        }
        Some(Key::Weights) => types.iter().any(|it| *it != "F32"),
        _ => true,
    };
    let mut rows = Vec::new();
    for (mut name, values) in verdict::differences(&runs).into_iter().filter(|(name, _)| applies(name)) {
        let mut holders: IndexMap<String, Vec<&str>> = IndexMap::new();
        for (value, label) in values.into_iter().zip(&labels).filter(|(value, _)| !value.is_empty()) {
            holders.entry(value).or_default().push(label);
        }
        for (value, labels) in holders.into_iter().take(MOST_PAIRED) {
            rows.push(vec![std::mem::take(&mut name), value, some_of(labels, 4)]);
        }
    }
    Table::new("What differs between the runs", &["setting", "value", "runs"], rows)
}

/// The hosts that are compared with each other: the first few that have answers.
pub fn paired(comparison: &Comparison) -> Vec<&Run> {
    let answered = comparison.hosts.iter().filter(|host| !host.verdict().scores.judged.is_empty());
    answered.map(JudgedRun::run).take(MOST_PAIRED).collect()
}

pub fn pairs(comparison: &Comparison) -> Table {
    let (runs, Words { drift, prediction, .. }) = (paired(comparison), comparison.task().words());
    let cell = |a: &Run, b: &Run| match verdict::distance(a, b, comparison.neighbours()) {
        Some((dp, 0)) => scientific(dp),
        Some((dp, changed)) => format!("{} ({changed})", scientific(dp)),
        None => "-".into(),
    };
    let header: Vec<&str> =
        [""].into_iter().chain(runs.iter().rev().skip(1).rev().map(|run| run.label.as_str())).collect();
    let row = |(index, run): (usize, &&Run)| {
        let cells = (0..runs.len() - 1).map(|other| if other < index { cell(run, runs[other]) } else { String::new() });
        [run.label.clone()].into_iter().chain(cells).collect()
    };
    let which = if comparison.hosts.len() > MOST_PAIRED { format!(", the first {MOST_PAIRED}") } else { String::new() };
    Table::new(
        format!("Against each other{which}: max {drift} ({prediction}s that differ)"),
        &header,
        runs.iter().enumerate().skip(1).map(row),
    )
}

pub fn worst(comparison: &Comparison, most: usize) -> Table {
    // Chats that share a system prompt have the same answers throughout it.
    let expected = comparison.reference.as_ref().map(|it| it.run.by_id()).filter(|_| comparison.task().is_causal());
    let (mut found, mut total, mut prefixes) = (Vec::new(), 0, HashMap::new());
    for host in &comparison.hosts {
        let (mut own, mut seen) = (failures(host, |_| true), HashSet::new());
        own.retain(|FailedAnswer { case, id, .. }| {
            let mut prefix = || {
                let expected = expected.as_ref()?.get(case.id.as_str())?;
                let hashes = prefixes.entry(&expected.id).or_insert_with(|| expected.prefix_hashes());
                hashes.get(id.as_ref()?.parse::<usize>().ok()?).copied()
            };
            prefix().is_none_or(|prefix| seen.insert(prefix))
        });
        total += own.len();
        found.extend(own.into_iter().take(most));
    }
    worst_first(&mut found);
    let (skip, names) = (usize::from(comparison.hosts.len() == 1), Names::of(comparison));
    let Words { unit, option, drift, .. } = *names.words;
    let one_answer = usize::from(names.task.definition().unit == Unit::Request);
    let columns = if names.task.gives_vectors() {
        &["cosine", drift]
    } else {
        &[unit, option, "reference", "observed", drift][one_answer..]
    };
    let rows = found.iter().take(most).map(|FailedAnswer { host, case, id, .. }| {
        let (cells, why) = match id {
            Some(id) => {
                let q = &case.questions[id.as_str()];
                let of_option = || {
                    let [was, now] = names.values(q);
                    vec![names.question(&case.id, id), shorten(&names.moved(q), 28), was, now].split_off(one_answer)
                };
                let cells = q.figures.cosine.map_or_else(of_option, |cosine| vec![metrics::cosine(cosine)]);
                (
                    [cells, vec![if q.has_an_error() { scientific(q.dp) } else { "-".into() }]].concat(),
                    shorten(&names.why(q), 120),
                )
            }
            None => (vec!["-".to_owned(); columns.len()], shorten(case.reason.as_deref().unwrap_or_default(), 200)),
        };
        [host.run().label.clone(), names.case(&case.id)].into_iter().chain(cells).chain([why]).skip(skip).collect()
    });
    let title = if total > most { format!("The worst {most} of {total} failures") } else { count(total, "failure") };
    Table::new(title, &[&["host", "case"], columns, &["why"]].concat()[skip..], rows)
}

pub fn breakdown(host: &JudgedRun) -> Table {
    let [max, mean] = drift_columns(host.run().task);
    let rows = host.verdict().scores.drift.iter().flat_map(|drift| {
        let mut tags: Vec<&Group> = drift.by_tag.iter().collect();
        tags.sort_by(|a, b| b.max_abs_dp.total_cmp(&a.max_abs_dp));
        let kinds = [("type", &drift.by_type), ("options", &drift.by_option_count), ("characters", &drift.by_length)];
        let groups = kinds.into_iter().flat_map(|(by, groups)| groups.iter().map(move |group| (by, group)));
        groups.chain(tags.into_iter().take(MOST_TAGS).map(|group| ("tag", group)))
    });
    let row = |(by, group): (&str, &Group)| {
        let [max, mean] = [group.max_abs_dp, group.mean_abs_dp].map(scientific);
        vec![by.into(), group.name.clone(), group.questions.to_string(), max, mean, group.flips.to_string()]
    };
    Table::new("Drift by group", &["by", "group", "count", &max, &mean, "flips"], rows.map(row))
}

pub fn nearest(host: &JudgedRun, names: &Names) -> Table {
    let Words { unit, prediction, drift, .. } = *names.words;
    let has_several = names.task.definition().unit != Unit::Request;
    let row = |near: &NearFlip| {
        let place = has_several.then(|| names.question(&near.case, &near.question));
        let rest = [names.option(&near.decision), scientific(near.margin), scientific(near.dp)];
        [near.case.clone()].into_iter().chain(place).chain(rest).collect()
    };
    let header =
        Vec::from_iter(["case"].into_iter().chain(has_several.then_some(unit)).chain([prediction, "margin", drift]));
    Table::new(
        "Closest to flipping",
        &header,
        host.verdict().scores.drift.iter().flat_map(|it| &it.nearest_to_flipping).map(row),
    )
}

pub fn drift_columns(task: Task) -> [String; 2] {
    ["max", "mean"].map(|statistic| format!("{statistic} {}", task.words().drift))
}
