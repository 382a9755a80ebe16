//! Has a server generate a reference's continuation, and notes what it gave up to each departure.

use super::completion::{Candidate, Completion, Step};
use super::dialect::no_logprobs;
use super::generator::{Generator, Prompt, TemplateDate, listed_texts, render_undated};
use super::hints::{RequestHints, member};
use super::http::{HttpResult, Stop};
use crate::run::{CaseResult, Caveat, CaveatKind, Departure, DepartureKind, Generation, Mismatch, PathResult};
use crate::task::{Answer, Case, Scoring, Values, has_fixed_date, looks_special};
use crate::util::{Failure, count, private};

/// Without a continuation only the first position can be compared, but a sampler shows in the tokens after it.
const TOKENS_WITHOUT_CONTINUATION: usize = 16;
/// How many characters are shown on each side of the place where two prompts differ.
const SHOWN: usize = 40;

pub struct Follower<'a> {
    generator: &'a dyn Generator,
    expected: &'a CaseResult,
    prompt_length: usize,
    continuation: Vec<u32>,
    /// The model ended the continuation itself, with an end token.
    has_ended: bool,
    /// How many tokens to ask for.
    wanted: usize,
    result: PathResult,
    generation: Generation,
    caveats: Vec<Caveat>,
}

impl<'a> Follower<'a> {
    /// `None` if the prompt leaves no room for a token.
    pub fn new(generator: &'a dyn Generator, hints: &RequestHints<'a>, case: &Case) -> Option<Self> {
        let expected = hints.expected(case)?;
        let continuation = expected.continuation();
        let prompt_length = expected.first_position() + expected.answers.len() - continuation.len();
        let room = hints.max_length().unwrap_or(usize::MAX).saturating_sub(prompt_length);
        let has_ended = (1..Scoring::of(&case.request).max_tokens().min(room)).contains(&continuation.len());
        let wanted = room.min(match continuation.len() {
            0 => TOKENS_WITHOUT_CONTINUATION,
            // Only a token after the end token shows that a server does not stop there.
            tokens => tokens + 1 + usize::from(has_ended),
        });
        let (result, generation, caveats) = Default::default();
        let follower =
            Self { generator, expected, prompt_length, continuation, has_ended, wanted, result, generation, caveats };
        (prompt_length > 0 && wanted > 0).then_some(follower)
    }

    pub fn follow(mut self, case: &Case) -> Result<(PathResult, Vec<Caveat>), Failure> {
        match self.generate_all(case) {
            Ok(()) => {}
            Err(Stop::Failed(failure)) => return Err(failure.at(format_args!("case '{}'", case.id))),
            Err(Stop::Fault(why)) => self.result.fault = Some(why),
            Err(Stop::Refused(why)) => {
                let needed = self.prompt_length + self.wanted;
                let is_full = self.generator.context_length().map_or(why.contains("context"), |most| most < needed);
                self.generation.mismatch = is_full.then_some(Mismatch::Context);
                let size = count(self.prompt_length, "token");
                self.result.fault = Some(format!("the server refused a prompt of {size}: {}", private(why)));
            }
        }
        Ok((PathResult { generation: Some(self.generation), ..self.result }, self.caveats))
    }

    fn generate_all(&mut self, case: &Case) -> HttpResult<()> {
        let ids = self.generator.prompt_ids(&case.request)?;
        let Some(mut prompt) = self.first_prompt(case, ids.as_deref())? else { return Ok(()) };
        let mut done = 0;
        while done < self.wanted && done <= self.continuation.len() {
            let (completion, spoiled_next) = self.generate_cleanly(&prompt, self.wanted - done)?;
            self.check_length(&prompt, completion.prompt_tokens, self.prompt_length + done)?;
            if completion.lacks_logprobs() && self.generator.may_lack_logprobs() {
                return self.compare_text(&completion);
            }
            done = self.compare_lists(&completion, done, spoiled_next)?;
            // Text does not tokenize back the same, so only a route that takes ids can resume after a departure.
            let Some(ids) = &ids else { break };
            prompt = Prompt::Ids(ids.iter().chain(self.continuation.iter().take(done)).copied().collect());
        }
        Ok(())
    }

    fn position(&self, step: usize) -> usize {
        self.prompt_length - 1 + step
    }

