//! Saved runs side by side. A host that is unreadable, stale or missing gets a failing row, never no row.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;

use super::subject::read_reference;
use crate::failure::{Failure, Result};
use crate::model::{self, OpenOptions};
use crate::report::Comparison;
use crate::run::{self, CaseResult, Run, Saved};
use crate::verdict::{Host, Policy, Reference, peer_host};
use crate::{files, limits};

/// Clocks differ a little; a run from further ahead would never grow stale.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
/// No host has more, so a damaged count cannot fill the memory with rows.
const MOST_CARDS: usize = 1024;

pub struct Fleet {
    pub reference: PathBuf,
    pub runs: Vec<PathBuf>,
    pub expected_hosts: Option<PathBuf>,
    pub max_age: Option<SignedDuration>,
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// A run of `cuda:all` is labelled `HOST/cuda:N`, and answers to its host's name too.
fn names(label: &str) -> [String; 2] {
    [label, label.split("/cuda:").next().unwrap_or(label)].map(str::to_owned)
}

/// An expected host that ran `cuda:all` is expected once for each of its cards.
fn expected_cards(run: &Run, expected: &indexmap::IndexSet<String>) -> Vec<String> {
    let [_, host] = names(&run.label);
    let cards = run.runtime.cards.filter(|_| expected.contains(&host)).unwrap_or(0);
    (0..cards.min(MOST_CARDS)).map(|card| format!("{host}/cuda:{card}")).collect()
}

impl Fleet {
    /// Each run's file. A folder stands for the `.json` files in it.
    pub fn run_files(&self) -> Vec<PathBuf> {
        let expand = |path: &PathBuf| {
            let Ok(entries) = fs::read_dir(path) else { return vec![path.clone()] };
            let is_run = |path: &PathBuf| {
                path.extension().is_some_and(|extension| extension == "json")
                    && !files::same_file(path, &self.reference)
            };
            let mut runs: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(is_run).collect();
            runs.sort();
            runs
        };
        self.runs.iter().flat_map(expand).collect()
    }

    pub fn compare(&self, policy: &Policy) -> Result<Comparison> {
        let mut expected = self.expected_hosts.as_deref().map(read_hosts).transpose()?.unwrap_or_default();
        let mut paths = self.run_files();
        let mut reference = match read_reference(&self.reference, None, &OpenOptions::default()) {
            Ok(reference) => Some(reference),
            // Reports of noulxp need no reference, so the first file is then one more row.
            Err(_)
                if !model::is_package(&self.reference)
                    && matches!(run::read_saved(&self.reference), Ok(Saved::PeerReport(_))) =>
            {
                paths.insert(0, self.reference.clone());
                None
            }
            Err(failure) => return Err(failure),
        };
        let mut saved: Vec<Result<Saved>> = paths.par_iter().map(|path| run::read_saved(path)).collect();
        let mut runs: Vec<&mut Run> = saved
            .iter_mut()
            .filter_map(|saved| if let Ok(Saved::Run(run)) = saved { Some(&mut **run) } else { None })
            .collect();
        match &mut reference {
            Some(reference) => align(&mut reference.run, &mut runs),
            None if runs.is_empty() => {}
            None => {
                return Err(Failure::invalid(
                    format!("{} holds no answers to compare with", self.reference.display()),
                    "name the package or its conformance file first",
                ));
            }
        }
        let mut hosts: Vec<Host> = saved
            .into_par_iter()
            .zip(&paths)
            .map(|(saved, path)| self.judge(saved, path, reference.as_ref(), policy))
            .collect();
        let present: HashSet<String> = hosts.iter().flat_map(|host| names(&host.run.label)).collect();
        let cards: Vec<String> = hosts.iter().flat_map(|host| expected_cards(&host.run, &expected)).collect();
        expected.extend(cards);
        tell_apart(&mut hosts, &paths);
        for label in expected.iter().filter(|&label| !present.contains(label)) {
            let failure = Failure::could_not_run(
                "no run came from this host",
                "check that it is reachable, and that its run has this --label",
            );
            hosts.push(Host::judge(Run::named(label).failed(failure), reference.as_ref(), policy));
        }
        if hosts.is_empty() {
            return Err(Failure::invalid(
                "there is no run to compare",
                "name the runs' files, or a folder that holds some",
            ));
        }
        let names = reference
            .iter()
            .map(|reference| &reference.run)
            .chain(hosts.iter().map(|host| &host.run))
            .map(|run| run.package.name.clone());
        let title = names.into_iter().find(|name| !name.is_empty()).unwrap_or_else(|| stem(&self.reference));
        Ok(Comparison { title, reference, hosts, ..Comparison::default() })
    }

