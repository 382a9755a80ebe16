//! How runs differ from each other, with no verdict.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::neighbours::Neighbours;
use crate::run::{Run, UNVERIFIED};
use crate::text::some_of;

/// The facts on which these runs do not all agree: for each, every run's value.
pub fn differences(runs: &[&Run]) -> IndexMap<String, Vec<String>> {
    let facts: Vec<_> = runs.iter().map(|run| run.facts()).collect();
    let names: IndexSet<&String> = facts.iter().flat_map(IndexMap::keys).collect();
    let values =
        |name: &String| facts.iter().map(|facts| facts.get(name).cloned().unwrap_or_default()).collect::<Vec<_>>();
    // A run that does not state a fact does not contradict it; but a GPU or a variable is stated wherever there is one.
    let differs = |name: &String, values: &[String]| {
        let counts = |value: &&String| {
            !value.is_empty() || name == "GPU" || runs.iter().any(|run| run.runtime.inherited.contains_key(name))
        };
        values.iter().filter(counts).map(|value| value.trim_end_matches(UNVERIFIED)).collect::<HashSet<_>>().len() > 1
    };
    names.into_iter().map(|name| (name.clone(), values(name))).filter(|(name, values)| differs(name, values)).collect()
}

/// The largest |dp| and the number of changed decisions between two runs, over the questions that both answered.
pub fn distance(a: &Run, b: &Run, neighbours: &Neighbours) -> Option<(f64, usize)> {
    let others = b.by_id();
    let both = a.results.iter().filter_map(|result| Some((result, *others.get(result.id.as_str())?)));
    let pairings = both.flat_map(|(a, b)| {
        let alike = a.answers.iter().filter_map(|(id, answer)| Some((answer, b.answers.get(id)?)));
        let alike = alike.take_while(|(ours, theirs)| ours.token.zip(theirs.token).is_none_or(|(a, b)| a == b));
        alike.filter_map(|(ours, theirs)| neighbours.pair(&a.id, ours, theirs))
    });
    let moves = pairings.map(|pairing| {
        let (ours, theirs) = pairing.decisions();
        (pairing.drift, usize::from(ours != theirs))
    });
    moves.reduce(|a, b| (a.0.max(b.0), a.1 + b.1))
}

/// How the facts of two runs differ, for the names that `wanted` picks.
pub fn changed(from: &Run, to: &Run, wanted: impl Fn(&str) -> bool) -> Option<String> {
    let differences = differences(&[from, to]).into_iter().filter(|(name, _)| wanted(name));
    Some(some_of(differences.map(|(name, values)| format!("{name} {} → {}", values[0], values[1])), 6))
        .filter(|text| !text.is_empty())
}
