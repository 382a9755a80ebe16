//! Converts between token ids and text, for a server whose API has only text.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use indexmap::IndexMap;

use super::completion::{Candidate, Completion};
use super::generator::by_id;
use super::hints::{RequestHints, member};
use super::http::{HttpResult, Stop};
use crate::model::{Model, Weights};
use crate::run::CaseResult;
use crate::runner::options::LocalOptions;
use crate::runner::worker::{Worker, with_vocabulary};
use crate::task::{
    Answer, Case, Pieces, Reply, TopList, UNKNOWN_TOKENS, Unplanned, looks_special, piece_bytes, top_lists,
};
use crate::util::{Failure, Result};

pub struct TokenTexts<'a> {
    model: Option<&'a Model>,
    /// Tokenizes for a model that has no tokenizer.json.
    worker: Option<Mutex<Worker>>,
    pieces: Pieces,
    /// Token ids by the text that a server shows for them. Tokens that hold part of a character all look the same.
    ids: HashMap<String, Vec<u32>>,
}

impl<'a> TokenTexts<'a> {
    /// Uses the model's vocabulary if a model was given, or else the subset that is stored in the reference.
    pub fn new(hints: &RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let pieces = hints.reference.map(|run| run.vocabulary.clone()).unwrap_or_default();
        let mut texts = Self { model: hints.model, worker: None, pieces, ids: HashMap::new() };
        if let Some(model) = hints.model {
            let size = match (model.tokenizer(), &model.weights) {
                (Some(tokenizer), _) => tokenizer.size(),
                (None, Weights::Gguf { header, .. }) => header.vocabulary.len(),
                (None, Weights::Torch(checkpoint)) => checkpoint.vocabulary_size,
                (None, Weights::Onnx { .. }) => 0,
            };
            if model.tokenizer().is_none() {
                texts.worker = Some(LocalOptions::default().load_vocabulary(model, timeout)?.into());
            }
            let all: Vec<u32> = (0..size as u32).collect();
            let pieces = with_vocabulary(model, texts.worker.as_ref(), |vocabulary| vocabulary.pieces(&all))?;
            texts.pieces = all.into_iter().zip(pieces).collect();
        }
        if texts.pieces.is_empty() {
            let message = "this server returns tokens only as text, and there is no vocabulary to map them to ids";
            return Err(Failure::invalid(message, "also pass the model's GGUF file or folder"));
        }
        for (id, piece) in texts.pieces.iter() {
            texts.ids.entry(as_shown(&String::from_utf8_lossy(&piece_bytes(piece)))).or_default().push(id);
        }
        Ok(texts)
    }

    /// The case's token ids: from the reference, or from the model's tokenizer when recording.
    fn tokens(&self, case: &Case, expected: Option<&CaseResult>) -> HttpResult<Vec<u32>> {
        let (None, Some(model)) = (expected, self.model) else {
            if let Some(why) = expected.and_then(|result| result.refusal.clone()) {
                return Err(Stop::Refused(why));
            }
            return Ok(expected
                .into_iter()
                .flat_map(|result| result.answers.values())
                .filter_map(|it| it.token)
                .collect());
        };
        match with_vocabulary(model, self.worker.as_ref(), |vocabulary| model.planner().plan(&case.request, vocabulary))
        {
            Ok(mut plan) => Ok(plan.sequences.swap_remove(0).ids),
            Err(Unplanned::Refused(refusal)) => Err(Stop::Refused(refusal.0)),
            Err(Unplanned::Failed(failure)) => Err(failure.into()),
        }
    }

