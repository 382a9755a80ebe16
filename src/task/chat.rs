//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;

use super::{Json, Planned, Refusal, Text};
use crate::util::Failure;

/// Some templates insert today's date, so it is fixed to keep references valid. This date is Llama 3's default.
pub const FIXED_DATE: jiff::civil::DateTime = jiff::civil::datetime(2024, 7, 26, 0, 0, 0, 0);
/// How templates write a date.
const DATE_FORMATS: [&str; 4] = ["%d %b %Y", "%Y-%m-%d", "%B %d, %Y", "%d %B %Y"];
/// The maximum number of template steps, which stops an endless loop.
const FUEL: u64 = 20_000_000;

/// An error that the template raised itself.
#[derive(Debug)]
struct Raised(String);

impl std::fmt::Display for Raised {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the chat template rejected the messages: {}", self.0)
    }
}

impl std::error::Error for Raised {}

pub struct ChatTemplate {
    source: String,
    /// `bos_token`, `eos_token` and the like.
    special_tokens: BTreeMap<String, String>,
    /// Renders as llama-server does, where that differs from transformers.
    pub is_served: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: BTreeMap<String, String>) -> Self {
        // In transformers, this tag marks the assistant's text for training, and renders nothing.
        let tag = fancy_regex::Regex::new(r"\{%(-?)\s*(end)?generation\s*(-?)%\}").expect("the pattern is valid");
        let as_if = |found: &fancy_regex::Captures<str>| {
            format!("{{%{} {} {}%}}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
        };
        Self { source: tag.replace_all(source, as_if).into_owned(), special_tokens, is_served: false }
    }

    pub fn enables_thinking(&self) -> bool {
        self.is_served && self.source.contains("enable_thinking")
    }

    pub fn prompt(&self, messages: &impl Serialize) -> Planned<Text> {
        self.render(messages).map(if self.is_served { Text::ServedPrompt } else { Text::Prompt })
    }

    /// Renders the messages with the generation prompt added, as a server does.
    pub fn render(&self, messages: &impl Serialize) -> Planned<String> {
        let mut context = serde_json::json!(self.special_tokens);
        (context["messages"], context["add_generation_prompt"]) = (serde_json::json!(messages), true.into());
        (context["tools"], context["documents"]) = Default::default();
        if self.enables_thinking() {
            context["enable_thinking"] = true.into();
        }
        environment().render_str(&self.source, Serde(context)).map_err(|error| {
            if let Some(raised) = std::error::Error::source(&error).filter(|source| source.is::<Raised>()) {
                return Refusal(raised.to_string()).into();
            }
            let message = "the model's chat template cannot be rendered";
            Failure::invalid(message, "pass the whole prompt as \"text\"").with_detail(&error.to_string()).into()
        })
    }
}

/// How many more times `date` is in a prompt than in its messages.
fn added_by_template(date: &str, prompt: &str, messages: &str) -> usize {
    prompt.matches(date).count().saturating_sub(messages.matches(date).count())
}

/// A server's prompt, with the fixed date where its template wrote today's. Its time zone may differ from ours.
pub fn with_fixed_date(prompt: &str, messages: &str) -> String {
    let (now, mut prompt) = (jiff::Timestamp::now(), prompt.to_owned());
    for (format, hours) in DATE_FORMATS.into_iter().flat_map(|format| [-14, 0, 14].map(|hours| (format, hours))) {
        let today = (now + jiff::SignedDuration::from_hours(hours)).strftime(format).to_string();
        let fixed = FIXED_DATE.strftime(format).to_string();
        prompt = prompt.replacen(&today, &fixed, added_by_template(&today, &prompt, messages));
    }
    prompt
}

pub fn has_fixed_date(prompt: &str, messages: &str) -> bool {
    DATE_FORMATS.iter().any(|format| added_by_template(&FIXED_DATE.strftime(format).to_string(), prompt, messages) > 0)
}

fn environment() -> Environment<'static> {
    let invalid = |text: String| Error::new(ErrorKind::InvalidOperation, text);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("it is valid"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |why: String| {
        Err::<String, _>(invalid(why.clone()).with_source(Raised(why)))
    });
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, FIXED_DATE).map_err(|error| invalid(error.to_string()))
    });
    // These type tests answer as Jinja2's do, which follow Python's types.
    let has_items = |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    };
    environment.add_test("iterable", move |value: &Value| has_items(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", has_items);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    // Jinja's own filter escapes HTML, and transformers' does not.
    environment.add_filter("tojson", move |value: Value, _: Kwargs| {
        let raw = serde_json::value::to_raw_value(&value).map_err(|error| invalid(error.to_string()))?;
        Json::parse(&raw).map(|json| json.dumps()).map_err(|failure| invalid(failure.message))
    });
    environment
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::task::Unplanned;

    fn render(source: &str) -> Planned<String> {
        let template = ChatTemplate::new(source, [("bos_token".into(), "<s>".into())].into());
        template.render(&json!([{"role": "user", "content": " <Grüße> "}]))
    }

    /// The expected text is what transformers 5 renders, at that date.
    #[test]
    fn a_template_can_use_python_methods_and_transformers_extensions() {
        let source = "{{ bos_token }}{{ strftime_now('%d %b %Y') }}\n  {% for m in messages %}\n{%- generation %}\
            {{ m.content.strip() }}{% endgeneration %}{{ m | tojson }}{% endfor %}\n\
            {% if add_generation_prompt %}A:{% endif %}";
        let expected = "<s>26 Jul 2024\n<Grüße>{\"role\": \"user\", \"content\": \" <Grüße> \"}A:";
        assert_eq!(render(source).ok().unwrap(), expected);
    }

    #[test]
    fn only_the_date_that_the_template_wrote_is_fixed() {
        let today = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
        let (prompt, messages) = (format!("Date: {today}. USER: is it {today}?"), format!("is it {today}?"));
        let fixed = with_fixed_date(&prompt, &messages);
        assert_eq!(fixed, format!("Date: 2024-07-26. USER: is it {today}?"));
        assert_eq!([&prompt, &fixed].map(|it| has_fixed_date(it, &messages)), [false, true]);
    }

    #[test]
    fn a_template_that_raises_refuses_and_a_broken_or_endless_one_fails() {
        assert!(matches!(render("{{ raise_exception('no system role') }}"), Err(Unplanned::Refused(_))));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(["{% if %}", endless].map(render).iter().all(|it| matches!(it, Err(Unplanned::Failed(_)))));
    }
}
