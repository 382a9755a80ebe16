//! Runs a sample of the cases through each execution path that the model has, after they have all run alone.

use std::collections::{HashMap, HashSet};

use super::batching::SERVER_SLOTS;
use super::local::Local;
use super::options::{Depth, PathChoice};
use super::progress::Progress;
use super::worker::{Worker, unexpected_response};
use crate::engine::protocol::{Evidence, WorkerRequest, WorkerResponse};
use crate::input::long_prompt::{LONG_TOKENS, SHORTEST_CONTEXT};
use crate::model::Weights;
use crate::model::weights::Feed;
use crate::run::{CaseResult, Execution, PathName, PathResult, PathRun};
use crate::settings::{Batch, Engine};
use crate::task::{Answers, Plan, Read, Sequence};
use crate::util::{Result, count};

const BATCH_SIZE: usize = SERVER_SLOTS as usize;

impl Depth {
    /// How many tokens of a text are decoded, and the most that a language model's sequence has in a batch.
    fn tokens(self) -> (usize, usize) {
        match self {
            Self::Wide => (128, 128),
            Self::Thorough => (32, 128),
            _ => (8, 24),
        }
    }

    /// The most cases on a path, given how many a plain check runs.
    pub(super) fn cases(self, sampled: usize) -> usize {
        match self {
            Self::Wide => 64,
            Self::Thorough => usize::MAX,
            _ => sampled,
        }
    }
}

/// A case, by its index in the results, and its plan for one path.
type Chosen<'a> = (usize, Plan<'a>);

/// What a path will run.
struct Work<'a> {
    chosen: Vec<Chosen<'a>>,
    batches: Vec<Vec<Sequence>>,
    extra_padding: bool,
}

