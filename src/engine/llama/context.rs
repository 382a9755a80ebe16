//! One llama.cpp context: a cache, the tokens that it holds, and what was seen to run.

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
use crate::settings::{BatchCache, CacheType, FlashAttention};
use crate::task::{Pooling, Read, Sequence, prefixes};
use crate::util::Failure;

/// llama.cpp rounds a cache, and the part of it that attention reads, up to this.
pub const CACHE_STEP: usize = 256;
/// From this many tokens on, and in steps of this many, the CPU's kernels compute each as they would in a longer run.
pub const SLICE: usize = 64;

pub struct Context {
    pointer: NonNull<sys::llama_context>,
    batch: sys::llama_batch,
    /// Written by `watch::observe` during a decode, and at no other time.
    watch: *mut Watch,
    held: Vec<u32>,
    /// A NaN in the cache would spoil later rows, even where it is masked.
    spoilt: bool,
    pub capacity: usize,
    /// The most tokens in one decode.
    piece: usize,
    /// Each piece is decoded in slices, so that only a slice's logits are held.
    sliced: bool,
    logit_rows: usize,
    /// How many numbers llama.cpp gives at a time: for a token, or for a pooled row.
    width: usize,
}

// SAFETY: a context may move between threads; `&mut` keeps two from using it at once.
unsafe impl Send for Context {}

impl Context {
    /// `capacity` is the most tokens of the rows that are read together.
    pub fn new(
        llama: &Llama,
        model: &LoadedModel,
        read: &Read,
        capacity: usize,
        threads: usize,
        sliced: bool,
    ) -> Result<Self> {
        let settings = &llama.setup.settings;
        let cache = if settings.kv_cache == CacheType::F32 { sys::GGML_TYPE_F32 } else { sys::GGML_TYPE_F16 };
        let (sequences, logit_rows) = (u32::from(settings.batch_rows.get()), settings.logit_rows.get());
        let (pooling, ubatch) = (pooling(read), settings.ubatch.get() as usize);
        // A pooled row must be in one micro-batch. Logits at every token of a long row would take gigabytes.
        let (ubatch, piece, outputs, width) = match read {
            Read::Whole => (ubatch * sequences as usize, capacity, capacity, 1),
            Read::Pooled(_) => (ubatch * sequences as usize, capacity, capacity, model.embedding_length()),
            Read::Top => {
                let piece = CACHE_STEP.next_multiple_of(ubatch);
                (ubatch, piece, if sliced { 2 * SLICE } else { piece }, model.vocabulary().size() as usize)
            }
            _ => (ubatch, capacity, sequences as usize * usize::from(logit_rows), model.vocabulary().size() as usize),
        };
        let watch = Box::into_raw(Box::new(Watch::new(llama.setup.device.clone())));
        let parameters = sys::llama_context_params {
            n_ctx: capacity as u32,
            n_batch: capacity as u32,
            n_ubatch: ubatch.min(capacity) as u32,
            n_seq_max: sequences,
            n_outputs_max: outputs.min(capacity) as u32,
            embeddings: pooling.is_some(),
            pooling_type: pooling.unwrap_or(sys::LLAMA_POOLING_TYPE_NONE),
            kv_unified: sequences > 1 && settings.batch_cache == BatchCache::Shared,
            n_threads: threads as i32,
            n_threads_batch: threads as i32,
            flash_attn_type: match settings.flash_attention {
                FlashAttention::Auto => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
                FlashAttention::Enabled => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
                FlashAttention::Disabled => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            },
            type_k: cache,
            type_v: cache,
            op_offload: !llama.on_cpu(),
            offload_kqv: !llama.on_cpu(),
            cb_eval: Some(observe),
            cb_eval_user_data: <*mut Watch>::cast(watch),
            // SAFETY: it only returns a struct.
            ..unsafe { sys::llama_context_default_params() }
        };
        // SAFETY: the model lives as long as the worker, and `watch` until this context is dropped.
        let Some(pointer) = NonNull::new(unsafe { sys::llama_init_from_model(model.pointer(), parameters) }) else {
            let message = format!("llama.cpp cannot make a context for {capacity} tokens");
            bail!(Failure::could_not_run(message, "free memory on the device, or use fewer --threads"));
        };
        // SAFETY: it only allocates.
        let batch = unsafe { sys::llama_batch_init(capacity as i32, 0, 1) };
        let logit_rows = logit_rows.into();
        Ok(Self { pointer, batch, watch, held: Vec::new(), spoilt: false, capacity, piece, sliced, logit_rows, width })
    }

    pub fn take_seen(&mut self) -> Seen {
        // SAFETY: no decode is running, since we hold `&mut self`.
        std::mem::take(unsafe { &mut (*self.watch).seen })
    }

    /// Each row as its own sequence from empty memory, all in one decode.
    pub fn read_fresh(&mut self, rows: &[&Sequence], meter: &Meter) -> Result<Vec<Vec<u32>>> {
        self.forget();
        self.decode(rows, 0, meter)
    }

    pub fn trace(&mut self, row: &Sequence, nodes: Range<usize>, meter: &Meter) -> Result<Trace> {
        // SAFETY: no decode is running, either time.
        unsafe { (*self.watch).tracer = Some(Tracer::new(nodes)) };
        self.read_fresh(&[row], meter)?;
        Ok(unsafe { (*self.watch).tracer.take() }.map(Tracer::finish).unwrap_or_default())
    }

