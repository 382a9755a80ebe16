//! The other execution paths of a graph of arrays, for any runner: requests in one batch, and a request run again.

use indexmap::IndexMap;

use super::batching::SERVER_SLOTS;
use super::options::PathChoice;
use crate::run::{CaseResult, Execution, PathName, PathResult, PathRun, Placement};
use crate::task::arrays::{Arrays, BatchLayout};
use crate::task::{ArrayModel, BatchKey, Reply, Request};
use crate::util::Result;

/// A pass's outputs, or why it has none, and where it ran if that was observed.
pub type Ran = (Result<Arrays, String>, Option<Placement>);

/// Takes a case's id, for messages, and the inputs of one pass.
pub type RunPass<'a> = &'a mut dyn FnMut(&str, Arrays) -> Result<Ran>;

pub struct TensorPaths<'a> {
    pub model: ArrayModel<'a>,
    /// The most rows that one pass may have.
    pub most_rows: usize,
    pub run: RunPass<'a>,
}

/// Results that share a pass, by their indexes.
pub struct Batch {
    layout: BatchLayout,
    pub members: Vec<usize>,
}

impl TensorPaths<'_> {
    /// `unbatched` is a setting that turns the batch path off.
    pub fn run_each(
        &mut self,
        choice: &PathChoice,
        unbatched: Option<&str>,
        results: &mut [CaseResult],
    ) -> Result<Vec<PathRun>> {
        let mut paths = Vec::new();
        let has_batches = self.model.interface.has_batch_axis() && self.most_rows > 1;
        for name in has_batches.then_some(PathName::Batch).into_iter().chain([PathName::Repeat]) {
            let path = match (choice.obstacle_to(name), name) {
                (Some(why), _) => {
                    Ok(PathRun { is_skipped: choice.skipped.contains(&name), ..PathRun::not_run(name, why) })
                }
                (_, PathName::Batch) => match unbatched {
                    Some(why) => Ok(PathRun::not_run(name, why)),
                    None => self.run_batches(choice.depth.cases(SERVER_SLOTS.into()), results),
                },
                _ => self.repeat(results),
            };
            paths.push(path.map_err(|failure| name.failed(failure))?);
        }
        Ok(paths)
    }

    fn repeat(&mut self, results: &mut [CaseResult]) -> Result<PathRun> {
        let Some((case, result)) =
            results.iter_mut().filter(|it| !it.answers.is_empty()).find_map(|it| Some((it.case()?, it)))
        else {
            return Ok(PathRun::not_run(PathName::Repeat, "no request was answered"));
        };
        let (outputs, placement) = (self.run)(&case.id, self.model.inputs(&case.request)?)?;
        result.paths.insert(
            PathName::Repeat,
            outputs.map_or_else(|why| Ok(Reply::Fault(why)), |it| self.model.reply(&case.request, it))?.into(),
        );
        Ok(PathRun { placement, ..PathRun::named(PathName::Repeat) })
    }

    fn run_batches(&mut self, most_cases: usize, results: &mut [CaseResult]) -> Result<PathRun> {
        let batches = match group_into_batches(self.model, self.most_rows, results)? {
            Ok(batches) => batches,
            Err(why) => return Ok(PathRun::not_run(PathName::Batch, &why)),
        };
        let (mut path, mut cases, mut largest_batch) = (PathRun::named(PathName::Batch), 0, 0);
        for batch in batches {
            if cases >= most_cases {
                break;
            }
            let (replies, placement) = self.run_batch(&batch, results)?;
            for (&index, reply) in batch.members.iter().zip(replies) {
                results[index].paths.insert(PathName::Batch, PathResult::from(reply));
            }
            path.placement = path.placement.into_iter().chain(placement).reduce(Placement::and);
            (cases, largest_batch) = (cases + batch.members.len(), largest_batch.max(batch.members.len()));
        }
        Ok(PathRun { execution: Some(Execution { largest_batch, ..Execution::default() }), ..path })
    }

    pub fn run_batch(&mut self, batch: &Batch, results: &[CaseResult]) -> Result<(Vec<Reply>, Option<Placement>)> {
        let (outputs, placement) = (self.run)(&results[batch.members[0]].id, batch.inputs(self.model, results)?)?;
        let replies = match outputs.and_then(|outputs| batch.layout.split(&outputs, batch.members.len())) {
            Ok(each) => batch
                .requests(results)
                .zip(each)
                .map(|(request, it)| self.model.reply(request, it))
                .collect::<Result<_>>()?,
            Err(why) => batch.members.iter().map(|_| Reply::Fault(why.clone())).collect(),
        };
        Ok((replies, placement))
    }
}

/// Groups the answered results that can share a pass, or says why none can.
pub fn group_into_batches(
    model: ArrayModel,
    most_rows: usize,
    results: &[CaseResult],
) -> Result<Result<Vec<Batch>, String>> {
    let (mut groups, mut obstacle) = (IndexMap::<BatchKey, Vec<usize>>::new(), None);
    for (index, result) in results.iter().enumerate().filter(|(_, result)| !result.answers.is_empty()) {
        let Some(request) = &result.request else { continue };
        match model.batch_key(request, &result.answers)? {
            Ok(key) => groups.entry(key).or_default().push(index),
            Err(why) => obstacle = Some(why),
        }
    }
    let mut batches = Vec::new();
    for ((layout, _), members) in groups {
        let size = (most_rows / layout.rows).clamp(1, SERVER_SLOTS.into());
        let full = members.chunks(size).filter(|members| members.len() > 1);
        batches.extend(full.map(|members| Batch { layout: layout.clone(), members: members.to_vec() }));
    }
    Ok(if batches.is_empty() { Err(obstacle.unwrap_or("no two requests share a shape".into())) } else { Ok(batches) })
}

impl Batch {
    fn requests<'a>(&self, results: &'a [CaseResult]) -> impl Iterator<Item = &'a Request> {
        self.members.iter().filter_map(|&index| results[index].request.as_ref())
    }

    pub fn inputs(&self, model: ArrayModel, results: &[CaseResult]) -> Result<Arrays> {
        self.layout.join(&self.requests(results).map(|it| model.inputs(it)).collect::<Result<Vec<_>>>()?)
    }
}
