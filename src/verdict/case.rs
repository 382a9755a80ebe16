//! Judging one case, by section 9.3 of the NoulXP specification, with thresholds and an allowance for rounding.

use std::borrow::Cow;

use borsh::{BorshDeserialize, BorshSerialize};
use indexmap::IndexMap;
use serde::Serialize;

use super::policy::Policy;
use super::thresholds::QuestionRef;
use crate::run::{CaseResult, Run};
use crate::task::arrays::{ElementGap, StoredArray};
use crate::task::detect::has_no_others;
use crate::task::{Answer, AnswerError, Figures, Move, Neighbours, Pieces, half_unit};
use crate::util::{Spooled, count, stays_in_memory};

/// The most that a server's rounding can have moved a probability on each side.
#[derive(Clone, Copy, Default)]
pub struct Rounding {
    pub expected: f64,
    pub observed: f64,
}

impl Rounding {
    pub fn of(reference: &Run, run: &Run) -> Self {
        Self { expected: half_unit(reference.runtime.decimals), observed: half_unit(run.runtime.decimals) }
    }

    pub fn allowance(self) -> f64 {
        self.expected + self.observed
    }
}

#[derive(Clone, Serialize, BorshSerialize, BorshDeserialize)]
pub struct Crossing {
    pub option: String,
    pub threshold: f64,
}

#[derive(Clone, Serialize, BorshSerialize, BorshDeserialize)]
pub struct QuestionVerdict {
    pub ok: bool,
    pub dp: f64,
    pub over_tolerance: bool,
    pub argmax_ok: bool,
    pub tie_forgiven: bool,
    /// The answer passes only because of `--quantile` or `--max-flip-rate`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub within_budget: bool,
    /// The answer passes only because of a baseline.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub within_baseline: bool,
    #[serde(skip)]
    pub error: AnswerError,
    pub expected_argmax: String,
    pub observed_argmax: String,
    /// The option that moved most, and its two probabilities.
    pub option: String,
    pub expected: f64,
    pub observed: f64,
    /// Which of the option's values those are, where it has several.
    #[serde(skip)]
    pub moved_as: Cow<'static, str>,
    /// In a ranking, the rank of `expected_argmax`, which `observed_argmax` has overtaken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    /// The observed prediction's lead over the next option.
    pub margin: f64,
    /// The lead that the reference's prediction had over the observed one.
    #[serde(skip)]
    pub flip_gap: f64,
    pub crossed: Vec<Crossing>,
    pub tokens_differ: bool,
    #[serde(flatten)]
    pub figures: Figures,
    /// For one of a graph's outputs, its worst element.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub element: Option<Box<ElementGap>>,
    /// How much more a token may have drifted, if it is missing from one of the top-k lists.
    #[serde(skip)]
    pub hidden: f64,
}

stays_in_memory!(ElementGap);

impl QuestionVerdict {
    /// Whether the prediction changed, even if that was forgiven as a tie.
    pub fn flipped(&self) -> bool {
        self.expected_argmax != self.observed_argmax
    }

    /// An output of floats only drifts.
    pub fn is_a_prediction(&self) -> bool {
        self.element.as_ref().is_none_or(|gap| gap.is_decision())
    }

    /// Integers and strings only flip.
    pub fn has_an_error(&self) -> bool {
        self.element.as_ref().is_none_or(|gap| !gap.is_discrete)
    }

    /// It flipped and was not a tie, or it crossed a threshold.
    pub fn changed_decision(&self) -> bool {
        !self.argmax_ok || !self.crossed.is_empty()
    }

    /// `flipped` is the task's word for a flip, and `name` gives an option's readable name.
    pub fn why(&self, flipped: &str, name: impl Fn(&str) -> String) -> String {
        let flip = (!self.argmax_ok).then(|| {
            match ([&self.expected_argmax, &self.observed_argmax].map(|it| name(it)), self.rank) {
                ([was, now], Some(rank)) => format!("{now} overtook {was}, which had rank {rank}"),
                ([was, now], None) => format!("{flipped} from {was} to {now}"),
            }
        });
        let crossings =
            self.crossed.iter().map(|crossing| format!("{} crossed {}", name(&crossing.option), crossing.threshold));
        let others = [(self.over_tolerance, "over tolerance"), (self.tokens_differ, "tokenized differently")];
        let others = others.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
        flip.into_iter().chain(crossings).chain(others).collect::<Vec<_>>().join("; ")
    }

