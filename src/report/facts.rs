//! The labelled lines of a result: where it ran, what it was checked against, and its caveats.

use indexmap::IndexMap;

use crate::gate::Comparison;
use crate::run::{Hardware, PathName, Run, TargetKind};
use crate::settings::{Api, Assignments, Device};
use crate::util::{count, scientific, some_of};
use crate::verdict::{Budget, JudgedRun, PathVerdict, Policy, Threshold, describe_placement};

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Label {
    Library,
    Model,
    Versions,
    #[strum(to_string = "it claims")]
    Claims,
    Placement,
    #[strum(to_string = "self-test")]
    SelfTest,
    #[strum(to_string = "serve with")]
    ServeWith,
    Took,
    Reference,
    Policy,
    Budget,
    Caveat,
    Note,
    Warning,
    Error,
    Failed,
    Next,
    Cause,
    Fix,
    /// Any line that is neither highlighted nor hidden.
    #[strum(to_string = "{0}")]
    Plain(&'static str),
}

impl Label {
    /// A pass shows these only with `--verbose`.
    pub fn is_detail(self) -> bool {
        use Label::*;
        matches!(self, Library | Model | Versions | Claims | Placement | SelfTest | Took | Reference | Policy | Budget)
    }
}

pub type Facts = Vec<(Label, String)>;

fn hardware(run: &Run) -> Option<String> {
    let (runtime, processor) = (&run.runtime, &run.machine.processor);
    match (runtime.hardware, &runtime.device_name) {
        _ if runtime.device() == Some(Device::Cpu) => Some(processor.clone()).filter(|processor| !processor.is_empty()),
        (Some(Hardware::Cpu), _) => Some(format!("the CPU: {processor}")),
        (Some(Hardware::Software), Some(name)) => Some(format!("software: {name}")),
        (Some(Hardware::Unobserved), None) => Some("hardware unknown".into()),
        (_, name) => name.clone(),
    }
}

pub fn ran_on(run: &Run) -> String {
    let runtime = &run.runtime;
    let device = match (runtime.target, runtime.device.as_str()) {
        (TargetKind::Command | TargetKind::Url, "") => {
            return format!("a {} that does not report its device", runtime.backend);
        }
        (TargetKind::Command | TargetKind::Url, claim) => {
            return format!("a {} that claims to run on {claim}", runtime.backend);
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
pub fn of_run(run: &Run) -> Facts {
    let (runtime, latency, is_local) = (&run.runtime, &run.latency_ms, run.runtime.target == TargetKind::Local);
    let pairs = |map: &Assignments, glue: &str| {
        Vec::from_iter(map.iter().map(|(name, it)| format!("{name}{glue}{it}"))).join("; ")
    };
    let padded = run.padded_sample().chunk_by(|a, b| a.case == b.case).count();
    let padded = (padded > 0).then(|| format!("{} also ran in a padded batch", count(padded, "case")));
    let loading = is_local.then(|| format!("after {:.2} s to load", latency.load / 1e3));
    let threads = runtime.threads.map(|threads| format!("on {}", count(threads, "thread")));
    let took = [Some(format!("{:.2} s", latency.replay / 1e3)), loading, threads].into_iter().flatten();
    let digest = |digest| format!("sha256 {digest}, over {}", count(run.package.files.len(), "file"));
    let facts = [
        (Label::Plain(if runtime.backend.is_empty() { "requested" } else { "ran on" }), Some(ran_on(run))),
        (Label::Plain("from"), run.package.hub.clone()),
        (Label::Plain("batching"), Some(Vec::from_iter(runtime.reading.clone().into_iter().chain(padded)).join("; "))),
        (if is_local { Label::Library } else { Label::Plain("address") }, runtime.address.clone()),
        (Label::Model, run.package.manifest_sha256.as_ref().filter(|_| run.standard.is_empty()).map(digest)),
        (if is_local { Label::Versions } else { Label::Claims }, Some(pairs(&runtime.libraries, " "))),
        (Label::Placement, run.placement.as_ref().map(describe_placement)),
        (Label::SelfTest, runtime.probe_error.map(|it| format!("a float32 matmul had an error of {}", scientific(it)))),
        (Label::Plain("not exact"), runtime.partly_exact.clone()),
        (Label::ServeWith, Some(runtime.server_settings.join("; ")).filter(|_| runtime.api.is_none())),
        (Label::Plain("inherited"), Some(pairs(&runtime.inherited, "="))),
        (Label::Took, (latency.replay > 0.0).then(|| Vec::from_iter(took).join(", "))),
    ];
    // A server's are lines of a command or of a file.
    let of_server = runtime.api.iter().flat_map(|_| &runtime.server_settings).map(|it| (Label::ServeWith, it.clone()));
    let facts = facts.into_iter().filter_map(|(label, value)| Some((label, value.filter(|value| !value.is_empty())?)));
    facts.chain(of_server).collect()
}

/// How to start each server that can run a reference's task.
pub fn of_servers(reference: &Run) -> Facts {
    let servers = [
        ("llama-server", Api::LlamaServer),
        ("Ollama's Modelfile", Api::Ollama),
        ("vLLM", Api::Vllm),
        ("TEI", Api::Tei),
    ];
    let lines =
        servers.into_iter().map(|(name, api)| (name, reference.serve_with(api))).filter(|(_, it)| !it.is_empty());
    let fact = |(name, lines): (&str, Vec<String>)| match &lines[..] {
        [command] => (Label::ServeWith, command.clone()),
        _ => (Label::ServeWith, format!("{name}:\n{}", lines.join("\n"))),
    };
    lines.map(fact).collect()
}

/// Each problem with its next step, for the formats that have no other place for them.
pub fn problems(comparison: &Comparison) -> Facts {
    let all = comparison.hosts.iter().flat_map(|host| host.verdict().problems.iter().map(|it| (&host.run().label, it)));
    all.map(|(host, it)| (Label::Error, format!("{host}: {}. Next: {}", it.message, it.next))).collect()
}

pub fn of_comparison(comparison: &Comparison) -> Facts {
    let mut facts = if let [host] = &comparison.hosts[..] { of_run(host.run()) } else { Vec::new() };
    facts.extend(once_for_all_hosts(comparison, |host| {
        let compared = host
            .verdict()
            .scores
            .outputs
            .iter()
            .filter(|it| it.totals.is_none())
            .filter_map(|it| Some((&it.name, it.max_drift.filter(|&it| it < f64::MAX)?)));
        compared
            .map(|(name, drift)| {
                (Label::Plain("output"), format!("{name} too, with a max drift of {}", scientific(drift)))
            })
            .collect()
    }));
    if let [host] = &comparison.hosts[..]
        && host.verdict().scores.paths.len() > 1
    {
        let lines = host.verdict().scores.paths.iter().filter_map(|path| describe_path(path, host));
        let place =
            facts.iter().position(|(label, _)| *label == Label::Plain("batching")).map_or(facts.len(), |it| it + 1);
        facts.splice(place..place, lines.map(|line| (Label::Plain("path"), line)));
    }
    facts.extend(once_for_all_hosts(comparison, |host| {
        let approved = host.verdict().scores.baseline.iter().flat_map(|baseline| &baseline.approved);
        approved
            .map(|it| {
                let (date, on) = (it.checked_at.get(..10).unwrap_or_default(), [&*it.label, &it.device, &it.backend]);
                (
                    Label::Plain("baseline"),
                    format!("from {date}, on {}", some_of(on.iter().filter(|it| !it.is_empty()), 3)),
                )
            })
            .collect()
    }));
    // Leave out the settings that failed, since the fix lists its own.
    let has_fix = comparison.explanation.as_ref().is_some_and(|explanation| explanation.fix.is_some());
    facts.retain(|(name, _)| !has_fix || *name != Label::ServeWith);
    facts.extend(
        comparison
            .reference
            .as_ref()
            .map(|reference| (Label::Reference, format!("{}: {}", reference.origin.name, reference.origin.trust))),
    );
    let mut policies: IndexMap<String, Vec<&str>> = IndexMap::new();
    for host in comparison.hosts.iter().filter(|host| host.verdict().scores.questions > 0) {
        policies.entry(describe_policy(&host.verdict().policy)).or_default().push(&host.run().label);
    }
    let whose = |labels| if policies.len() > 1 { format!("{}: ", some_of(labels, 4)) } else { String::new() };
    facts.extend(policies.iter().map(|(policy, labels)| (Label::Policy, whose(labels) + policy)));
    facts.extend(once_for_all_hosts(comparison, |host| {
        let spent = |Budget { over_tolerance: moved, flips, .. }: &Budget| {
            let moved = format!("{} past the tolerance ({} allowed)", moved.spent, moved.allowed);
            (
                Label::Budget,
                format!("{moved}; {} flipped or crossed a threshold ({} allowed)", flips.spent, flips.allowed),
            )
        };
        let scores = &host.verdict().scores;
        scores.budget.iter().filter(|_| scores.questions > 0).map(spent).collect()
    }));
    facts
}

fn describe_path(
    PathVerdict { path, passed, cases, questions, matched_tokens, max_abs_dp, .. }: &PathVerdict,
    host: &JudgedRun,
) -> Option<String> {
    let (task, result) = (host.run().task, if (*passed)? { "passed" } else { "FAILED" });
    if host.run().runtime.api.is_some() && *questions == 0 && path.name == PathName::Single && *passed == Some(true) {
        return None;
    }
    let is_generated = host.run().runtime.api.is_some() && task.is_causal();
    let positions = (is_generated && *questions > 0).then(|| count(*questions, "position"));
    let matched = (*matched_tokens > 0).then(|| format!("{} matched", count(*matched_tokens, "token")));
    let how = match path.execution {
        Some(execution) if !host.run().takes_text() => format!(" (batches of up to {})", execution.largest_batch),
        Some(execution) => format!(" ({execution})"),
        None => String::new(),
    };
    let drift = match host.verdict().scores.baseline.as_ref().and_then(|it| it.of_path(path.name)) {
        Some(ratio) => Some(ratio.to_string()),
        None => (*questions > 0).then(|| format!("max {} {}{how}", task.words().drift, scientific(*max_abs_dp))),
    };
    let parts = [Some(count(*cases, "case")), positions, matched, drift].into_iter().flatten();
    Some(format!("{}: {result}, {}", path.name, Vec::from_iter(parts).join(", ")))
}

fn describe_policy(policy: &Policy) -> String {
    let thresholds =
        policy.thresholds.iter().map(f64::to_string).chain(policy.named_thresholds.iter().map(Threshold::to_string));
    let thresholds: String = thresholds.map(|threshold| format!(", threshold {threshold}")).collect();
    let by_output = String::from_iter(policy.by_output.iter().map(|(name, drift)| format!(", {drift} for {name}")));
    format!("tolerance {}{by_output}, tie margin {}{thresholds}", policy.max_abs_dp, policy.tie_margin)
}

/// Caveats, notes and warnings, each listed once with the hosts that it applies to.
pub fn notes(comparison: &Comparison) -> Facts {
    once_for_all_hosts(comparison, |host| {
        let (run, verdict) = (host.run(), host.verdict());
        let unasked =
            run.stopped_early.then(|| format!("--fail-fast skipped {}", count(verdict.scores.cases_not_asked, "case")));
        let remarks = verdict.notes.iter().cloned().chain(unasked).map(|note| (Label::Note, note));
        verdict.caveats.iter().map(|caveat| (Label::Caveat, caveat.to_string())).chain(remarks).collect()
    })
}

pub fn warnings(comparison: &Comparison) -> Facts {
    once_for_all_hosts(comparison, |host| {
        host.verdict().warnings.iter().map(|text| (Label::Warning, text.clone())).collect()
    })
}

/// Lists each remark once, naming its hosts unless it applies to all of them.
fn once_for_all_hosts(comparison: &Comparison, remarks: impl Fn(&JudgedRun) -> Facts) -> Facts {
    let mut notes: IndexMap<(Label, String), Vec<&str>> = IndexMap::new();
    for host in &comparison.hosts {
        for remark in remarks(host) {
            notes.entry(remark).or_default().push(&host.run().label);
        }
    }
    let named = |((kind, text), labels): ((Label, String), Vec<&str>)| {
        (kind, if labels.len() == comparison.hosts.len() { text } else { format!("{}: {text}", some_of(labels, 4)) })
    };
    notes.into_iter().map(named).collect()
}
