//! Judges each execution path against the same reference as the run's own answers.

use serde::Serialize;

use super::budget::{Budget, counts};
use super::case::{CaseVerdict, Rules, other_output};
use super::generation::GenerationRules;
use super::ratio::BaselineVerdict;
use super::thresholds::QuestionRef;
use crate::run::{CaseResult, Caveat, CaveatKind, FirstFailure, PathName, PathResult, PathRun, Run};
use crate::task::detect::has_no_others;
use crate::task::{Answer, Task};
use crate::util::{is_zero, scientific};

#[derive(Clone, Serialize)]
pub struct PathVerdict {
    #[serde(flatten)]
    pub path: PathRun,
    /// Null if the path was not run.
    pub passed: Option<bool>,
    pub cases: usize,
    pub questions: usize,
    /// How many generated tokens are the reference's, from a server that gives no log-probabilities.
    #[serde(skip_serializing_if = "is_zero")]
    pub matched_tokens: usize,
    /// The answers that the single path lacks, by case.
    #[serde(skip)]
    pub new_questions: Vec<(String, String)>,
    pub max_abs_dp: f64,
    #[serde(skip)]
    pub mean_loss: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_failure: Option<FirstFailure>,
}

impl PathVerdict {
    pub fn unjudged(path: &PathRun) -> Self {
        Self {
            path: path.clone(),
            passed: None,
            cases: 0,
            questions: 0,
            matched_tokens: 0,
            new_questions: Vec::new(),
            max_abs_dp: 0.0,
            mean_loss: 0.0,
            first_failure: None,
        }
    }

    fn of(path: PathRun, cases: &[&CaseVerdict]) -> Self {
        let questions = || cases.iter().flat_map(|case| case.questions.each());
        let first_failure = cases.iter().find(|case| !case.ok).map(|case| FirstFailure {
            case: case.id.clone(),
            answer: case.failing().next().map(|(id, _)| id.into_owned()).unwrap_or_default(),
        });
        let (passed, max_abs_dp) =
            ((!cases.is_empty()).then_some(first_failure.is_none()), questions().map(|it| it.dp).fold(0.0, f64::max));
        let losses = Vec::from_iter(questions().filter(|it| it.has_an_error()).map(|it| it.error.loss));
        let mean_loss = losses.iter().sum::<f64>() / losses.len().max(1) as f64;
        let (cases, questions) = (cases.len(), cases.iter().map(|case| case.questions.len()).sum());
        Self { passed, mean_loss, cases, questions, max_abs_dp, first_failure, ..Self::unjudged(&path) }
    }

    pub fn caveat(&self) -> Option<Caveat> {
        let PathRun { name, not_run, .. } = &self.path;
        not_run.as_ref().map(|why| CaveatKind::SkippedPath.because(format!("the {name} path was not run: {why}")))
    }
}

/// Lists the single path first. A case that passed it fails if it is wrong on another.
pub fn judge_paths(
    judged: &mut [CaseVerdict],
    run: &Run,
    reference: &Run,
    rules: &Rules,
    mut baseline: Option<&mut BaselineVerdict>,
) -> Vec<PathVerdict> {
    let expected = reference.by_id();
    for case in judged.iter_mut().filter(|case| expected[case.id.as_str()].is_long()) {
        hold_to_own_budget(case, expected[case.id.as_str()], rules);
    }
    // The long prompt runs with the other cases.
    let of_own_answers = |name, is_long: bool| {
        let cases = Vec::from_iter(judged.iter().filter(|case| expected[case.id.as_str()].is_long() == is_long));
        let cases = Vec::from_iter(cases.into_iter().filter(|case| !is_long || !case.ok || !case.questions.is_empty()));
        PathVerdict::of(PathRun::named(name), &cases)
    };
    let (single, long) = (of_own_answers(PathName::Single, false), of_own_answers(PathName::LongContext, true));
    // A server generates from the long prompt, and has it as a path like the others.
    let is_own = |name| {
        name == PathName::Single || (name == PathName::LongContext && (long.cases > 0 || run.runtime.api.is_none()))
    };
    let others = Vec::from_iter(run.paths.iter().filter(|path| path.not_run.is_some() || !is_own(path.name)));
    let others =
        others.into_iter().map(|path| judge_path(path, judged, run, reference, rules, baseline.as_deref_mut()));
    [single].into_iter().chain(others).chain(Some(long).filter(|long| long.cases > 0)).collect()
}