    /// Severity, for sorting: changed predictions first, then by drift.
    pub fn gravity(&self) -> f64 {
        self.dp + f64::from(u8::from(self.changed_decision()))
    }
}

#[derive(Clone, Default, Serialize)]
pub struct CaseVerdict {
    pub id: String,
    pub ok: bool,
    pub max_dp: f64,
    /// Why the case failed, if there were no numbers to compare.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub questions: Spooled<QuestionVerdict>,
    #[serde(skip)]
    pub tokenized_differently: bool,
    /// How many of its answers were not requested from a server, on either side.
    #[serde(skip)]
    pub unasked: usize,
}

impl CaseVerdict {
    pub fn fails_with_other_tokens(&self) -> bool {
        self.tokenized_differently || self.failing().any(|(_, question)| question.tokens_differ)
    }

    pub fn failing(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, QuestionVerdict>)> {
        self.questions.entries().filter(|(_, question)| !question.ok)
    }

    /// Lets `revise` pass each failing answer, or give a reason that fails the whole case.
    pub fn revise_failing(&mut self, mut revise: impl FnMut(&str, &mut QuestionVerdict) -> Option<String>) {
        let mut all_pass = self.failing().next().is_none();
        if !all_pass {
            for (id, question) in self.questions.iter_mut().filter(|(_, question)| !question.ok) {
                let reason = revise(id, question);
                self.reason = self.reason.take().or(reason);
            }
            all_pass = self.questions.values().all(|question| question.ok);
            self.questions.spool();
        }
        self.ok = self.reason.is_none() && all_pass;
    }

    pub fn gravity(&self) -> f64 {
        if self.reason.is_some() {
            f64::MAX
        } else {
            self.failing().map(|(_, question)| question.gravity()).fold(0.0, f64::max)
        }
    }
}

/// Everything that is needed to compare two answers.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub policy: &'a Policy,
    pub rounding: Rounding,
    pub neighbours: &'a Neighbours,
    /// The reference's vocabulary and the run's, for showing a token that differs.
    pub vocabularies: [&'a Pieces; 2],
}

impl<'a> Rules<'a> {
    pub fn new(policy: &'a Policy, rounding: Rounding, neighbours: &'a Neighbours) -> Self {
        Self { policy, rounding, neighbours, vocabularies: [Pieces::NONE; 2] }
    }

    pub fn judge_case(&self, expected: &CaseResult, observed: &CaseResult) -> CaseVerdict {
        let (expected, observed) = (&*expected.temporary(), &*observed.temporary());
        let mut verdict = CaseVerdict { id: expected.id.clone(), ..CaseVerdict::default() };
        verdict.reason = match (&observed.fault, &expected.refusal, &observed.refusal) {
            (Some(fault), ..) => Some(fault.clone()),
            (_, Some(_), None) => Some("the reference refused this request, but this run answered it".into()),
            (_, None, Some(refusal)) => Some(format!("refused, but the reference has an answer: {refusal}")),
            _ => None,
        };
        if verdict.reason.is_none() && expected.answers.values().all(|answer| answer.tensor().is_none()) {
            verdict.reason = tokenized_differently(expected, observed, self.vocabularies);
            verdict.tokenized_differently = verdict.reason.is_some();
        }
        if verdict.reason.is_some() {
            return verdict;
        }
        // Reserve exactly, or every case of a long run would hold unused capacity.
        let mut questions: IndexMap<String, QuestionVerdict> = IndexMap::with_capacity(expected.answers.len());
        let mut has_departed = false;
        for (id, wanted) in expected.answers.iter() {
            if observed.answers.get(id).is_some_and(|given| has_no_others(wanted, given)) {
                continue;
            }
            // A program that generates for itself is compared up to its first departure, which shows as a flip just before.
            let token = observed.answers.get(id).map(|given| given.token);
            if wanted.is_generated && !has_departed && token != Some(wanted.token) {
                has_departed = true;
                if token.is_some() && questions.last().is_some_and(|(_, before)| !before.flipped()) {
                    verdict.reason = Some(format!(
                        "the token generated at position {id} is not the top of its own list: turn off sampling"
                    ));
                }
            }
            if has_departed || observed.answers.get(id).is_some_and(|given| !(given.is_asked() && wanted.is_asked())) {
                verdict.unasked += 1;
                continue;
            }
            match observed
                .answers
                .get(id)
                .map(|given| self.judge_question(QuestionRef::of(expected, id), wanted, given))
            {
                Some(Some(question)) => _ = questions.insert(id.clone(), question),
                Some(None) if wanted.tensor().is_some() => {
                    verdict.reason = verdict.reason.or(other_output(id, wanted, &observed.answers[id]))
                }
                None if wanted.tensor().is_some() => verdict.reason = Some(format!("there is no output {id}")),
                Some(None) if wanted.probabilities().next().is_none() => {
                    let [here, there] = [&observed.answers[id], wanted].map(|answer| answer.numbers().len());
                    verdict.reason = Some(format!("the {id} has {here} values, expected {there}"))
                }
                Some(None) => {
                    verdict.reason =
                        Some(format!("the type, options or option order of '{id}' differ from the reference"))
                }
                None => verdict.reason = Some(format!("there is no answer for '{id}'")),
            }
        }
        verdict.max_dp = questions.values().map(|question| question.dp).fold(0.0, f64::max);
        verdict.ok = verdict.reason.is_none() && questions.values().all(|question| question.ok);
        CaseVerdict { questions: questions.into(), ..verdict }
    }

