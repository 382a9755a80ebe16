//! Runs a language model's sequences: one at a time, in batches, or continuing from shared prefixes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context as _, Result};

use super::context::{CACHE_STEP, Context, ContextShape, SLICE};
use super::jobs::{Job, Step, divide};
use super::model::LoadedModel;
use super::runtime::Llama;
use super::watch::Seen;
use crate::engine::backend::{Progress, Runner};
use crate::engine::lanes;
use crate::engine::lanes::Meter;
use crate::engine::protocol::{Evidence, Logits};
use crate::engine::trace::{Trace, TracedPass};
use crate::run::{Execution, Placement, PrefixSharing};
use crate::settings::{FlashAttention, Reading};
use crate::task::{Read, Sequence, Text};
use crate::util::Failure;

/// Kept small because each lane has its own KV cache.
const MAX_LANES: usize = 4;
/// Attention's memory is quadratic in the length, so longer sequences run one at a time, on all threads.
const LONG_SEQUENCE: usize = 4096;
/// Each lane holds two copies of a micro-batch's logits, so above this many it decodes the batch in slices.
const MAX_LOGITS: usize = 1 << 25;

pub struct LlamaRunner<'a> {
    llama: &'a Llama,
    model: LoadedModel,
    reading: Reading,
    batch_rows: usize,
    /// Whether sequences that need logits at every token are decoded in slices.
    sliced: bool,
    has_long_rope: bool,
    context_size: Option<usize>,
    contexts: Vec<Context>,
    seen: Seen,
    execution: Execution,
}

impl<'a> LlamaRunner<'a> {
    pub fn new(llama: &'a Llama, model: LoadedModel, has_long_rope: bool) -> Self {
        let settings = &llama.setup.settings;
        let batch_rows = settings.batch_rows.get().into();
        let same_bits = llama.on_cpu() && settings.flash_attention == FlashAttention::Disabled && !model.is_recurrent();
        let reading = match settings.reading {
            Reading::Auto if same_bits && batch_rows == 1 => Reading::Guarded,
            Reading::Auto => Reading::Alone,
            requested => requested,
        };
        let ubatch = settings.ubatch.get() as usize;
        let sliced = settings.reading == Reading::Auto
            && llama.on_cpu()
            && !model.is_recurrent()
            && batch_rows == 1
            && ubatch.is_multiple_of(SLICE)
            && ubatch * model.vocabulary().size() as usize > MAX_LOGITS;
        let (contexts, seen, execution) = Default::default();
        Self { llama, model, reading, batch_rows, sliced, has_long_rope, context_size: None, contexts, seen, execution }
    }

    /// For this many sequences of up to `longest` tokens, on all threads.
    fn shape(&self, longest: usize, sequences: usize) -> ContextShape {
        let (capacity, threads) = (longest.next_multiple_of(CACHE_STEP) * sequences, self.llama.setup.threads);
        ContextShape {
            capacity,
            sequences,
            threads,
            sliced: false,
            stated_size: self.context_size.filter(|_| self.has_long_rope),
        }
    }

    fn keeps_order(&self) -> bool {
        self.batch_rows > 1 || self.reading == Reading::Shared
    }

