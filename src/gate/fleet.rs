//! Compares saved runs side by side. An unreadable, stale or missing run gets a failing row, and is never dropped.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use rayon::prelude::*;

use super::baseline::with_baseline;
use super::subject::read_reference;
use super::{Comparison, RunFiles};
use crate::model::OpenOptions;
use crate::run::{Run, RunContext, TargetKind};
use crate::util::{Failure, ProblemKind, Result, files, limits};
use crate::verdict::{JudgedRun, Policy, Reference};
use crate::{model, run};

/// No real host has more GPUs. The cap keeps a corrupt count from filling memory with rows.
const MAX_GPUS: usize = 1024;

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// A run's label, and its host's. They differ for `cuda:all`, whose runs are labelled `HOST/cuda:N`.
pub(super) fn names(label: &str) -> [String; 2] {
    [label, label.split("/cuda:").next().unwrap_or(label)].map(str::to_owned)
}

/// An expected host that ran `cuda:all` must have a run for each of its GPUs.
fn expected_gpus(run: &Run, expected: &IndexSet<String>) -> Vec<String> {
    let [_, host] = names(&run.label);
    let gpus = run.runtime.cards.filter(|_| expected.contains(&host)).unwrap_or(0);
    (0..gpus.min(MAX_GPUS)).map(|gpu| format!("{host}/cuda:{gpu}")).collect()
}

/// A run, and the file that it came from.
pub(super) struct Row {
    pub run: Run,
    pub path: PathBuf,
}

/// Judges every run by one policy. `hosts` is the file of `--expect-hosts`.
pub fn compare_fleet(path: &Path, runs: &RunFiles, hosts: Option<&Path>, policy: &Policy) -> Result<Comparison> {
    let expected = hosts.map(read_hosts).transpose()?.unwrap_or_default();
    let reference = open_reference(path)?;
    // Reports from `noulxp check` need no reference, so the first file is then just another run.
    let first = reference.is_none().then(|| path.to_owned());
    let mut rows = read_rows(&[first.into_iter().collect(), runs.runs.clone()].concat());
    // With expected hosts, their own rows already show what is missing from an empty folder.
    let empty = runs.empty.iter().filter(|_| expected.is_empty()).map(|folder| empty_row(folder));
    let missing = missing_hosts(&rows.iter().map(|row| &row.run).collect::<Vec<_>>(), expected.clone());
    rows.extend(empty.chain(missing).map(|run| Row { run, path: PathBuf::new() }));
    if reference.is_none() && rows.iter().any(|row| !row.run.results.is_empty()) {
        let message = format!("{} contains no answers to compare with", path.display());
        return Err(Failure::invalid(message, "give the decision package or its conformance file first"));
    }
    let comparison = judge_rows(reference, rows.into_iter().map(|row| (row, policy)).collect())?;
    let title = if comparison.title.is_empty() { stem(path) } else { comparison.title };
    Ok(Comparison { title, ..comparison })
}

pub(super) fn judge_rows(mut reference: Option<Reference>, rows: Vec<(Row, &Policy)>) -> Result<Comparison> {
    let (mut runs, (paths, policies)): (Vec<Run>, (Vec<PathBuf>, Vec<&Policy>)) =
        rows.into_iter().map(|(row, policy)| (row.run, (row.path, policy))).unzip();
    if runs.is_empty() {
        let message = "there is no run to compare, besides the reference itself";
        return Err(Failure::invalid(message, "give the run files, or a folder that contains them"));
    }
    // Many runs share a policy, and its baseline is loaded once.
    let mut loaded: HashMap<*const Policy, Policy> = HashMap::new();
    if let Some(reference) = &mut reference {
        for &policy in &policies {
            if let Entry::Vacant(entry) = loaded.entry(policy) {
                entry.insert(with_baseline(policy, reference, None)?);
            }
        }
        run::align(&mut reference.run, &mut runs);
        runs.iter_mut().filter(|run| is_copy(run, &reference.run)).for_each(reject_copy);
        policies.iter().try_for_each(|policy| policy.check_names(&reference.run))?;
    }
    disambiguate_labels(&mut runs, &paths);
    let names = reference.iter().map(|reference| &reference.run).chain(&runs).map(|run| &run.package.name);
    let title = names.into_iter().find(|name| !name.is_empty()).cloned().unwrap_or_default();
    let policies =
        Vec::from_iter(policies.into_iter().map(|policy| loaded.get(&std::ptr::from_ref(policy)).unwrap_or(policy)));
    let judge = |(run, policy)| JudgedRun::new(run, reference.as_ref(), policy);
    let hosts = runs.into_par_iter().zip(policies).map(judge).collect();
    Ok(Comparison { title, reference, hosts, ..Comparison::default() })
}

