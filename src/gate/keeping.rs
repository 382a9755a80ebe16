//! `record --keep`: the cases that tell most, out of a day of traffic.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use unicode_script::{Script, UnicodeScript};

use crate::run::{CaseResult, Run};
use crate::task::Neighbours;
use crate::verdict::Policy;

/// Of the cases that are kept, one in this many may be a refusal.
const REFUSAL_SHARE: usize = 20;

/// Up to half are the nearest to a flip or a threshold. The rest go round the kinds of case: by length, decision
/// and script. No request is kept twice, and the traffic's order stays.
pub fn keep(run: &mut Run, most: usize, policy: &Policy) {
    let mut seen = HashSet::new();
    let distinct = run.results.iter().enumerate().filter(|(_, result)| seen.insert(&result.request_sha256));
    let (mut answered, refused): (Vec<_>, Vec<_>) = distinct.partition(|(_, result)| result.refusal.is_none());
    // A call that is nearer than the tie margin is forgiven when it flips, and so tells nothing.
    let room =
        |result: &CaseResult| policy.room_in(result, Neighbours::NONE).filter(|&room| room > policy.tie_margin / 2.0);
    answered.sort_by_cached_key(|(_, result)| room(result).fold(1.0, f64::min).to_bits());

    let longest = answered.iter().max_by_key(|(_, result)| result.characters).filter(|_| most > 1);
    let nearest = answered.iter().take(most.div_ceil(2)).filter(|(_, result)| room(result).any(|room| room < 0.5));
    let mut kept: IndexSet<usize> = nearest.chain(longest).map(|(place, _)| *place).collect();
    kept.extend(in_turn(&refused, |result| result.refusal.clone()).take(most / REFUSAL_SHARE));
    kept.extend(in_turn(&answered, kind).chain(refused.iter().map(|(place, _)| *place)));
    kept.truncate(most);

    let all = run.results.len();
    let results = std::mem::take(&mut run.results).into_iter().enumerate();
    run.results = results.filter(|(place, _)| kept.contains(place)).map(|(_, result)| result).collect();
    run.kept_from = Some(all).filter(|_| run.results.len() < all).or(run.kept_from);
    run.drop_unused();
}

/// The first of each kind, then the second of each, and so on. Rare kinds come first.
fn in_turn<K: Eq + std::hash::Hash>(
    cases: &[(usize, &CaseResult)],
    kind: fn(&CaseResult) -> K,
) -> impl Iterator<Item = usize> + use<K> {
    let mut kinds: IndexMap<K, Vec<usize>> = IndexMap::new();
    cases.iter().for_each(|(place, result)| kinds.entry(kind(result)).or_default().push(*place));
    let ranked =
        |places: &Vec<usize>| Vec::from_iter(places.iter().enumerate().map(|(turn, &it)| (turn, places.len(), it)));
    let mut order: Vec<(usize, usize, usize)> = kinds.values().flat_map(ranked).collect();
    order.sort();
    order.into_iter().map(|(.., place)| place)
}

/// The length to a factor of two, the first decision, and the script.
fn kind(result: &CaseResult) -> (u32, Option<String>, Option<Script>) {
    let labelled = result.answers.values().next().filter(|answer| answer.token.is_none());
    let decision = labelled.and_then(|it| Some(Neighbours::NONE.pair("", it, it)?.decisions().0));
    let text = result.request.as_ref().map(|request| request.state_text()).unwrap_or_default();
    let scripts = text.chars().filter(|c| !c.is_ascii()).map(|c| c.script());
    let script = scripts.min_by_key(|script| matches!(script, Script::Latin | Script::Common | Script::Inherited));
    ((result.characters + 1).ilog2(), decision, script)
}
