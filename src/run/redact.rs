//! Removes the text of requests from a run, or restores it. A redacted run can still be compared with any other.

use std::borrow::Cow;
use std::collections::HashMap;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use speck_cipher::Speck32_64;
use speck_cipher::cipher::{BlockCipherDecrypt, BlockCipherEncrypt};

use super::context::RunContext;
use super::imports::payload_sha256;
use super::migrate::permute_as_format_2;
use super::{CaseResult, Run};
use crate::task::arrays::{Array, DType, StoredArray, hidden_string};
use crate::task::{Answer, Case, Kind, Outline, Probabilities, Request, Values};
use crate::util::{Failure, Outcome, REDACTED, files};

/// The placeholder for the name of a choice's option, which is part of the request's text.
pub fn hidden_name(request_sha256: &str, name: &str) -> String {
    format!("#{}", &files::sha256(format!("{request_sha256}{name}"))[..12])
}

/// The format of a redacted run whose answers contain token ids. Format 2 encrypted them differently.
pub(super) const ENCRYPTED_TOKENS_FORMAT: u32 = 3;

/// Token ids reveal the text, so they are encrypted: a hash could be reversed by trying the whole vocabulary. The key
/// is derived from the request, which a redacted run omits, so two runs of the same request can still be compared. Each
/// position has its own key, which hides repeated tokens.
fn convert_token_ids(result: &mut CaseResult, request: &Request, is_legacy: bool, hide: bool) {
    let secret = format!("token ids of {}", request.json().dumps());
    let (mac, legacy_key) =
        (Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("any length will do"), Sha256::digest(&secret));
    let on_paths = result.paths.values_mut().flat_map(|path| &mut path.answers);
    for (id, answer) in result.answers.iter_mut().chain(on_paths) {
        let position: u32 = id.parse().unwrap_or(0);
        let key = mac.clone().chain_update(position.to_le_bytes()).finalize().into_bytes();
        let cipher = Speck32_64::new_from_slice(&key[..8]).expect("its key has 64 bits");
        let convert = |id: u32| {
            let mut block = id.to_le_bytes().into();
            match (is_legacy, hide) {
                (true, _) => return permute_as_format_2(&legacy_key, position, id, hide),
                (false, true) => cipher.encrypt_block(&mut block),
                (false, false) => cipher.decrypt_block(&mut block),
            }
            u32::from_le_bytes(block.into())
        };
        answer.token = answer.token.map(convert);
        if let Values::Top(list) = &mut answer.values {
            *list = list.entries().iter().map(|&(id, p)| (convert(id), p)).collect();
        }
    }
    result.answers.spool();
}

/// A graph's output of strings may repeat its input.
fn hide_strings(result: &mut CaseResult) {
    let on_paths = result.paths.values_mut().flat_map(|path| path.answers.values_mut());
    for answer in result.answers.values_mut().chain(on_paths) {
        let Some(output) = answer.tensor().filter(|output| output.dtype == DType::String) else { continue };
        let hide =
            |array: Array| Array::of_strings(array.shape.clone(), array.strings().into_iter().map(hidden_string));
        let hidden = output.load().and_then(hide).and_then(StoredArray::new);
        answer.values = hidden.map_or(Values::Unasked, |array| Values::Tensor(array.into()));
    }
}

impl Run {
    /// Redacts the run with the cipher that `legacy_tokens` selects, to match another run. Returns false if it is
    /// already redacted with the other cipher and `cases` does not contain all its requests.
    pub fn redact_like(&mut self, legacy_tokens: bool, cases: &[Case]) -> bool {
        if self.redacted && self.legacy_tokens != legacy_tokens && self.task.is_per_token() {
            self.adopt_requests(cases.iter().cloned());
            if self.redacted {
                return false;
            }
        }
        self.legacy_tokens = legacy_tokens;
        self.redact();
        true
    }

    /// For a run that was saved without `--redact`: its messages may quote anything.
    pub(super) fn redact_messages(&mut self) {
        let faults = self.results.iter_mut().flat_map(|result| {
            result.fault.iter_mut().chain(result.paths.values_mut().filter_map(|path| path.fault.as_mut()))
        });
        faults.for_each(|fault| *fault = format!("the reply was invalid: {REDACTED}"));
        if let Some(error) = self.error.as_mut().filter(|error| error.outcome == Outcome::Invalid) {
            (error.message, error.next) =
                (format!("an input was invalid: {REDACTED}"), "read that host's own report".into());
        }
    }

