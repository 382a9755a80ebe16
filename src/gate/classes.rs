//! `diff --config`: judges each run by its own gate and host class, and puts them all in one report.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::fleet::Row;
use super::gate_keys::GateKeys;
use super::{Comparison, RunFiles, fleet};
use crate::run::{Run, RunContext};
use crate::util::{Failure, ProblemKind, Result};
use crate::verdict::Policy;

/// What `driftgate.toml` requires of one gate on one host class, or on hosts without a class.
pub struct GateSpec {
    pub gate: String,
    pub class: Option<String>,
    pub reference: PathBuf,
    pub policy: Policy,
    pub invariance: bool,
    pub keys: GateKeys,
}

/// Returns one comparison for each gate and reference. Runs of `other_gates` are ignored.
pub fn compare_classes(
    specs: &[GateSpec],
    other_gates: &[&String],
    runs: &RunFiles,
    hosts: Option<&Path>,
) -> Result<Vec<Comparison>> {
    let expected = hosts.map(read_classes).transpose()?.unwrap_or_default();
    let spec =
        |gate: &str, class: Option<&String>| specs.iter().find(|it| it.gate == gate && it.class.as_ref() == class);
    let mut groups: IndexMap<(&String, &PathBuf), Vec<(Row, &GateSpec)>> = IndexMap::new();

    for mut row in fleet::read_rows(&runs.runs) {
        let (gate, class) = (row.run.gate.clone().unwrap_or_default(), row.run.host_class.clone());
        if other_gates.contains(&&gate) {
            continue;
        }
        let [_, host] = fleet::names(&row.run.label);
        // The class selects the policy, so the class that a run claims must match the one in `--expect-hosts`.
        let listed = [expected.get(&row.run.label), expected.get(&host)];
        let wanted = listed.into_iter().flatten().flatten().find(|&wanted| Some(wanted) != class.as_ref());
        let problem = match (spec(&gate, class.as_ref()), &wanted) {
            (Some(spec), None) if spec.invariance && row.run.invariance.is_empty() && !row.run.stopped_early => {
                let message = "the gate requires invariance, but this run did not measure it";
                Some(Failure::not_as_asked(message, "run the check again with this config file"))
            }
            (Some(spec), None) => spec.keys.unmet_by(&row.run),
            (Some(_), Some(wanted)) => Some(Failure::not_as_asked(
                format!("this host is listed in class {wanted}, but its run did not use that class"),
                format!("run the check there with --host {wanted}"),
            )),
            (None, _) => Some(Failure::invalid(
                "this run's gate or host class is not in the config file",
                "run `driftgate check --config` on that host with the same file",
            )),
        };
        if let Some(failure) = problem {
            row.run = RunContext::named(&row.run.label).failed(row.run.error.take().unwrap_or(failure));
        }
        let spec = spec(&gate, class.as_ref()).unwrap_or(&specs[0]);
        groups.entry((&spec.gate, &spec.reference)).or_default().push((row, spec));
    }

    for classless in specs.iter().filter(|spec| spec.class.is_none()) {
        let rows = groups.iter().filter(|((gate, _), _)| **gate == classless.gate).flat_map(|(_, rows)| rows);
        let present: Vec<&Run> = rows.map(|(row, _)| &row.run).collect();
        let mut missing = fleet::missing_hosts(&present, expected.keys().cloned().collect());
        if present.is_empty() && missing.is_empty() {
            let next = "collect its runs, or choose other gates with --gate";
            let failure = Failure::could_not_run("no run of this gate was found", next);
            missing.push(RunContext::named("(no host)").failed(failure.of_kind(ProblemKind::MissingRun)));
        }
        missing.extend(runs.empty.iter().filter(|_| expected.is_empty()).map(|folder| fleet::empty_row(folder)));
        for run in missing {
            let spec = spec(&classless.gate, expected.get(&run.label).and_then(Option::as_ref)).unwrap_or(classless);
            let row = Row { run, path: PathBuf::new() };
            groups.entry((&spec.gate, &spec.reference)).or_default().push((row, spec));
        }
    }

    groups.sort_by_key(|(gate, path), _| specs.iter().position(|it| it.gate == **gate && it.reference == **path));
    let gates: Vec<&String> = groups.keys().map(|(gate, _)| *gate).collect();
    let compare = |((gate, reference), rows): ((&String, &PathBuf), Vec<(Row, &GateSpec)>)| {
        let is_alone = gates.iter().filter(|other| **other == gate).count() == 1;
        let title = if is_alone { gate.clone() } else { format!("{gate}, against {}", reference.display()) };
        let rows = rows.into_iter().map(|(row, spec)| (row, &spec.policy)).collect();
        let failed =
            |failure| Comparison::failed(String::new(), RunContext::named("diff"), failure, &Policy::default());
        let judged = fleet::open_reference(reference).and_then(|opened| fleet::judge_rows(opened, rows));
        Comparison { title, gate: Some(gate.clone()), ..judged.unwrap_or_else(failed) }
    };
    Ok(groups.into_iter().map(compare).collect())
}

/// Each line is `LABEL` or `LABEL = CLASS`.
fn read_classes(path: &Path) -> Result<IndexMap<String, Option<String>>> {
    let mut classes = IndexMap::new();
    for line in fleet::read_hosts(path)? {
        let (label, class) = line.rsplit_once('=').unwrap_or((&line, ""));
        let (label, class) = (label.trim(), Some(class.trim().to_owned()).filter(|class| !class.is_empty()));
        if classes.insert(label.to_owned(), class.clone()).is_some_and(|earlier| earlier != class) {
            let message = format!("{} lists {label} twice, with different classes", path.display());
            return Err(Failure::invalid(message, "keep one of the lines"));
        }
    }
    Ok(classes)
}
