//! One llama.cpp context: a KV cache, the tokens in it, and the nodes that were observed to run.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use anyhow::{Context as _, Result, bail, ensure};
use llama_cpp_sys_2 as sys;

use super::model::LoadedModel;
use super::runtime::Llama;
use super::tracing::Tracer;
use super::watch::{Seen, Watch, observe};
use crate::engine::lanes::Meter;
use crate::engine::protocol::to_bits;
use crate::engine::trace::Trace;
use crate::settings::{BatchCache, CacheType, FlashAttention, RopeScaling};
use crate::task::{Pooling, Read, Sequence, prefixes, top_k};
use crate::util::Failure;

/// llama.cpp rounds the KV cache, and the part of it that attention reads, up to a multiple of this.
pub const CACHE_STEP: usize = 256;
/// When a decode is split at multiples of this, into parts at least this long, the CPU's results do not change.
pub const SLICE: usize = 64;

pub struct Context {
    pointer: NonNull<sys::llama_context>,
    batch: sys::llama_batch,
    /// Written by `watch::observe` during a decode, and at no other time.
    watch: *mut Watch,
    cached: Vec<u32>,
    /// A NaN in the KV cache would corrupt later sequences, even where it is masked.
    has_nan: bool,
    pub capacity: usize,
    /// The maximum number of tokens in one decode.
    piece: usize,
    /// Whether each piece is decoded in slices, so that only one slice's logits are in memory.
    sliced: bool,
    logit_rows: usize,
    /// The length of llama.cpp's output for one token, or for one pooled sequence.
    width: usize,
}

// SAFETY: a context may move between threads; `&mut` keeps two from using it at once.
unsafe impl Send for Context {}

#[derive(Clone, Copy)]
pub struct ContextShape {
    /// The most tokens in all the sequences that run together.
    pub capacity: usize,
    pub sequences: usize,
    pub threads: usize,
    pub sliced: bool,
    /// The size of each sequence's context, where that changes the answers. Elsewhere it would only take memory.
    pub stated_size: Option<usize>,
}

impl Context {
    pub fn new(llama: &Llama, model: &LoadedModel, read: &Read, shape: ContextShape) -> Result<Self> {
        let ContextShape { capacity, sequences, threads, sliced, stated_size } = shape;
        let settings = &llama.setup.settings;
        let cache = match settings.kv_cache {
            CacheType::F32 => sys::GGML_TYPE_F32,
            CacheType::F16 => sys::GGML_TYPE_F16,
            CacheType::Q8_0 => sys::GGML_TYPE_Q8_0,
            CacheType::Q4_0 => sys::GGML_TYPE_Q4_0,
        };
        let (n_seq, logit_rows) = (sequences as u32, settings.logit_rows.get());
        let (pooling, ubatch) = (pooling(read), settings.ubatch.get() as usize);
        // A pooled sequence must fit one micro-batch. Logits for every token of a long sequence would take gigabytes.
        let (ubatch, piece, outputs, width) = match read {
            Read::Whole => (ubatch * n_seq as usize, capacity, capacity, 1),
            Read::Pooled(_) => (ubatch * n_seq as usize, capacity, capacity, model.embedding_length()),
            Read::Top { .. } => {
                let piece = CACHE_STEP.next_multiple_of(ubatch);
                (ubatch, piece, if sliced { 2 * SLICE } else { piece }, model.vocabulary().size() as usize)
            }
            _ => (ubatch, capacity, n_seq as usize * usize::from(logit_rows), model.vocabulary().size() as usize),
        };
        let watch = Box::into_raw(Box::new(Watch::new(llama.setup.device.clone(), model.dequantizes)));
        let parameters = sys::llama_context_params {
            n_ctx: stated_size.map_or(capacity, |size| size * sequences) as u32,
            n_batch: capacity as u32,
            n_ubatch: ubatch.min(capacity) as u32,
            n_seq_max: n_seq,
            n_outputs_max: outputs.min(capacity) as u32,
            embeddings: pooling.is_some(),
            pooling_type: pooling.unwrap_or(sys::LLAMA_POOLING_TYPE_NONE),
            // In a shared cache, each sequence would count the whole as its context.
            kv_unified: n_seq > 1 && settings.batch_cache == BatchCache::Shared && stated_size.is_none(),
            n_threads: threads as i32,
            n_threads_batch: threads as i32,
            flash_attn_type: match settings.flash_attention {
                FlashAttention::Auto => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
                FlashAttention::Enabled => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
                FlashAttention::Disabled => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            },
            type_k: cache,
            type_v: cache,
            // For these, 0 keeps the GGUF's value.
            rope_freq_base: settings.rope_base.0.unwrap_or(0.0),
            rope_freq_scale: settings.rope_scale.0.map_or(0.0, f32::recip),
            rope_scaling_type: match settings.rope_scaling {
                RopeScaling::Auto => sys::LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
                RopeScaling::Linear => sys::LLAMA_ROPE_SCALING_TYPE_LINEAR,
                RopeScaling::Yarn => sys::LLAMA_ROPE_SCALING_TYPE_YARN,
            },
            op_offload: !llama.on_cpu(),
            offload_kqv: !llama.on_cpu(),
            cb_eval: Some(observe),
            cb_eval_user_data: <*mut Watch>::cast(watch),
            // SAFETY: it only returns a struct.
            ..unsafe { sys::llama_context_default_params() }
        };
        // SAFETY: the model lives as long as the worker, and `watch` until this context is dropped.
        let Some(pointer) = NonNull::new(unsafe { sys::llama_init_from_model(model.pointer(), parameters) }) else {
            let message = format!("llama.cpp cannot create a context for {capacity} tokens");
            let next = match settings.kv_cache {
                CacheType::F32 | CacheType::F16 => "free memory on the device, or use fewer --threads",
                CacheType::Q8_0 | CacheType::Q4_0 => {
                    "a quantized KV cache needs flash attention, and heads of a multiple of 32 values"
                }
            };
            bail!(Failure::could_not_run(message, next));
        };
        // SAFETY: it only allocates.
        let batch = unsafe { sys::llama_batch_init(capacity as i32, 0, 1) };
        let logit_rows = logit_rows.into();
        Ok(Self {
            pointer,
            batch,
            watch,
            cached: Vec::new(),
            has_nan: false,
            capacity,
            piece,
            sliced,
            logit_rows,
            width,
        })
    }

