//! Runs sequences or arrays through an ONNX graph.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Context, Result};
use ort::session::Session;

use super::decode::Decoder;
use super::provider::built;
use super::session::Onnx;
use super::sizes::OutputSizes;
use super::stacks::{Stacker, Stacks};
use super::tensors::Shape;
use super::{arrays, session, tensors, tracing};
use crate::engine::backend::{Progress, Runner};
use crate::engine::lanes;
use crate::engine::lanes::Meter;
use crate::engine::protocol::{ArrayPass, Evidence, Logits, OnnxFile, to_bits};
use crate::engine::trace::{Trace, TracedPass};
use crate::model::weights::{Axis, Feed};
use crate::run::{Execution, Placement, Role, Sighting, provider_device};
use crate::settings::{Device, TENSORRT};
use crate::task::Sequence;
use crate::task::arrays::Arrays;
use crate::util::Failure;

const MAX_LANES: usize = 8;
/// Attention's memory is quadratic in the sequence length, so longer passes run one at a time.
const LONG_PASS: usize = 2048;

type Pass<'a> = &'a [Sequence];
/// For each sequence in one pass, the bits of its main output and then of each of the others.
type Bits = Vec<Vec<Vec<u32>>>;

type RunOne<'a, P, O> = &'a (dyn Fn(&OnnxRunner, &Open, &P) -> Result<O> + Sync);

pub struct OnnxRunner<'a> {
    onnx: &'a Onnx,
    file: OnnxFile,
    lanes: usize,
    extra_padding: bool,
    execution: Execution,
    /// `None` if stacking is not allowed, or has failed its check.
    stacker: Option<Stacker>,
    /// Only one session is open at a time, because each compiled shape holds its own copy of the weights.
    open: Option<Open>,
    /// Runs the steps of a draft, if the open session cannot.
    drafter: Option<Session>,
    sightings: HashSet<Sighting>,
    /// The largest number of profile events per pass so far, for a graph with branches.
    events_per_pass: Option<usize>,
    /// Of the pass that is being traced.
    output_sizes: Option<OutputSizes>,
}

struct Open {
    session: Session,
    bucket: Option<Shape>,
    profiling: bool,
}

impl<'a> OnnxRunner<'a> {
    pub fn load(onnx: &'a Onnx, file: OnnxFile) -> Result<Self> {
        let (setup, fixed_shapes) = (&onnx.setup, file.fixed_shapes);
        let lanes = if setup.device == Device::Cpu { setup.threads.min(MAX_LANES) } else { 1 };
        let mut runner = Self {
            onnx,
            stacker: file.may_stack.then(Stacker::default),
            file,
            lanes,
            extra_padding: false,
            execution: Execution { fixed_shapes, ..Execution::default() },
            open: None,
            drafter: None,
            sightings: HashSet::new(),
            events_per_pass: None,
            output_sizes: None,
        };
        if !fixed_shapes {
            runner.open = Some(runner.open_session(None)?);
        }
        Ok(runner)
    }

    fn open_session(&self, bucket: Option<Shape>) -> Result<Open> {
        // Each lane's thread also computes, and the lanes share the rest of the thread pool.
        let mut builder = self.onnx.builder(self.onnx.setup.threads - self.lanes + 1)?;
        if let Some((tokens, options)) = bucket {
            for (name, axis) in self.file.signature.axes() {
                let length = match axis {
                    Axis::Rows => 1,
                    Axis::Tokens => tokens,
                    Axis::Options => options,
                };
                builder = built(builder.with_dimension_override(name, length as i64))?;
            }
        }
        let session = self.onnx.open(&self.file, builder, None)?;
        Ok(Open { session, bucket, profiling: true })
    }

    fn bucket(&self, pass: Pass) -> Option<Shape> {
        let (tokens, options) = shape(pass);
        let options = options.max(self.file.padding.max_options.min(crate::util::limits::OPTIONS.most));
        self.file.fixed_shapes.then(|| (tokens.next_power_of_two().max(64).min(self.file.padding.max_tokens), options))
    }

