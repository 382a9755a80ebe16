//! What a language model's run settles before its first case: each request's continuation, and the context size.

use super::local::Local;
use super::worker::{Worker, request};
use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::settings;
use crate::settings::{Engine, Key};
use crate::task::{Case, Read, Request, Scoring, Sequence};
use crate::util::{Failure, Result};

/// llama.cpp rounds a context up to a multiple of this.
const CONTEXT_STEP: usize = 256;
const USUAL_CONTEXT: usize = 8192;

impl Local<'_> {
    /// A check takes the reference's continuations. A recording has no reference, and finds them.
    pub(super) fn prepare_language_model(&mut self, cases: &[Case]) -> Result<()> {
        if !self.model.task().is_causal() {
            return self.set_context(cases);
        }
        let recorded = self.reference.iter().flat_map(|run| &run.results);
        self.continuations = recorded.map(|result| (result.request_sha256.clone(), result.continuation())).collect();
        self.set_context(cases)?;
        for Case { request, .. } in cases.iter().filter(|_| self.reference.is_none()) {
            if Scoring::of(request).max_tokens() > 0 && !self.continuations.contains_key(request.sha256()) {
                let continuation = self.continue_greedily(request)?;
                self.continuations.insert(request.sha256().to_owned(), continuation);
            }
        }
        Ok(())
    }

    pub(super) fn tokens_to_generate(&self, request: &Request, prompt: usize) -> usize {
        if self.reference.is_some() || !self.model.task().is_causal() {
            return 0;
        }
        Scoring::of(request).max_tokens().min(self.model.max_length().saturating_sub(prompt))
    }

    /// The KV cache only drafts. A token is kept if a pass without the cache picks it too.
    fn continue_greedily(&self, request: &Request) -> Result<Vec<u32>> {
        let Ok(mut plan) = self.plan(request) else { return Ok(Vec::new()) };
        let mut ids = plan.sequences.swap_remove(0).ids;
        let (prompt, mut worker) = (ids.len(), Worker::lock(&self.worker));
        let end = prompt + self.tokens_to_generate(request, prompt);
        while ids.len() < end {
            let draft = match end - ids.len() - 1 {
                0 => Vec::new(),
                count => {
                    request!(worker, WorkerRequest::Draft { ids: ids.clone(), count }, WorkerResponse::Tokenized(ids) => ids)?
                }
            };
            let sequence =
                Sequence::new([&ids[..], &draft].concat(), Read::Top { first: ids.len() - 1, stepwise: false });
            let verify = WorkerRequest::RunPath { batches: vec![vec![sequence]], extra_padding: false };
            let bits = request!(worker, verify, WorkerResponse::Forwarded(logits, _) => logits.bits.concat())?;
            for (place, top) in bits.chunks(bits.len() / (draft.len() + 1)).enumerate() {
                let [token, probability] = [top[0], top[1]].map(f32::from_bits);
                if !probability.is_finite() || self.model.end_tokens.contains(&(token as u32)) {
                    return Ok(ids.split_off(prompt));
                }
                ids.push(token as u32);
                if draft.get(place) != ids.last() {
                    break;
                }
            }
        }
        Ok(ids.split_off(prompt))
    }

    /// Fixes a GGUF language model's context size for the whole run, since a model's answers can depend on it.
    fn set_context(&mut self, cases: &[Case]) -> Result<()> {
        let stated = self.setup.settings.context.0.map(|tokens| tokens.get() as usize);
        if self.model.weights.engine() != Engine::Llama || !(self.model.task().is_causal() || stated.is_some()) {
            return Ok(());
        }
        let length = |Case { request, .. }: &Case| {
            let tokens = self.plan(request).ok()?.sequences.iter().map(|sequence| sequence.ids.len()).max()?;
            Some(tokens + self.tokens_to_generate(request, tokens))
        };
        let skipped = self.skipped_long_cases();
        let longest = cases.iter().filter(|case| !skipped.contains_key(&case.id)).filter_map(length).max().unwrap_or(1);
        let recorded = self.reference.map(|run| run.runtime.setting(Key::Context).filter(|&it: &usize| it >= longest));
        let tokens = match (stated, recorded) {
            (Some(tokens), _) if tokens < longest => {
                let message = format!("--set context={tokens} is too small for a request of {longest} tokens");
                return Err(Failure::usage(
                    message,
                    "raise it, lower --max-length, or leave out the long prompt with --skip-path long-context",
                ));
            }
            (Some(tokens), _) | (None, Some(Some(tokens))) => tokens,
            // A reference that does not say was made with no more than its requests need.
            (None, Some(None)) => longest.next_multiple_of(CONTEXT_STEP),
            (None, None) => self.model.max_length().min(USUAL_CONTEXT).max(longest),
        };
        let runtime = &mut self.observed.runtime;
        runtime.settings.insert(Key::Context.name().into(), tokens.to_string());
        settings::add_context(&mut runtime.server_settings, tokens);
        request!(Worker::lock(&self.worker), WorkerRequest::SetContext(tokens), WorkerResponse::Loaded => ())
    }
}