    /// Detokenizes `ids`. `None` if the text is empty or ends inside a character. `whole` is the request's text, if
    /// any.
    fn text(&self, ids: &[u32], whole: Option<&str>) -> Option<String> {
        let text = self.detokenize(ids).filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))?;
        // SentencePiece adds a leading space, and the server would add it again.
        let unspaced = text.strip_prefix(' ').filter(|_| whole.is_some_and(|whole| !whole.starts_with(&text)));
        Some(unspaced.unwrap_or(&text).to_owned()).filter(|text| !text.is_empty())
    }

    /// `None` if a token is unknown. Part of a character is U+FFFD.
    pub fn detokenize(&self, ids: &[u32]) -> Option<String> {
        let bytes = ids.iter().map(|id| self.pieces.get(*id).map(piece_bytes)).collect::<Option<Vec<_>>>()?;
        Some(String::from_utf8_lossy(&bytes.concat()).into_owned())
    }

    /// Maps a top-k list from bytes to token ids. Tokens that look the same are assigned in the reference's order.
    /// Without a reference, such a list is ambiguous and the result is `None`.
    pub fn identify(&self, top: &[Candidate], expected: Option<&Answer>) -> Option<TopList> {
        if let Some(list) = by_id(top) {
            return Some(list);
        }
        let expected_ids: Vec<u32> = expected.into_iter().flat_map(|answer| answer.top_ids()).collect();
        let mut list = IndexMap::new();
        for (rank, Candidate { bytes, p, .. }) in (0..).zip(top) {
            let mut alike = self.ids.get(&as_shown(&String::from_utf8_lossy(bytes))).cloned().unwrap_or_default();
            let is_exact = |id: &u32| self.pieces.get(*id).is_some_and(|piece| piece_bytes(piece) == *bytes);
            if str::from_utf8(bytes).is_err() && alike.iter().any(is_exact) {
                alike.retain(is_exact);
            }
            // A server may show a special token as no text at all.
            let is_special = |id: &&u32| self.pieces.get(**id).is_some_and(|it| bytes.is_empty() && looks_special(it));
            alike.extend(expected_ids.iter().filter(is_special));
            let unused = |id: &&u32| alike.contains(id) && !list.contains_key(*id);
            let id = expected_ids.iter().find(unused).or(alike.first().filter(|only| alike.len() == 1 && unused(only)));
            list.insert(id.copied().or(expected.map(|_| UNKNOWN_TOKENS + rank))?, *p);
        }
        Some(list.into_iter().collect())
    }

    /// Sends each chosen prefix of a prompt as text. `ask` gets it and its last position, and returns a completion
    /// whose first step has the top-k there. That is used only if the server tokenized the prefix to the same length.
    pub fn prompt_positions(
        &self,
        hints: &RequestHints,
        case: &Case,
        ask: impl Fn(&str, usize) -> HttpResult<Option<Completion>>,
    ) -> HttpResult<Reply> {
        let expected = hints.expected(case);
        // The reference has only the last tokens of a long prompt, and this server cannot tell us the others.
        if let Some(long) = expected.filter(|result| result.first_position() > 0) {
            return Ok(Reply::Answers(long.unasked()));
        }
        let (ids, generated) = (self.tokens(case, expected)?, hints.continuation(case).len());
        let text = member(&case.request, "text");
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let usable = ids.len() - usize::from(Some(ids.len()) == hints.max_length() && ids.len() > 1);
        let (chosen, mut lists, mut added) =
            (hints.positions(case, ids.len() - generated, usable), vec![None; ids.len()], 0);
        for position in (0..usable).filter(|&position| chosen(position)) {
            let Some(prompt) = self.text(&ids[added.min(position + 1)..=position], text.as_str()) else { continue };
            let Some(Completion { steps, prompt_tokens, .. }) = ask(&prompt, position)? else { continue };
            match prompt_tokens.filter(|&counted| counted != position + 1) {
                None => {
                    let expected = expected.and_then(|result| result.answers.values().nth(position));
                    lists[position] = steps.first().and_then(|step| self.identify(&step.top, expected));
                }
                // The server adds its own BOS to every prompt.
                Some(2) if position == 0 && text.as_str().is_none_or(|text| !text.starts_with(&prompt)) => added = 1,
                Some(counted) if text == prompt => {
                    let counts = format!("{counted} tokens, expected {}", position + 1);
                    return Err(Stop::Fault(format!("the server tokenized differently or truncated: {counts}")));
                }
                // A prefix may tokenize differently from the whole text.
                Some(_) => {}
            }
        }
        Ok(top_lists(&case.request, &ids, generated, lists))
    }
}

/// Ollama drops a trailing NUL. Libraries differ in how many replacement characters they write for invalid bytes.
fn as_shown(text: &str) -> String {
    let mut characters: Vec<char> = text.trim_end_matches('\0').chars().collect();
    characters.dedup_by(|a, b| a == b && *a == char::REPLACEMENT_CHARACTER);
    characters.into_iter().collect()
}