    pub fn take_seen(&mut self) -> Seen {
        // SAFETY: no decode is running, since we hold `&mut self`.
        std::mem::take(unsafe { &mut (*self.watch).seen })
    }

    /// Clears the KV cache, then runs all the sequences in one decode.
    pub fn run_fresh(&mut self, seqs: &[&Sequence], meter: &Meter) -> Result<Vec<Vec<u32>>> {
        self.clear_cache();
        self.decode(seqs, 0, meter)
    }

    /// The next `count` greedy tokens.
    pub fn generate(&mut self, mut ids: Vec<u32>, count: usize, meter: &Meter) -> Result<Vec<u32>> {
        let (prompt, mut cached) = (ids.len(), 0);
        self.clear_cache();
        for _ in 0..count {
            let seq = Sequence::new(ids.clone(), Read::Top { first: ids.len() - 1, stepwise: false });
            let top = self.decode(&[&seq], std::mem::replace(&mut cached, ids.len()), meter)?;
            ids.push(f32::from_bits(top[0][0]) as u32);
        }
        Ok(ids.split_off(prompt))
    }

    pub fn trace(&mut self, seqs: &[&Sequence], nodes: Range<usize>, meter: &Meter) -> Result<Trace> {
        let (ids, last) = (&seqs[0].ids, seqs[0].ids.len() - 1);
        let step = seqs[0].first_step().map(|_| Sequence::new(ids.clone(), Read::Top { first: last, stepwise: false }));
        if step.is_some() {
            self.run_fresh(&[&Sequence::new(ids[..last].to_vec(), seqs[0].read.clone())], meter)?;
        }
        // SAFETY: no decode is running during either access.
        unsafe { (*self.watch).tracer = Some(Tracer::new(nodes)) };
        match step {
            Some(step) => self.decode(&[&step], last, meter)?,
            None => self.run_fresh(seqs, meter)?,
        };
        Ok(unsafe { (*self.watch).tracer.take() }.map(Tracer::finish).unwrap_or_default())
    }

