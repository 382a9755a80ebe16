//! Decides which sequences share a forward pass. No other code does; the worker reports what it actually ran.

use crate::engine::protocol::Setup;
use crate::model::{Model, Weights};
use crate::run::{Run, Runtime, TargetKind};
use crate::settings::{Batch, Device, Engine, Key, Shapes, Switch, WeightWidth};
use crate::task::{Plan, Sequence};

/// A graph that ignores its attention mask is wrong on any padded request, so a few short ones are enough.
const PADDED_REQUESTS: usize = 3;
const MIXED_BATCH_SIZE: usize = 8;
/// The most tokens in a padded batch of one request, and the most attention scores for each head. Both bound memory.
const BATCH_TOKENS: usize = 32_768;
const BATCH_SCORES: usize = 16 * 512 * 512;
/// llama-server's default number of slots.
pub const SERVER_SLOTS: u8 = 4;
/// These providers compile the graph once per input shape.
const FIXED_SHAPE_PROVIDERS: [&str; 2] = ["CoreMLExecutionProvider", "QNNExecutionProvider"];

#[derive(Clone, Copy, Default, PartialEq)]
enum Grouping {
    #[default]
    Alone,
    WholeRequests,
    /// As much of one request as fits the bounds on a batch.
    BoundedRequests,
    /// Up to this many sequences, all from the same request.
    WithinRequests(usize),
    /// Up to this many sequences, from any requests.
    AcrossRequests(usize),
}

#[derive(Clone, Copy, Default)]
pub struct Batching {
    grouping: Grouping,
    pub takes_batches: bool,
    /// Sequences of different lengths can share a pass.
    pub mixes_lengths: bool,
    pub fixed_shapes: bool,
    pub may_stack: bool,
    /// How many of a decision model's requests to run again with padding, when the main run uses none.
    pub padded_sample: usize,
}

impl Batching {
    pub fn of(model: &Model, Setup { settings, device, .. }: &Setup, reference: Option<&Run>) -> Self {
        if let Weights::Torch(checkpoint) = &model.weights {
            let can_pad = checkpoint.loader.padding.id.is_some();
            let grouping = match settings.batch {
                Batch::Request if can_pad => Grouping::WholeRequests,
                Batch::Mixed if can_pad => Grouping::AcrossRequests(MIXED_BATCH_SIZE),
                _ => Grouping::Alone,
            };
            return Self { grouping, takes_batches: can_pad, mixes_lengths: can_pad, ..Self::default() };
        }
        let Weights::Onnx { graph, signature, padding, .. } = &model.weights else {
            let grouping = match usize::from(settings.batch_rows.get()) {
                1 => Grouping::Alone,
                size if model.profile().is_some() => Grouping::WithinRequests(size),
                size => Grouping::AcrossRequests(size),
            };
            return Self { grouping, takes_batches: true, mixes_lengths: true, ..Self::default() };
        };
        let fixed_shapes = match settings.shapes {
            _ if model.arrays().is_some() => false,
            Shapes::Auto => FIXED_SHAPE_PROVIDERS.iter().any(|provider| device.is_provider(provider)),
            shapes => shapes == Shapes::Fixed,
        };
        // A quantized activation's scale depends on the whole batch, so such a graph is batched as a server would do
        // it.
        let quantizes = graph.quantizes_activations
            || (graph.asks_for_int8 && settings.weights != WeightWidth::F32)
            || (graph.dequantizes_weights && settings.int8_activations == Switch::On);
        let (takes_batches, can_pad) = (signature.takes_batches() && !fixed_shapes, padding.id.is_some());
        // A decision model's server never divides a request, and neither did the releases that saved no `execution`.
        let was_whole = |run: &Run| run.runtime.target == TargetKind::Local && run.runtime.execution.is_none();
        let stays_whole = model.profile().is_some() || reference.is_some_and(was_whole);
        let grouping = match settings.batch {
            _ if !takes_batches => Grouping::Alone,
            Batch::Auto if quantizes && can_pad && stays_whole => Grouping::WholeRequests,
            Batch::Auto if quantizes && can_pad => Grouping::BoundedRequests,
            Batch::Auto | Batch::Row => Grouping::Alone,
            Batch::Request => Grouping::WholeRequests,
            Batch::Mixed => Grouping::AcrossRequests(MIXED_BATCH_SIZE),
        };
        // A causal model's logits are too large to stack.
        let may_regroup = settings.batch == Batch::Auto && !quantizes && !model.task().is_causal();
        let is_uniform = signature.fixed_tokens().is_none() && !graph.has_branches;
        Self {
            grouping,
            takes_batches,
            mixes_lengths: can_pad || signature.fixed_tokens().is_some(),
            fixed_shapes,
            may_stack: may_regroup && takes_batches && is_uniform && *device == Device::Cpu,
            padded_sample: if may_regroup && can_pad && model.profile().is_some() { PADDED_REQUESTS } else { 0 },
        }
    }

    pub fn batches(&self, plans: &[&Plan]) -> Vec<Vec<Sequence>> {
        let requests = plans.iter().map(|plan| plan.sequences.clone());
        let split = |size: usize, all: Vec<Sequence>| Vec::from_iter(all.chunks(size).map(<[Sequence]>::to_vec));
        match self.grouping {
            Grouping::Alone => split(1, requests.flatten().collect()),
            Grouping::WholeRequests => requests.collect(),
            Grouping::BoundedRequests => requests.flat_map(|it| split(bounded_size(&it), it)).collect(),
            Grouping::WithinRequests(size) => requests.flat_map(|sequences| split(size, sequences)).collect(),
            Grouping::AcrossRequests(size) => self.mixed(requests.flatten().collect(), size),
        }
    }

    /// Batches of up to `size` neighbours. Without an attention mask, only sequences of one length can share a pass.
    pub fn mixed(&self, sequences: Vec<Sequence>, size: usize) -> Vec<Vec<Sequence>> {
        let runs = sequences.chunk_by(|a, b| self.mixes_lengths || a.ids.len() == b.ids.len());
        runs.flat_map(|run| run.chunks(size).map(<[Sequence]>::to_vec)).collect()
    }

    pub fn for_padded_sample(self) -> Self {
        Self { grouping: if self.takes_batches { Grouping::WholeRequests } else { Grouping::Alone }, ..self }
    }

    /// Two settings: one runs each sequence alone, and the other batches sequences from different requests.
    pub fn alone_and_together(engine: Engine, runtime: &Runtime) -> [(Key, String); 2] {
        let size = runtime.setting(Key::BatchRows).filter(|&size: &u8| size > 1).unwrap_or(SERVER_SLOTS);
        match engine {
            Engine::Onnx | Engine::Torch => [Batch::Row, Batch::Mixed].map(|batch| (Key::Batch, batch.to_string())),
            Engine::Llama => [1, size].map(|size| (Key::BatchRows, size.to_string())),
        }
    }
}

fn bounded_size(sequences: &[Sequence]) -> usize {
    let longest = sequences.iter().map(|it| it.ids.len()).fold(1, usize::max);
    (BATCH_TOKENS / longest).min(BATCH_SCORES / longest.pow(2)).max(1)
}