    fn run_pass(&self, open: &Open, pass: Pass, meter: &Meter) -> Result<Bits> {
        let shape = self.padded_shape(pass, open.bucket);
        let inputs = tensors::inputs(&self.file, pass, shape)?;
        let (signature, padding) = (&self.file.signature, self.file.padding.for_batch_of(pass.len()));
        let outputs = meter.compute(size(pass), || session::run(&open.session, &inputs, &signature.output_names()))?;
        let mut bits: Bits =
            tensors::split_output(&outputs[0], pass, shape, padding)?.into_iter().map(|it| vec![to_bits(it)]).collect();
        for (port, output) in signature.others.iter().zip(&outputs[1..]) {
            let each = tensors::summarize(output, pass, shape.0, padding, signature.is_by_token(port))?;
            bits.iter_mut().zip(each).for_each(|(bits, values)| bits.push(to_bits(values)));
        }
        Ok(bits)
    }

    fn padded_shape(&self, pass: Pass, bucket: Option<Shape>) -> Shape {
        let (tokens, options) = bucket.unwrap_or_else(|| shape(pass));
        match self.file.signature.fixed_tokens() {
            Some(fixed) => (fixed.max(tokens), options),
            None if self.extra_padding && bucket.is_none() => {
                ((2 * tokens).min(self.file.padding.max_tokens).max(tokens), options)
            }
            None => (tokens, options),
        }
    }

    fn run_array_pass(&self, open: &Open, ArrayPass { case, inputs }: &ArrayPass, meter: &Meter) -> Result<Arrays> {
        let (inputs, names) = (arrays::values_of(inputs)?, self.file.signature.output_names());
        let rejected = |error: anyhow::Error| {
            error.downcast().unwrap_or_else(|error| {
                let next = "check that the inputs' shapes and values suit the graph; its node is named above";
                Failure::could_not_run(format!("case '{case}': ONNX Runtime cannot run it"), next)
                    .with_detail(&format!("{error:#}"))
            })
        };
        let outputs = meter.compute(1, || session::run(&open.session, &inputs, &names)).map_err(rejected)?;
        names.iter().zip(&outputs).map(|(name, output)| Ok(((*name).to_owned(), arrays::array_of(output)?))).collect()
    }

    fn run_passes<P: Sync, O: Send>(&self, open: &Open, passes: &[P], run: RunOne<P, O>) -> Result<Vec<O>> {
        lanes::run(&mut vec![(); self.lanes], passes, |(), pass| run(self, open, pass))
    }

