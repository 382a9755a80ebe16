//! Making a reference. `record`, `renew`, `init` and `--against-float32` all come through here.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use unicode_script::{Script, UnicodeScript};

use crate::model::{Model, StoredModel};
use crate::run::{CaseResult, Run, RunContext, TargetKind};
use crate::runner::Target;
use crate::task::{Case, Neighbours};
use crate::util::{Failure, Outcome, Result, Table, count};
use crate::verdict::{Policy, judge_placement};

const REFUSALS_SHOWN: usize = 40;
/// Of the cases that are kept, one in this many may be a refusal.
const REFUSAL_SHARE: usize = 20;

pub struct Recorder<'a> {
    pub target: &'a Target,
    pub model: Option<&'a Model>,
    /// The reference that this one will replace.
    pub previous: Option<&'a Run>,
    /// A server may refuse a request for its API's sake alone, so its refusals are left out unless this is set.
    pub allow_refusals: bool,
    /// How many cases to keep, and the thresholds that choose them.
    pub keep: Option<(usize, Policy)>,
    pub redact: bool,
    /// Hashing each tensor reads every weight, which only pays for a reference that is saved.
    pub will_save: bool,
}

pub struct Recording {
    /// The requests that were refused, to show even where there is no reference.
    pub refusals: Table,
    pub reference: Result<Run>,
}

impl<'a> Recorder<'a> {
    pub fn new(target: &'a Target, model: Option<&'a Model>) -> Self {
        Self { target, model, previous: None, allow_refusals: false, keep: None, redact: false, will_save: false }
    }

    pub fn ask(&self, package: Option<&StoredModel>, cases: &[Case], context: RunContext) -> Run {
        let context = RunContext { kept_from: self.previous.and_then(|run| run.kept_from), ..context };
        // A command or a server answers with its own weights, and not those of the files that tell its task.
        let described = package.filter(|package| package.task().has_questions() || self.target.local().is_some());
        let context = described.into_iter().fold(context, |context, package| package.describe(context));
        self.target.ask(self.model, self.previous, cases, None, context)
    }

    /// Only a run that is valid throughout becomes a reference.
    pub fn make_reference(&self, mut run: Run) -> Recording {
        let keeps_refusals = self.target.kind() != TargetKind::Url || self.allow_refusals;
        let previous = self.previous.map(Run::by_id).unwrap_or_default();
        let was_refused = |id: &str| previous.get(id).is_some_and(|result| result.refusal.is_some());
        let stays = |result: &CaseResult| keeps_refusals || result.refusal.is_none() || was_refused(&result.id);
        let mut thresholds = Ok(());
        if let Some((most, policy)) = self.keep.as_ref().filter(|_| check_valid(&run).is_ok()) {
            thresholds = policy.check_thresholds(&run);
            run.results.retain(stays);
            keep(&mut run, *most, policy);
        }
        if self.redact {
            run.redact();
        }
        let refused = run.results.iter().filter(|result| !was_refused(&result.id));
        let rows = Vec::from_iter(refused.filter_map(|it| Some(vec![it.id.clone(), it.refusal.clone()?])));
        let fate = if keeps_refusals { "kept as expected refusals" } else { "left out; --allow-refusals keeps them" };
        let title = format!("Refused: {}, {fate}", count(rows.len(), "request"));
        let refusals = Table::new(title, &["case", "why"], rows.into_iter().take(REFUSALS_SHOWN));
        run.results.retain(stays);
        let hashed = self.model.filter(|_| self.will_save && self.target.local().is_some());
        let tensors = thresholds.and_then(|()| check_valid(&run)).and_then(|()| hashed.map(Model::digests).transpose());
        Recording { refusals, reference: tensors.map(|tensors| Run { tensors: tensors.unwrap_or_default(), ..run }) }
    }
}

fn check_valid(run: &Run) -> Result<()> {
    if let Some(failure) = judge_placement(run, &[]).or(run.error.clone()) {
        return Err(failure);
    }
    if let Some((id, fault)) = run.results.iter().find_map(|result| Some((&result.id, result.fault.as_ref()?))) {
        let next = "mend the model or the server; nothing was recorded";
        return Err(Failure::new(Outcome::Differs, format!("case '{id}': {fault}"), next));
    }
    let next = "correct the requests: the reasons are listed above";
    let all_refused = || Failure::invalid("every request was refused, so there is nothing to record", next);
    run.has_answers().then_some(()).ok_or_else(all_refused)
}

/// Up to half are the nearest to a flip or a threshold. The rest go round the kinds of case: by length, decision
/// and script. No request is kept twice, and the traffic's order stays.
fn keep(run: &mut Run, most: usize, policy: &Policy) {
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
