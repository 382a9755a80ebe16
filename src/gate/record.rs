//! Making a reference. `record`, `renew`, `init` and `--against-float32` all come through here.

use super::keeping::keep;
use crate::model::{Model, StoredModel};
use crate::run::{CaseResult, Run, RunContext, TargetKind};
use crate::runner::Target;
use crate::task::Case;
use crate::util::{Failure, Outcome, Result, Table, count};
use crate::verdict::{Policy, judge_placement};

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

const REFUSALS_SHOWN: usize = 40;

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
