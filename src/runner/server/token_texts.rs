//! Converts between token ids and text, for a server whose API has only text.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use super::hints::RequestHints;
use super::http::{HttpResult, Stop};
use crate::model::{Head, Model, Weights};
use crate::run::CaseResult;
use crate::runner::options::LocalOptions;
use crate::runner::worker::{Worker, with_vocabulary};
use crate::task::{Answer, Case, Pieces, Probabilities, UNKNOWN_TOKENS, Unplanned, piece_bytes};
use crate::util::{Failure, Result};

pub struct TokenTexts<'a> {
    model: Option<&'a Model>,
    /// Runs the tokenizer embedded in a GGUF.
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
            let size = match (&model.weights, &model.head) {
                (Weights::Gguf { header, .. }, _) => {
                    texts.worker = Some(LocalOptions::default().load_vocabulary(model, timeout)?.into());
                    header.vocabulary.len()
                }
                (_, Head::Text { tokenizer: Some(tokenizer), .. }) => tokenizer.size(),
                _ => 0,
            };
            let all: Vec<u32> = (0..size as u32).collect();
            let pieces = with_vocabulary(model, texts.worker.as_ref(), |vocabulary| vocabulary.pieces(&all))?;
            texts.pieces = all.into_iter().zip(pieces).collect();
        }
        if texts.pieces.is_empty() {
            let message = "this server returns tokens only as text, and there is no vocabulary to map them to ids";
            return Err(Failure::invalid(message, "also pass the model's GGUF file or folder"));
        }
        for (id, piece) in &texts.pieces {
            texts.ids.entry(as_shown(&String::from_utf8_lossy(&piece_bytes(piece)))).or_default().push(*id);
        }
        Ok(texts)
    }

    /// The case's token ids: from the reference, or from the model's tokenizer when recording.
    pub fn tokens(&self, case: &Case, expected: Option<&CaseResult>) -> HttpResult<Vec<u32>> {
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
    pub fn text(&self, ids: &[u32], whole: Option<&str>) -> Option<String> {
        let bytes: Vec<Vec<u8>> =
            ids.iter().map(|id| self.pieces.get(id).map(|piece| piece_bytes(piece))).collect::<Option<_>>()?;
        let text = String::from_utf8(bytes.concat()).ok().filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))?;
        // SentencePiece adds a leading space, and the server would add it again.
        let unspaced = text.strip_prefix(' ').filter(|_| whole.is_some_and(|whole| !whole.starts_with(&text)));
        Some(unspaced.unwrap_or(&text).to_owned()).filter(|text| !text.is_empty())
    }

    /// Maps a top-k list from text to token ids. Tokens with the same text are assigned in the reference's order.
    /// Without a reference, such a list is ambiguous and the result is `None`.
    pub fn identify(&self, listed: Vec<(String, f64)>, expected: Option<&Answer>) -> Option<Probabilities> {
        let expected_ids: Vec<u32> = expected.into_iter().flat_map(|answer| answer.top_ids()).collect();
        let mut list = Probabilities::new();
        for (rank, (text, p)) in (0..).zip(listed) {
            let alike = self.ids.get(&as_shown(&text)).map_or(&[][..], Vec::as_slice);
            let unused = |id: &&u32| alike.contains(id) && !list.contains_key(&id.to_string());
            let id = expected_ids.iter().find(unused).or(alike.first().filter(|only| alike.len() == 1 && unused(only)));
            list.insert(id.copied().or(expected.map(|_| UNKNOWN_TOKENS + rank))?.to_string(), p);
        }
        Some(list)
    }
}

/// Ollama drops a trailing NUL. Libraries differ in how many replacement characters they write for invalid bytes.
fn as_shown(text: &str) -> String {
    let mut characters: Vec<char> = text.trim_end_matches('\0').chars().collect();
    characters.dedup_by(|a, b| a == b && *a == char::REPLACEMENT_CHARACTER);
    characters.into_iter().collect()
}
