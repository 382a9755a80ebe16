//! `--invariance`: checks that an answer does not depend on batching, padding, order, caching or load.

use indexmap::{IndexMap, IndexSet};

use super::Gate;
use crate::run::{CaseResult, Effect, Run};
use crate::runner::{Batching, Depth, Place, Server, Target};
use crate::settings::{Api, Batch, Engine, Key};
use crate::task::{Answer, Case, Definition, Parts};
use crate::util::{Failure, ProblemKind, Result, notice, some_of, warn};
use crate::verdict::{JudgedRun, QuestionRef, Rounding, Rules, judge_placement};

const ALONE: &str = "asked alone";
const TOGETHER: &str = "among others and padding";
const LOAD_JOBS: usize = 8;
/// Marks the id of an answer that a server generated.
const GENERATED: &str = "generated after ";

pub fn check_invariance(gate: &Gate, host: JudgedRun) -> JudgedRun {
    if !host.verdict().problems.is_empty() || host.run().stopped_early {
        return host;
    }
    let answered = host.run().results.iter().filter(|result| !result.answers.is_empty());
    let (first, cases) = (host.run(), answered.filter_map(CaseResult::case).collect());
    let measured = Invariance { gate, first, cases, recorded: by_question(first.results.clone()) }.effects();
    host.again(Some(gate.reference), |run| match measured {
        Ok(effects) => run.invariance = effects,
        Err(failure) => run.error = Some(failure.at("--invariance").of_kind(ProblemKind::InvarianceRun)),
    })
}

/// Each answer, by case and question.
type ByQuestion = IndexMap<(String, String), Answer>;

fn by_question(results: Vec<CaseResult>) -> ByQuestion {
    let keyed = |CaseResult { id: case, answers, paths, .. }| {
        let generated = paths.into_values().filter(|path| path.generation.is_some()).flat_map(|path| path.answers);
        let generated = generated.map(|(id, answer)| (format!("{GENERATED}{id}"), answer));
        answers.peek().into_owned().into_iter().chain(generated).map(move |(id, answer)| ((case.clone(), id), answer))
    };
    results.into_iter().flat_map(keyed).filter(|(_, answer)| answer.is_asked()).collect()
}

struct Invariance<'a> {
    gate: &'a Gate<'a>,
    first: &'a Run,
    /// The cases that the first run answered.
    cases: Vec<Case>,
    recorded: ByQuestion,
}