    /// A server may return anything as a label, so one that the reference lacks may be the request's text.
    pub fn redact_labels_unknown_to(&mut self, reference: &Run) {
        fn labels(answer: &mut Answer) -> Option<&mut Probabilities> {
            match &mut answer.values {
                Values::Distribution(_, labels) | Values::Independent(labels) | Values::Numbers(labels) => Some(labels),
                _ => None,
            }
        }
        let mut first =
            reference.answers().find(|answer| answer.is_asked() && !self.task.has_questions()).map(Cow::into_owned);
        let Some(known) = first.as_mut().and_then(labels) else { return };
        let hide = |(place, name): (usize, String)| if known.contains_key(&name) { name } else { format!("#{place}") };
        self.labels = std::mem::take(&mut self.labels).into_iter().enumerate().map(hide).collect();
        for result in &mut self.results {
            for labels in result.answers.values_mut().filter_map(labels) {
                *labels = labels.drain(..).enumerate().map(|(place, (name, p))| (hide((place, name)), p)).collect();
            }
            result.answers.spool();
        }
    }

    pub fn redact(&mut self) {
        if let Some(error) = &mut self.error {
            error.detail = None;
        }
        self.runtime.log = None;
        if std::mem::replace(&mut self.redacted, true) {
            return;
        }
        self.vocabulary = Default::default();
        if self.task.is_per_token() && !self.legacy_tokens {
            self.format_version = ENCRYPTED_TOKENS_FORMAT;
        }
        for result in &mut self.results {
            let request = result.request.take();
            // Another program's refusal may quote the request.
            result.refusal = result.refusal.take().map(|_| REDACTED.to_owned());
            if self.task.takes_tensors() {
                hide_strings(result);
            }
            // In other tasks, the labels come from the model and reveal nothing about the request.
            if !self.task.has_questions() {
                request.iter().for_each(|request| convert_token_ids(result, request, self.legacy_tokens, true));
                continue;
            }
            for answer in result.answers.values_mut() {
                if let Values::Distribution(Kind::Choice, options) = &mut answer.values {
                    *options =
                        options.drain(..).map(|(name, p)| (hidden_name(&result.request_sha256, &name), p)).collect();
                }
            }
            result.answers.spool();
        }
    }

    /// Restores missing requests from `cases`, for each result whose id and hash match.
    pub fn adopt_requests(&mut self, cases: impl IntoIterator<Item = Case>) {
        let mut by_id: HashMap<String, Request> = cases.into_iter().map(|case| (case.id, case.request)).collect();
        for result in self.results.iter_mut().filter(|result| result.request.is_none()) {
            let hash = result.request_sha256.clone();
            let matches = |request: &Request| request.sha256() == hash || payload_sha256(request) == hash;
            let Some(request) = by_id.remove(&result.id).filter(matches) else { continue };
            if self.redacted && !self.task.has_questions() {
                convert_token_ids(result, &request, self.legacy_tokens, false);
            }
            for (id, outline) in request.outline() {
                let values = result.answers.get_mut(&id).map(|answer| &mut answer.values);
                let (Some(Values::Distribution(_, options)), Some(Outline { keys, .. })) = (values, outline) else {
                    continue;
                };
                let find = |key: &String| options.get(key).or_else(|| options.get(&hidden_name(&hash, key))).copied();
                let named = keys.iter().map(|key| Some((key.clone(), find(key)?))).collect::<Option<_>>();
                if let Some(named) = named.filter(|_| keys.len() == options.len()) {
                    *options = named;
                }
            }
            result.answers.spool();
            result.set_request(request);
        }
        self.redacted &= self.results.iter().any(|result| result.request.is_none());
        if !self.redacted {
            self.format_version = self.plain_format();
        }
    }
}

/// Makes the runs comparable with the reference when some are redacted or were saved without their requests.
pub fn align(reference: &mut Run, runs: &mut [Run]) {
    if reference.redacted || runs.iter().any(|run| run.redacted) {
        let all = || [&*reference].into_iter().chain(&*runs);
        let legacy_tokens = all().find(|run| run.redacted).is_some_and(|run| run.legacy_tokens);
        let cases = all().find_map(|run| run.cases().ok().filter(|cases| !cases.is_empty())).unwrap_or_default();
        reference.redact_like(legacy_tokens, &cases);
        for run in runs {
            if !run.redact_like(legacy_tokens, &cases) {
                let message = "this run and the others were redacted by releases that encrypt token ids differently";
                let next = "run the check again against this reference, or add one run that is not redacted";
                *run = RunContext::named(&run.label).failed(Failure::invalid(message, next));
            }
        }
        return;
    }
    for run in runs {
        if reference.results.iter().chain(&run.results).any(|result| result.request.is_none()) {
            reference.adopt_requests(run.results.iter().filter_map(CaseResult::case));
            run.adopt_requests(reference.results.iter().filter_map(CaseResult::case));
        }
    }
}