    /// Returns `None` if the two answers have different options.
    pub fn judge_question(
        &self,
        question_ref: QuestionRef,
        expected: &Answer,
        observed: &Answer,
    ) -> Option<QuestionVerdict> {
        let pairing = self.neighbours.pair([question_ref.case, question_ref.question], expected, observed)?;

        let moves = pairing.moves().enumerate();
        let (place, moved) =
            moves.reduce(|most, next| if next.1.size() > most.1.size() + 1e-12 { next } else { most }).unzip();
        // A ranking's ties are judged on its logits: far down the list, any two probabilities are close.
        let swap =
            pairing.swaps.iter().flatten().find(|swap| {
                swap.gap > LOGITS_PER_PROBABILITY * self.policy.tie_margin || self.policy.tie_margin == 0.0
            });
        let (expected_argmax, observed_argmax) =
            swap.map_or_else(|| pairing.decisions(), |swap| (swap.fallen.to_string(), swap.risen.to_string()));
        let keeps_winner = match pairing.swaps {
            Some(_) => swap.is_none(),
            None => pairing.winners().is_none_or(|(was, now)| was.name == now.name || self.is_a_tie(was, now)),
        };
        let tolerance = self.policy.tolerance_for(question_ref.question) + self.rounding.allowance();
        let is_equal = pairing.element.as_ref().is_none_or(|gap| gap.changed == 0)
            && pairing.detections.as_ref().is_none_or(|change| change.unmatched_by <= tolerance);
        let argmax_ok = keeps_winner && is_equal && !pairing.sides().iter().any(|level| self.crosses(level, 0.5));
        let crossed = pairing.gauged().iter().flat_map(|option| {
            let thresholds =
                self.policy.thresholds_for(question_ref, &option.name).filter(|&at| self.crosses(option, at));
            thresholds.map(|threshold| Crossing { option: option.name.to_string(), threshold })
        });
        let crossed: Vec<Crossing> = match expected.tensor().zip(observed.tensor()) {
            Some((expected, observed)) => self.crossed_elements(question_ref, expected, observed)?,
            None => crossed.collect(),
        };
        let within = pairing.drift <= tolerance;
        let both_hashed = !expected.token_hashes.is_empty() && !observed.token_hashes.is_empty();
        let verdict = QuestionVerdict {
            ok: within && argmax_ok && crossed.is_empty(),
            dp: pairing.drift,
            over_tolerance: !within,
            argmax_ok,
            tie_forgiven: argmax_ok && expected_argmax != observed_argmax,
            within_budget: false,
            within_baseline: false,
            error: AnswerError::of(&pairing, &expected.values, &observed.values, self.rounding.allowance()),
            expected_argmax,
            observed_argmax,
            option: moved.map(|option| option.name.to_string()).unwrap_or_default(),
            expected: moved.map_or(0.0, |option| option.was),
            observed: moved.map_or(0.0, |option| option.now),
            rank: swap.map(|swap| swap.rank),
            moved_as: match place.unwrap_or(0).checked_sub(pairing.numbers.len()) {
                None => "score",
                Some(place) if place < pairing.levels.len() => "sigmoid",
                Some(_) => "softmax",
            }
            .into(),
            margin: pairing.margin(),
            flip_gap: pairing.winners().map_or(0.0, |(was, now)| was.was - now.was),
            crossed,
            tokens_differ: both_hashed && expected.token_hashes != observed.token_hashes,
            figures: pairing.figures,
            hidden: pairing.hidden,
            element: None,
        };
        let Some(gap) = pairing.element.clone() else { return Some(verdict) };
        let [expected, observed] = [&gap.expected, &gap.observed].map(|value| value.as_f64().unwrap_or(0.0));
        Some(QuestionVerdict { option: format!("{:?}", gap.index), expected, observed, element: Some(gap), ..verdict })
    }

