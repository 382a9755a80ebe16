//! A fleet of several gates and classes of host: each run is judged as its own class is, in one report.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::fleet::Row;
use super::{Comparison, RunFiles, fleet};
use crate::run::{Run, RunContext};
use crate::util::{Failure, ProblemKind, Result};
use crate::verdict::Policy;

/// What the file of gates asks of one gate on one class of host, or on a host of no class.
pub struct Demand {
    pub gate: String,
    pub class: Option<String>,
    pub reference: PathBuf,
    pub policy: Policy,
    pub invariance: bool,
}

/// One comparison for each gate and reference. Runs of the `other_gates` are not asked about.
pub fn compare_classes(
    demands: &[Demand],
    other_gates: &[&String],
    runs: &RunFiles,
    hosts: Option<&Path>,
) -> Result<Vec<Comparison>> {
    let expected = hosts.map(read_classes).transpose()?.unwrap_or_default();
    let demand =
        |gate: &str, class: Option<&String>| demands.iter().find(|it| it.gate == gate && it.class.as_ref() == class);
    let mut groups: IndexMap<(&String, &PathBuf), Vec<(Row, &Demand)>> = IndexMap::new();

    for mut row in fleet::read_rows(&runs.runs) {
        let (gate, class) = (row.run.gate.clone().unwrap_or_default(), row.run.host_class.clone());
        if other_gates.contains(&&gate) {
            continue;
        }
        let [_, host] = fleet::names(&row.run.label);
        // The class chooses the policy, so a run's own word must not be enough where the caller has said otherwise.
        let listed = [expected.get(&row.run.label), expected.get(&host)];
        let wanted = listed.into_iter().flatten().flatten().find(|&wanted| Some(wanted) != class.as_ref());
        let problem = match (demand(&gate, class.as_ref()), &wanted) {
            (Some(demand), None) if demand.invariance && row.run.invariance.is_empty() && !row.run.stopped_early => {
                let message = "its gate asks for invariance, and this run did not measure it";
                Some(Failure::not_as_asked(message, "run the check again with this file of gates"))
            }
            (Some(_), None) => None,
            (Some(_), Some(wanted)) => Some(Failure::not_as_asked(
                format!("this host is of the class {wanted}, and its run was not made as one"),
                format!("run the check there with --host {wanted}"),
            )),
            (None, _) => Some(Failure::invalid(
                "this run is of no gate and class in the file of gates",
                "make it with `driftgate check --config` and the same file",
            )),
        };
        if let Some(failure) = problem {
            row.run = RunContext::named(&row.run.label).failed(row.run.error.take().unwrap_or(failure));
        }
        let demand = demand(&gate, class.as_ref()).unwrap_or(&demands[0]);
        groups.entry((&demand.gate, &demand.reference)).or_default().push((row, demand));
    }

    for plain in demands.iter().filter(|demand| demand.class.is_none()) {
        let rows = groups.iter().filter(|((gate, _), _)| **gate == plain.gate).flat_map(|(_, rows)| rows);
        let present: Vec<&Run> = rows.map(|(row, _)| &row.run).collect();
        let mut missing = fleet::missing_hosts(&present, expected.keys().cloned().collect());
        if present.is_empty() && missing.is_empty() {
            let next = "collect its runs, or choose other gates with --gate";
            let failure = Failure::could_not_run("no run of this gate was found", next);
            missing.push(RunContext::named("(no host)").failed(failure.of_kind(ProblemKind::MissingRun)));
        }
        missing.extend(runs.empty.iter().filter(|_| expected.is_empty()).map(|folder| fleet::empty_row(folder)));
        for run in missing {
            let demand = demand(&plain.gate, expected.get(&run.label).and_then(Option::as_ref)).unwrap_or(plain);
            let row = Row { run, path: PathBuf::new() };
            groups.entry((&demand.gate, &demand.reference)).or_default().push((row, demand));
        }
    }

    groups.sort_by_key(|(gate, path), _| demands.iter().position(|it| it.gate == **gate && it.reference == **path));
    let gates: Vec<&String> = groups.keys().map(|(gate, _)| *gate).collect();
    let compare = |((gate, reference), rows): ((&String, &PathBuf), Vec<(Row, &Demand)>)| {
        let is_alone = gates.iter().filter(|other| **other == gate).count() == 1;
        let title = if is_alone { gate.clone() } else { format!("{gate}, against {}", reference.display()) };
        let rows = rows.into_iter().map(|(row, demand)| (row, &demand.policy)).collect();
        let failed =
            |failure| Comparison::failed(String::new(), RunContext::named("diff"), failure, &Policy::default());
        let judged = fleet::open_reference(reference).and_then(|opened| fleet::judge_rows(opened, rows));
        Comparison { title, ..judged.unwrap_or_else(failed) }
    };
    Ok(groups.into_iter().map(compare).collect())
}

/// A line is `LABEL`, or `LABEL = CLASS`.
fn read_classes(path: &Path) -> Result<IndexMap<String, Option<String>>> {
    let mut classes = IndexMap::new();
    for line in fleet::read_hosts(path)? {
        let (label, class) = line.rsplit_once('=').unwrap_or((&line, ""));
        let (label, class) = (label.trim(), Some(class.trim().to_owned()).filter(|class| !class.is_empty()));
        if classes.insert(label.to_owned(), class.clone()).is_some_and(|earlier| earlier != class) {
            let message = format!("{} lists {label} twice, and not with the same class", path.display());
            return Err(Failure::invalid(message, "keep one of the lines"));
        }
    }
    Ok(classes)
}
