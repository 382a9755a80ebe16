//! Reading a language model's rows: alone, in batches, or continuing from shared prefixes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::context::{CACHE_STEP, Context, SLICE};
use super::jobs::{Job, Step, divide};
use super::model::LoadedModel;
use super::runtime::Llama;
use super::watch::Seen;
use crate::engine::backend::{Progress, Reader};
use crate::engine::lanes;
use crate::engine::lanes::Meter;
use crate::engine::protocol::{Evidence, Logits};
use crate::engine::trace::Trace;
use crate::run::{Execution, Placement, PrefixSharing};
use crate::settings::{FlashAttention, Reading};
use crate::task::{Read, Sequence, Text};
use crate::util::Failure;

/// Each lane has a cache of its own, so there are few.
const MOST_LANES: usize = 4;
/// Attention's memory grows with the square of a row, so longer ones take turns, with every thread.
const LONG_ROW: usize = 4096;
/// Each lane holds a micro-batch's logits twice, so past this many it reads the batch in slices.
const MOST_LOGITS: usize = 1 << 25;

pub struct LlamaRunner<'a> {
    llama: &'a Llama,
    model: LoadedModel,
    reading: Reading,
    batch_rows: usize,
    /// Whether rows with logits at every token are read in slices.
    sliced: bool,
    contexts: Vec<Context>,
    seen: Seen,
    execution: Execution,
}

impl<'a> LlamaRunner<'a> {
    pub fn new(llama: &'a Llama, model: LoadedModel) -> Self {
        let settings = &llama.setup.settings;
        let batch_rows = settings.batch_rows.get().into();
        let same_bits = llama.on_cpu() && settings.flash_attention == FlashAttention::Disabled && !model.is_recurrent();
        let reading = match settings.reading {
            Reading::Auto if same_bits && batch_rows == 1 => Reading::Guarded,
            Reading::Auto => Reading::Alone,
            asked => asked,
        };
        let ubatch = settings.ubatch.get() as usize;
        let sliced = settings.reading == Reading::Auto
            && llama.on_cpu()
            && !model.is_recurrent()
            && batch_rows == 1
            && ubatch.is_multiple_of(SLICE)
            && ubatch * model.vocabulary().size() as usize > MOST_LOGITS;
        let (contexts, seen, execution) = Default::default();
        Self { llama, model, reading, batch_rows, sliced, contexts, seen, execution }
    }

    fn keeps_order(&self) -> bool {
        self.batch_rows > 1 || self.reading == Reading::Shared
    }

    /// Each job's logits, step by step. Contexts are no larger than these rows need: a package may declare 40,960 tokens.
    fn run(&mut self, jobs: &[Job], most_lanes: usize, meter: &Meter) -> Result<Vec<Vec<Vec<u32>>>> {
        let Some(longest) = jobs.iter().map(|job| job.longest).max() else { return Ok(Vec::new()) };
        let (capacity, threads) = (longest.next_multiple_of(CACHE_STEP) * self.batch_rows, self.llama.setup.threads);
        let lanes = (1..=most_lanes).rfind(|&lanes| threads.is_multiple_of(lanes)).unwrap_or(1);
        if self.contexts.len() != lanes || self.contexts[0].capacity < capacity {
            self.contexts.clear();
            for _ in 0..lanes {
                let (read, threads) = (jobs[0].read, threads / lanes);
                self.contexts.push(Context::new(self.llama, &self.model, read, capacity, threads, self.sliced)?);
            }
        }
        meter.share_among(lanes);
        let guarded = self.reading == Reading::Guarded;
        let take = |context: &mut Context, step: &Step| match step {
            Step::Fresh(rows) => context.read_fresh(rows, meter),
            Step::Continued(row) => context.read_on(row, guarded, meter),
            Step::Guard(row) => context.read_fresh(&[row], meter),
        };
        let work = |context: &mut Context, job: &Job| job.steps.iter().map(|step| take(context, step)).collect();
        let done: Vec<Vec<_>> = lanes::run(&mut self.contexts, jobs, work)?;
        for seen in self.contexts.iter_mut().map(Context::take_seen) {
            self.seen.sightings.extend(seen.sightings);
            self.seen.reduced_precision.extend(seen.reduced_precision);
        }
        Ok(done.into_iter().flatten().collect())
    }
}

