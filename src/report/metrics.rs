//! The task's own metrics, and the predictions that changed.

use std::borrow::Cow;

use super::naming::Names;
use crate::gate::Comparison;
use crate::run::Run;
use crate::task::{Figures, Texts, ranking};
use crate::util::{Table, shorten, some_of};
use crate::verdict::{CaseVerdict, JudgedRun, QuestionVerdict};

const TEXT_CHARACTERS: usize = 40;

pub fn cosine(value: f64) -> String {
    format!("{value:.7}")
}

/// The task's own metrics, as lines of text.
pub fn lines(host: &JudgedRun, names: &Names) -> Vec<String> {
    let scores = &host.verdict().scores;
    let worst = questions(host).max_by(|a, b| a.2.dp.total_cmp(&b.2.dp)).filter(|_| names.task.is_per_token());
    let worst = worst.map(|(case, id, _)| {
        format!("the largest drift is in {}, at position {}", case.id, names.question(&case.id, &id))
    });
    scores.drift.iter().flat_map(|drift| drift.metrics.lines(scores.questions)).chain(worst).collect()
}

fn questions(host: &JudgedRun) -> impl Iterator<Item = (&CaseVerdict, Cow<'_, str>, Cow<'_, QuestionVerdict>)> {
    let cases = host.verdict().scores.judged.iter();
    cases.flat_map(|case| case.questions.entries().map(move |(id, question)| (case, id, question)))
}

/// A prediction or ranking that changed, whether or not it fails the run.
pub struct Change<'a> {
    pub host: &'a JudgedRun,
    pub case: &'a str,
    pub answer: Cow<'a, str>,
    /// The case, the reference's prediction and the host's, as text.
    pub cells: [String; 3],
}

pub fn all_changes(comparison: &Comparison) -> Vec<Change<'_>> {
    let names = Names::of(comparison);
    let with_text = |case: &str| {
        names.of_case(case).map_or(case.to_owned(), |text| format!("{case}: {}", shorten(&text, TEXT_CHARACTERS)))
    };
    let mut rows = Vec::new();
    for host in &comparison.hosts {
        for (case, id, question) in questions(host) {
            let (was, now) = match question.figures {
                Figures { cosine: Some(_), .. } if question.flipped() => {
                    (with_text(&question.expected_argmax), with_text(&question.observed_argmax))
                }
                Figures { ranks_changed: Some(1..), .. } => {
                    let order = |run: Option<&Run>| {
                        let answer = run?.results.iter().find(|result| result.id == case.id)?.answers.get(&*id)?;
                        Some(some_of(ranking(&answer.numbers()), 12))
                    };
                    let reference = comparison.reference.as_ref().map(|reference| &reference.run);
                    (order(reference).unwrap_or_default(), order(Some(host.run())).unwrap_or_default())
                }
                Figures { ranks_changed: None, .. }
                    if !question.argmax_ok && !names.task.is_per_token() && question.element.is_none() =>
                {
                    let asked = if names.task.has_questions() { format!("{id}: ") } else { String::new() };
                    let [was, now] = [&question.expected_argmax, &question.observed_argmax].map(|it| shorten(it, 28));
                    (format!("{asked}{was}"), now)
                }
                _ => continue,
            };
            rows.push(Change { host, case: &case.id, answer: id, cells: [with_text(&case.id), was, now] });
        }
    }
    rows
}

pub fn changes(comparison: &Comparison, most: usize) -> Table {
    let (rows, what) = (all_changes(comparison), comparison.task().words().changes_title);
    let title = if rows.len() > most { format!("{what}: {most} of {}", rows.len()) } else { what.to_owned() };
    let skip = usize::from(comparison.hosts.len() == 1);
    let rows = rows
        .into_iter()
        .take(most)
        .map(|it| [it.host.run().label.clone()].into_iter().chain(it.cells).skip(skip).collect());
    Table::new(title, &["host", "case", "reference", "observed"][skip..], rows)
}