fn judge_path(
    path: &PathRun,
    judged: &mut [CaseVerdict],
    run: &Run,
    reference: &Run,
    rules: &Rules,
    baseline: Option<&mut BaselineVerdict>,
) -> PathVerdict {
    let (expected, observed) = (reference.by_id(), run.by_id());
    let (generation_rules, mut baseline) = (GenerationRules::new(run, rules.policy), baseline);
    let (mut ran, mut new_questions, mut matched_tokens) = (Vec::new(), Vec::new(), 0);
    for case in judged.iter_mut().filter(|case| !case.questions.is_empty() || case.unasked > 0) {
        let (expected, alone) = (expected[case.id.as_str()], observed[case.id.as_str()]);
        let Some(PathResult { answers, fault, generation, .. }) = alone.paths.get(&path.name) else { continue };
        let reason = fault.clone().or_else(|| generation_rules.fault(generation.as_ref()?));
        let mut on_path = CaseVerdict { id: case.id.clone(), reason, ..CaseVerdict::default() };
        if let Some(generation) = generation {
            matched_tokens += generation.matched;
            baseline.iter_mut().for_each(|baseline| baseline.covered += generation_rules.covered(generation));
        }
        // An answer that the single path did not ask for counts only while the tokens so far are the reference's.
        let has_same_token =
            |(id, it): &(&String, &Answer)| alone.answers.get(*id).is_some_and(|own| own.token == it.token);
        let same_tokens = expected.answers.iter().take_while(has_same_token).count();
        for (place, (id, wanted)) in expected.answers.iter().enumerate().filter(|(_, (_, it))| it.is_asked()) {
            let single = case.questions.get(id);
            let Some(answer) = answers.get(id).filter(|_| single.is_some() || place < same_tokens) else { continue };
            if has_no_others(wanted, answer) {
                continue;
            }
            new_questions.extend((single.is_none() && run.task.is_per_token()).then(|| (case.id.clone(), id.clone())));
            // What a budget already covers is not counted again, but what the path adds to it is.
            let base = if single.is_some_and(|it| it.within_budget) { &alone.answers[id] } else { wanted };
            match rules.judge_question(QuestionRef::of(expected, id), base, answer) {
                Some(question) => _ = on_path.questions.insert(id.clone(), question),
                None => {
                    on_path.reason = other_output(id, base, answer).or(Some(format!("'{id}' has a different shape")))
                }
            }
        }
        let lost = expected.answers.keys().find(|name| run.task.takes_tensors() && !answers.contains_key(*name));
        on_path.reason = on_path.reason.or(lost.map(|name| format!("there is no output {name}")));
        ran.push((case, expected, on_path));
    }
    if let Some(baseline) = baseline {
        baseline.cover(
            path.name,
            ran.iter_mut().map(|(_, expected, on_path)| (*expected, on_path)).collect(),
            rules.policy,
        );
    }
    let answers =
        ran.iter().flat_map(|(_, expected, on_path)| on_path.questions.keys().map(|id| &expected.answers[id]));
    let mut budget = Budget::for_sample(rules.policy, counts(answers));
    ran.iter().for_each(|(_, expected, on_path)| budget.spend(expected, on_path));
    for (case, _, on_path) in &mut ran {
        budget.cover(on_path);
        if case.ok && !on_path.ok {
            (case.ok, case.reason) = (false, Some(describe(path, on_path, run.task)));
        }
    }
    let verdict = PathVerdict::of(path.clone(), &Vec::from_iter(ran.iter().map(|(.., on_path)| on_path)));
    let verdict = PathVerdict { matched_tokens, new_questions, ..verdict };
    if verdict.passed == Some(true) && verdict.questions + matched_tokens == 0 {
        return PathVerdict::unjudged(&PathRun {
            not_run: Some("the reference has none of its positions".into()),
            ..path.clone()
        });
    }
    verdict
}

fn describe(path: &PathRun, on_path: &CaseVerdict, task: Task) -> String {
    let first = on_path.failing().next().map(|(id, question)| {
        if let Some(gap) = &question.element {
            return format!("the output {id} is {} at {:?}, expected {}", gap.observed, gap.index, gap.expected);
        }
        let what = if task.is_per_token() {
            format!("position {id} is the first that is wrong: it")
        } else {
            format!("'{id}'")
        };
        let flip = if question.changed_decision() { ", and its prediction changes" } else { "" };
        format!("{what} drifts by {}{flip}", scientific(question.dp))
    });
    let padded = if path.execution.is_some_and(|it| it.padded) { " (in a padded batch)" } else { "" };
    format!("in the {} path{padded}, {}", path.name, on_path.reason.clone().or(first).unwrap_or_default())
}

/// A long prompt has so few scored positions that the whole run's budget could cover them all.
fn hold_to_own_budget(case: &mut CaseVerdict, expected: &CaseResult, rules: &Rules) {
    let mut own = case.clone();
    own.questions.values_mut().for_each(|question| question.ok &= !question.within_budget);
    let mut budget = Budget::for_sample(rules.policy, [own.questions.len(); 2]);
    budget.spend(expected, &own);
    if budget.is_spent() {
        budget.cover(&mut own);
        *case = own;
    }
}