impl Local<'_> {
    pub(super) fn run_each_path(&mut self, results: &mut [CaseResult]) -> Result<()> {
        for name in [PathName::Batch, PathName::Decode] {
            let Some(obstacle) = self.obstacle_to(name) else { continue };
            let work = obstacle.map_or_else(|| self.work_for(name, results), Err);
            let ran = work.map(|work| self.run_work(name, work, results));
            let path = match ran {
                Err(why) => PathRun::not_run(name, why),
                Ok(ran) => {
                    let (execution, evidence) = ran.map_err(|failure| name.failed(failure))?;
                    self.note_reduced_precision(evidence.reduced_precision);
                    if execution.padded && !self.model.task().is_causal() {
                        let batched = results.iter().filter_map(|it| Some(it.as_padded(&it.paths.get(&name)?.answers)));
                        self.observed.padded.extend(batched.take(BATCH_SIZE).flatten());
                    }
                    PathRun { execution: Some(execution), placement: Some(evidence.placement), ..PathRun::named(name) }
                }
            };
            self.observed.paths.push(path);
        }
        self.observed
            .paths
            .extend(self.why_no_long_context(results).map(|why| PathRun::not_run(PathName::LongContext, &why)));
        Ok(())
    }

    /// For `--skip-path long-context`: the positions of each long case, with no answers.
    pub(super) fn skipped_long_cases(&self) -> HashMap<String, Answers> {
        let results = self
            .reference
            .iter()
            .filter(|_| self.paths.skipped.contains(&PathName::LongContext))
            .flat_map(|run| &run.results);
        results.filter(|result| result.is_long()).map(|result| (result.id.clone(), result.unasked())).collect()
    }

    fn why_no_long_context(&self, results: &[CaseResult]) -> Option<String> {
        if !self.skipped_long_cases().is_empty() {
            return Some("--skip-path".into());
        }
        let (longest, most) = (self.lengths.values().copied().max()?, self.model.max_length());
        let has_path = self.model.task().is_causal() && most >= SHORTEST_CONTEXT;
        let is_covered = results.iter().any(CaseResult::is_long) || longest >= most.min(LONG_TOKENS);
        (has_path && !is_covered).then(|| format!("the longest request has {}", count(longest, "token")))
    }

    /// `None` if the model has no such path. Otherwise, why it cannot be run, if there is a reason.
    fn obstacle_to(&self, name: PathName) -> Option<Option<&'static str>> {
        let (is_decode, PathChoice { depth, .. }) = (name == PathName::Decode, &self.paths);
        if self.model.profile().is_some() || (is_decode && !self.model.task().is_causal()) {
            return None;
        }
        let mut obstacle = None;
        if let Weights::Onnx { signature, with_past, .. } = &self.model.weights {
            let step = with_past.as_ref().map_or(signature, |it| &it.signature);
            obstacle = match name {
                PathName::Decode if step.port(Feed::Cache).is_none() && signature.cache.is_empty() => return None,
                PathName::Decode if step.port(Feed::Cache).is_none() => {
                    Some("the graph outputs a KV cache, but no decoder_with_past_model.onnx is beside it")
                }
                PathName::Decode if !step.can_continue(signature) => {
                    Some("the graph does not output the cache that it takes")
                }
                PathName::Decode if signature.fixed_tokens().is_some() => Some("the graph has a fixed length"),
                PathName::Batch if !signature.takes_batches() && *depth != Depth::Thorough => return None,
                PathName::Batch if !signature.takes_batches() => Some("the graph takes only one sequence"),
                PathName::Batch if self.setup.settings.batch == Batch::Row => Some("--set batch=row"),
                _ => self.batching.fixed_shapes.then_some("with fixed shapes, each shape is compiled anew"),
            };
        }
        if self.model.weights.engine() == Engine::Torch && name == PathName::Batch {
            let is_unbatched = self.setup.settings.batch == Batch::Row;
            obstacle = (!self.batching.takes_batches)
                .then_some("the model has no padding token")
                .or(is_unbatched.then_some("--set batch=row"));
        }
        Some(self.paths.obstacle_to(name).or(obstacle))
    }

    fn work_for(&self, name: PathName, results: &[CaseResult]) -> std::result::Result<Work<'_>, &'static str> {
        let answered = results.iter().enumerate().filter(|(_, result)| result.answers.each().any(|it| it.is_asked()));
        let mut by_length = Vec::from_iter(answered.map(|(index, result)| (self.lengths[&result.id], index)));
        by_length.sort();
        let plan = |(_, index): &(usize, usize)| Some((*index, self.plan(results[*index].request.as_ref()?).ok()?));
        let (is_thorough, (steps, longest)) =
            (matches!(self.paths.depth, Depth::Wide | Depth::Thorough), self.paths.depth.tokens());
        let most = |sampled| self.paths.depth.cases(sampled);
        let work = match (name, self.model.task().is_causal()) {
            (PathName::Decode, _) => {
                by_length.retain(|(tokens, _)| *tokens > 1);
                // A continuation is what production decodes, and the long prompt has the fullest cache.
                let (long, short): (Vec<_>, Vec<_>) =
                    by_length.into_iter().partition(|(_, index)| results[*index].is_long());
                let (continued, others): (Vec<_>, Vec<_>) =
                    short.into_iter().partition(|(_, index)| !results[*index].continuation().is_empty());

                let continued = spread(continued, most(2));
                let sample =
                    [spread(others, most(3 - continued.len().min(3))), continued, spread(long, most(1))].concat();
                decoding(sample.iter().filter_map(plan).collect(), steps, self.paths.depth)
            }
            (_, true) => {
                // Only the start of each text runs, so the longest cost no more than the others.
                let sample =
                    by_length.iter().rev().filter(|(_, index)| !results[*index].is_long()).take(most(BATCH_SIZE));
                batch_of_prefixes(sample.filter_map(plan).collect(), longest, self.batching.mixes_lengths)
            }
            (_, false) => {
                let sample = if is_thorough && self.batching.mixes_lengths {
                    interleave(spread(by_length, most(BATCH_SIZE)))
                } else {
                    self.shortest(by_length, most(BATCH_SIZE))
                };
                let chosen = Vec::from_iter(sample.iter().filter_map(plan));
                let sequences = chosen.iter().flat_map(|(_, plan)| plan.sequences.clone()).collect();
                let (batches, extra_padding) =
                    (self.batching.mixed(sequences, BATCH_SIZE), self.batching.mixes_lengths && !is_thorough);
                Work { chosen, batches, extra_padding }
            }
        };
        if work.chosen.is_empty() { Err("no request has a length that suits it") } else { Ok(work) }
    }

    /// The batch in which a path runs a case's shortest sequence, its place there, and whether it gets extra padding.
    pub(super) fn batch_holding(
        &mut self,
        name: PathName,
        results: &[CaseResult],
        case: &str,
    ) -> Option<(Vec<Sequence>, usize, bool)> {
        let length =
            |result: &CaseResult| Some((result.id.clone(), self.plan(result.request.as_ref()?).ok()?.tokens()));
        self.lengths = results.iter().filter_map(length).collect();
        let Work { chosen, batches, extra_padding } = self.work_for(name, results).ok()?;
        let (_, plan) = chosen.iter().find(|(index, _)| results[*index].id == case)?;
        let own = plan.sequences.iter().min_by_key(|sequence| sequence.ids.len())?;
        batches
            .into_iter()
            .find_map(|batch| batch.iter().position(|it| it == own).map(|place| (batch, place, extra_padding)))
    }

    /// The cheapest cases that have different lengths, or the same length if the graph cannot be padded.
    fn shortest(&self, mut by_length: Vec<(usize, usize)>, most: usize) -> Vec<(usize, usize)> {
        if self.batching.mixes_lengths {
            let mut seen = HashSet::new();
            by_length.sort_by_cached_key(|(tokens, _)| !seen.insert(*tokens));
        } else {
            by_length =
                by_length.chunk_by(|a, b| a.0 == b.0).filter(|equal| equal.len() > 1).flatten().copied().collect();
        }
        by_length.truncate(most);
        by_length
    }

    fn run_work(&self, name: PathName, work: Work, results: &mut [CaseResult]) -> Result<(Execution, Evidence)> {
        let Work { chosen, batches, extra_padding } = work;
        let sequences = batches.concat();
        let request = WorkerRequest::RunPath { batches, extra_padding };
        let progress = Progress::new(format!("the {name} path"), 1);
        let response = Worker::lock(&self.worker).ask(request, &|share| progress.reach(share))?;
        let WorkerResponse::Forwarded(logits, evidence) = response else { return Err(unexpected_response()) };
        let places: HashMap<&Sequence, usize> = sequences.iter().zip(0..).collect();
        for (index, plan) in chosen {
            let own = || plan.sequences.iter().map(|sequence| places[sequence]);
            let numbers =
                Vec::from_iter(own().map(|place| logits.bits[place].iter().copied().map(f32::from_bits).collect()));
            let others =
                Vec::from_iter(own().filter_map(|place| logits.others.get(place).filter(|it| !it.is_empty()).cloned()));
            let result = match self.with_outputs(plan.reply(&numbers), &others) {
                // A part of a text has other averages than the whole.
                (reply, _) if self.model.task().is_causal() => reply.into(),
                (reply, outputs) => PathResult { outputs, ..reply.into() },
            };
            results[index].paths.insert(name, result);
        }
        Ok((logits.execution, evidence))
    }
}

