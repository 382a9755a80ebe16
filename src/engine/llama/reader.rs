//! Reading a language model's rows: alone, in batches, or continuing from shared prefixes.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::Llama;
use super::context::Context;
use super::model::Model;
use crate::engine::lanes::{self, Meter};
use crate::engine::protocol::Logits;
use crate::engine::{Progress, Reader};
use crate::failure::Failure;
use crate::placement::{Placement, Sighting};
use crate::profile::{Row, prefixes};
use crate::settings::{FlashAttention, Reading};

/// Each lane has a cache of its own, so there are few, and long rows get one.
const MOST_LANES: usize = 4;
const LONG_ROW: usize = 4096;
/// llama.cpp rounds a cache up to this.
const CACHE_STEP: usize = 256;

enum Job<'a> {
    /// One decode, from empty memory.
    Fresh(Vec<&'a Row>),
    /// Each row continues from the one before.
    Chain(Vec<&'a Row>),
    /// A row of some chain again, from empty memory.
    Guard(&'a Row),
}

impl Job<'_> {
    fn cost(&self) -> usize {
        match self {
            Self::Fresh(rows) => rows.iter().map(|row| row.ids.len()).sum(),
            Self::Chain(rows) => prefixes::cost(rows),
            Self::Guard(row) => row.ids.len(),
        }
    }

    fn run(&self, context: &mut Context, meter: &Meter) -> anyhow::Result<Vec<Vec<u32>>> {
        match self {
            Self::Fresh(rows) => context.read_fresh(rows, meter),
            Self::Chain(rows) => {
                Ok(rows.iter().map(|row| context.read_on(row, meter)).collect::<anyhow::Result<Vec<_>>>()?.concat())
            }
            Self::Guard(row) => context.read_fresh(&[row], meter),
        }
    }
}

pub struct Decoder<'a> {
    llama: &'a Llama,
    model: Model,
    reading: Reading,
    batch_rows: usize,
    contexts: Vec<Context>,
    longest: usize,
    sightings: HashSet<Sighting>,
}

impl<'a> Decoder<'a> {
    pub fn new(llama: &'a Llama, model: Model) -> Self {
        let settings = &llama.setup.settings;
        let batch_rows = settings.batch_rows.get().into();
        let same_bits = llama.on_cpu() && settings.flash_attention == FlashAttention::Disabled && !model.is_recurrent();
        let reading = match settings.reading {
            Reading::Auto if same_bits && batch_rows == 1 => Reading::Guarded,
            Reading::Auto => Reading::Alone,
            asked => asked,
        };
        Self { llama, model, reading, batch_rows, contexts: Vec::new(), longest: 0, sightings: HashSet::new() }
    }

    /// Contexts no larger than the rows need: a package may declare 40,960 tokens.
    fn make_room(&mut self, longest: usize) -> anyhow::Result<()> {
        if longest > self.longest {
            self.longest = longest.next_multiple_of(CACHE_STEP);
            let threads = self.llama.setup.threads;
            // Unguarded sharing lets a row's numbers depend on the one before, so the order must not vary.
            let parallel =
                self.llama.on_cpu() && self.reading != Reading::Shared && self.longest * self.batch_rows <= LONG_ROW;
            let lanes = (1..=MOST_LANES).rfind(|&lanes| parallel && threads.is_multiple_of(lanes)).unwrap_or(1);
            self.contexts.clear();
            for _ in 0..lanes {
                self.contexts.push(Context::new(
                    self.llama,
                    &self.model,
                    self.longest * self.batch_rows,
                    threads / lanes,
                )?);
            }
        }
        Ok(())
    }

    fn jobs<'r>(&self, requests: &'r [Vec<Row>]) -> Vec<Job<'r>> {
        if self.batch_rows > 1 {
            return requests
                .iter()
                .flat_map(|rows| rows.chunks(self.batch_rows))
                .map(|rows| Job::Fresh(rows.iter().collect()))
                .collect();
        }
        let mut rows: Vec<&Row> = requests.iter().flatten().collect();
        if self.reading == Reading::Shared {
            return vec![Job::Chain(rows)];
        }
        rows.sort();
        rows.dedup();
        let mut jobs: Vec<Job> = if self.reading == Reading::Guarded {
            let chains = prefixes::chains(&rows);
            prefixes::guards(&chains).into_iter().map(Job::Guard).chain(chains.into_iter().map(Job::Chain)).collect()
        } else {
            rows.into_iter().map(|row| Job::Fresh(vec![row])).collect()
        };
        jobs.sort_by_cached_key(|job| Reverse(job.cost()));
        jobs
    }

    fn describe(&self) -> String {
        match self.reading {
            _ if self.batch_rows > 1 => format!("up to {} rows in a decode", self.batch_rows),
            Reading::Guarded => "shared prefixes, with the same bits as a spread of rows read alone".into(),
            Reading::Shared => "shared prefixes, unguarded".into(),
            Reading::Alone | Reading::Auto => "each row alone".into(),
        }
    }
}

impl Reader for Decoder<'_> {
    fn read(&mut self, requests: &[Vec<Row>], progress: Progress) -> anyhow::Result<Option<Logits>> {
        let (rows, vocabulary) = (|| requests.iter().flatten(), self.model.vocabulary_size());
        if let Some(id) = rows().flat_map(|row| row.ids.iter().chain(&row.reads)).find(|&&id| id >= vocabulary) {
            let message = format!("the tokenizer gave token {id}, and the GGUF's vocabulary has {vocabulary}");
            return Err(Failure::invalid(message, "use the tokenizer that belongs to these weights").into());
        }
        self.make_room(rows().map(|row| row.ids.len()).max().unwrap_or(0))?;
        let jobs = self.jobs(requests);
        let meter = Meter::new(jobs.iter().map(Job::cost).sum(), progress);
        let done = lanes::run(&mut self.contexts, &jobs, |context, job| job.run(context, &meter))?;
        self.sightings.extend(self.contexts.iter_mut().flat_map(Context::take_sightings));

        let (mut read, mut guards) = (Vec::new(), Vec::new());
        for (job, logits) in jobs.iter().zip(done) {
            match job {
                Job::Fresh(rows) | Job::Chain(rows) => read.extend(rows.iter().copied().zip(logits)),
                Job::Guard(row) => guards.push((*row, logits.concat())),
            }
        }
        let bits = if self.batch_rows > 1 || self.reading == Reading::Shared {
            read.into_iter().map(|(_, logits)| logits).collect()
        } else {
            let read: HashMap<&Row, Vec<u32>> = read.into_iter().collect();
            if guards.iter().any(|(row, alone)| read[row] != *alone) {
                self.reading = Reading::Alone;
                return Ok(None);
            }
            rows().map(|row| read[row].clone()).collect()
        };
        Ok(Some(Logits { bits, compute_ms: meter.milliseconds(self.contexts.len()), reading: self.describe() }))
    }

    fn placement(&self) -> Placement {
        Placement::new(&self.llama.device_name, &self.sightings)
    }
}
