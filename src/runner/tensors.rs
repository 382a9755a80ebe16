//! Runs a graph of arrays or images on the local runtime.

use super::local::Local;
use super::progress::Progress;
use super::tensor_paths::{Ran, TensorPaths, group_into_batches};
use super::worker::{Worker, request};
use crate::engine::protocol::{ArrayPass, Evidence, WorkerRequest, WorkerResponse};
use crate::engine::trace::{Focus, TracedPass};
use crate::run::{CaseResult, Execution};
use crate::settings::Batch;
use crate::task::arrays::Arrays;
use crate::task::{ArrayModel, Case, Request};
use crate::util::Result;

/// About how many bytes of inputs and outputs are in memory at a time.
const GROUP_BYTES: usize = 4 << 20;

fn bytes_of(arrays: &Arrays) -> usize {
    arrays.values().map(|array| array.bytes.len()).sum()
}

impl Local<'_> {
    fn run_arrays(
        &mut self,
        model: ArrayModel,
        passes: Vec<ArrayPass>,
        is_path: bool,
    ) -> Result<(Vec<Arrays>, f64, Evidence)> {
        let mut fit = |ArrayPass { case, inputs }| {
            let inputs =
                model.interface.fit(inputs, &mut self.casts).map_err(|it| it.at(format_args!("case '{case}'")))?;
            Ok(ArrayPass { case, inputs })
        };
        let request =
            WorkerRequest::RunArrays { passes: passes.into_iter().map(&mut fit).collect::<Result<_>>()?, is_path };
        request!(Worker::lock(&self.worker), request, WorkerResponse::RanArrays { outputs, compute_ms, evidence } => (outputs, compute_ms, evidence))
    }

    fn run_on_path(&mut self, model: ArrayModel, case: &str, inputs: Arrays) -> Result<Ran> {
        let (mut outputs, _, evidence) = self.run_arrays(model, vec![ArrayPass { case: case.into(), inputs }], true)?;
        Ok((Ok(outputs.remove(0)), Some(evidence.placement)))
    }

    pub(super) fn answer_tensors(
        &mut self,
        model: ArrayModel,
        cases: &[Case],
        results: &mut Vec<CaseResult>,
        progress: &Progress,
    ) -> Result<()> {
        // The size of the outputs is unknown until a request has run.
        let (first, mut rest, mut output_bytes) = (results.len(), cases, GROUP_BYTES);
        while !rest.is_empty() {
            let (mut passes, mut bytes) = (Vec::new(), 0);
            // Every thread gets as many passes.
            while let Some(case) =
                rest.get(passes.len()).filter(|_| bytes < GROUP_BYTES || passes.len() % self.setup.threads > 0)
            {
                let inputs = model.inputs(&case.request).map_err(|it| it.at(format_args!("case '{}'", case.id)))?;
                bytes += bytes_of(&inputs) + output_bytes;
                passes.push(ArrayPass { case: case.id.clone(), inputs });
            }
            let group = rest.split_off(..passes.len()).expect("the passes came from there");
            let (outputs, compute_ms, evidence) = self.run_arrays(model, passes, false)?;
            self.record_evidence(evidence);
            self.observed.latency_ms.compute += compute_ms;
            output_bytes = outputs.iter().map(bytes_of).max().unwrap_or(0);
            for (case, outputs) in group.iter().zip(outputs) {
                results.push(CaseResult::new(case, model.reply(&case.request, outputs)?));
            }
            progress.reach(results.len() as f64);
        }
        if self.setup.settings.batch == Batch::Mixed {
            self.answer_in_batches(model, &mut results[first..])?;
        }
        Ok(())
    }

    /// For `--set batch=mixed`. The answers that the requests gave alone show which of them can share a batch.
    fn answer_in_batches(&mut self, model: ArrayModel, results: &mut [CaseResult]) -> Result<()> {
        let mut largest_batch = self.observed.runtime.execution.map_or(1, |it| it.largest_batch);
        let mut placements = Vec::new();
        let run = &mut |case: &str, inputs| self.run_on_path(model, case, inputs);
        let mut paths = TensorPaths { model, most_rows: usize::MAX, run };
        for batch in group_into_batches(model, usize::MAX, results)?.unwrap_or_default() {
            let (replies, placement) = paths.run_batch(&batch, results)?;
            for (&index, reply) in batch.members.iter().zip(replies) {
                results[index] = CaseResult::new(&results[index].case().expect("it has just run"), reply);
            }
            placements.extend(placement);
            largest_batch = largest_batch.max(batch.members.len());
        }
        self.observed.placement =
            self.observed.placement.take().into_iter().chain(placements).reduce(|all, next| all.and(next));
        self.observed.runtime.execution = Some(Execution { largest_batch, ..Execution::default() });
        Ok(())
    }

    pub(super) fn run_tensor_paths(&mut self, model: ArrayModel, results: &mut [CaseResult]) -> Result<()> {
        let (choice, unbatched) =
            (self.paths.clone(), (self.setup.settings.batch == Batch::Row).then_some("--set batch=row"));
        let run = &mut |case: &str, inputs| self.run_on_path(model, case, inputs);
        let paths = TensorPaths { model, most_rows: usize::MAX, run }.run_each(&choice, unbatched, results)?;
        self.observed.paths = paths;
        Ok(())
    }

    pub(super) fn arrays_to_trace(model: ArrayModel, request: &Request) -> Result<TracedPass> {
        let arrays = Some(model.interface.fit(model.inputs(request)?, &mut Default::default())?);
        Ok(TracedPass { arrays, ..TracedPass::default() })
    }

    /// The batch that holds a case, and that case alone.
    pub(super) fn batch_to_trace(
        model: ArrayModel,
        results: &[CaseResult],
        case: &str,
    ) -> Result<Option<[TracedPass; 2]>> {
        let batches = group_into_batches(model, usize::MAX, results)?.unwrap_or_default();
        let place = |members: &[usize]| members.iter().position(|&index| results[index].id == case);
        let Some((place, batch)) = batches.iter().find_map(|batch| Some((place(&batch.members)?, batch))) else {
            return Ok(None);
        };
        let focus = |sequence, of| Some(Focus { sequence, of, tokens: 0..0 });
        let arrays = Some(model.interface.fit(batch.inputs(model, results)?, &mut Default::default())?);
        let alone = Self::arrays_to_trace(model, results[batch.members[place]].request.as_ref().expect("it has run"))?;
        let together = TracedPass { arrays, focus: focus(place, batch.members.len()), ..TracedPass::default() };
        Ok(Some([together, TracedPass { focus: focus(0, 1), ..alone }]))
    }
}