/// `most` items from the first three quarters of a sorted list: the longest texts would cost the most.
pub(super) fn spread<T: Copy>(sorted: Vec<T>, most: usize) -> Vec<T> {
    if sorted.len() <= most {
        return sorted;
    }
    (1..=most).map(|step| sorted[step * sorted.len() / (most + 1)]).collect()
}

/// Short and long by turns, so that every batch has padding.
pub(super) fn interleave<T: Copy>(sorted: Vec<T>) -> Vec<T> {
    let by_turns = (0..sorted.len()).map(|turn| if turn % 2 == 0 { turn / 2 } else { sorted.len() - 1 - turn / 2 });
    by_turns.map(|index| sorted[index]).collect()
}

/// The end of each text, after the rest of it as the prompt.
fn decoding(mut chosen: Vec<Chosen>, steps: usize, depth: Depth) -> Work {
    for sequence in chosen.iter_mut().flat_map(|(_, plan)| &mut plan.sequences) {
        let (length, Read::Top { first, .. }) = (sequence.ids.len(), &sequence.read) else { continue };
        let steps = steps.min(if depth == Depth::Wide { length - 1 } else { length / 2 });
        sequence.read = Read::Top { first: (length - steps).max(*first), stepwise: true };
    }
    let batches = chosen.iter().map(|(_, plan)| plan.sequences.clone()).collect();
    Work { chosen, batches, extra_padding: false }
}

/// A causal model's answers do not depend on later tokens, so each text is truncated to a length of its own. That keeps
/// the logits small, and gives every batch padding.
fn batch_of_prefixes(mut chosen: Vec<Chosen>, longest: usize, mixes_lengths: bool) -> Work {
    let mut batches = Vec::new();
    for group in chosen.chunks_mut(BATCH_SIZE) {
        let lengths = group.iter().map(|(_, plan)| plan.tokens().min(longest));
        let full = if mixes_lengths { lengths.max() } else { lengths.min() }.unwrap_or(1);
        // A text that is alone gets a longer copy of itself for company.
        let mut batch = Vec::from_iter(group[0].1.sequences.first().filter(|_| group.len() == 1).cloned());
        batch.iter_mut().for_each(|copy| copy.ids.truncate(full));
        for sequence in group.iter_mut().flat_map(|(_, plan)| &mut plan.sequences) {
            let share = if mixes_lengths { BATCH_SIZE - batch.len() } else { BATCH_SIZE };
            sequence.ids.truncate((full * share / BATCH_SIZE).max(1));
            batch.push(sequence.clone());
        }
        batches.push(batch);
    }
    Work { chosen, batches, extra_padding: false }
}
