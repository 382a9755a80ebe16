//! What every format says, as raw text.

use indexmap::IndexMap;

use super::naming::Names;
use super::readings;
use super::wording::badge;
use crate::gate::Comparison;
use crate::run::{Agreement, Hardware, Run, TargetKind};
use crate::settings::{Assignments, Device};
use crate::task::Task;
use crate::util::{Table, count, plain, scientific, shorten, some_of};
use crate::verdict;
use crate::verdict::{Budget, Drift, Group, JudgedRun, Policy, Threshold, describe_placement};

const MOST_PAIRED: usize = 8;
const MOST_TAGS: usize = 12;

fn hardware(run: &Run) -> Option<String> {
    let (runtime, processor) = (&run.runtime, &run.machine.processor);
    match (runtime.hardware, &runtime.device_name) {
        _ if runtime.device() == Some(Device::Cpu) => Some(processor.clone()).filter(|processor| !processor.is_empty()),
        (Some(Hardware::Cpu), _) => Some(format!("the CPU: {processor}")),
        (Some(Hardware::Software), Some(name)) => Some(format!("software: {name}")),
        (Some(Hardware::Unobserved), None) => Some("hardware not observed".into()),
        (_, name) => name.clone(),
    }
}

pub fn ran_on(run: &Run) -> String {
    let runtime = &run.runtime;
    let device = match (runtime.target, runtime.device.as_str()) {
        (TargetKind::Command | TargetKind::Url, "") => return format!("a {} that names no device", runtime.backend),
        (TargetKind::Command | TargetKind::Url, claim) => {
            return format!("a {}, on {claim} by its own claim", runtime.backend);
        }
        (_, "") => String::new(),
        (_, device) => hardware(run).map_or(device.to_owned(), |hardware| format!("{device} ({hardware})")),
    };
    let precision = runtime
        .precision
        .map(|precision| if runtime.partly_exact.is_some() { "partly exact".into() } else { precision.to_string() });
    let parts = [device, precision.unwrap_or_default(), runtime.backend.clone()];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

/// Where and how one run ran.
pub fn run_facts(run: &Run) -> Vec<(&'static str, String)> {
    let (runtime, latency) = (&run.runtime, &run.latency_ms);
    let pairs = |map: &Assignments, glue: &str| {
        map.iter().map(|(name, value)| format!("{name}{glue}{value}")).collect::<Vec<_>>().join("; ")
    };
    let how = [runtime.threads.map(|threads| count(threads, "thread")), runtime.reading.clone()].into_iter().flatten();
    let loading = if runtime.target == TargetKind::Local {
        format!(", after {:.2} s to load", latency.load / 1e3)
    } else {
        String::new()
    };
    let time = format!("{:.2} s{loading}", latency.replay / 1e3);
    let took = (latency.replay > 0.0).then(|| [time].into_iter().chain(how).collect::<Vec<_>>().join("; "));
    let probe =
        runtime.probe_error.map(|error| format!("a float32 product on the device was off by {}", scientific(error)));
    let digest = |digest| format!("sha256 {digest}, of {}", count(run.package.files.len(), "file"));
    let facts = [
        (if runtime.backend.is_empty() { "asked for" } else { "ran on" }, Some(ran_on(run))),
        (if runtime.target == TargetKind::Local { "library" } else { "asked" }, runtime.address.clone()),
        ("model", run.package.manifest_sha256.as_ref().filter(|_| !run.task.has_questions()).map(digest)),
        (if runtime.target == TargetKind::Url { "it claims" } else { "with" }, Some(pairs(&runtime.libraries, " "))),
        ("placement", run.placement.as_ref().map(describe_placement)),
        ("probe", probe),
        ("not exact", runtime.partly_exact.clone()),
        ("serve with", Some(runtime.server_settings.join("; "))),
        ("inherited", Some(pairs(&runtime.inherited, "="))),
        ("took", took),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?))).collect()
}

