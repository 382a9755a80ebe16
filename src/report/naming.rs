//! Readable names for answers and options: a token's text in place of its id, for example.

use std::collections::HashMap;

use super::elements;
use crate::gate::Comparison;
use crate::run::{CaseResult, Run};
use crate::task::{Task, Texts, Words, piece_bytes};
use crate::util::{count, shorten};
use crate::verdict::{JudgedRun, QuestionVerdict};

/// How many tokens are shown before a token, and after it.
const AROUND: (usize, usize) = (6, 2);
const WIDE_AROUND: (usize, usize) = (120, 20);

pub struct Names<'a> {
    pub task: Task,
    pub words: &'static Words,
    expected: HashMap<&'a str, &'a CaseResult>,
    /// Only a local run saves its tokens' text, so every run is searched.
    runs: Vec<&'a Run>,
}

impl<'a> Names<'a> {
    pub fn of(comparison: &'a Comparison) -> Self {
        let reference = comparison.reference.as_ref().map(|reference| &reference.run);
        Self {
            task: comparison.task(),
            words: reference.map_or(comparison.task().words(), Run::words),
            expected: reference.map(Run::by_id).unwrap_or_default(),
            runs: reference.into_iter().chain(comparison.hosts.iter().map(JudgedRun::run)).collect(),
        }
    }

    /// A generated id means nothing to the reader, so the start of the text follows it.
    pub fn case(&self, id: &str) -> String {
        let request = self.expected.get(id).and_then(|it| it.request.as_ref()).filter(|_| id.starts_with("request-"));
        request.map_or(shorten(id, 40), |it| {
            format!("{} \"{}\"", shorten(id, 16), shorten(&self.task.describe_request(it), 24))
        })
    }

    pub fn option(&self, name: &str) -> String {
        (self.task.words().name_option)(self, name)
    }

    pub fn description(&self, case: &str, question: &str, name: &str) -> Option<String> {
        (self.task.words().describe_option)(self, self.expected.get(case)?.request.as_ref()?, question, name)
    }

    pub fn question(&self, case: &str, question: &str) -> String {
        if !self.task.is_per_token() {
            return shorten(question, 28);
        }
        self.around(case, question, AROUND).map_or(format!("token {question}"), |it| format!("{question}: {it}"))
    }

    /// The text that an answer is about, with its token marked if it has one.
    pub fn subject(&self, case: &str, question: Option<&str>) -> Option<String> {
        question.and_then(|question| self.around(case, question, WIDE_AROUND)).or_else(|| self.of_case(case))
    }

    fn around(&self, case: &str, question: &str, (before, after): (usize, usize)) -> Option<String> {
        let mut results = self.runs.iter().filter_map(|run| run.results.iter().find(|result| result.id == case));
        let answers =
            &results.find(|it| it.answers.get(question).is_some_and(|answer| answer.token.is_some()))?.answers;
        let place = answers.get_index_of(question)?;
        let (start, end) = (place.saturating_sub(before), (place + 1 + after).min(answers.len()));
        let (mut bytes, mut marks) = (Vec::new(), [0; 2]);
        for (at, answer) in answers.values().enumerate().take(end).skip(start) {
            let length = bytes.len();
            bytes.extend(piece_bytes(self.of_token(answer.token?)?));
            if at == place {
                marks = [length, bytes.len()];
            }
        }
        // A token may be only part of a character, in which case the whole character is marked.
        let is_boundary = |at: &usize| bytes.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let (open, close) = ((0..=marks[0]).rfind(is_boundary).unwrap_or(0), (marks[1]..).find(is_boundary)?);
        let text = |part: &[u8]| part.utf8_chunks().map(|chunk| chunk.valid()).collect::<String>();
        let [left, token, right] = [&bytes[..open], &bytes[open..close], &bytes[close..]].map(text);
        let dots = |cut: bool| if cut { "…" } else { "" };
        Some(format!("{}{}⟦{token}⟧{right}{}", dots(start > 0), left.trim_start(), dots(end < answers.len())))
    }

    /// The option that moved most.
    pub fn moved(&self, question: &QuestionVerdict) -> String {
        let how = &question.moved_as;
        let name = self.option(&question.option);
        if question.figures.ranks_changed.is_some() { format!("{name}, {how}") } else { name }
    }

    pub fn why(&self, question: &QuestionVerdict) -> String {
        match question.element.as_ref().filter(|gap| gap.changed > 0) {
            Some(gap) => format!("{} of {} changed", gap.changed, count(gap.elements, "element")),
            None => question.why(self.task.words().flipped, |name| self.option(name)),
        }
    }

    /// The values of the option that moved most, in the reference and in the run.
    pub fn values(&self, question: &QuestionVerdict) -> [String; 2] {
        match &question.element {
            Some(gap) => [&gap.expected, &gap.observed].map(elements::value),
            None if self.task == Task::Detect && question.flipped() => {
                [question.expected, question.observed].map(|p| if p > 0.0 { format!("{p:.4}") } else { "none".into() })
            }
            None => [question.expected, question.observed].map(|p| format!("{p:.4}")),
        }
    }
}

impl Texts for Names<'_> {
    fn of_token(&self, id: u32) -> Option<&str> {
        self.runs.iter().find_map(|run| run.vocabulary.get(id))
    }

    fn of_case(&self, id: &str) -> Option<String> {
        Some(self.task.describe_request(self.expected.get(id)?.request.as_ref()?))
    }
}
