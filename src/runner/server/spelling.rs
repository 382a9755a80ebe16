//! Between token ids and their text, for a server that knows only text.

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
    /// For a GGUF's own vocabulary.
    worker: Option<Mutex<Worker>>,
    pieces: Pieces,
    /// By the text that a server shows. Parts of characters all show alike.
    ids: HashMap<String, Vec<u32>>,
}

impl<'a> TokenTexts<'a> {
    /// From the model's vocabulary if it is named, and else from the reference's own part of that.
    pub fn new(hints: &RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let pieces = hints.reference.map(|run| run.vocabulary.clone()).unwrap_or_default();
        let mut spelling = Self { model: hints.model, worker: None, pieces, ids: HashMap::new() };
        if let Some(model) = hints.model {
            let size = match (&model.weights, &model.head) {
                (Weights::Gguf { header, .. }, _) => {
                    spelling.worker = Some(LocalOptions::default().load_vocabulary(model, timeout)?.into());
                    header.vocabulary.len()
                }
                (_, Head::Text { tokenizer: Some(tokenizer), .. }) => tokenizer.size(),
                _ => 0,
            };
            let all: Vec<u32> = (0..size as u32).collect();
            let pieces = with_vocabulary(model, spelling.worker.as_ref(), |vocabulary| vocabulary.pieces(&all))?;
            spelling.pieces = all.into_iter().zip(pieces).collect();
        }
        if spelling.pieces.is_empty() {
            let message = "this server knows tokens only by their text, and nothing here spells them";
            return Err(Failure::invalid(message, "name the model's GGUF or folder too, for its vocabulary"));
        }
        for (id, piece) in &spelling.pieces {
            spelling.ids.entry(as_shown(&String::from_utf8_lossy(&piece_bytes(piece)))).or_default().push(*id);
        }
        Ok(spelling)
    }

    /// The reference's, or for a recording the model's own.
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

    /// `None` where it is empty, or ends inside a character. `whole` is the request's text, if it has one.
    pub fn text(&self, ids: &[u32], whole: Option<&str>) -> Option<String> {
        let bytes: Vec<Vec<u8>> =
            ids.iter().map(|id| self.pieces.get(id).map(|piece| piece_bytes(piece))).collect::<Option<_>>()?;
        let text = String::from_utf8(bytes.concat()).ok().filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))?;
        // SentencePiece puts a space before a text, and the server will do so again.
        let unspaced = text.strip_prefix(' ').filter(|_| whole.is_some_and(|whole| !whole.starts_with(&text)));
        Some(unspaced.unwrap_or(&text).to_owned()).filter(|text| !text.is_empty())
    }

    /// Tokens that show alike are taken in the order in which the reference lists them. With no reference, such a
    /// list cannot be read.
    pub fn identify(&self, listed: Vec<(String, f64)>, expected: Option<&Answer>) -> Option<Probabilities> {
        let likely: Vec<u32> = expected.into_iter().flat_map(|answer| answer.top_ids()).collect();
        let mut list = Probabilities::new();
        for (rank, (text, p)) in (0..).zip(listed) {
            let alike = self.ids.get(&as_shown(&text)).map_or(&[][..], Vec::as_slice);
            let unused = |id: &&u32| alike.contains(id) && !list.contains_key(&id.to_string());
            let id = likely.iter().find(unused).or(alike.first().filter(|only| alike.len() == 1 && unused(only)));
            list.insert(id.copied().or(expected.map(|_| UNKNOWN_TOKENS + rank))?.to_string(), p);
        }
        Some(list)
    }
}

/// Ollama drops a closing NUL. Libraries differ in how many replacement characters they write for stray bytes.
fn as_shown(text: &str) -> String {
    let mut characters: Vec<char> = text.trim_end_matches('\0').chars().collect();
    characters.dedup_by(|a, b| a == b && *a == char::REPLACEMENT_CHARACTER);
    characters.into_iter().collect()
}