    /// Runs `work`, and returns the nodes that it ran. A graph with branches is profiled anew. Any other runs the nodes
    /// that were seen before.
    fn with_own_sightings<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, HashSet<Sighting>)> {
        let earlier = std::mem::take(&mut self.sightings);
        let done = work(self)?;
        let seen = std::mem::take(&mut self.sightings);
        self.sightings = if earlier.is_empty() { seen.clone() } else { earlier };
        Ok((done, if seen.is_empty() { self.sightings.clone() } else { seen }))
    }

    /// All of `passes` must belong to `bucket`.
    fn run_bucket<P: Copy + Sync, O: Send>(
        &mut self,
        bucket: Option<Shape>,
        passes: &[P],
        run: RunOne<P, O>,
    ) -> Result<Vec<O>> {
        if self.file.has_branches && self.onnx.setup.device != Device::Cpu {
            return self.run_all_profiled(bucket, passes, run);
        }
        let mut open = self.session_for(bucket)?;
        // A session places its nodes once, so profiling one pass shows them all. That pass runs alone, so with several
        // lanes we pick the shortest.
        let profiled = match (open.profiling, self.lanes) {
            (false, _) => 0..0,
            (true, 1) => 0..1,
            (true, _) => passes.len() - 1..passes.len(),
        };
        let observed = self.run_passes(&open, &passes[profiled.clone()], run)?;
        if open.profiling {
            self.end_profile(&mut open)?;
        }
        let mut logits = self.run_passes(&open, &[&passes[..profiled.start], &passes[profiled.end..]].concat(), run)?;
        logits.splice(profiled.start..profiled.start, observed);
        self.open = Some(open);
        Ok(logits)
    }

    /// In a graph with branches, any pass may run a node that no other did. A profile has a limited size and cannot be
    /// restarted, so each group of passes gets a new session, and is sized from the earlier groups' event counts.
    fn run_all_profiled<P: Sync, O: Send>(
        &mut self,
        bucket: Option<Shape>,
        mut passes: &[P],
        run: RunOne<P, O>,
    ) -> Result<Vec<O>> {
        let mut logits = Vec::new();
        while !passes.is_empty() {
            let fitting = self.events_per_pass.map_or(1, |events| (session::PROFILE_CAPACITY / 4 / events).max(1));
            let (group, rest) = passes.split_at(fitting.min(passes.len()));
            let mut open = self.session_for(bucket)?;
            logits.extend(self.run_passes(&open, group, run)?);
            let events = self.end_profile(&mut open)?.div_ceil(group.len()).max(1);
            self.events_per_pass = self.events_per_pass.max(Some(events));
            passes = rest;
        }
        Ok(logits)
    }

    fn session_for(&mut self, bucket: Option<Shape>) -> Result<Open> {
        self.open.take().filter(|open| open.bucket == bucket).map_or_else(|| self.open_session(bucket), Ok)
    }

    /// Returns the number of nodes that ran.
    fn end_profile(&mut self, open: &mut Open) -> Result<usize> {
        open.profiling = false;
        let sightings = session::sightings(&mut open.session, &self.file.roles)?;
        let count = sightings.len();
        self.sightings.extend(sightings);
        Ok(count)
    }

    /// Returns each sequence's logits and the compute time in milliseconds. Duplicate passes run only once.
    fn run_all(&mut self, wanted: &[Pass], progress: Progress) -> Result<(Bits, f64)> {
        let mut buckets: BTreeMap<Option<Shape>, Vec<Pass>> = BTreeMap::new();
        for &pass in wanted.iter().collect::<indexmap::IndexSet<_>>() {
            buckets.entry(self.bucket(pass)).or_default().push(pass);
        }
        let meter = Meter::new(buckets.values().flatten().map(|pass| size(pass)).sum(), progress);
        meter.share_among(self.lanes);
        let (mut outputs, turn) = (HashMap::new(), Mutex::new(()));
        let run = |runner: &OnnxRunner, open: &Open, pass: &Pass| {
            let _turn = (shape(pass).0 > LONG_PASS).then(|| turn.lock());
            runner.run_pass(open, pass, &meter)
        };
        for (bucket, mut passes) in buckets {
            passes.sort_by_key(|pass| Reverse(size(pass)));
            if self.onnx.provider == TENSORRT {
                extremes_first(&mut passes);
            }
            outputs.extend(passes.iter().copied().zip(self.run_bucket(bucket, &passes, &run)?));
        }
        Ok((wanted.iter().flat_map(|pass| outputs[pass].clone()).collect(), meter.milliseconds()))
    }

    /// Returns each sequence's top-k lists, the compute time, and the nodes that ran.
    fn run_decoding(&mut self, seqs: &[&Sequence], progress: Progress) -> Result<(Bits, f64, HashSet<Sighting>)> {
        // Which nodes run is known already, unless the graph has branches that could be placed differently.
        let is_known = !self.file.has_branches || self.onnx.setup.device == Device::Cpu;
        let mut open = self.open.take().filter(|_| is_known).map_or_else(|| self.open_session(None), Ok)?;
        let open_second = |file| self.onnx.open(file, self.onnx.builder(self.onnx.setup.threads)?, None);
        let mut second =
            self.file.with_past.as_deref().map(|file| open_second(file).map(|it| (it, file))).transpose()?;
        let (meter, mut bits) = (Meter::new(seqs.iter().map(|seq| seq.ids.len()).sum(), progress), Bits::new());
        let mut sightings = if open.profiling { HashSet::new() } else { self.sightings.clone() };
        for seq in seqs {
            let prompt = (&open.session, &self.file);
            let step = second.as_ref().map_or(prompt, |(session, file)| (session, *file));
            let first = seq.first_step().context("a path mixes decoding with whole sequences")?;
            bits.push(vec![to_bits(Decoder::new(prompt, step).decode(&seq.ids, first, &meter)?)]);
            // Every later sequence takes the same branches, and a profile has a limited size.
            if std::mem::take(&mut open.profiling) {
                sightings.extend(session::sightings(&mut open.session, &self.file.roles)?);
            }
            if let (Some((session, file)), 1) = (&mut second, bits.len()) {
                sightings.extend(session::sightings(session, &file.roles)?);
            }
        }
        Ok((bits, meter.milliseconds(), sightings))
    }

    /// Returns what `run_all` would for each sequence alone, or `None` if they must be run that way after all.
    fn run_stacked(&mut self, requests: &[Vec<Sequence>], progress: Progress) -> Option<(Bits, f64)> {
        let Stacks { passes, guards } = self.stacker.as_mut()?.stack(requests)?;
        let wanted: Vec<Pass> = guards.chunks(1).chain(passes.iter().map(Vec::as_slice)).collect();
        // A graph may reject a batch despite its declared shapes. Any other error recurs when the sequences run alone.
        if let Ok((mut alone, milliseconds)) = self.run_all(&wanted, progress) {
            let stacked: HashMap<&Sequence, Vec<Vec<u32>>> =
                passes.iter().flatten().zip(alone.split_off(guards.len())).collect();
            if guards.iter().zip(&alone).all(|(seq, alone)| stacked[seq] == *alone) {
                return Some((requests.iter().flatten().map(|seq| stacked[seq].clone()).collect(), milliseconds));
            }
        }
        self.stacker = None;
        None
    }
}