pub fn facts(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let mut facts = if let [host] = &comparison.hosts[..] { run_facts(host.run()) } else { Vec::new() };
    // These settings failed. The cure has its own.
    let has_fix = comparison.explanation.as_ref().is_some_and(|explanation| explanation.fix.is_some());
    facts.retain(|(name, _)| !has_fix || *name != "serve with");
    facts.extend(
        comparison
            .reference
            .as_ref()
            .map(|reference| ("reference", format!("{}: {}", reference.origin.name, reference.origin.trust))),
    );
    let mut policies: IndexMap<String, Vec<&str>> = IndexMap::new();
    for host in comparison.hosts.iter().filter(|host| host.verdict().scores.questions > 0) {
        policies.entry(describe_policy(&host.verdict().policy)).or_default().push(&host.run().label);
    }
    let whose = |labels| if policies.len() > 1 { format!("{}: ", some_of(labels, 4)) } else { String::new() };
    facts.extend(policies.iter().map(|(policy, labels)| ("policy", whose(labels) + policy)));
    facts.extend(once_for_all_hosts(comparison, |host| {
        let spent = |Budget { over_tolerance: moved, flips, .. }: &Budget| {
            let moved = format!("{} past the tolerance, of {} allowed", moved.spent, moved.allowed);
            ("budget", format!("{moved}; {} flipped or crossed, of {} allowed", flips.spent, flips.allowed))
        };
        let scores = &host.verdict().scores;
        scores.budget.iter().filter(|_| scores.questions > 0).map(spent).collect()
    }));
    facts
}

fn describe_policy(policy: &Policy) -> String {
    let thresholds =
        policy.thresholds.iter().map(f64::to_string).chain(policy.named_thresholds.iter().map(Threshold::to_string));
    let thresholds: String = thresholds.map(|threshold| format!(", threshold {threshold}")).collect();
    format!("tolerance {}, tie margin {}{thresholds}", policy.max_abs_dp, policy.tie_margin)
}

/// The spread, the flip rate and the task's own figures, a line each.
pub fn drift_line(host: &JudgedRun, names: &Names) -> Option<String> {
    let (verdict, drift) = (host.verdict(), host.verdict().scores.drift.as_ref()?);
    let [mean, p50, p90, p99] = [verdict.scores.mean_abs_dp, drift.p50, drift.p90, drift.p99].map(scientific);
    let ties = if verdict.scores.ties_forgiven > 0 {
        format!("; {} forgiven", count(verdict.scores.ties_forgiven, "tie"))
    } else {
        String::new()
    };
    let copies = if drift.questions < verdict.scores.questions { "; copies of a request count once" } else { "" };
    let spread = format!("|dp| mean {mean}, median {p50}, p90 {p90}, p99 {p99}");
    let lines =
        [spread, flip_sentence(drift, names.task) + &ties + copies].into_iter().chain(readings::lines(host, names));
    // A token's text may hold a line break.
    Some(lines.map(|line| plain(&line)).collect::<Vec<_>>().join("\n"))
}

pub fn flip_sentence(drift: &Drift, task: Task) -> String {
    let what = task.words().flips;
    let chosen = "the cases were chosen as close calls, so this is no rate for the traffic".to_owned();
    let rate = drift.flip_bound().map_or(chosen, |bound| format!("the true rate may be {bound}"));
    format!("{} of {} {what}: {rate}", drift.flips, drift.questions)
}

/// For one run of a model with no manifest. Among several, `differences` shows where they disagree.
pub fn inferred(comparison: &Comparison) -> Vec<Table> {
    let alone = comparison.hosts.iter().filter(|_| comparison.hosts.len() == 1);
    alone.map(|host| host.run().package.table_of_inferred()).collect()
}

/// Caveats, notes and warnings, each once, with the hosts that it is about.
pub fn notes(comparison: &Comparison) -> Vec<(&'static str, String)> {
    once_for_all_hosts(comparison, |host| {
        let (run, verdict) = (host.run(), host.verdict());
        let unasked = run
            .stopped_early
            .then(|| format!("--fail-fast left {} unasked", count(verdict.scores.cases_not_asked, "case")));
        let remarks = verdict.notes.iter().cloned().chain(unasked).map(|note| ("note", note));
        verdict.caveats.iter().map(|caveat| ("narrowed", caveat.to_string())).chain(remarks).collect()
    })
}

