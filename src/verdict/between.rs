//! How runs differ from each other, with no verdict.

use std::collections::HashSet;

use indexmap::IndexMap;

use crate::run::{Fact, FactKind, Run};
use crate::task::{AnswerError, Neighbours};
use crate::util::some_of;

/// The facts on which these runs disagree, each with every run's value.
pub fn differences(runs: &[&Run]) -> IndexMap<String, Vec<String>> {
    differences_of_kind(runs, |_| true)
}

fn differences_of_kind(runs: &[&Run], wanted: impl Fn(FactKind) -> bool) -> IndexMap<String, Vec<String>> {
    let facts: Vec<_> = runs.iter().map(|run| run.facts()).collect();
    let kinds: IndexMap<&String, FactKind> = facts.iter().flatten().map(|(name, fact)| (name, fact.kind)).collect();
    let mut differences = IndexMap::new();
    for (name, kind) in kinds.into_iter().filter(|(_, kind)| wanted(*kind)) {
        let stated = || facts.iter().map(|facts| facts.get(name));
        // A missing fact is not a difference, except for a GPU or a variable: those are always stated when present.
        let counts = |fact: &Option<&Fact>| fact.is_some() || matches!(kind, FactKind::Gpu | FactKind::Variable);
        if stated().filter(counts).map(|fact| Some(&fact?.value)).collect::<HashSet<_>>().len() > 1 {
            differences.insert(name.clone(), stated().map(|it| it.map(Fact::to_string).unwrap_or_default()).collect());
        }
    }
    differences
}

/// The largest drift and the number of changed predictions between two runs, over the answers that both have.
pub fn distance(a: &Run, b: &Run, neighbours: &Neighbours) -> Option<(f64, usize)> {
    let others = b.by_id();
    let both = a.results.iter().filter_map(|result| Some((result, *others.get(result.id.as_str())?)));
    let moves = both.flat_map(|(a, b)| {
        let (own, other) = (a.answers.peek(), b.answers.peek());
        let alike = own.iter().filter_map(|(id, answer)| Some((id, answer, other.get(id)?)));
        let alike = alike.take_while(|(_, ours, theirs)| ours.token.zip(theirs.token).is_none_or(|(a, b)| a == b));
        let pairings = alike.filter_map(|(id, ours, theirs)| neighbours.pair([&a.id, id], ours, theirs));
        Vec::from_iter(pairings.map(|pairing| {
            let (ours, theirs) = pairing.decisions();
            (pairing.drift, usize::from(ours != theirs))
        }))
    });
    moves.reduce(|a, b| (a.0.max(b.0), a.1 + b.1))
}

/// The mean root of the errors between a run's answers on all of its paths, and another run's on its single path.
pub fn mean_error(run: &Run, other: &Run) -> Option<f64> {
    let (others, mut roots) = (other.by_id(), Vec::new());
    for (result, other) in run.results.iter().filter_map(|it| Some((it, *others.get(it.id.as_str())?))) {
        let (result, other) = (result.temporary(), other.temporary());
        for (id, ours) in result.answers.iter().chain(result.paths.values().flat_map(|path| &path.answers)) {
            let Some(theirs) = other.answers.get(id).filter(|it| it.token == ours.token) else { continue };
            let pairing = Neighbours::NONE.pair([&result.id, id], theirs, ours);
            roots.extend(pairing.map(|it| AnswerError::of(&it, &theirs.values, &ours.values, 0.0).root));
        }
    }
    (!roots.is_empty()).then(|| roots.iter().sum::<f64>() / roots.len() as f64)
}

/// How the facts of two runs differ, for the kinds of fact that `wanted` selects.
pub fn changed(from: &Run, to: &Run, wanted: impl Fn(FactKind) -> bool) -> Option<String> {
    let differences = differences_of_kind(&[from, to], wanted).into_iter();
    Some(some_of(differences.map(|(name, values)| format!("{name} {} → {}", values[0], values[1])), 6))
        .filter(|text| !text.is_empty())
}