    fn judge(&self, saved: Result<Saved>, path: &Path, reference: Option<&Reference>, policy: &Policy) -> Host {
        let judged = saved.and_then(|saved| match saved {
            Saved::Run(run) if run.label.is_empty() => {
                Ok(Host::judge(Run { label: stem(path), ..*run }, reference, policy))
            }
            Saved::Run(run) => Ok(Host::judge(*run, reference, policy)),
            Saved::PeerReport(report) => {
                peer_host(&report, &stem(path), reference, policy).map_err(|failure| failure.at(path.display()))
            }
        });
        let mut host =
            judged.unwrap_or_else(|failure| Host::judge(Run::named(&stem(path)).failed(failure), reference, policy));
        if let Some(failure) =
            self.max_age.filter(|_| host.verdict.questions > 0).and_then(|max_age| stale(&host.run, max_age))
        {
            host.verdict.problems.push(failure);
            host.verdict.conclude();
        }
        host
    }
}

/// Lets files compare that were saved without requests, or redacted, beside ones that were not.
fn align(reference: &mut Run, runs: &mut [&mut Run]) {
    if reference.redacted || runs.iter().any(|run| run.redacted) {
        reference.redact();
        runs.iter_mut().for_each(|run| run.redact());
        return;
    }
    for run in runs {
        if reference.results.iter().chain(&run.results).any(|result| result.request.is_none()) {
            reference.adopt_requests(run.results.iter().filter_map(CaseResult::case));
            run.adopt_requests(reference.results.iter().filter_map(CaseResult::case));
        }
    }
}

/// Runs of one host are told apart by their files' names.
fn tell_apart(hosts: &mut [Host], paths: &[PathBuf]) {
    let labels: Vec<String> = hosts.iter().map(|host| host.run.label.clone()).collect();
    for (host, path) in hosts.iter_mut().zip(paths) {
        let namesakes: Vec<&PathBuf> =
            labels.iter().zip(paths).filter(|(label, _)| **label == host.run.label).map(|(_, path)| path).collect();
        if namesakes.len() > 1 {
            let unique = namesakes.iter().filter(|other| stem(other) == stem(path)).count() == 1;
            host.run.label =
                format!("{} ({})", host.run.label, if unique { stem(path) } else { path.display().to_string() });
        }
    }
}

fn stale(run: &Run, max_age: SignedDuration) -> Option<Failure> {
    let message = match run.checked_at.parse::<Timestamp>().map(|then| Timestamp::now().duration_since(then)) {
        Ok(age) if age > max_age => {
            format!("the run is stale: it is from {}, and --max-age is {max_age:#}", run.checked_at)
        }
        Ok(age) if age < -CLOCK_SKEW => format!("the run is dated {}, which is in the future", run.checked_at),
        Ok(_) => return None,
        Err(_) => "the run has no date, so its age is unknown".to_owned(),
    };
    Some(Failure::could_not_run(message, "run the check on that host again, and check its clock"))
}

/// One label a line; `#` starts a comment.
fn read_hosts(path: &Path) -> Result<indexmap::IndexSet<String>> {
    let text = files::read_text(path, &limits::SETTINGS_FILE)?;
    let labels = text
        .split(['\n', '\r'])
        .filter_map(|line| line.split('#').next())
        .map(str::trim)
        .filter(|label| !label.is_empty());
    let labels: indexmap::IndexSet<String> = labels.map(str::to_owned).collect();
    if labels.is_empty() {
        Err(Failure::invalid(format!("{} names no host", path.display()), "write one label a line"))
    } else {
        Ok(labels)
    }
}
