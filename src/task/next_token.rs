//! `next-token`: the top-k next tokens at each position of a text and of its continuation. A check is fed the
//! reference's continuation, so one difference cannot snowball into a different text.

use std::num::NonZeroUsize;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::answer::{Answer, Answers, Reply, Values};
use super::definition::{Definition, Output, TextModel, USUAL, Unit, read_tokens};
use super::numbers::{UNKNOWN_TOKENS, finite};
use super::plan::Plan;
use super::sequence::Read;
use super::top_list::TopList;
use super::unplanned::Planned;
use super::vocabulary::{NO_TOKENS, Text, Vocabulary};
use super::words::{Texts, Words};
use crate::task::Request;
use crate::util::{Failure, Result};

pub const DEFINITION: Definition = Definition {
    name: "next-token",
    keys: &["text", "messages"],
    options: &["max_tokens", "score_last"],
    request: r#"{"text": TEXT}, or {"messages": [{"role": ROLE, "content": TEXT}, ...]}"#,
    answer: r#"{"tokens": [id, ...], "top": [{"ID": p, ...}, ...]}"#,
    builtin_requests: &[
        include_str!("../../fixtures/requests/passages.jsonl"),
        include_str!("../../fixtures/requests/prompts.jsonl"),
    ],
    check_request: |request| Prompt::of(request).and(request.parse::<Scoring>()).map(drop),
    read_answer,
    unit: Unit::Token,
    output: Output::VocabularyLogits,
    plan,
    words: Words {
        unit: "token position",
        prediction: "top token",
        option: "next token",
        options_shown: 5,
        mark: "each top-k token",

        name_option: name_token,
        ..Words::LABELS
    },
    ..USUAL
};

/// More built-in requests, for a model that has a chat template.
pub const CHATS: &str = include_str!("../../fixtures/requests/chats.jsonl");

/// How long a chat's continuation is, unless it has `max_tokens`.
const CHAT_TOKENS: usize = 16;

/// Which positions of a request are scored.
#[derive(Default, Deserialize)]
pub struct Scoring {
    max_tokens: Option<usize>,
    score_last: Option<NonZeroUsize>,
    messages: Option<IgnoredAny>,
}

impl Scoring {
    pub fn of(request: &Request) -> Self {
        request.parse().unwrap_or_default()
    }

    /// How many tokens `record` generates.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(if self.messages.is_some() { CHAT_TOKENS } else { 0 })
    }

    /// The first position that is scored, in a prompt of this many tokens.
    pub fn first(&self, prompt: usize) -> usize {
        self.score_last.map_or(0, |last| prompt.saturating_sub(last.get()))
    }
}

enum Prompt {
    Text(String),
    Messages(Vec<Map<String, Value>>),
}

impl Prompt {
    fn of(request: &Request) -> Result<Self> {
        #[derive(Deserialize)]
        struct Asked {
            text: Option<String>,
            messages: Option<Vec<Map<String, Value>>>,
        }
        let problem = match request.parse()? {
            Asked { text: Some(text), messages: None } => return Ok(Self::Text(text)),
            Asked { text: None, messages: Some(messages) } => {
                if !messages.is_empty()
                    && messages.iter().all(|it| it.contains_key("role") && it.contains_key("content"))
                {
                    return Ok(Self::Messages(messages));
                }
                "\"messages\" needs a message, and each message a \"role\" and a \"content\""
            }
            _ => "it needs either \"text\" or \"messages\"",
        };
        Err(Failure::invalid(problem, "correct the request"))
    }
}