/// Returns `None` if the file is a report with only a summary.
pub(super) fn open_reference(path: &Path) -> Result<Option<Reference>> {
    let is_summary =
        || !model::holds_own_reference(path) && run::read_saved(path).is_ok_and(|run| run.summary.is_some());
    match read_reference(path, &OpenOptions::default()) {
        Err(_) if is_summary() => Ok(None),
        reference => reference.map(Some),
    }
}

/// A file that cannot be read becomes a failed run.
pub(super) fn read_rows(paths: &[PathBuf]) -> Vec<Row> {
    let read = |path: &PathBuf| {
        let run = run::read_saved(path).unwrap_or_else(|failure| RunContext::named("").failed(failure));
        Row { run: if run.label.is_empty() { Run { label: stem(path), ..run } } else { run }, path: path.clone() }
    };
    paths.par_iter().map(read).collect()
}

/// Equal answers alone do not make a copy: two hosts may well agree to the last bit.
fn is_copy(run: &Run, reference: &Run) -> bool {
    if run.results.is_empty() || run.runtime.target != reference.runtime.target {
        return false;
    }
    if run.runtime.target == TargetKind::Imported {
        let file = &run.package.conformance_sha256;
        return file.is_some() && *file == reference.package.conformance_sha256;
    }
    let made =
        |run: &Run| (run.checked_at.clone(), run.machine.host.clone(), run.latency_ms.replay, run.latency_ms.compute);
    run.label == reference.label && made(run) == made(reference)
}

fn reject_copy(run: &mut Run) {
    let next = "remove it, and run `driftgate check --report` on that host";
    let failure = Failure::invalid("this is a copy of the reference, not a host's own run", next);
    *run = RunContext::named(&run.label).failed(failure);
}

pub(super) fn empty_row(folder: &Path) -> Run {
    let next = "copy the runs into it, or leave it out";
    let failure = Failure::invalid(format!("{} contains no runs", folder.display()), next);
    RunContext::named(&stem(folder)).failed(failure)
}

/// A failed run for each expected host or GPU that has no run.
pub(super) fn missing_hosts(runs: &[&Run], mut expected: IndexSet<String>) -> Vec<Run> {
    let present: HashSet<String> = runs.iter().flat_map(|run| names(&run.label)).collect();
    let gpus: Vec<String> = runs.iter().flat_map(|run| expected_gpus(run, &expected)).collect();
    expected.extend(gpus);
    let next = "check that the host is reachable, and that its run uses this --label";
    let failure = Failure::could_not_run("no run was found for this host", next).of_kind(ProblemKind::MissingRun);
    expected.retain(|label| !present.contains(label));
    expected.iter().map(|label| RunContext::named(label).failed(failure.clone())).collect()
}

/// Adds the file name to any label that several runs share.
fn disambiguate_labels(runs: &mut [Run], paths: &[PathBuf]) {
    let labels: Vec<String> = runs.iter().map(|run| run.label.clone()).collect();
    for (run, path) in runs.iter_mut().zip(paths) {
        let same_label: Vec<&PathBuf> =
            labels.iter().zip(paths).filter(|(label, _)| **label == run.label).map(|(_, path)| path).collect();
        if same_label.len() > 1 {
            let unique = same_label.iter().filter(|other| stem(other) == stem(path)).count() == 1;
            run.label = format!("{} ({})", run.label, if unique { stem(path) } else { path.display().to_string() });
        }
    }
}

/// Reads one label per line; `#` starts a comment.
pub(super) fn read_hosts(path: &Path) -> Result<IndexSet<String>> {
    let text = files::read_text(path, &limits::SETTINGS_FILE)?;
    let lines = text.split(['\n', '\r']).filter_map(|line| line.split('#').next());
    let labels: IndexSet<String> = lines.map(str::trim).filter(|label| !label.is_empty()).map(str::to_owned).collect();
    if labels.is_empty() {
        return Err(Failure::invalid(format!("{} lists no hosts", path.display()), "write one label per line"));
    }
    Ok(labels)
}
