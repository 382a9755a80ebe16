//! `next-token`: the top-k next tokens at each position of a text. Nothing is generated, so one difference cannot
//! snowball into a different text.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::answer::{Answer, Answers, Probabilities, Reply, Values};
use super::definition::{Definition, Output, TextModel, USUAL, Unit, read_tokens};
use super::numbers::{UNKNOWN_TOKENS, finite};
use super::plan::{Plan, Planned};
use super::sequence::Read;
use super::vocabulary::{NO_TOKENS, Text, Vocabulary};
use super::words::{Texts, Words};
use crate::task::Request;
use crate::util::{Failure, Result};

pub const DEFINITION: Definition = Definition {
    name: "next-token",
    keys: &["text", "messages"],
    request: r#"{"text": TEXT}, or {"messages": [{"role": ROLE, "content": TEXT}, ...]}"#,
    answer: r#"{"tokens": [id, ...], "top": [{"ID": p, ...}, ...]}"#,
    builtin_requests: &[include_str!("../../fixtures/requests/passages.jsonl")],
    check_request: |request| Prompt::of(request).map(drop),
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
        (Prompt::Messages(messages), Some(chat)) => Text::Prompt(chat.render(&messages)?),
        (Prompt::Messages(_), None) => {
            let message = "the request has \"messages\", and the model has no chat template";
            return Err(Failure::invalid(message, "pass the whole prompt as \"text\"").into());
        }
    };
    Ok(Plan::new(vec![vocabulary.encode(text)?.into_sequence(Read::EVERY_TOP)?], |rows, numbers| {
        let (ids, first) = (&rows[0].ids, if let Read::Top { first, .. } = rows[0].read { first } else { 0 });
        finite(&numbers[0])?;
        // Parsed from its text, so that the file holds only a float32's digits.
        let entry = |pair: &[f32]| ((pair[0] as u32).to_string(), pair[1].to_string().parse().expect("it is finite"));
        let lists =
            numbers[0].chunks(numbers[0].len() / (ids.len() - first)).map(|list| list.chunks(2).map(entry).collect());
        Ok(answers(ids, first, lists.map(Some)))
    }))
}

/// `lists` starts at the position `first`.
fn answers(tokens: &[u32], first: usize, lists: impl IntoIterator<Item = Option<Probabilities>>) -> Answers {
    let answer = |(top, &token): (Option<_>, &u32)| Answer {
        token: Some(token),
        ..top.map_or(Values::Unasked, Values::Top).into()
    };
    (first..).map(|place: usize| place.to_string()).zip(lists.into_iter().zip(&tokens[first..]).map(answer)).collect()
}

/// `lists` has the top-k after each token, or `None` for a position that was not sent to the server.
pub fn top_lists(tokens: &[u32], lists: Vec<Option<Probabilities>>) -> Reply {
    if tokens.is_empty() { Reply::Refusal(NO_TOKENS.into()) } else { Reply::Answers(answers(tokens, 0, lists)) }
}

fn read_answer(_: &Request, reply: &Value) -> Option<Reply> {
    let read_list = |list: &Value| -> Option<Probabilities> {
        list.as_object()?.iter().map(|(id, p)| Some((id.parse::<u32>().ok()?.to_string(), p.as_f64()?))).collect()
    };
    let lists: Option<Vec<_>> = reply.get("top")?.as_array()?.iter().map(read_list).collect();
    Some(match (read_tokens(reply), lists) {
        (None, _) => Reply::Fault("\"tokens\" is not a list of token ids".into()),
        (_, None) => {
            Reply::Fault("\"top\" has a key that is not a token id, or a value that is not a finite number".into())
        }
        (Some(tokens), Some(lists)) if tokens.len() != lists.len() => Reply::Fault(format!(
            "\"top\" has {} lists for {} tokens, and needs one after each",
            lists.len(),
            tokens.len()
        )),
        (Some(tokens), Some(lists)) => top_lists(&tokens, lists.into_iter().map(Some).collect()),
    })
}

fn name_token(texts: &dyn Texts, id: &str) -> String {
    match id.parse().ok().map(|id: u32| (id, texts.of_token(id))) {
        Some((UNKNOWN_TOKENS.., _)) => "an unknown token".to_owned(),
        Some((_, Some(text))) if !text.contains(char::REPLACEMENT_CHARACTER) => format!("\"{text}\""),
        _ => format!("token {id}"),
    }
}