    fn expected_at(&self, step: usize) -> Option<&'a Answer> {
        self.expected.answers.get(&self.position(step).to_string()).filter(|answer| answer.is_asked())
    }

    /// After the continuation, it is the reference's top token.
    fn token_at(&self, step: usize) -> Option<u32> {
        self.continuation.get(step).copied().or_else(|| self.expected_at(step)?.top_ids().first().copied())
    }

    fn mismatch(&mut self, mismatch: Mismatch, message: String) -> Stop {
        self.generation.mismatch = Some(mismatch);
        Stop::Fault(message)
    }

    /// `None` if this API cannot be sent the request.
    fn first_prompt(&mut self, case: &Case, ids: Option<&[u32]>) -> HttpResult<Option<Prompt>> {
        let messages = member(&case.request, "messages");
        if let Some(text) = member(&case.request, "text").as_str() {
            let prompt = Prompt::Text(text.into());
            if self.generator.takes_raw_text() {
                return Ok(Some(prompt));
            }
            // With a template around the text, its answers differ, but truncation still shows.
            let counted = self.generator.generate(&prompt, 1)?.and_then(|completion| completion.prompt_tokens);
            self.check_length(&prompt, counted.filter(|&it| it < self.prompt_length), self.prompt_length)?;
            return Ok(None);
        }
        let prompt = self.expected.answers.values().filter(|answer| !answer.is_generated);
        let expected = Vec::from_iter(prompt.filter_map(|answer| answer.token));
        if let Some(ids) = ids.map(|ids| &ids[self.expected.first_position().min(ids.len())..]) {
            self.check_template(ids, &expected)?;
        }
        let dated = |what: &str| {
            CaveatKind::DatedTemplate.because(format!("the chat template writes today's date, so chats {what}"))
        };
        let Some(rendered) = render_undated(self.generator, &messages)? else {
            let text = self.generator.detokenize(&expected)?.unwrap_or_default();
            let is_dated = has_fixed_date(&text, &messages.to_string());
            self.caveats.extend(is_dated.then(|| dated("could not be compared")));
            return Ok((!is_dated).then_some(Prompt::Chat { messages, pins_date: false }));
        };
        if rendered.date != TemplateDate::Replaced {
            return Ok(Some(Prompt::Chat { messages, pins_date: rendered.date == TemplateDate::Pinned }));
        }
        self.caveats.push(dated("went to the completion route, with the reference's date"));
        Ok(Some(ids.map_or(Prompt::Text(rendered.text), |ids| Prompt::Ids(ids.to_vec()))))
    }

    /// Other ids for the same text are the tokenizer's doing, which the single path reports.
    fn check_template(&mut self, ids: &[u32], expected: &[u32]) -> HttpResult<()> {
        if ids == expected {
            return Ok(());
        }
        if ids.get(1..) == Some(expected) {
            let message = "the server adds a BOS token to a chat, and the reference has none".into();
            return Err(self.mismatch(Mismatch::Bos, message));
        }
        match self.generator.detokenize(ids)?.zip(self.generator.detokenize(expected)?) {
            Some((now, was)) if now != was => {
                let same = now.chars().zip(was.chars()).take_while(|(a, b)| a == b).count();
                let [now, was] = [now, was].map(|text| {
                    let shown = String::from_iter(text.chars().take(same + SHOWN).skip(same.saturating_sub(SHOWN)));
                    private(format_args!("{shown:?}"))
                });
                let message = format!("the server's chat template gives {now}, where the reference has {was}");
                Err(self.mismatch(Mismatch::Template, message))
            }
            _ => Ok(()),
        }
    }

    fn check_length(&mut self, prompt: &Prompt, counted: Option<usize>, expected: usize) -> HttpResult<()> {
        let Some(counted) = counted.filter(|&counted| counted != expected) else { return Ok(()) };
        // Context sizes are multiples of 256, and a server may keep one token's room.
        let looks_full = counted > 1 && (counted + 1) % 256 < 2;
        let is_truncated = counted < expected
            && (self.expected.is_long() || self.generator.context_length().map_or(looks_full, |most| most < expected));
        let counts = format!("{}, where the reference has {expected}", count(counted, "token"));
        let (mismatch, message) = match prompt {
            _ if is_truncated => (Mismatch::Context, format!("the server truncated the prompt to {counts}")),
            Prompt::Chat { .. } => (Mismatch::Template, format!("the server's chat template gives {counts}")),
            _ if counted == expected + 1 => (Mismatch::Bos, format!("the server seems to add a BOS: it has {counts}")),
            _ => return Err(Stop::Fault(format!("the server tokenized the prompt differently: {counts}"))),
        };
        Err(self.mismatch(mismatch, message))
    }

    /// The longest completion that has a step for each token, and how the next token would have spoiled it.
    fn generate_cleanly(&self, prompt: &Prompt, most: usize) -> HttpResult<(Completion, Option<DepartureKind>)> {
        let is_clean =
            |it: &Completion| it.has_every_step() || (it.lacks_logprobs() && self.generator.may_lack_logprobs());
        let (mut best, mut clean, mut garbled, mut asked) = (Completion::default(), 0, most + 1, most);
        let mut spoiled_next = None;
        while asked > clean {
            match self.generator.generate(prompt, asked)? {
                Some(completion) if is_clean(&completion) => (best, clean) = (completion, asked),
                Some(completion) if asked == 1 && completion.lacks_logprobs() && !completion.has_reasoning => {
                    return Err(no_logprobs(self.position(0)));
                }
                spoiled => {
                    spoiled_next = Some(if spoiled.is_some() { DepartureKind::Token } else { DepartureKind::Unparsed });
                    best.prompt_tokens = spoiled.and_then(|it| it.prompt_tokens).or(best.prompt_tokens);
                    garbled = asked;
                }
            }
            asked = usize::midpoint(clean, garbled);
        }
        Ok((best, spoiled_next))
    }

    fn is_token(&self, chosen: &Candidate, id: u32) -> HttpResult<bool> {
        Ok(match chosen.id {
            Some(chosen) => chosen == id,
            // All parts of a character look the same.
            None => {
                self.generator.detokenize(&[id])?.is_some_and(|it| !is_partial(&it) && it.as_bytes() == chosen.bytes)
            }
        })
    }

    /// A server that decodes speculatively gives no list for the tokens that it drafted.
    fn keep_step(&mut self, Step { chosen, top }: &Step, step: usize, is_expected: bool) -> HttpResult<()> {
        let Some(expected) = self.expected_at(step) else { return Ok(()) };
        if !top.is_empty() {
            let list = self.generator.identify(top, Some(expected)).ok_or_else(|| no_logprobs(self.position(step)))?;
            let answer = Answer { values: Values::Top(list), ..expected.clone() };
            self.result.answers.insert(self.position(step).to_string(), answer);
            return Ok(());
        }
        let message = "the server gave no log-probabilities for some tokens, as in speculative decoding, \
                       so only its choice of those was compared";
        self.caveats.push(CaveatKind::NoLogprobs.because(message));
        if is_expected {
            self.generation.matched += 1;
            return Ok(());
        }
        let is_chosen = |id, text: &str| chosen.id.map_or(text.as_bytes() == chosen.bytes, |chosen| chosen == id);
        self.depart(step, DepartureKind::Token, &is_chosen)
    }

    /// `completion` starts after `done` tokens of the continuation. Returns how many steps are now dealt with.
    fn compare_lists(
        &mut self,
        completion: &Completion,
        mut done: usize,
        spoiled_next: Option<DepartureKind>,
    ) -> HttpResult<usize> {
        if let Some(step) = completion.steps.iter().position(|step| !step.is_greedy()) {
            self.generation.sampled_at = self.generation.sampled_at.or(Some(self.position(done + step)));
        }
        for (place, step) in completion.steps.iter().enumerate() {
            let is_expected = self.token_at(done).map_or(Ok(false), |id| self.is_token(&step.chosen, id))?;
            self.keep_step(step, done, is_expected)?;
            done += 1;
            if is_expected && done > self.continuation.len() && self.has_ended && place + 1 < completion.steps.len() {
                let message =
                    format!("the server goes on after the end token that follows position {}", self.position(done - 1));
                return Err(self.mismatch(Mismatch::EndToken, message));
            }
            if !is_expected || done > self.continuation.len() {
                return Ok(done);
            }
        }
        if completion.has_stopped && self.has_ended && done == self.continuation.len() {
            return Ok(done + 1);
        }
        let last = &self.continuation[done - completion.steps.len().min(1)..done];
        if completion.has_stopped && self.generator.detokenize(last)?.is_some_and(|text| looks_special(&text)) {
            // The server takes this token of the continuation for an end token.
            return Ok(done + usize::from(last.is_empty()));
        }
        if completion.has_stopped {
            self.depart(done, DepartureKind::End, &|_, text| looks_special(text))?;
        } else if let Some(kind) = spoiled_next {
            self.depart(done, kind, &|_, text| is_partial(text) || looks_special(text) || text.is_empty())?;
        } else if done < self.wanted {
            let message =
                format!("the server stopped at a limit, after {} in all", count(self.position(done) + 1, "token"));
            return Err(self.mismatch(Mismatch::Context, message));
        }
        Ok(done + 1)
    }

    /// How much less probable than its top token the reference finds the best token that `could_be` the server's.
    fn gap_at(&self, step: usize, could_be: &dyn Fn(u32, &str) -> bool) -> HttpResult<Option<f64>> {
        let Some(expected) = self.expected_at(step) else { return Ok(None) };
        let listed = listed_texts(self.generator, expected)?;
        let best = listed.iter().filter(|(id, _, text)| could_be(*id, text)).map(|(_, p, _)| *p).reduce(f64::max);
        Ok(Some(best.map_or(1.0, |best| expected.probabilities().fold(0.0, f64::max) - best)))
    }

    fn depart(&mut self, step: usize, kind: DepartureKind, could_be: &dyn Fn(u32, &str) -> bool) -> HttpResult<()> {
        let (gap, position) = (self.gap_at(step, could_be)?, self.position(step));
        self.generation.departures.extend(gap.filter(|&gap| gap > 0.0).map(|gap| Departure { position, kind, gap }));
        Ok(())
    }

    /// For a server that gives no log-probabilities.
    fn compare_text(&mut self, completion: &Completion) -> HttpResult<()> {
        let message = "the server gives no log-probabilities, so only its greedy text was compared";
        self.caveats.push(CaveatKind::NoLogprobs.because(message));
        if completion.has_reasoning {
            return Ok(());
        }
        // What is left of the server's text before each step.
        let mut rests = vec![completion.text.as_str()];
        for &id in self.continuation.iter().take(self.wanted) {
            let (rest, piece) = (rests[rests.len() - 1], self.generator.detokenize(&[id])?.unwrap_or_default());
            if is_partial(&piece) || looks_special(&piece) {
                break;
            }
            match after_piece(rest, &piece, rest.len() == completion.text.len()) {
                Some(rest) => rests.push(rest),
                // A server may trim the whitespace at the end.
                None if rest.is_empty() && piece.trim().is_empty() => break,
                None => {
                    self.generation.matched = rests.len() - 1;
                    return self.depart_from_text(&rests, completion.has_stopped);
                }
            }
        }
        self.generation.matched = rests.len() - 1;
        // A server may print the end token itself.
        let end = self.generator.detokenize(self.token_at(self.continuation.len()).as_slice())?.unwrap_or_default();
        let rest = rests.get(self.continuation.len()).map_or("", |rest| rest.trim());
        let goes_on = self.has_ended && !rest.is_empty() && rest != end.trim();
        if goes_on { self.depart_from_text(&rests, completion.has_stopped) } else { Ok(()) }
    }

    /// The text shows no token boundaries, so the server may have departed at any step so far.
    fn depart_from_text(&mut self, rests: &[&str], has_stopped: bool) -> HttpResult<()> {
        let (last, mut gaps) = (rests.len() - 1, Vec::new());
        for (step, rest) in rests.iter().enumerate() {
            let fits = |text: &str| match rest.chars().next() {
                _ if looks_special(text) => rest.is_empty() && has_stopped,
                first if is_partial(text) => first.is_none_or(|c| !c.is_ascii()),
                _ => !text.is_empty() && after_piece(rest, text, rest.len() == rests[0].len()).is_some(),
            };
            gaps.extend(self.gap_at(step, &|id, text| Some(id) != self.token_at(step) && fits(text))?);
        }
        let kind = if rests[last].is_empty() && has_stopped { DepartureKind::End } else { DepartureKind::Token };
        let departure = |gap| Departure { position: self.position(last), kind, gap };
        self.generation.departures.extend(gaps.into_iter().reduce(f64::min).map(departure));
        Ok(())
    }
}

fn is_partial(piece: &str) -> bool {
    piece.contains(char::REPLACEMENT_CHARACTER)
}

/// A chat route may trim the whitespace at the start.
fn after_piece<'t>(text: &'t str, piece: &str, is_start: bool) -> Option<&'t str> {
    text.strip_prefix(piece).or_else(|| text.strip_prefix(piece.trim_start()).filter(|_| is_start))
}