impl Runner for OnnxRunner<'_> {
    fn forward(
        &mut self,
        batches: &[Vec<Sequence>],
        extra_padding: bool,
        progress: Progress,
    ) -> Result<Option<Logits>> {
        self.extra_padding = extra_padding;
        let stacked = if extra_padding { None } else { self.run_stacked(batches, progress) };
        let passes: Vec<Pass> = batches.iter().map(Vec::as_slice).collect();
        let (bits, compute_ms) = stacked.map_or_else(|| self.run_all(&passes, progress), Ok)?;
        for pass in passes.into_iter().filter(|_| !extra_padding) {
            let (tokens, _) = self.padded_shape(pass, self.bucket(pass));
            self.execution.largest_batch = self.execution.largest_batch.max(pass.len());
            self.execution.padded |= pass.iter().any(|seq| seq.ids.len() < tokens);
        }
        self.execution.stacked = self.stacker.as_ref().is_some_and(Stacker::has_stacked);
        let (bits, others) = bits.into_iter().map(|mut outputs| (outputs.remove(0), outputs)).unzip();
        Ok(Some(Logits { bits, others, compute_ms, execution: self.execution }))
    }

    fn run_path(
        &mut self,
        batches: &[Vec<Sequence>],
        extra_padding: bool,
        progress: Progress,
    ) -> Result<(Logits, Evidence)> {
        self.extra_padding = extra_padding;
        let (seqs, passes) =
            (Vec::from_iter(batches.iter().flatten()), Vec::from_iter(batches.iter().map(Vec::as_slice)));
        let execution = Execution {
            largest_batch: passes.iter().map(|pass| pass.len()).max().unwrap_or(0),
            padded: passes.iter().any(|pass| pass.iter().any(|seq| seq.ids.len() < self.padded_shape(pass, None).0)),
            cached_steps: seqs.iter().filter_map(|seq| Some(seq.ids.len() - seq.first_step()?)).sum(),
            ..Execution::default()
        };
        let (bits, compute_ms, sightings) = if execution.cached_steps > 0 {
            self.run_decoding(&seqs, progress)?
        } else {
            let ((bits, compute_ms), seen) = self.with_own_sightings(|runner| runner.run_all(&passes, progress))?;
            (bits, compute_ms, seen)
        };
        let (bits, others) = bits.into_iter().map(|mut outputs| (outputs.remove(0), outputs)).unzip();
        let placement = Placement::new(provider_device(&self.onnx.provider), &sightings);
        Ok((
            Logits { bits, others, compute_ms, execution },
            Evidence { placement, reduced_precision: Default::default() },
        ))
    }

    fn run_arrays(
        &mut self,
        passes: &[ArrayPass],
        is_path: bool,
        progress: Progress,
    ) -> Result<(Vec<Arrays>, f64, Evidence)> {
        let (meter, passes) = (Meter::new(passes.len(), progress), Vec::from_iter(passes));
        meter.share_among(self.lanes.min(passes.len()));
        let run = |runner: &OnnxRunner, open: &Open, pass: &&ArrayPass| runner.run_array_pass(open, pass, &meter);
        let (outputs, sightings) = match is_path {
            true => self.with_own_sightings(|runner| runner.run_bucket(None, &passes, &run))?,
            false => (self.run_bucket(None, &passes, &run)?, self.sightings.clone()),
        };
        let sightings = self.file.roles.find_fused_work(sightings);
        let computes_nothing = sightings.iter().all(|sighting| sighting.role != Role::Work);
        let placement =
            Placement { computes_nothing, ..Placement::new(provider_device(&self.onnx.provider), &sightings) };
        Ok((outputs, meter.milliseconds(), Evidence { placement, reduced_precision: Default::default() }))
    }

    fn draft(&mut self, ids: Vec<u32>, count: usize, progress: Progress) -> Result<Vec<u32>> {
        let step_file = self.file.with_past.as_deref().unwrap_or(&self.file);
        let has_cache = step_file.signature.port(Feed::Cache).is_some();
        let Some(open) = self.open.as_ref().filter(|open| has_cache && !open.profiling) else { return Ok(Vec::new()) };
        // A draft is only a guess, so its steps need not pay for dequantizing every weight.
        if self.drafter.is_none() && (self.file.with_past.is_some() || self.file.dequantize.is_some()) {
            let file = OnnxFile { dequantize: None, ..step_file.clone() };
            self.drafter
                .insert(self.onnx.open(&file, self.onnx.builder(self.onnx.setup.threads)?, None)?)
                .end_profiling()?;
        }
        let step = (self.drafter.as_ref().unwrap_or(&open.session), step_file);
        let (mut decoder, mut drafted) = (Decoder::new((&open.session, &self.file), step), Vec::new());
        let meter = Meter::new(ids.len() + count, progress);
        for _ in 0..count {
            let top = decoder.feed(drafted.last().map_or(&ids[..], std::slice::from_ref), &meter)?;
            drafted.push(top[0] as u32);
        }
        Ok(drafted)
    }

    fn trace(&mut self, pass: &TracedPass, nodes: Range<usize>, _: Progress) -> Result<Trace> {
        (self.open, self.extra_padding) = (None, pass.extra_padding);
        let shape = self.padded_shape(&pass.sequences, None);
        tracing::trace(self.onnx, &self.file, pass, shape, nodes, &mut self.output_sizes)
    }

    fn evidence(&self) -> Evidence {
        let placement = Placement::new(provider_device(&self.onnx.provider), &self.sightings);
        Evidence { placement, reduced_precision: Default::default() }
    }
}