pub fn warnings(comparison: &Comparison) -> Vec<(&'static str, String)> {
    once_for_all_hosts(comparison, |host| {
        host.verdict().warnings.iter().map(|text| ("warning", text.clone())).collect()
    })
}

/// Each remark once, with its hosts unless it holds for all.
fn once_for_all_hosts(
    comparison: &Comparison,
    remarks: impl Fn(&JudgedRun) -> Vec<(&'static str, String)>,
) -> Vec<(&'static str, String)> {
    let mut notes: IndexMap<(&str, String), Vec<&str>> = IndexMap::new();
    for host in &comparison.hosts {
        for remark in remarks(host) {
            notes.entry(remark).or_default().push(&host.run().label);
        }
    }
    let named = |((kind, text), labels): ((&'static str, String), Vec<&str>)| {
        (kind, if labels.len() == comparison.hosts.len() { text } else { format!("{}: {text}", some_of(labels, 4)) })
    };
    notes.into_iter().map(named).collect()
}

pub fn hosts(comparison: &Comparison) -> Table {
    let figure = |host: &JudgedRun| host.verdict().scores.drift.as_ref()?.metrics.headline();
    let heading = comparison.hosts.iter().find_map(figure).map(|(heading, _)| heading);
    let row = |host: &JudgedRun| {
        let (run, verdict) = (host.run(), host.verdict());
        let result = if verdict.passed {
            badge(verdict.outcome).to_owned()
        } else {
            format!("FAIL (exit {})", verdict.exit_code)
        };
        let measured = |value: String| if verdict.scores.questions > 0 { value } else { "-".into() };
        let Agreement { agree, total } = verdict.scores.argmax_agreement;
        let counted = verdict.scores.drift.as_ref().map(|drift| (drift.flips, drift.questions));
        let (flips, questions) = counted.unwrap_or((total.saturating_sub(agree), total));
        let flips = format!("{flips}/{questions}");
        let numbers = [
            format!("{}/{}", verdict.scores.cases_passed, verdict.scores.cases),
            scientific(verdict.scores.max_abs_dp),
            scientific(verdict.scores.mean_abs_dp),
            flips,
        ];
        [run.label.clone(), result]
            .into_iter()
            .chain(numbers.map(measured))
            .chain([verdict.scores.drift.as_ref().and_then(Drift::flip_bound).unwrap_or("-".into())])
            .chain(heading.map(|_| figure(host).map_or("-".into(), |(_, value)| value)))
            .chain([ran_on(run)])
            .collect()
    };
    let header = ["host", "result", "cases", "max |dp|", "mean |dp|", "flips", "true rate"];
    Table::new(
        "Against the reference",
        &header.into_iter().chain(heading).chain(["ran on"]).collect::<Vec<_>>(),
        comparison.hosts.iter().map(row),
    )
    .with_results(1, comparison.hosts.iter().map(|host| Some(host.verdict().passed)))
}

/// For each fact that differs, its values and who has each. This stays narrow with any number of hosts.
pub fn differences(comparison: &Comparison) -> Table {
    let hosts = comparison.hosts.iter().map(|host| (host.run().label.as_str(), host.run()));
    let reference = comparison.reference.iter().map(|reference| ("the reference", &reference.run));
    let (labels, runs): (Vec<&str>, Vec<&Run>) = reference
        .chain(hosts)
        .filter(|(_, run)| !run.runtime.backend.is_empty() || !run.runtime.libraries.is_empty())
        .unzip();
    let rows = verdict::differences(&runs).into_iter().flat_map(|(fact, values)| {
        let mut holders: IndexMap<String, Vec<&str>> = IndexMap::new();
        values
            .into_iter()
            .zip(&labels)
            .filter(|(value, _)| !value.is_empty())
            .for_each(|(value, label)| holders.entry(value).or_default().push(label));
        let row = move |(index, (value, labels))| {
            vec![if index == 0 { fact.clone() } else { String::new() }, value, some_of(labels, 4)]
        };
        holders.into_iter().take(MOST_PAIRED).enumerate().map(row)
    });
    Table::new("What differs between them", &["what", "value", "on"], rows)
}

/// The hosts that are compared with each other: the first few that have answers.
pub fn paired(comparison: &Comparison) -> Vec<&Run> {
    comparison
        .hosts
        .iter()
        .filter(|host| !host.verdict().scores.judged.is_empty())
        .map(|host| host.run())
        .take(MOST_PAIRED)
        .collect()
}

pub fn pairs(comparison: &Comparison) -> Table {
    let runs = paired(comparison);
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
        format!("Against each other{which}: max |dp| (decisions that differ)"),
        &header,
        runs.iter().enumerate().skip(1).map(row),
    )
}

pub fn worst(comparison: &Comparison, most: usize) -> Table {
    let mut found = Vec::new();
    for host in &comparison.hosts {
        for case in &host.verdict().scores.failures {
            found.extend(case.reason.iter().map(|_| {
                (1.0 + case.max_dp + f64::from(u8::from(!host.verdict().scores.judged.is_empty())), host, case, None)
            }));
            found.extend(case.failing().map(|(id, question)| (question.gravity(), host, case, Some((id, question)))));
        }
    }
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (skip, names) = (usize::from(comparison.hosts.len() == 1), Names::of(comparison));
    let columns = names.task.words().columns;
    let rows = found.iter().take(most).map(|(_, host, case, question)| {
        let (cells, why) = match question {
            Some((id, q)) => {
                let of_option = || {
                    let [was, now] = [q.expected, q.observed].map(|p| format!("{p:.4}"));
                    vec![names.question(&case.id, id), shorten(&names.moved(q), 28), was, now]
                };
                let cells = q.figures.cosine.map_or_else(of_option, |cosine| vec![readings::cosine(cosine)]);
                ([cells, vec![scientific(q.dp)]].concat(), shorten(&names.why(q), 120))
            }
            None => (vec!["-".to_owned(); columns.len()], shorten(case.reason.as_deref().unwrap_or_default(), 200)),
        };
        [host.run().label.clone(), names.case(&case.id)].into_iter().chain(cells).chain([why]).skip(skip).collect()
    });
    let title = if found.len() > most {
        format!("The worst {most} of {} failures", found.len())
    } else {
        count(found.len(), "failure")
    };
    Table::new(title, &[&["host", "case"], columns, &["why"]].concat()[skip..], rows)
}

pub fn breakdown(host: &JudgedRun) -> Table {
    let rows = host.verdict().scores.drift.iter().flat_map(|drift| {
        let mut tags: Vec<&Group> = drift.by_tag.iter().collect();
        tags.sort_by(|a, b| b.max_abs_dp.total_cmp(&a.max_abs_dp));
        let kinds = [("type", &drift.by_type), ("options", &drift.by_option_count), ("characters", &drift.by_length)];
        let groups = kinds.into_iter().flat_map(|(by, groups)| groups.iter().map(move |group| (by, group)));
        groups.chain(tags.into_iter().take(MOST_TAGS).map(|group| ("tag", group)))
    });
    let row = |(by, group): (&str, &Group)| {
        vec![
            by.into(),
            group.name.clone(),
            group.questions.to_string(),
            scientific(group.max_abs_dp),
            scientific(group.mean_abs_dp),
            group.flips.to_string(),
        ]
    };
    Table::new(
        "Where the drift gathers",
        &["by", "group", "questions", "max |dp|", "mean |dp|", "flips"],
        rows.map(row),
    )
}

pub fn nearest(host: &JudgedRun, names: &Names) -> Table {
    let nearest = host.verdict().scores.drift.iter().flat_map(|drift| &drift.nearest_to_flipping);
    let rows = nearest.map(|near| {
        vec![
            near.case.clone(),
            names.question(&near.case, &near.question),
            names.option(&near.decision),
            scientific(near.margin),
            scientific(near.dp),
        ]
    });
    Table::new("Nearest to flipping", &["case", "question", "decision", "lead", "|dp|"], rows)
}
