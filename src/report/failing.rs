//! The HTML page's failing answers: each one's text, and its probabilities in the reference and on each host.

use std::collections::HashSet;
use std::rc::Rc;

use indexmap::IndexMap;

use super::naming::Names;
use super::pictures::{Album, Picture};
use super::ranking::{FailedAnswer, failures, worst_first};
use crate::gate::Comparison;
use crate::run::CaseResult;
use crate::task::{Move, Neighbours, Pairing, Task, Unit};
use crate::util::{plain, plain_lines, scientific, shorten};
use crate::verdict::{CaseVerdict, JudgedRun};

const HOSTS_PER_QUESTION: usize = 4;
const STATE_CHARACTERS: usize = 1500;

pub struct FailingQuestion {
    pub name: String,
    pub state: String,
    pub picture: Option<Picture>,
    pub instructions: String,
    /// Each failing host that is shown, and why it fails.
    pub hosts: Vec<(String, String)>,
    pub more_hosts: usize,
    pub options: Vec<OptionRow>,
    pub more_options: usize,
}

pub struct OptionRow {
    pub name: String,
    pub description: String,
    /// The reference first, then each host.
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub probability: f64,
    pub decided: bool,
    /// Empty for the reference.
    pub moved: String,
}

/// The hosts that fail each answer, by case and answer id. A case that fails with no numbers has no answer id.
type Failing<'a> = IndexMap<(&'a str, Option<Rc<String>>), Vec<(&'a JudgedRun, &'a CaseVerdict)>>;

/// The `most` worst answers, and how many fail in all.
pub fn worst(comparison: &Comparison, most: usize) -> (Failing<'_>, usize) {
    let hosts = || comparison.hosts.iter().filter(|host| !host.verdict().scores.judged.is_empty());
    let mut gravest = IndexMap::new();
    for FailedAnswer { gravity, case, id, .. } in hosts().flat_map(|host| failures(host, |_| true)) {
        let known = gravest.entry((case.id.as_str(), id)).or_insert(gravity);
        *known = gravity.max(*known);
    }
    let total = gravest.len();
    let mut failing: Failing =
        gravest.sorted_by(|_, a, _, b| b.total_cmp(a)).take(most).map(|(key, _)| (key, Vec::new())).collect();
    let cases: HashSet<&str> = failing.keys().map(|(case, _)| *case).collect();
    let of_cases = hosts().flat_map(|host| failures(host, |case| cases.contains(case)));
    let mut shown = Vec::from_iter(of_cases.filter(|it| failing.contains_key(&(it.case.id.as_str(), it.id.clone()))));
    worst_first(&mut shown);
    for FailedAnswer { host, case, id, .. } in shown {
        failing[&(case.id.as_str(), id)].push((host, case));
    }
    (failing, total)
}

pub fn question<'a>(
    expected: &'a CaseResult,
    question: Option<&str>,
    failures: &[(&'a JudgedRun, &CaseVerdict)],
    neighbours: &'a Neighbours,
    names: &Names,
    album: &mut Album,
) -> FailingQuestion {
    let (shown, more) = failures.split_at(failures.len().min(HOSTS_PER_QUESTION));
    let why = |case: &CaseVerdict| match question.map(|id| &case.questions[id]) {
        Some(it) => match it.figures.cosine {
            Some(cosine) => format!("{} (distance {}, cosine {cosine:.5})", names.why(it), scientific(it.dp)),
            None if it.element.is_some() => {
                let [was, now] = names.values(it);
                format!("{}: {} is {now}, and was {was}", names.why(it), it.option)
            }
            None if names.task == Task::Detect && !it.flipped() => {
                let [was, now] = names.values(it);
                format!("{} ({} is {now}, and was {was})", names.why(it), it.option)
            }
            None => names.why(it),
        },
        None => case.reason.clone().unwrap_or_default(),
    };
    let result_on = |host: &'a JudgedRun| host.run().results.iter().find(|result| result.id == expected.id);
    let observed = shown.iter().filter_map(|(host, _)| Some(&*result_on(host)?.answers));
    let picture =
        album.picture(expected).map(|it| it.with_boxes(question.unwrap_or_default(), &expected.answers, observed));
    let pair = |(host, _): &(&'a JudgedRun, _)| {
        let observed = result_on(host)?;
        neighbours.pair([&expected.id, question?], expected.answers.get(question?)?, observed.answers.get(question?)?)
    };
    let (mut options, more_options) = option_rows(&shown.iter().filter_map(pair).collect::<Vec<_>>(), names.task);
    for option in &mut options {
        let description = question.and_then(|question| names.description(&expected.id, question, &option.name));
        option.description = plain(&shorten(&description.unwrap_or_default(), 80));
        option.name = plain(&shorten(&names.option(&option.name), 60));
    }
    let instructions =
        || Some(expected.request.as_ref()?.json().get("questions")?.get(question?)?.get("instructions")?.to_text());
    let by_token = if names.task.is_per_token() { "token " } else { "" };
    FailingQuestion {
        name: plain(
            &question
                .filter(|_| names.task.definition().unit != Unit::Request)
                .map_or(expected.id.clone(), |id| format!("{} · {by_token}{id}", expected.id)),
        ),
        state: names
            .subject(&expected.id, question)
            .map_or("(the request's text was left out)".into(), |text| plain_lines(&shorten(&text, STATE_CHARACTERS))),
        instructions: plain(&shorten(&instructions().unwrap_or_default(), 400)),
        hosts: shown.iter().map(|(host, case)| (plain(&host.run().label), plain(&why(case)))).collect(),
        more_hosts: more.len(),
        picture,
        options,
        more_options,
    }
}

/// `pairings` pair the reference's answer with each host's. Also returns how many options were left out.
fn option_rows(pairings: &[Pairing], task: Task) -> (Vec<OptionRow>, usize) {
    let Some(first) = pairings.first() else { return (Vec::new(), 0) };
    let row = |option: &Move| {
        let decides = |pairing: &Pairing, in_reference: bool, probability: f64| match pairing.winners() {
            Some((was, now)) => option.name == if in_reference { was } else { now }.name,
            None => probability >= 0.5 || (pairing.detections.is_some() && probability > 0.0),
        };
        let reference =
            Bar { probability: option.was, decided: decides(first, true, option.was), moved: String::new() };
        let bar = |pairing: &Pairing| match pairing.gauged().iter().find(|other| other.name == option.name) {
            Some(&Move { was, now, .. }) => {
                Bar { probability: now, decided: decides(pairing, false, now), moved: format!("{:+.4}", now - was) }
            }
            None => Bar { probability: 0.0, decided: false, moved: "not listed".into() },
        };
        let bars = [reference].into_iter().chain(pairings.iter().map(bar)).collect();
        OptionRow { name: option.name.to_string(), description: String::new(), bars }
    };
    let most = task.words().options_shown;
    let mut rows: Vec<OptionRow> = first.gauged().iter().map(row).collect();
    if rows.len() > most {
        let weight = |row: &OptionRow| row.bars.iter().map(|bar| bar.probability).fold(0.0, f64::max);
        rows.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    }
    let more = rows.split_off(rows.len().min(most)).len();
    (rows, more)
}