fn shape(pass: Pass) -> Shape {
    pass.iter().fold((0, 0), |(tokens, options), seq| (tokens.max(seq.ids.len()), options.max(seq.markers().len())))
}

fn size(pass: Pass) -> usize {
    pass.len() * shape(pass).0
}

/// TensorRT rebuilds its engine for each pass outside the range of shapes that it has seen. Running the minimum and
/// maximum of each dimension first avoids any later rebuild.
fn extremes_first(passes: &mut [Pass]) {
    let dimensions = |pass: Pass| [pass.len(), shape(pass).0, shape(pass).1];
    let mut extremes = Vec::new();
    for axis in 0..3 {
        let all = || passes.iter().map(|pass| dimensions(pass));
        extremes.extend([all().max_by_key(|it| it[axis]), all().min_by_key(|it| it[axis])].into_iter().flatten());
    }
    passes.sort_by_key(|pass| !extremes.contains(&dimensions(pass)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::Read;

    #[test]
    fn the_range_of_shapes_is_known_after_a_few_passes() {
        let seq = |tokens: usize| {
            Sequence::new(vec![0; tokens], Read::Markers { positions: vec![0; 2 + tokens % 7], question_type: 0 })
        };
        let seqs: Vec<Sequence> = (10..200).rev().map(seq).collect();
        let mut passes: Vec<Pass> = seqs.chunks(1).collect();
        extremes_first(&mut passes);
        let first: Vec<Shape> = passes[..6].iter().map(|pass| shape(pass)).collect();
        assert!([10, 199].iter().all(|length| first.iter().any(|(tokens, _)| tokens == length)));
        assert!([2, 8].iter().all(|count| first.iter().any(|(_, options)| options == count)));
    }
}