fn plan<'a>(model: &'a TextModel, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'a>> {
    let text = match (Prompt::of(request)?, &model.chat) {
        (Prompt::Text(text), _) => Text::Single(text),
        (Prompt::Messages(messages), Some(chat)) => chat.prompt(&messages)?,
        (Prompt::Messages(_), None) => {
            let message = "the request has \"messages\", and the model has no chat template";
            return Err(Failure::invalid(message, "pass the whole prompt as \"text\"").into());
        }
    };
    let encoded = vocabulary.encode(text)?;
    let prompt = encoded.ids.len();
    let read = Read::Top { first: Scoring::of(request).first(prompt), stepwise: false };
    Ok(Plan::new(vec![encoded.into_sequence(read)?], move |rows, numbers| {
        let (ids, first) = (&rows[0].ids, if let Read::Top { first, .. } = rows[0].read { first } else { 0 });
        finite(&numbers[0])?;
        // Parsed from its text, so that the file holds only a float32's digits.
        let entry = |pair: &[f32]| (pair[0] as u32, pair[1].to_string().parse().expect("it is finite"));
        let lists =
            numbers[0].chunks(numbers[0].len() / (ids.len() - first)).map(|list| list.chunks(2).map(entry).collect());
        Ok(answers(ids, first, prompt, lists.map(Some)))
    }))
}

/// `lists` starts at the position `first`. The tokens after the first `prompt` are the continuation.
fn answers(tokens: &[u32], first: usize, prompt: usize, lists: impl IntoIterator<Item = Option<TopList>>) -> Answers {
    let answer = |(place, top): (usize, Option<_>)| {
        let values = top.map_or(Values::Unasked, Values::Top);
        (place.to_string(), Answer { token: Some(tokens[place]), is_generated: place >= prompt, ..values.into() })
    };
    (first..tokens.len()).zip(lists).map(answer).collect()
}

/// `lists` has the top-k after each token, or `None` for a position that was not sent to the server. The last
/// `generated` tokens are the continuation.
pub fn top_lists(request: &Request, tokens: &[u32], generated: usize, lists: Vec<Option<TopList>>) -> Reply {
    let prompt = tokens.len().saturating_sub(generated);
    let first = Scoring::of(request).first(prompt);
    if prompt == 0 {
        Reply::Refusal(NO_TOKENS.into())
    } else {
        Reply::Answers(answers(tokens, first, prompt, lists.into_iter().skip(first)))
    }
}

fn read_answer(request: &Request, reply: &Value) -> Option<Reply> {
    let read_list = |list: &Value| -> Option<TopList> {
        list.as_object()?.iter().map(|(id, p)| Some((id.parse().ok()?, p.as_f64()?))).collect()
    };
    let lists: Option<Vec<_>> = reply.get("top")?.as_array()?.iter().map(read_list).collect();
    let generated = reply["generated"].as_u64().unwrap_or(0) as usize;
    // The lists for the positions that are not scored may be left out.
    let lengths = |tokens: &[u32]| {
        tokens.len() - Scoring::of(request).first(tokens.len().saturating_sub(generated))..=tokens.len()
    };
    Some(match (read_tokens(reply), lists) {
        (None, _) => Reply::Fault("\"tokens\" is not a list of token ids".into()),
        (_, None) => {
            Reply::Fault("\"top\" has a key that is not a token id, or a value that is not a finite number".into())
        }
        (Some(tokens), Some(lists)) if !lengths(&tokens).contains(&lists.len()) => Reply::Fault(format!(
            "\"top\" has {} lists for {} tokens, and needs one after each",
            lists.len(),
            tokens.len()
        )),
        (Some(tokens), Some(lists)) => {
            let left_out = std::iter::repeat_n(None, tokens.len() - lists.len());
            top_lists(request, &tokens, generated, left_out.chain(lists.into_iter().map(Some)).collect())
        }
    })
}

fn name_token(texts: &dyn Texts, id: &str) -> String {
    match id.parse().ok().map(|id: u32| (id, texts.of_token(id))) {
        Some((UNKNOWN_TOKENS.., _)) => "an unknown token".to_owned(),
        Some((_, Some(text))) if !text.contains(char::REPLACEMENT_CHARACTER) => format!("\"{text}\""),
        _ => format!("token {id}"),
    }
}
