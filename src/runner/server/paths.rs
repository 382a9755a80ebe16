//! Asks a server in the other ways that its clients do: for a list of texts, and to generate.

use rayon::prelude::*;

use super::Client;
use super::dialect::Dialect;
use super::generation::Follower;
use super::generator::{Generator, render_undated};
use super::hints::RequestHints;
use super::http::Stop;
use crate::run::{CaseResult, CaveatKind, PathName, PathResult, PathRun};
use crate::runner::paths::{interleave, spread};
use crate::task::{Answer, Case, ChatLayout, Reply};
use crate::util::{Failure, Result, private};

/// Texts in one request. TEI takes up to 32 by default.
const LIST_LENGTH: usize = 8;
/// How many texts are generated from if none has a continuation.
const TEXTS_WITHOUT_CONTINUATION: usize = 3;
const HOW_TO_CONTINUE: &str =
    "record the reference again with the built-in requests, with chats, or with \"max_tokens\" in its requests";

impl<D: Dialect> Client<'_, D> {
    pub(super) fn run_each_path(&mut self, results: &mut [CaseResult]) -> Result<()> {
        for name in [PathName::Batch, PathName::Decode, PathName::Chat, PathName::LongContext] {
            let chosen = match name {
                PathName::Batch => self.route.list.map(|_| self.choose_for_lists(results)),
                _ => self.choose_to_generate(name, results),
            };
            let Some(chosen) = chosen else { continue };
            let obstacle = self.http.server.paths.obstacle_to(name);
            if let Some(why) = obstacle.or(chosen.is_empty().then_some("no request suits it")) {
                let is_skipped = self.http.server.paths.skipped.contains(&name);
                self.observed.paths.push(PathRun { is_skipped, ..PathRun::not_run(name, why) });
                continue;
            }
            let cases = Vec::from_iter(chosen.iter().filter_map(|&index| results[index].case()));
            let ran = if name == PathName::Batch { self.ask_in_lists(&cases) } else { self.generate(&cases) };
            let ran = ran.map_err(|failure| name.failed(failure))?;
            let is_empty = ran.iter().all(PathResult::is_empty);
            let why = "the server gave nothing on it that can be compared";
            self.observed.paths.push(if is_empty { PathRun::not_run(name, why) } else { PathRun::named(name) });
            for (index, result) in chosen.into_iter().zip(ran).filter(|(_, result)| !result.is_empty()) {
                results[index].paths.insert(name, result);
            }
        }
        self.check_continuations()?;
        self.probe_template()
    }

    fn choose_for_lists(&self, results: &[CaseResult]) -> Vec<usize> {
        let suits = |(_, result): &(usize, &CaseResult)| {
            let is_answered = result.answers.values().last().is_some_and(|it| it.is_asked() || it.is_generated);
            is_answered && result.characters > 0 && !result.is_long() && !self.truncated.contains(&result.id)
        };
        let mut by_length =
            Vec::from_iter(results.iter().enumerate().filter(suits).map(|(at, it)| (it.characters, at)));
        by_length.sort();
        let chosen = interleave(spread(by_length, self.http.server.paths.depth.cases(LIST_LENGTH)));
        chosen.into_iter().map(|(_, index)| index).collect()
    }

    fn ask_in_lists(&self, cases: &[Case]) -> Result<Vec<PathResult>> {
        let (send, mut results) = (self.route.list.expect("the route takes lists"), Vec::new());
        let length = LIST_LENGTH.min(self.dialect.longest_list());
        for list in cases.chunks(length) {
            let mut sent = list.iter().map(|case| self.as_sent(case)).collect::<Result<Vec<_>>>()?;
            // A text that is alone gets a copy of itself for company.
            sent.extend(sent.first().filter(|_| list.len() == 1 && length > 1).cloned());
            let replies = match send(&self.dialect, &sent) {
                Ok(answers) => Vec::from_iter(answers.into_iter().map(|answer| answer.reply)),
                Err(Stop::Failed(failure)) => return Err(failure),
                Err(Stop::Fault(why)) => list.iter().map(|_| Reply::Fault(why.clone())).collect(),
                Err(Stop::Refused(why)) => {
                    let why = format!("the server refused a list of {} texts: {}", sent.len(), private(why));
                    list.iter().map(|_| Reply::Fault(why.clone())).collect()
                }
            };
            for mut result in replies.into_iter().take(list.len()).map(PathResult::from) {
                result.answers.retain(|_, answer| answer.is_asked());
                results.push(result);
            }
        }
        Ok(results)
    }

    /// `None` if the model has no such path.
    fn choose_to_generate(&self, name: PathName, results: &[CaseResult]) -> Option<Vec<usize>> {
        let (generator, hints) = self.dialect.generator()?;
        let on_path = |(index, result): (usize, &CaseResult)| {
            let case = result.case()?;
            let expected = hints.expected(&case).filter(|it| RequestHints::path_of(&case, it) == name)?;
            Follower::new(generator, hints, &case).map(|_| (index, expected))
        };
        let all = Vec::from_iter(results.iter().enumerate().filter_map(on_path));
        let (continued, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, it)| name != PathName::Decode || !it.continuation().is_empty());
        let chosen = if continued.is_empty() { spread(others, TEXTS_WITHOUT_CONTINUATION) } else { continued };
        let is_missed = match name {
            PathName::Chat => hints.reference.is_some_and(|run| run.chat_layout.is_some()),
            PathName::LongContext => hints.reference.is_some_and(|run| run.lacks_long_context()),
            _ => true,
        };
        (is_missed || !chosen.is_empty() || self.http.server.paths.skipped.contains(&name))
            .then(|| chosen.into_iter().map(|(index, _)| index).collect())
    }

    fn generate(&mut self, cases: &[Case]) -> Result<Vec<PathResult>> {
        let (generator, hints) = self.dialect.generator().expect("the cases were chosen for it");
        let follow = |case| Follower::new(generator, hints, case).expect("the case was chosen for it").follow(case);
        let followed =
            self.jobs.install(|| cases.par_iter().with_max_len(1).map(follow).collect::<Result<Vec<_>>>())?;
        let (results, caveats): (Vec<_>, Vec<_>) = followed.into_iter().unzip();
        self.observed.caveats.extend(caveats.concat());
        Ok(results)
    }

    fn check_continuations(&mut self) -> Result<()> {
        let Some(reference) = self.dialect.generator().and_then(|(_, hints)| hints.reference) else { return Ok(()) };
        let mut answers = reference.results.iter().flat_map(|result| result.answers.values());
        if self.http.server.paths.obstacle_to(PathName::Decode).is_some() || answers.any(|it: &Answer| it.is_generated)
        {
            return Ok(());
        }
        if self.observed.caveats.iter().any(|caveat| caveat.kind == CaveatKind::NoLogprobs) {
            let message =
                "the server gives no log-probabilities, and the reference has no text to compare with its own";
            return Err(Failure::invalid(message, HOW_TO_CONTINUE));
        }
        let message = format!("the reference has no continuation, so decoding was not compared: {HOW_TO_CONTINUE}");
        self.observed.caveats.push(CaveatKind::NoContinuation.because(message));
        Ok(())
    }

    /// Shows the server's template even where no request is a chat.
    fn probe_template(&mut self) -> Result<()> {
        let generator: Option<&dyn Generator> = self.dialect.generator().and_then(|(generator, hints)| {
            let has_layout = hints.reference?.chat_layout.is_some();
            (has_layout && self.http.server.paths.obstacle_to(PathName::Chat).is_none()).then_some(generator)
        });
        let Some(generator) = generator else { return Ok(()) };
        self.observed.runtime.claims.chat_prompt = match render_undated(generator, &ChatLayout::probe()) {
            Err(Stop::Failed(failure)) => return Err(PathName::Chat.failed(failure)),
            rendered => rendered.ok().flatten().map(|rendered| rendered.text),
        };
        Ok(())
    }
}
