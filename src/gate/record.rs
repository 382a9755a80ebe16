//! Records a reference, for `record`, `renew`, `init` and `--against-float32`.

use std::collections::HashSet;
use std::sync::Mutex;

use indexmap::{IndexMap, IndexSet};
use unicode_script::{Script, UnicodeScript};

use crate::input::long_prompt::{CONTINUATION, LONG_TOKENS, MOST_ENTRIES, SHORTEST_CONTEXT, long_prompt};
use crate::model::{Model, StoredModel};
use crate::run::{CaseResult, CaveatKind, PathName, Run, RunContext, TargetKind};
use crate::runner::worker::with_vocabulary;
use crate::runner::{Depth, LocalOptions, Target};
use crate::settings::Key;
use crate::task::images::GENERATED_TAG;
use crate::task::tensors::RANDOM_TAG;
use crate::task::{Case, Neighbours};
use crate::util::{Failure, Outcome, Result, Table, count};
use crate::verdict::{Policy, judge_placement};

const REFUSALS_SHOWN: usize = 40;
/// `--keep` reserves one in this many of its cases for refusals.
const REFUSAL_SHARE: usize = 20;

pub struct Recorder<'a> {
    pub target: &'a Target,
    pub model: Option<&'a Model>,
    /// The reference that this one will replace.
    pub previous: Option<&'a Run>,
    /// A server may refuse a request only because of its API's limits, so its refusals are dropped unless this is set.
    pub allow_refusals: bool,
    /// How many cases to keep, and the policy whose thresholds guide the choice.
    pub keep: Option<(usize, Policy)>,
    pub redact: bool,
    /// Hashing the tensors reads every weight, which is only worthwhile for a reference that will be saved.
    pub will_save: bool,
}

pub struct Recording {
    /// The refused requests, which are shown even if the recording failed.
    pub refusals: Table,
    pub reference: Result<Run>,
}

impl<'a> Recorder<'a> {
    pub fn new(target: &'a Target, model: Option<&'a Model>) -> Self {
        Self { target, model, previous: None, allow_refusals: false, keep: None, redact: false, will_save: false }
    }

    pub fn run(&self, stored: Option<&StoredModel>, cases: &[Case], context: RunContext) -> Run {
        let kinds = [(RANDOM_TAG, "the inputs are random noise"), (GENERATED_TAG, "the images are generated")];
        let made_up = kinds.into_iter().find(|(tag, _)| cases.iter().flat_map(|case| &case.tags).any(|it| it == tag));
        let noise = made_up.map(|(_, what)| {
            CaveatKind::RandomInputs
                .because(format!("{what}, which can hide drift that real ones would show: pass some with --requests"))
        });
        let (kept_from, caveats) = (self.previous.and_then(|run| run.kept_from), context.caveats.and(noise));
        let context = RunContext { kept_from, caveats, ..context };
        // A command or a server answers with its own weights, not those in the files that its task was detected from.
        let described = stored.filter(|stored| stored.task().has_questions() || self.target.local().is_some());
        let context = described.into_iter().fold(context, |context, stored| stored.describe(context));
        let mut run = self.target.with_depth(Depth::None).ask(self.model, self.previous, cases, None, context);
        // A command does not know how its images were made, and a graph with no files of its own needs to.
        if let Some(stored) = stored.filter(|_| run.takes_images() && run.preprocessing.image.is_none()) {
            let form = stored.request_form(self.previous).ok().and_then(|form| form.images?.ok());
            run.preprocessing.image = form.and_then(|form| form.source.gave(Some(form.transform.keys)));
        }
        run
    }

    /// Only a run that is valid throughout becomes a reference.
    pub fn make_reference(&self, mut run: Run) -> Recording {
        let keeps_refusals = self.target.kind() != TargetKind::Url || self.allow_refusals;
        let old_refusals = self.previous.iter().flat_map(|run| &run.results).filter(|result| result.refusal.is_some());
        let old_refusals: HashSet<&String> = old_refusals.map(|result| &result.request_sha256).collect();
        let was_refused = |result: &CaseResult| old_refusals.contains(&result.request_sha256);
        let stays = |result: &CaseResult| keeps_refusals || result.refusal.is_none() || was_refused(result);
        let mut thresholds = Ok(());
        if let Some((limit, policy)) = self.keep.as_ref().filter(|_| check_valid(&run).is_ok()) {
            thresholds = policy.check_names(&run);
            run.results.retain(stays);
            keep(&mut run, *limit, policy);
        }
        if self.redact {
            run.redact();
        }
        let refused = run.results.iter().filter(|result| !was_refused(result));
        let rows = Vec::from_iter(refused.filter_map(|it| Some(vec![it.id.clone(), it.refusal.clone()?])));
        let handling =
            if keeps_refusals { "kept as expected refusals" } else { "left out; --allow-refusals keeps them" };
        let title = format!("Refused: {}, {handling}", count(rows.len(), "request"));
        let refusals = Table::new(title, &["case", "why"], rows.into_iter().take(REFUSALS_SHOWN));
        run.results.retain(stays);
        let hashed = self.model.filter(|_| self.will_save && self.target.local().is_some());
        let tensors = thresholds.and_then(|()| check_valid(&run)).and_then(|()| hashed.map(Model::digests).transpose());
        let attributes = hashed.map(Model::attributes).unwrap_or_default();
        Recording {
            refusals,
            reference: tensors.map(|tensors| Run { tensors: tensors.unwrap_or_default(), attributes, ..run }),
        }
    }
}