    /// Keeps what the cache holds of the row's start. `in_pieces` reads the rest a step at a time, which spares
    /// the masked half of a long row's attention, and most of its memory.
    pub fn read_on(&mut self, row: &Sequence, in_pieces: bool, meter: &Meter) -> Result<Vec<Vec<u32>>> {
        let latest = row.ids.len().saturating_sub(self.logit_rows.max(prefixes::SHORTEST_TAIL));
        let mut kept = prefixes::reusable(&self.held, &row.ids).min(latest);
        // SAFETY: the context is live.
        let cut =
            || unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(self.pointer.as_ptr()), 0, kept as i32, -1) };
        if kept == 0 || self.spoilt || !cut() {
            self.forget();
            kept = 0;
        }
        let first_end = (kept + prefixes::SHORTEST_TAIL).next_multiple_of(CACHE_STEP);
        for end in (first_end..=latest).step_by(CACHE_STEP).filter(|_| in_pieces) {
            let piece = Sequence::new(row.ids[..end].to_vec(), Read::Labels(Vec::new()));
            self.decode(&[&piece], std::mem::replace(&mut kept, end), meter)?;
        }
        self.decode(&[row], kept, meter)
    }

    fn forget(&mut self) {
        // SAFETY: the context is live.
        unsafe {
            sys::llama_memory_clear(sys::llama_get_memory(self.pointer.as_ptr()), std::mem::take(&mut self.spoilt))
        };
    }

    /// The caller has checked every id against the vocabulary.
    fn decode(&mut self, rows: &[&Sequence], kept: usize, meter: &Meter) -> Result<Vec<Vec<u32>>> {
        let places =
            |(sequence, row): (usize, &&Sequence)| (kept..row.ids.len()).map(move |position| (sequence, position));
        let tokens: Vec<(usize, usize)> = rows.iter().enumerate().flat_map(places).collect();
        ensure!(tokens.len() <= self.capacity, "{} tokens do not fit a context of {}", tokens.len(), self.capacity);
        let mut read = vec![Vec::new(); rows.len()];
        let sliced = self.sliced;
        for piece in tokens.chunks(self.piece).flat_map(|piece| if sliced { slices(piece) } else { vec![piece] }) {
            self.fill_batch(rows, piece);
            meter.compute(piece.len(), || {
                // SAFETY: the batch is filled.
                let status = unsafe { sys::llama_decode(self.pointer.as_ptr(), self.batch) };
                ensure!(status == 0, "llama.cpp failed to decode {} tokens (status {status})", piece.len());
                for (slot, &(sequence, position)) in piece.iter().enumerate() {
                    read[sequence].extend(to_bits(self.numbers(rows[sequence], sequence, position, slot)?));
                }
                Ok(())
            })?;
        }
        self.spoilt = read.iter().flatten().any(|&bits| !f32::from_bits(bits).is_finite());
        self.held.clone_from(&rows[0].ids);
        Ok(read)
    }

    /// `tokens` gives each one's row and its position there.
    fn fill_batch(&mut self, rows: &[&Sequence], tokens: &[(usize, usize)]) {
        for (slot, &(sequence, position)) in tokens.iter().enumerate() {
            let row = rows[sequence];
            let is_output = match &row.read {
                Read::Labels(labels) => !labels.is_empty() && position + self.logit_rows >= row.ids.len(),
                _ => true,
            };
            // SAFETY: the batch has `capacity` slots with one sequence each, and there are no more tokens than that.
            unsafe {
                *self.batch.token.add(slot) = row.ids[position] as i32;
                *self.batch.pos.add(slot) = position as i32;
                *self.batch.n_seq_id.add(slot) = 1;
                **self.batch.seq_id.add(slot) = sequence as i32;
                *self.batch.logits.add(slot) = is_output.into();
            }
        }
        self.batch.n_tokens = tokens.len() as i32;
    }

    /// What the row wants of one token of the last decode.
    fn numbers(&self, row: &Sequence, sequence: usize, position: usize, slot: usize) -> Result<Vec<f32>> {
        let (context, is_last) = (self.pointer.as_ptr(), position + 1 == row.ids.len());
        // SAFETY: both give null, or `width` numbers that stay until the next decode.
        let output = |pooled: bool| unsafe {
            let start = match pooled {
                true => sys::llama_get_embeddings_seq(context, sequence as i32),
                false => sys::llama_get_logits_ith(context, slot as i32),
            };
            let start = NonNull::new(start).context("llama.cpp gave no output")?;
            anyhow::Ok(slice::from_raw_parts(start.as_ptr(), self.width))
        };
        Ok(match &row.read {
            Read::Top => row.read.pick(output(false)?, self.width),
            Read::Labels(labels) if is_last && !labels.is_empty() => {
                let logits = output(false)?;
                labels.iter().map(|&label| logits[label as usize]).collect()
            }
            Read::Whole | Read::Pooled(_) if is_last => output(true)?.to_vec(),
            _ => Vec::new(),
        })
    }
}

/// The last takes the remainder too, since a short slice would get other kernels.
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
        // SAFETY: each was made in `new`, and the context goes before the watch that it writes to.
        unsafe {
            sys::llama_free(self.pointer.as_ptr());
            sys::llama_batch_free(self.batch);
            drop(Box::from_raw(self.watch));
        }
    }
}
