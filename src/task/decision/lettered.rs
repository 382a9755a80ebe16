//! A NoulXP 0.1 prompt: one lettered layout for all question types (sections 6.3 and 6.4 of the specification).

use fancy_regex::Regex;
use serde::Deserialize;

use super::plan::Readout;
use super::standard::{fill, malformed, require};
use super::wording::{LazySequences, Wording, layout_for};
use crate::task::{Kind, Planned, Question, Read, Sequence, Tokens};
use crate::util::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuestionPiece {
    head: String,
    option: String,
    tail: String,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Encoding {
    Joined,
    SplitAtLabel,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Span {
    max_options: usize,
    encoding: Encoding,
}

#[derive(Deserialize)]
#[serde(tag = "mode", rename_all = "lowercase", deny_unknown_fields)]
pub enum Score {
    List,
    Isolated { question: String, options: Vec<String>, read: usize, level_strip: Option<String> },
}

struct Isolated {
    question: String,
    options: Vec<String>,
    read: usize,
    level_strip: Regex,
}

/// Translates a Python regex, where `\s` matches four more characters and `$` also matches before a final newline.
fn from_python(pattern: &str) -> String {
    let (mut characters, mut in_class, mut translated) = (pattern.chars(), false, String::new());
    while let Some(c) = characters.next() {
        in_class = (in_class || c == '[') && c != ']';
        match (c, if c == '\\' { characters.next() } else { None }) {
            (_, Some('s')) => translated += r"[\s\x1c-\x1f]",
            (_, Some('S')) => translated += r"[^\s\x1c-\x1f]",
            (_, Some('w')) => translated += r"[\p{L}\p{N}_]",
            (_, Some('W')) => translated += r"[^\p{L}\p{N}_]",
            (_, Some('Z')) => translated += r"\z",
            ('$', _) if !in_class && !pattern.starts_with("(?m") => translated += r"(?=\n?\z)",
            (c, escaped) => translated.extend([c].into_iter().chain(escaped)),
        }
    }
    translated
}

pub struct Lettered {
    piece: QuestionPiece,
    labels: Vec<String>,
    pub label_ids: Vec<u32>,
    spans: Vec<Span>,
    isolated: Option<Isolated>,
}

impl Lettered {
    pub fn new(
        piece: QuestionPiece,
        labels: Vec<String>,
        spans: Vec<Span>,
        score: Option<Score>,
        tokens: &Tokens,
    ) -> Result<Self> {
        let is_valid_option = piece.option.matches("{label}").count() == 1 && piece.option.contains("{text}");
        require(is_valid_option, "question.option needs one {label} and a {text}")?;
        let widest = spans.iter().map(|span| span.max_options).max().unwrap_or(0);
        require((2..=labels.len()).contains(&widest), "layouts must allow at least 2 options, with a label for each")?;
        let isolated = match score {
            Some(Score::Isolated { question, options, read, level_strip }) => {
                require(read < options.len() && options.len() <= widest, "score.read must name one of score.options")?;
                let level_strip = Regex::new(&from_python(&level_strip.unwrap_or_default()));
                let level_strip = level_strip.map_err(|error| malformed(format!("score.level_strip: {error}")))?;
                Some(Isolated { question, options, read, level_strip })
            }
            Some(Score::List) | None => None,
        };
        Ok(Self { label_ids: tokens.label_ids(&labels)?, piece, labels, spans, isolated })
    }

    pub fn plan<'a>(
        &'a self,
        wording: &'a Wording,
        question: &'a Question,
        context: &'a [u32],
        tokens: &'a Tokens,
    ) -> Planned<(LazySequences<'a>, Readout)> {
        let encoding =
            |count| layout_for(&self.spans, |span| span.max_options, question, count).map(|span| span.encoding);
        let listed = encoding(question.options.len())?;
        let instructions = wording.instructions.text(question)?;
        let Some(isolated) = self.isolated.as_ref().filter(|_| question.kind == Kind::Score) else {
            let sequence = self.sequence(context, instructions, &wording.options.texts(question)?, listed, tokens);
            return Ok((Box::new([sequence].into_iter()), Readout::Direct));
        };
        let encoding = encoding(isolated.options.len())?;
        let sequences = question.options.iter().map(move |level| {
            let level = isolated.level_strip.try_replacen(level.description.as_deref().unwrap_or_default(), 1, "");
            let level = level.map_err(|error| malformed(format!("score.level_strip: {error}")))?;
            let text = fill(&isolated.question, &[("instructions", instructions), ("level", &level)]);
            self.sequence(context, &text, &isolated.options, encoding, tokens)
        });
        Ok((Box::new(sequences), Readout::Isolated { read: isolated.read }))
    }

    fn sequence(
        &self,
        context: &[u32],
        instructions: &str,
        options: &[String],
        encoding: Encoding,
        tokens: &Tokens,
    ) -> Result<Sequence> {
        let QuestionPiece { head, option, tail } = &self.piece;
        let head = fill(head, &[("instructions", instructions)]);
        let mut ids = context.to_vec();
        match encoding {
            Encoding::Joined => {
                let line = |(label, text): (&String, &String)| fill(option, &[("label", label), ("text", text)]);
                let lines: String = self.labels.iter().zip(options).map(line).collect();
                ids.extend(tokens.encode(&format!("{head}{lines}{tail}"))?);
            }
            Encoding::SplitAtLabel => {
                let (before, after) = option.split_once("{label}").expect("checked in new");
                ids.extend(tokens.encode(&head)?);
                for (&label, text) in self.label_ids.iter().zip(options) {
                    ids.extend(tokens.encode(before)?);
                    ids.push(label);
                    ids.extend(tokens.encode(&fill(after, &[("text", text)]))?);
                }
                ids.extend(tokens.encode(tail)?);
            }
        }
        Ok(Sequence::new(ids, Read::Labels(self.label_ids[..options.len()].to_vec())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn level_strip_matches_as_python_does() {
        let cases = [
            (r"^\s*-?\d+\s*:\s*", "\u{1f}5: a", "a"),
            (r"^\S+$", "a\n", "\n"),
            (r"^\w+", "²e\u{301}x", "\u{301}x"),
            (r"^[$\s]+", "$ 5", "5"),
        ];
        for (pattern, level, stripped) in cases {
            assert_eq!(Regex::new(&from_python(pattern)).unwrap().replacen(level, 1, ""), stripped);
        }
    }
}