fn check_valid(run: &Run) -> Result<()> {
    if let Some(failure) = judge_placement(run, &[]).or(run.error.clone()) {
        return Err(failure);
    }
    if let Some((id, fault)) = run.results.iter().find_map(|result| Some((&result.id, result.fault.as_ref()?))) {
        let next = "fix the model or the server; nothing was recorded";
        return Err(Failure::new(Outcome::Differs, format!("case '{id}': {fault}"), next));
    }
    let next = "fix the requests; the reasons are listed above";
    let all_refused = || Failure::invalid("every request was refused, so there is nothing to record", next);
    run.has_answers().then_some(()).ok_or_else(all_refused)
}

/// `record --keep`. Up to half of the cases kept are the nearest to a flip or a threshold. The rest are spread over
/// lengths, predictions and writing systems. No request is kept twice, and the original order is preserved.
fn keep(run: &mut Run, limit: usize, policy: &Policy) {
    let mut seen = HashSet::new();
    let distinct = run.results.iter().enumerate().filter(|(_, result)| seen.insert(&result.request_sha256));
    let (mut answered, refused): (Vec<_>, Vec<_>) = distinct.partition(|(_, result)| result.refusal.is_none());
    // A flip within the tie margin is allowed, so a case that close cannot detect anything.
    let room =
        |result: &CaseResult| policy.room_in(result, Neighbours::NONE).filter(|&room| room > policy.tie_margin / 2.0);
    answered.sort_by_cached_key(|(_, result)| room(result).fold(1.0, f64::min).to_bits());

    let longest = answered.iter().max_by_key(|(_, result)| result.characters).filter(|_| limit > 1);
    let nearest = answered.iter().take(limit.div_ceil(2)).filter(|(_, result)| room(result).any(|room| room < 0.5));
    let mut kept: IndexSet<usize> = nearest.chain(longest).map(|(index, _)| *index).collect();
    kept.extend(round_robin(&refused, |result| result.refusal.clone()).take(limit / REFUSAL_SHARE));
    kept.extend(round_robin(&answered, kind).chain(refused.iter().map(|(index, _)| *index)));
    kept.truncate(limit);

    let all = run.results.len();
    let results = std::mem::take(&mut run.results).into_iter().enumerate();
    run.results = results.filter(|(index, _)| kept.contains(index)).map(|(_, result)| result).collect();
    run.kept_from = Some(all).filter(|_| run.results.len() < all).or(run.kept_from);
    run.drop_unused();
}

/// The first of each kind, then the second of each, and so on. Rare kinds come first.
fn round_robin<K: Eq + std::hash::Hash>(
    cases: &[(usize, &CaseResult)],
    kind: fn(&CaseResult) -> K,
) -> impl Iterator<Item = usize> + use<K> {
    let mut kinds: IndexMap<K, Vec<usize>> = IndexMap::new();
    cases.iter().for_each(|(index, result)| kinds.entry(kind(result)).or_default().push(*index));
    let ranked =
        |indices: &Vec<usize>| Vec::from_iter(indices.iter().enumerate().map(|(turn, &it)| (turn, indices.len(), it)));
    let mut order: Vec<(usize, usize, usize)> = kinds.values().flat_map(ranked).collect();
    order.sort();
    order.into_iter().map(|(.., index)| index)
}

/// Groups cases by length (to a factor of two), first prediction and writing system.
fn kind(result: &CaseResult) -> (u32, Option<String>, Option<Script>) {
    let labelled = result.answers.each().next().filter(|answer| answer.token.is_none());
    let prediction = labelled.and_then(|it| Some(Neighbours::NONE.pair([""; 2], &it, &it)?.decisions().0));
    let text = result.request.as_ref().map(|request| request.state_text()).unwrap_or_default();
    let scripts = text.chars().filter(|c| !c.is_ascii()).map(|c| c.script());
    let script = scripts.min_by_key(|script| matches!(script, Script::Latin | Script::Common | Script::Inherited));
    ((result.characters + 1).ilog2(), prediction, script)
}

/// The last of a language model's built-in cases: the long prompt, as long as the model can take.
pub fn long_case(stored: &StoredModel, model: Option<&Model>, target: &Target) -> Result<Option<Case>> {
    // A command needs no model that we can load, and then gets no long prompt.
    let loaded = (stored.task().is_causal() && model.is_none()).then(|| stored.model(None).ok()).flatten();
    if target.paths().is_some_and(|paths| paths.skipped.contains(&PathName::LongContext)) {
        return Ok(None);
    }
    let Some(model) =
        model.or(loaded.as_ref()).filter(|it| it.task().is_causal() && it.max_length() >= SHORTEST_CONTEXT)
    else {
        return Ok(None);
    };
    let options = target.local().map(LocalOptions::float32_on_cpu).unwrap_or_default();
    let worker = model
        .tokenizer()
        .is_none()
        .then(|| options.load_vocabulary(model, target.timeout).map(Mutex::new))
        .transpose()?;
    // A server needs room for one more token than it is sent.
    let stated = target.local().and_then(|options| options.assignments.get(Key::Context.name())?.parse().ok());
    let room = LONG_TOKENS.min(model.max_length().min(stated.unwrap_or(usize::MAX)).saturating_sub(CONTINUATION + 1));
    let fits = |&entries: &usize| {
        let request = long_prompt(entries).request;
        with_vocabulary(model, worker.as_ref(), |it| {
            model.planner().plan(&request, it).is_ok_and(|plan| plan.tokens() <= room)
        })
    };
    Ok(Vec::from_iter(0..=MOST_ENTRIES).partition_point(fits).checked_sub(1).map(long_prompt))
}
