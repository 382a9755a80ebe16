//! What each field reads beside the drift: cosine, rank changes, KL divergence, and the text around the worst token.

use super::naming::Names;
use crate::gate::Comparison;
use crate::run::Run;
use crate::task::{Task, ranking};
use crate::text::{Table, count, scientific, shorten, some_of};
use crate::verdict::{CaseVerdict, JudgedRun, QuestionVerdict, Readings};

const TEXT_CHARACTERS: usize = 40;

pub fn cosine(value: f64) -> String {
    format!("{value:.7}")
}

/// One figure for a host's row, with its heading.
pub fn headline(readings: &Readings) -> Option<(&'static str, String)> {
    let cosine = readings.least_cosine.map(|least| ("least cosine", cosine(least)));
    let divergence = readings.mean_kl_divergence.map(|mean| ("mean KL", scientific(mean)));
    let rankings = readings.rankings_changed.map(|changed| ("rankings changed", changed.to_string()));
    cosine.or(divergence).or(rankings).or(readings.max_logit_drift.map(|most| ("logit drift", scientific(most))))
}

/// What |dp| is for this task, and its other figures.
pub fn lines(host: &JudgedRun, names: &Names) -> Vec<String> {
    let scores = &host.verdict().scores;
    let Some(readings) = scores.drift.as_ref().map(|drift| &drift.readings) else { return Vec::new() };
    let cosines = readings.least_cosine.zip(readings.mean_cosine).map(|(least, mean)| {
        format!("cosine least {}, mean {}; |dp| is ‖observed − reference‖ / ‖reference‖", cosine(least), cosine(mean))
    });
    let divergences = readings.mean_kl_divergence.zip(readings.max_kl_divergence).map(|(mean, most)| {
        let [mean, most] = [mean, most].map(scientific);
        format!("KL divergence mean {mean}, max {most}, over the tokens that both list, with the rest as one")
    });
    let rankings = readings
        .rankings_changed
        .map(|changed| format!("ranks changed in {changed} of {}", count(scores.questions, "ranking")));
    let logits = readings.max_logit_drift.map(|most| format!("logits moved by up to {}", scientific(most)));
    let worst = questions(host).max_by(|a, b| a.2.dp.total_cmp(&b.2.dp));
    let worst = worst.filter(|_| matches!(names.task, Task::Tag | Task::NextToken));
    let worst =
        worst.map(|(case, id, _)| format!("the worst token is in {}, at {}", case.id, names.question(&case.id, id)));
    [cosines, divergences, rankings, logits, worst].into_iter().flatten().collect()
}

fn questions(host: &JudgedRun) -> impl Iterator<Item = (&CaseVerdict, &String, &QuestionVerdict)> {
    let cases = host.verdict().scores.judged.iter();
    cases.flat_map(|case| case.questions.iter().map(move |(id, question)| (case, id, question)))
}

/// The decisions, neighbours or rankings that changed, whether or not they fail the run.
pub fn changes(comparison: &Comparison, most: usize) -> Table {
    let names = Names::of(comparison);
    let with_text = |case: &str| {
        names.text(case).map_or(case.to_owned(), |text| format!("{case}: {}", shorten(&text, TEXT_CHARACTERS)))
    };
    let mut rows = Vec::new();
    for host in &comparison.hosts {
        for (case, id, question) in questions(host) {
            let (was, now) = match names.task {
                Task::Embed if question.flipped() => {
                    (with_text(&question.expected_argmax), with_text(&question.observed_argmax))
                }
                Task::Rerank if question.figures.ranks_changed > Some(0) => {
                    let order = |run: Option<&Run>| {
                        let answer = run?.results.iter().find(|result| result.id == case.id)?.answers.get(id)?;
                        Some(some_of(ranking(&answer.numbers()), 12))
                    };
                    let reference = comparison.reference.as_ref().map(|reference| &reference.run);
                    (order(reference).unwrap_or_default(), order(Some(host.run())).unwrap_or_default())
                }
                Task::Decision | Task::Classify if !question.argmax_ok => {
                    let asked = if names.task.is_decision() { format!("{id}: ") } else { String::new() };
                    let [was, now] = [&question.expected_argmax, &question.observed_argmax].map(|it| shorten(it, 28));
                    (format!("{asked}{was}"), now)
                }
                _ => continue,
            };
            rows.push(vec![host.run().label.clone(), with_text(&case.id), was, now]);
        }
    }
    let what = match names.task {
        Task::Embed => "Nearest neighbours that changed",
        Task::Rerank => "Rankings that changed, the best document first",
        _ => "Decisions that changed",
    };
    let title = if rows.len() > most { format!("{what}: {most} of {}", rows.len()) } else { what.to_owned() };
    let skip = usize::from(comparison.hosts.len() == 1);
    let rows = rows.into_iter().take(most).map(|row| row[skip..].to_vec());
    Table::new(title, &["host", "case", "reference", "observed"][skip..], rows)
}