    /// The first element of an output to cross each threshold.
    fn crossed_elements(
        &self,
        question_ref: QuestionRef,
        was: &StoredArray,
        now: &StoredArray,
    ) -> Option<Vec<Crossing>> {
        let mut crossed: Vec<Crossing> = Vec::new();
        if !was.dtype.is_float() || self.policy.thresholds.len() + self.policy.named_thresholds.len() == 0 {
            return Some(crossed);
        }
        let (was, now) = (was.load().ok()?, now.load().ok()?);
        for (index, (before, after)) in was.floats().zip(now.floats()).enumerate() {
            let label = index.checked_rem(was.labels.len()).map_or("", |column| &was.labels[column]);
            let element = Move { name: label.into(), was: before, now: after };
            for threshold in self.policy.thresholds_for(question_ref, label).filter(|&at| self.crosses(&element, at)) {
                let is_new = crossed.iter().all(|crossing| crossing.threshold != threshold);
                crossed.extend(is_new.then(|| Crossing { option: format!("{:?}", was.position(index)), threshold }));
            }
        }
        Some(crossed)
    }

    /// `decided` is the top option in the reference, and `decides` is the top option in the run.
    fn is_a_tie(&self, decided: &Move, decides: &Move) -> bool {
        // Rounding keeps order, so it can hide a flip only by making two options equal.
        let rounding = if decided.now == decides.now { self.rounding.observed } else { 0.0 };
        self.policy.tie_margin > 0.0 && decides.was >= decided.was - (self.policy.tie_margin + 2.0 * rounding)
    }

    fn crosses(&self, &Move { was, now, .. }: &Move, threshold: f64) -> bool {
        let margin = self.policy.tie_margin;
        let near =
            (margin > 0.0 && (was - threshold).abs() <= margin) || (was - now).abs() <= self.rounding.allowance();
        (was >= threshold) != (now >= threshold) && !near
    }
}

/// Why one of a graph's outputs cannot be paired with the reference's.
pub fn other_output(name: &str, expected: &Answer, observed: &Answer) -> Option<String> {
    let why = match observed.tensor() {
        Some(observed) => ElementGap::between(expected.tensor()?, observed, None).err(),
        None => None,
    };
    expected.tensor().map(|_| format!("the output {name} {}", why.as_deref().unwrap_or("cannot be compared")))
}

/// Where a sigmoid is steepest. This turns the tie margin into logits.
const LOGITS_PER_PROBABILITY: f64 = 4.0;

/// How many tokens are shown on each side of one that differs.
const TOKENS_AROUND: usize = 5;

/// `vocabularies` are the reference's and the run's.
pub fn tokenized_differently(
    expected: &CaseResult,
    observed: &CaseResult,
    vocabularies: [&Pieces; 2],
) -> Option<String> {
    let prompt =
        |result: &CaseResult| Vec::from_iter(result.answers.values().filter(|it| !it.is_generated).map(|it| it.token));
    let ([was, now], [was_from, now_from]) =
        ([expected, observed].map(prompt), [expected, observed].map(CaseResult::first_position));
    let differing = was.iter().zip(&now).position(|(was, now)| was.is_some() && now.is_some() && was != now);
    let Some(place) = differing.filter(|_| was_from == now_from) else {
        // The caller reports any other missing answer.
        let by_token = was.iter().chain(&now).any(Option::is_some) || now.len() > was.len();
        let message = format!(
            "truncated or tokenized differently: {}, expected {}",
            count(now_from + now.len(), "token"),
            was_from + was.len()
        );
        return (by_token && (now_from, now.len()) != (was_from, was.len())).then_some(message);
    };
    let around = |tokens: &[Option<u32>], vocabulary: &Pieces| {
        let shown = tokens.iter().take(place + TOKENS_AROUND).skip(place.saturating_sub(TOKENS_AROUND));
        shown.filter_map(|token| vocabulary.get((*token)?)).collect::<String>()
    };
    let texts = [("got", around(&now, vocabularies[1])), ("the reference has", around(&was, vocabularies[0]))];
    let texts = texts.map(|(side, text)| if text.is_empty() { text } else { format!("; {side} {text:?}") }).concat();
    Some(format!(
        "tokenized differently: token {} is {}, expected {}{texts}",
        was_from + place,
        now[place]?,
        was[place]?
    ))
}