impl Reader for LlamaRunner<'_> {
    fn read(&mut self, batches: &[Vec<Sequence>], _: bool, progress: Progress) -> Result<Option<Logits>> {
        let (rows, vocabulary) = (|| batches.iter().flatten(), self.model.vocabulary().size());
        if let Some(id) = rows().flat_map(|row| row.ids.iter().chain(row.labels())).find(|&&id| id >= vocabulary) {
            let message = format!("the tokenizer gave token {id}, and the GGUF's vocabulary has {vocabulary}");
            return Err(Failure::invalid(message, "use the tokenizer that belongs to these weights").into());
        }
        // Only a row that is read at its end can start from another's.
        if rows().any(|row| !matches!(row.read, Read::Labels(_))) {
            self.reading = Reading::Alone;
        }
        self.sliced &= rows().all(|row| row.read == Read::Top);
        let mut jobs = divide(batches, self.reading, self.batch_rows > 1);
        let mut in_turn = jobs.len();
        if self.llama.on_cpu() && !self.keeps_order() {
            jobs.sort_by_key(|job| Reverse((job.longest > LONG_ROW, job.tokens)));
            in_turn = jobs.partition_point(|job| job.longest > LONG_ROW);
        }
        let meter = Meter::new(jobs.iter().map(|job| job.tokens).sum(), progress);
        let done = [self.run(&jobs[..in_turn], 1, &meter)?, self.run(&jobs[in_turn..], MOST_LANES, &meter)?];

        let (mut read, mut guards) = (Vec::new(), Vec::new());
        for (step, logits) in jobs.iter().flat_map(|job| &job.steps).zip(done.into_iter().flatten()) {
            match step {
                Step::Fresh(rows) => {
                    self.execution.largest_batch = self.execution.largest_batch.max(rows.len());
                    read.extend(rows.iter().copied().zip(logits));
                }
                Step::Continued(row) => {
                    let is_guarded = self.reading == Reading::Guarded;
                    self.execution.prefixes =
                        if is_guarded { PrefixSharing::Verified } else { PrefixSharing::Unverified };
                    self.execution.largest_batch = 1;
                    read.push((*row, logits.concat()));
                }
                Step::Guard(row) => guards.push((*row, logits.concat())),
            }
        }
        let bits = if self.keeps_order() {
            read.into_iter().map(|(_, logits)| logits).collect()
        } else {
            let read: HashMap<&Sequence, Vec<u32>> = read.into_iter().collect();
            if guards.iter().any(|(row, alone)| read[row] != *alone) {
                (self.reading, self.execution.prefixes) = (Reading::Alone, PrefixSharing::Abandoned);
                return Ok(None);
            }
            rows().map(|row| read[row].clone()).collect()
        };
        self.execution.slice_tokens = self.sliced.then_some(SLICE);
        Ok(Some(Logits { bits, compute_ms: meter.milliseconds(), execution: self.execution }))
    }

    fn encode(&self, text: &Text, max_length: usize) -> Result<Vec<u32>> {
        self.model.vocabulary().encode(text, max_length)
    }

    fn spell(&self, ids: &[u32]) -> Result<Vec<String>> {
        Ok(ids.iter().map(|&id| self.model.vocabulary().piece(id)).collect())
    }

    fn trace(&mut self, pass: &[Sequence], nodes: Range<usize>, progress: Progress) -> Result<Trace> {
        let [row] = pass else { anyhow::bail!("llama.cpp traces one row at a time") };
        let capacity = row.ids.len().next_multiple_of(CACHE_STEP) * self.batch_rows;
        self.contexts.clear();
        let mut context = Context::new(self.llama, &self.model, &row.read, capacity, self.llama.setup.threads, false)?;
        context.trace(row, nodes, &Meter::new(row.ids.len(), progress))
    }

    fn evidence(&self) -> Evidence {
        let placement = Placement::new(&self.llama.device_name, &self.seen.sightings);
        Evidence { placement, reduced_precision: self.seen.reduced_precision.clone() }
    }
}