    /// Reuses the sequence's prefix from the KV cache. `in_pieces` decodes the rest one step at a time, which skips the
    /// masked half of a long sequence's attention and saves most of its memory.
    pub fn run_from_prefix(&mut self, seq: &Sequence, in_pieces: bool, meter: &Meter) -> Result<Vec<Vec<u32>>> {
        let latest = seq.ids.len().saturating_sub(self.logit_rows.max(prefixes::SHORTEST_TAIL));
        let mut kept = prefixes::reusable(&self.cached, &seq.ids).min(latest);
        // SAFETY: the context is live.
        let truncate =
            || unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(self.pointer.as_ptr()), 0, kept as i32, -1) };
        if kept == 0 || self.has_nan || !truncate() {
            self.clear_cache();
            kept = 0;
        }
        let first_end = (kept + prefixes::SHORTEST_TAIL).next_multiple_of(CACHE_STEP);
        for end in (first_end..=latest).step_by(CACHE_STEP).filter(|_| in_pieces) {
            let piece = Sequence::new(seq.ids[..end].to_vec(), Read::Labels(Vec::new()));
            self.decode(&[&piece], std::mem::replace(&mut kept, end), meter)?;
        }
        self.decode(&[seq], kept, meter)
    }

    fn clear_cache(&mut self) {
        // SAFETY: the context is live.
        unsafe {
            sys::llama_memory_clear(sys::llama_get_memory(self.pointer.as_ptr()), std::mem::take(&mut self.has_nan))
        };
    }

    /// The caller has checked every id against the vocabulary.
    fn decode(&mut self, seqs: &[&Sequence], kept: usize, meter: &Meter) -> Result<Vec<Vec<u32>>> {
        let places = |(seq_id, seq): (usize, &&Sequence)| (kept..seq.ids.len()).map(move |position| (seq_id, position));
        let tokens: Vec<(usize, usize)> = seqs.iter().enumerate().flat_map(places).collect();
        ensure!(tokens.len() <= self.capacity, "{} tokens do not fit a context of {}", tokens.len(), self.capacity);
        let mut outputs = vec![Vec::new(); seqs.len()];
        let sliced = self.sliced && seqs[0].read == Read::EVERY_TOP;
        let (prompt, steps) = tokens.split_at(seqs[0].first_step().unwrap_or(tokens.len()));
        let pieces = prompt.chunks(self.piece).flat_map(|piece| if sliced { slices(piece) } else { vec![piece] });
        for piece in pieces.chain(steps.chunks(1)) {
            self.fill_batch(seqs, piece);
            meter.compute(piece.len(), || {
                // SAFETY: the batch is filled.
                let status = unsafe { sys::llama_decode(self.pointer.as_ptr(), self.batch) };
                ensure!(status == 0, "llama.cpp failed to decode {} tokens (status {status})", piece.len());
                for (slot, &(seq_id, position)) in piece.iter().enumerate() {
                    outputs[seq_id].extend(to_bits(self.output_at(seqs[seq_id], seq_id, position, slot)?));
                }
                Ok(())
            })?;
        }
        self.has_nan = outputs.iter().flatten().any(|&bits| !f32::from_bits(bits).is_finite());
        self.cached.clone_from(&seqs[0].ids);
        Ok(outputs)
    }

    /// `tokens` holds each token's sequence index and its position in that sequence.
    fn fill_batch(&mut self, seqs: &[&Sequence], tokens: &[(usize, usize)]) {
        for (slot, &(seq_id, position)) in tokens.iter().enumerate() {
            let seq = seqs[seq_id];
            let is_output = match &seq.read {
                Read::Labels(labels) => !labels.is_empty() && position + self.logit_rows >= seq.ids.len(),
                Read::Top { first, .. } => position >= *first,
                _ => true,
            };
            // SAFETY: the batch has `capacity` slots with one sequence each, and there are no more tokens than that.
            unsafe {
                *self.batch.token.add(slot) = seq.ids[position] as i32;
                *self.batch.pos.add(slot) = position as i32;
                *self.batch.n_seq_id.add(slot) = 1;
                **self.batch.seq_id.add(slot) = seq_id as i32;
                *self.batch.logits.add(slot) = is_output.into();
            }
        }
        self.batch.n_tokens = tokens.len() as i32;
    }

    /// The output that the sequence needs from one token of the last decode.
    fn output_at(&self, seq: &Sequence, seq_id: usize, position: usize, slot: usize) -> Result<Vec<f32>> {
        let (context, is_last) = (self.pointer.as_ptr(), position + 1 == seq.ids.len());
        // SAFETY: both return null, or `width` floats that stay valid until the next decode.
        let output = |pooled: bool| unsafe {
            let start = match pooled {
                true => sys::llama_get_embeddings_seq(context, seq_id as i32),
                false => sys::llama_get_logits_ith(context, slot as i32),
            };
            let start = NonNull::new(start).context("llama.cpp returned no output")?;
            anyhow::Ok(slice::from_raw_parts(start.as_ptr(), self.width))
        };
        Ok(match &seq.read {
            Read::Top { first, .. } if position >= *first => top_k(output(false)?),
            Read::Labels(labels) if is_last && !labels.is_empty() => {
                let logits = output(false)?;
                labels.iter().map(|&label| logits[label as usize]).collect()
            }
            Read::Whole | Read::Pooled(_) if is_last => output(true)?.to_vec(),
            _ => Vec::new(),
        })
    }
}

/// The last slice includes the remainder, because a short slice would use different kernels.
fn slices<T>(piece: &[T]) -> Vec<&[T]> {
    let (even, last) = piece.split_at((piece.len() / SLICE).saturating_sub(1) * SLICE);
    even.chunks(SLICE).chain([last]).collect()
}

/// llama.cpp pools in the graph, as it does for a server.
fn pooling(read: &Read) -> Option<sys::llama_pooling_type> {
    match read {
        Read::Whole => Some(sys::LLAMA_POOLING_TYPE_RANK),
        Read::Pooled(Pooling::Mean) => Some(sys::LLAMA_POOLING_TYPE_MEAN),
        Read::Pooled(Pooling::Cls) => Some(sys::LLAMA_POOLING_TYPE_CLS),
        Read::Pooled(Pooling::Last) => Some(sys::LLAMA_POOLING_TYPE_LAST),
        _ => None,
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each was allocated in `new`, and the context is freed before the watch that it writes to.
        unsafe {
            sys::llama_free(self.pointer.as_ptr());
            sys::llama_batch_free(self.batch);
            drop(Box::from_raw(self.watch));
        }
    }
}