impl Invariance<'_> {
    fn effects(&self) -> Result<Vec<Effect>> {
        let (Definition { parts, crowd, .. }, target) = (self.first.task.definition(), self.gate.target);
        let mut effects = vec![self.repeat("asked again", target, &self.cases)?];
        match (crowd.zip(parts.as_ref()), self.gate.model.filter(|_| target.local().is_some())) {
            (Some((crowd, parts)), _) => effects.extend(self.within_requests(parts, &crowd(&self.cases)?)?),
            (None, Some(model)) => {
                let [alone, together] = Batching::alone_and_together(model.weights.engine(), &self.first.runtime);
                effects.push(self.repeat(ALONE, &self.with_setting(alone), &self.cases)?);
                let run = self.run(TOGETHER, &self.with_setting(together), &self.cases)?;
                effects.push(self.batch_effect(&self.recorded, run));
            }
            (None, None) => {
                let reversed = Vec::from_iter(self.cases.iter().rev().cloned());
                effects.push(self.repeat("in reverse order", target, &reversed)?);
                if let Some(parts) = parts {
                    effects.push(self.effect(ALONE, &self.recorded, &self.in_parts(parts, target)?));
                }
            }
        }
        if let Some(warm) = self.with_server(|server| server.warm = true).filter(|_| self.first.task.is_causal()) {
            let effect = self.repeat("with a warm prompt cache", &warm, &self.cases)?;
            let never_cold = self.first.runtime.api == Some(Api::Ollama);
            let not_measured = never_cold.then(|| "Ollama's prompt cache was on in both runs".into());
            effects.push(Effect { not_measured, ..effect });
        }
        if let Some(loaded) = self.with_server(|server| server.jobs = server.jobs.max(LOAD_JOBS)) {
            effects.push(self.repeat("under concurrent load", &loaded, &self.cases)?);
        }
        Ok(effects)
    }

    /// For a task whose requests hold several questions, which then share a batch.
    fn within_requests(&self, parts: &Parts, crowded: &[Case]) -> Result<[Effect; 2]> {
        let mut target = self.gate.target.clone();
        let engine = self.gate.model.map(|it| it.weights.engine());
        if let (Place::Local(options), Some(Engine::Onnx | Engine::Torch)) = (&mut target.place, engine) {
            // Batch each request as a server does, even where a plain check would avoid the padding.
            options.assignments.entry(Key::Batch.name().into()).or_insert(Batch::Request.to_string());
        }
        let mut alone = self.in_parts(parts, &target)?;
        let (first, run) = (self.effect(ALONE, &self.recorded, &alone), self.run(TOGETHER, &target, crowded)?);
        // A strict model may refuse a request that has grown. Any other missing answer counts as a failure.
        let refused: IndexSet<&String> =
            run.results.iter().filter(|it| it.refusal.is_some()).map(|it| &it.id).collect();
        if !refused.is_empty() {
            let refused = some_of(&refused, 20);
            warn(format_args!("invariance: left out cases refused with an extra question: {refused}"));
        }
        alone.retain(|(case, _), _| !refused.contains(case));
        if alone.is_empty() {
            let message = "every request was refused once an extra question was added";
            return Err(Failure::could_not_run(message, "use requests with room for one more question"));
        }
        Ok([first, self.batch_effect(&alone, run)])
    }

    fn in_parts(&self, Parts { how, split, join }: &Parts, target: &Target) -> Result<ByQuestion> {
        let mut asked = Vec::new();
        for case in &self.cases {
            asked.extend(split(&case.request)?.into_iter().map(|request| Case { request, ..case.clone() }));
        }
        let results = self.run(how, target, &asked)?.results;
        let joined = |parts: &[CaseResult]| CaseResult {
            answers: join(parts.iter().map(|part| part.answers.peek().into_owned()).collect()).into(),
            ..parts[0].clone()
        };
        Ok(by_question(results.chunk_by(|a, b| a.id == b.id).map(joined).collect()))
    }

    fn with_setting(&self, (key, value): (Key, String)) -> Target {
        let mut options = self.gate.target.local().cloned().unwrap_or_default();
        options.assignments.insert(key.name().into(), value);
        self.gate.target.with_options(options)
    }

    fn with_server(&self, change: fn(&mut Server)) -> Option<Target> {
        let mut target = self.gate.target.clone();
        let Place::Url(server, _) = &mut target.place else { return None };
        change(server);
        Some(target)
    }

    fn run(&self, how: &str, target: &Target, cases: &[Case]) -> Result<Run> {
        notice(format_args!("invariance: {how}"));
        let Gate { model, reference, context, policy, .. } = *self.gate;
        // Only generating goes through a server's prompt cache.
        let depth = if target.local().is_none() && context.task.is_causal() { Depth::Sample } else { Depth::None };
        let run = target
            .with_depth(depth)
            .ask(model, Some(&reference.run), cases, None, context.clone())
            .with_detections_matched(&reference.run);
        judge_placement(&run, &policy.allowed_cpu_ops).or(run.error.clone()).map_or(Ok(run), Err)
    }

    fn repeat(&self, name: &str, target: &Target, cases: &[Case]) -> Result<Effect> {
        Ok(self.effect(name, &self.recorded, &by_question(self.run(name, target, cases)?.results)))
    }

    /// If nothing was batched, the effect is 0 for any model, so it is reported as not measured.
    fn batch_effect(&self, base: &ByQuestion, run: Run) -> Effect {
        let can_batch = run.runtime.settings.contains_key(Key::BatchRows.name());
        let advice = if can_batch { "; --batch-rows batches them" } else { "" };
        let unbatched = run.runtime.execution.is_some_and(|it| it.largest_batch < 2);
        let not_measured = unbatched.then(|| format!("each sequence ran alone{advice}"));
        Effect { not_measured, ..self.effect(TOGETHER, base, &by_question(run.results)) }
    }

    fn effect(&self, name: &str, base: &ByQuestion, other: &ByQuestion) -> Effect {
        // Two runs may stop generating at different departures.
        let base =
            Vec::from_iter(base.iter().filter(|(key, _)| !key.1.starts_with(GENERATED) || other.contains_key(*key)));
        let mut effect = Effect { name: name.to_owned(), questions: base.len(), ..Effect::default() };
        let rules = Rules::new(self.gate.policy, Rounding::of(self.first, self.first), &self.gate.reference.neighbours);
        let mut roots = 0.0;
        for &(key @ (case, question), answer) in &base {
            let asked = QuestionRef { case, question, ..QuestionRef::default() };
            let Some(verdict) = other.get(key).and_then(|other| rules.judge_question(asked, answer, other)) else {
                (effect.unanswered, effect.worst) = (effect.unanswered + 1, format!("{case}, {question}: no answer"));
                continue;
            };
            if verdict.dp > effect.max_abs_dp && effect.unanswered == 0 {
                effect.worst = format!("{case}, {question}");
            }
            effect.max_abs_dp = effect.max_abs_dp.max(verdict.dp);
            if verdict.element.is_some() {
                let most = effect.by_output.entry(question.clone()).or_default();
                *most = most.max(verdict.dp);
            }
            effect.flips += usize::from(!verdict.argmax_ok);
            effect.crossings += verdict.crossed.len();
            roots += verdict.error.root;
        }
        Effect { mean_error: Some((roots / base.len().max(1) as f64).powi(2)), ..effect }
    }
}
