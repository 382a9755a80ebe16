//! What an API must offer for a language model to be asked as its clients ask it.

use serde_json::{Value, json};

use super::completion::{Candidate, Completion};
use super::http::{Http, HttpResult, Stop};
use crate::task::{Answer, FIXED_DATE, Request, TopList, with_fixed_date};
use crate::util::Failure;

#[derive(Clone)]
pub enum Prompt {
    Text(String),
    Chat { messages: Value, pins_date: bool },
    Ids(Vec<u32>),
}

pub trait Generator: Sync {
    /// Generates at temperature 0, with log-probabilities and no other override. `None` if the server could not write
    /// its own output as text.
    fn generate(&self, prompt: &Prompt, most: usize) -> HttpResult<Option<Completion>>;

    /// The request's token ids by the server's own template and tokenizer, if it takes ids as a prompt.
    fn prompt_ids(&self, _request: &Request) -> HttpResult<Option<Vec<u32>>> {
        Ok(None)
    }

    /// What the server's chat template makes of the messages, if it will say.
    fn render(&self, _messages: &Value, _pins_date: bool) -> HttpResult<Option<String>> {
        Ok(None)
    }

    /// Part of a character is U+FFFD.
    fn detokenize(&self, ids: &[u32]) -> HttpResult<Option<String>>;

    /// A top-k list by token id. `None` if its tokens cannot be told apart.
    fn identify(&self, top: &[Candidate], _expected: Option<&Answer>) -> Option<TopList> {
        by_id(top)
    }

    fn context_length(&self) -> Option<usize> {
        None
    }

    /// False if a text cannot be sent without the chat template around it.
    fn takes_raw_text(&self) -> bool {
        true
    }

    /// Whether a reply may be plain text. Any other API has log-probabilities, or is too old.
    fn may_lack_logprobs(&self) -> bool {
        false
    }
}

pub fn by_id(top: &[Candidate]) -> Option<TopList> {
    top.iter().map(|token| Some((token.id?, token.p))).collect()
}

/// The route and the body of a request to OpenAI's API. With a `top_k` of 0, it asks for no log-probabilities.
pub fn openai_request(prompt: &Prompt, most: usize, top_k: usize) -> (&'static str, Value) {
    let (route, mut body, logprobs) = match prompt {
        Prompt::Text(text) => ("/v1/completions", json!({"prompt": text}), vec![("logprobs", json!(top_k))]),
        Prompt::Ids(ids) => ("/v1/completions", json!({"prompt": ids}), vec![("logprobs", json!(top_k))]),
        Prompt::Chat { messages, pins_date } => {
            let logprobs = vec![("logprobs", json!(true)), ("top_logprobs", json!(top_k))];
            ("/v1/chat/completions", chat_body(messages, *pins_date), logprobs)
        }
    };
    (body["max_tokens"], body["temperature"]) = (most.into(), 0.into());
    logprobs.into_iter().filter(|_| top_k > 0).for_each(|(key, value)| body[key] = value);
    (route, body)
}

pub fn chat_body(messages: &Value, pins_date: bool) -> Value {
    let mut body = json!({"messages": messages});
    if pins_date {
        body["chat_template_kwargs"] = json!({"date_string": FIXED_DATE.strftime("%d %b %Y").to_string()});
    }
    body
}

/// A chat as the server renders it, on the date that every reference has.
pub struct Rendered {
    pub text: String,
    pub date: TemplateDate,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TemplateDate {
    None,
    /// The server takes a date with the request.
    Pinned,
    /// The server's chat route would write today's.
    Replaced,
}

pub fn render_undated(generator: &dyn Generator, messages: &Value) -> HttpResult<Option<Rendered>> {
    let Some(today) = generator.render(messages, false)? else { return Ok(None) };
    let text = with_fixed_date(&today, &messages.to_string());
    let date = match text == today {
        true => TemplateDate::None,
        false if generator.render(messages, true)?.as_ref() == Some(&text) => TemplateDate::Pinned,
        false => TemplateDate::Replaced,
    };
    Ok(Some(Rendered { text, date }))
}

/// `None` for llama-server's HTTP 500 when what it generated is not valid UTF-8.
pub fn post_completion(http: &Http, route: &str, body: &Value) -> HttpResult<Option<Completion>> {
    match http.post(route, body) {
        Err(Stop::Failed(Failure { detail: Some(said), .. })) if said.contains("Failed to parse input") => Ok(None),
        reply => Completion::of_openai(&reply?).map(Some).ok_or_else(invalid_completion),
    }
}

pub fn invalid_completion() -> Stop {
    Stop::Fault("the reply has no completion, or a log-probability in it is not a number".into())
}

/// The tokens of a reference's top-k list, each with its probability and its text.
pub fn listed_texts(generator: &dyn Generator, answer: &Answer) -> HttpResult<Vec<(u32, f64, String)>> {
    let mut listed = Vec::new();
    for (id, p) in answer.top_list() {
        listed.extend(generator.detokenize(&[id])?.map(|text| (id, p, text)));
    }
    Ok(listed)
}