    /// Returns each step's logits. Contexts are sized for these sequences, since a package may declare 40,960 tokens.
    fn run(&mut self, jobs: &[Job], max_lanes: usize, meter: &Meter) -> Result<Vec<Vec<Vec<u32>>>> {
        let Some(longest) = jobs.iter().map(|job| job.longest).max() else { return Ok(Vec::new()) };
        let shape @ ContextShape { capacity, threads, .. } = self.shape(longest, self.batch_rows);
        let lanes = (1..=max_lanes.min(jobs.len())).rfind(|&lanes| threads.is_multiple_of(lanes)).unwrap_or(1);
        if self.contexts.len() != lanes || self.contexts[0].capacity < capacity {
            self.contexts.clear();
            for _ in 0..lanes {
                let shape = ContextShape { threads: threads / lanes, sliced: self.sliced, ..shape };
                self.contexts.push(Context::new(self.llama, &self.model, jobs[0].read, shape)?);
            }
        }
        meter.share_among(lanes);
        let guarded = self.reading == Reading::Guarded;
        let take = |context: &mut Context, step: &Step| match step {
            Step::Fresh(seqs) => context.run_fresh(seqs, meter),
            Step::Continued(seq) => context.run_from_prefix(seq, guarded, meter),
            Step::Guard(seq) => context.run_fresh(&[seq], meter),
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

impl Runner for LlamaRunner<'_> {
    fn forward(&mut self, batches: &[Vec<Sequence>], _: bool, progress: Progress) -> Result<Option<Logits>> {
        let (seqs, vocabulary) = (|| batches.iter().flatten(), self.model.vocabulary().size());
        if let Some(id) = seqs().flat_map(|seq| seq.ids.iter().chain(seq.labels())).find(|&&id| id >= vocabulary) {
            let message = format!("the tokenizer produced token {id}, but the GGUF has only {vocabulary} tokens");
            return Err(Failure::invalid(message, "use the tokenizer that belongs to these weights").into());
        }
        // A sequence can reuse another's prefix only if it needs logits at its last token alone.
        if seqs().any(|seq| !matches!(seq.read, Read::Labels(_))) {
            self.reading = Reading::Alone;
        }
        self.sliced &= seqs().all(|seq| matches!(seq.read, Read::Top { .. }));
        let mut jobs = divide(batches, self.reading, self.batch_rows > 1);
        let mut in_turn = jobs.len();
        if self.llama.on_cpu() && !self.keeps_order() {
            jobs.sort_by_key(|job| Reverse((job.longest > LONG_SEQUENCE, job.tokens)));
            in_turn = jobs.partition_point(|job| job.longest > LONG_SEQUENCE);
        }
        let meter = Meter::new(jobs.iter().map(|job| job.tokens).sum(), progress);
        let done = [self.run(&jobs[..in_turn], 1, &meter)?, self.run(&jobs[in_turn..], MAX_LANES, &meter)?];

        let (mut outputs, mut guards) = (Vec::new(), Vec::new());
        for (step, logits) in jobs.iter().flat_map(|job| &job.steps).zip(done.into_iter().flatten()) {
            match step {
                Step::Fresh(seqs) => {
                    self.execution.largest_batch = self.execution.largest_batch.max(seqs.len());
                    outputs.extend(seqs.iter().copied().zip(logits));
                }
                Step::Continued(seq) => {
                    let is_guarded = self.reading == Reading::Guarded;
                    self.execution.prefixes =
                        if is_guarded { PrefixSharing::Verified } else { PrefixSharing::Unverified };
                    self.execution.largest_batch = 1;
                    outputs.push((*seq, logits.concat()));
                }
                Step::Guard(seq) => guards.push((*seq, logits.concat())),
            }
        }
        let bits = if self.keeps_order() {
            outputs.into_iter().map(|(_, logits)| logits).collect()
        } else {
            let outputs: HashMap<&Sequence, Vec<u32>> = outputs.into_iter().collect();
            if guards.iter().any(|(seq, alone)| outputs[seq] != *alone) {
                (self.reading, self.execution.prefixes) = (Reading::Alone, PrefixSharing::Abandoned);
                return Ok(None);
            }
            seqs().map(|seq| outputs[seq].clone()).collect()
        };
        self.execution.slice_tokens = self.sliced.then_some(SLICE);
        Ok(Some(Logits { bits, others: Vec::new(), compute_ms: meter.milliseconds(), execution: self.execution }))
    }

    fn run_path(&mut self, batches: &[Vec<Sequence>], _: bool, progress: Progress) -> Result<(Logits, Evidence)> {
        let seqs = || batches.iter().flatten();
        let longest = seqs().map(|seq| seq.ids.len()).max().unwrap_or(1);
        let largest_batch = batches.iter().map(Vec::len).max().unwrap_or(1);
        self.contexts.clear();
        let mut context =
            Context::new(self.llama, &self.model, &batches[0][0].read, self.shape(longest, largest_batch))?;
        let (meter, mut bits) = (Meter::new(seqs().map(|seq| seq.ids.len()).sum(), progress), Vec::new());
        for batch in batches {
            bits.extend(context.run_fresh(&Vec::from_iter(batch), &meter)?);
        }
        let cached_steps = seqs().filter_map(|seq| Some(seq.ids.len() - seq.first_step()?)).sum();
        let execution = Execution { largest_batch, cached_steps, ..Execution::default() };
        let Seen { sightings, reduced_precision } = context.take_seen();
        let evidence = Evidence { placement: Placement::new(&self.llama.device_name, &sightings), reduced_precision };
        Ok((Logits { bits, others: Vec::new(), compute_ms: meter.milliseconds(), execution }, evidence))
    }

    fn draft(&mut self, ids: Vec<u32>, count: usize, progress: Progress) -> Result<Vec<u32>> {
        let tokens = ids.len() + count;
        self.contexts.clear();
        Context::new(self.llama, &self.model, &Read::EVERY_TOP, self.shape(tokens, 1))?.generate(
            ids,
            count,
            &Meter::new(tokens, progress),
        )
    }

    fn set_context(&mut self, tokens: usize) {
        self.context_size = Some(tokens);
    }

    fn tokenize(&self, text: &Text, max_length: usize) -> Result<Vec<u32>> {
        self.model.vocabulary().encode(text, max_length)
    }

    fn detokenize(&self, ids: &[u32]) -> Result<Vec<String>> {
        Ok(ids.iter().map(|&id| self.model.vocabulary().piece(id)).collect())
    }

    fn trace(&mut self, pass: &TracedPass, nodes: Range<usize>, progress: Progress) -> Result<Trace> {
        let seqs = Vec::from_iter(&pass.sequences);
        let lengths = || seqs.iter().map(|seq| seq.ids.len());
        let shape = self.shape(lengths().max().context("there is nothing to trace")?, self.batch_rows.max(seqs.len()));
        self.contexts.clear();
        Context::new(self.llama, &self.model, &seqs[0].read, shape)?.trace(
            &seqs,
            nodes,
            &Meter::new(lengths().sum(), progress),
        )
    }

    fn evidence(&self) -> Evidence {
        let placement = Placement::new(&self.llama.device_name, &self.seen.sightings);
        Evidence { placement, reduced_precision: self.seen.reduced_precision.clone() }
    }
}
