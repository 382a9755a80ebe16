//! The text that a chat template puts around the messages. A reference keeps it, to compare with a server's template.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ChatTemplate, Text, Vocabulary, looks_special};

/// Stands for each message. No template has it, or would trim it.
const CONTENT: &str = "Hello7";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChatLayout {
    /// Before a user's message that comes first. It lacks a BOS token that the tokenizer adds.
    pub opening: String,
    /// Before and after a system message, if the template takes one.
    pub around_system: Option<[String; 2]>,
    /// Before and after an assistant's message that is between two of the user's.
    pub around_reply: [String; 2],
    /// After the last message.
    pub closing: String,
    /// The template has a switch for thinking, and it is on.
    #[serde(default)]
    pub enables_thinking: bool,
}

fn chat(roles: &[&str]) -> Value {
    roles.iter().map(|role| json!({"role": role, "content": CONTENT})).collect()
}

impl ChatLayout {
    /// `None` for a template that does not write each message once.
    pub fn of(template: &ChatTemplate, vocabulary: &dyn Vocabulary) -> Option<Self> {
        let added = vocabulary.encode(Text::Single(String::new())).ok()?.ids;
        let bos = vocabulary.pieces(&added[..added.len().min(1)]).ok()?.concat();
        let parts = |roles: &[&str]| {
            let text = template.render(&chat(roles)).ok()?;
            Some(Vec::from_iter(text.strip_prefix(&bos).unwrap_or(&text).split(CONTENT).map(str::to_owned)))
        };
        let [opening, closing] = parts(&["user"])?.try_into().ok()?;
        let [_, before, after, _] = parts(&["user", "assistant", "user"])?.try_into().ok()?;
        let system = parts(&["system", "user"]).and_then(|parts| parts.try_into().ok());
        let around_system = system.map(|[before, after, _]: [String; 3]| [before, after]);
        let enables_thinking = template.enables_thinking();
        Some(Self { opening, around_system, around_reply: [before, after], closing, enables_thinking })
    }

    /// The chat that a server is asked to render.
    pub fn probe() -> Value {
        chat(&["user"])
    }

    pub fn probe_prompt(&self) -> String {
        [&self.opening, CONTENT, &self.closing].concat()
    }

    /// A server may write the BOS token itself. If it then has two, its token count shows that.
    pub fn matches_probe(&self, prompt: &str) -> bool {
        prompt.strip_suffix(&self.probe_prompt()).is_some_and(|start| start.is_empty() || looks_special(start))
    }

    /// The same layout in Go's template language, for Ollama.
    pub fn go_template(&self) -> String {
        // A backquoted or plain text could not hold every character, and a Modelfile's line cannot hold a line break.
        let text = |text: &str| format!("{{{{ {} }}}}", json!(text).to_string().replace("\\\"", "\\u0022"));
        let [before_reply, after_reply] = self.around_reply.each_ref().map(|it| text(it));
        let system = self.around_system.as_ref().map_or(String::new(), |[before, after]| {
            let content = [&text(before), "{{ $m.Content }}", &text(after)].concat();
            format!(r#"{{{{ else if eq $m.Role "system" }}}}{content}"#)
        });
        [
            r#"{{ range $i, $m := .Messages }}{{ if eq $m.Role "assistant" }}"#,
            &before_reply,
            "{{ $m.Content }}",
            &after_reply,
            &system,
            "{{ else }}{{ if eq $i 0 }}",
            &text(&self.opening),
            "{{ end }}{{ $m.Content }}{{ end }}{{ end }}",
            &text(&self.closing),
        ]
        .concat()
    }
}
