//! `--invariance`: does an answer depend on anything but its question?

use indexmap::{IndexMap, IndexSet};
use serde_json::json;
use serde_json::value::RawValue;

use super::asking::Gate;
use crate::case::{Case, Request};
use crate::failure::{Failure, ProblemKind, Result};
use crate::run::{CaseResult, Effect, Run};
use crate::settings::{Api, Engine, Key};
use crate::target::{Batching, Place, Server, Target};
use crate::task::{Answer, Search, Task, Values};
use crate::text::{notice, some_of};
use crate::verdict::{Asked, JudgedRun, Rounding, Rules, judge_placement};

const COMPANION: &str = "driftgate-companion";
const UNDER_LOAD: &str = "under concurrent load";
const WARM_CACHE: &str = "with a warm prompt cache";
const LOAD_JOBS: usize = 8;

/// Each question's answer, by case and question.
type Answers = IndexMap<(String, String), Answer>;

pub fn check_invariance(gate: &Gate, host: JudgedRun) -> JudgedRun {
    if !host.verdict().problems.is_empty() || host.run().stopped_early {
        return host;
    }
    let measured = effects(gate, host.run());
    host.again(Some(gate.reference), |run| match measured {
        Ok(effects) => run.invariance = effects,
        Err(failure) => run.error = Some(failure.at("--invariance").of_kind(ProblemKind::InvarianceRun)),
    })
}

fn effects(gate: &Gate, first: &Run) -> Result<Vec<Effect>> {
    let answered: Vec<Case> =
        first.results.iter().filter(|result| !result.answers.is_empty()).filter_map(CaseResult::case).collect();
    let replies = |how: &str, target: &Target, cases: &[Case]| -> Result<Vec<CaseResult>> {
        notice(format_args!("invariance: asking {how}"));
        let run = target.ask(gate.model, Some(&gate.reference.run), cases, None, gate.context.clone());
        judge_placement(&run, &gate.policy.allowed_cpu_ops).or(run.error).map_or(Ok(run.results), Err)
    };
    let ask = |how: &str, target: &Target, cases: &[Case]| replies(how, target, cases).map(answers);
    let (recorded, mut target) = (answers(first.results.clone()), gate.target.clone());
    let effect =
        |name: &str, base: &Answers, other: &Answers| effect(name, base, other, gate, Rounding::of(first, first));
    let mut effects = vec![effect("asked again", &recorded, &ask("again", &target, &answered)?)];

    if !first.task.is_decision() {
        effects.extend(of_texts(gate, first, &answered, ask)?.iter().map(|(name, it)| effect(name, &recorded, it)));
        if first.runtime.api == Some(Api::Ollama) {
            let never_cold = effects.iter_mut().filter(|effect| effect.name == WARM_CACHE);
            never_cold.for_each(|effect| effect.not_measured = Some("Ollama's cache was on in both runs".into()));
        }
        return Ok(effects);
    }
    let onnx = gate.model.is_some_and(|model| model.weights.engine() == Engine::Onnx);
    if let (Place::Local(options), true) = (&mut target.place, onnx) {
        // As a server does, even where a plain check would spare the padding.
        options.assignments.entry("batch".into()).or_insert("request".into());
    }
    let alone = ask("each question alone", &target, &each_alone(&answered)?)?;
    effects.push(effect("asked alone", &recorded, &alone));

    let crowded = replies("among other questions and padding", &target, &in_company(&answered)?)?;
    // A strict model may refuse a request that has grown. Any other lack of an answer counts against it.
    let refused: IndexSet<&String> =
        crowded.iter().filter(|result| result.refusal.is_some()).map(|result| &result.id).collect();
    if !refused.is_empty() {
        notice(format_args!(
            "warning: invariance: left out, as refused with one more question: {}",
            some_of(&refused, 20)
        ));
    }
    let accepted: Answers = alone.into_iter().filter(|((case, _), _)| !refused.contains(case)).collect();
    let among_others = effect("among others and padding", &accepted, &answers(crowded));
    effects.push(Effect { not_measured: why_rows_never_meet(gate, first), ..among_others });

    if let Place::Url(server, _) = &mut target.place {
        server.jobs = server.jobs.max(LOAD_JOBS);
        effects.push(effect(UNDER_LOAD, &recorded, &ask(UNDER_LOAD, &target, &answered)?));
    }
    match effects.iter().find(|effect| effect.questions == 0) {
        Some(effect) => Err(Failure::could_not_run(
            format!("no question was answered when {}", effect.name),
            "use requests with room for one more question",
        )),
        None => Ok(effects),
    }
}

/// The other ways to ask a model with no manifest, each with its answers.
fn of_texts(
    gate: &Gate,
    first: &Run,
    cases: &[Case],
    ask: impl Fn(&str, &Target, &[Case]) -> Result<Answers>,
) -> Result<Vec<(&'static str, Answers)>> {
    let Some((options, model)) = gate.target.local().zip(gate.model) else {
        let reversed: Vec<Case> = cases.iter().rev().cloned().collect();
        let mut ways = vec![("in reverse order", ask("in reverse order", gate.target, &reversed)?)];
        if first.task == Task::Rerank {
            let alone = ask("each document alone", gate.target, &each_document_alone(cases)?)?;
            ways.push(("asked alone", rankings(cases, alone)));
        }
        if let Place::Url(server, device) = &gate.target.place {
            let with = |change: fn(&mut Server)| {
                let mut server = server.clone();
                change(&mut server);
                Target { place: Place::Url(server, device.clone()), timeout: gate.target.timeout }
            };
            if first.task == Task::NextToken {
                ways.push((WARM_CACHE, ask(WARM_CACHE, &with(|server| server.warm = true), cases)?));
            }
            ways.push((UNDER_LOAD, ask(UNDER_LOAD, &with(|server| server.jobs = server.jobs.max(LOAD_JOBS)), cases)?));
        }
        return Ok(ways);
    };
    let [alone, together] = Batching::alone_and_together(model.weights.engine(), &first.runtime);
    let with = |(key, value): (Key, String)| {
        let mut options = options.clone();
        options.assignments.insert(key.name().into(), value);
        gate.target.with_options(options)
    };
    Ok(vec![
        ("asked alone", ask("each text alone", &with(alone), cases)?),
        ("among others and padding", ask("among other texts and padding", &with(together), cases)?),
    ])
}

fn document_id(case: &Case, document: usize) -> String {
    format!("{}, document {document}", case.id)
}

fn each_document_alone(cases: &[Case]) -> Result<Vec<Case>> {
    let mut alone = Vec::new();
    for case in cases {
        let Search { query, documents } = Search::of(&case.request)?;
        for (index, document) in documents.iter().enumerate() {
            let request = Request::of(&json!({"query": query, "documents": [document]}))?;
            alone.push(Case { id: document_id(case, index), tags: Vec::new(), request });
        }
    }
    Ok(alone)
}

/// Puts the scores of documents that were asked alone together again. One that is missing leaves too few.
fn rankings(cases: &[Case], alone: Answers) -> Answers {
    let Some(((_, question), _)) = alone.first() else { return alone };
    let ranking = |case: &Case| {
        let scores = (0..).map_while(|index| alone.get(&(document_id(case, index), question.clone())));
        ((case.id.clone(), question.clone()), Values::Scores(scores.flat_map(Answer::numbers).collect()).into())
    };
    cases.iter().map(ranking).collect()
}

/// llama.cpp reads each row alone unless it is told to batch them, and so the effect would be 0 for any model.
fn why_rows_never_meet(gate: &Gate, first: &Run) -> Option<String> {
    let (options, model) =
        gate.target.local().zip(gate.model).filter(|(_, model)| model.weights.engine() == Engine::Llama)?;
    let settings = options.settings(model.weights.baseline(), &first.runtime.device()?).ok()?;
    (settings.batch_rows.get() == 1).then(|| "each GGUF row is read alone; --batch-rows reads them together".to_owned())
}

fn answers(results: Vec<CaseResult>) -> Answers {
    let keyed = |result: CaseResult| {
        result.answers.into_iter().map(move |(question, answer)| ((result.id.clone(), question), answer))
    };
    results.into_iter().flat_map(keyed).filter(|(_, answer)| answer.is_asked()).collect()
}

fn effect(name: &str, base: &Answers, other: &Answers, gate: &Gate, rounding: Rounding) -> Effect {
    let mut effect = Effect { name: name.to_owned(), questions: base.len(), ..Effect::default() };
    let rules = Rules::new(gate.policy, rounding, &gate.reference.neighbours);
    for (key @ (case, question), answer) in base {
        let asked = Asked { case, question, ..Asked::default() };
        let Some(verdict) = other.get(key).and_then(|other| rules.judge_question(asked, answer, other)) else {
            (effect.unanswered, effect.worst) = (effect.unanswered + 1, format!("{case}, {question}: no answer"));
            continue;
        };
        if verdict.dp > effect.max_abs_dp && effect.unanswered == 0 {
            effect.worst = format!("{case}, {question}");
        }
        effect.max_abs_dp = effect.max_abs_dp.max(verdict.dp);
        effect.flips += usize::from(!verdict.argmax_ok);
        effect.crossings += verdict.crossed.len();
    }
    effect
}

fn each_alone(cases: &[Case]) -> Result<Vec<Case>> {
    let alone = cases.iter().flat_map(|case| {
        case.request.questions().into_iter().map(move |question| with_questions(case, [question].into()))
    });
    alone.collect()
}

/// Each request with its questions reversed, behind the longest question of all.
fn in_company(cases: &[Case]) -> Result<Vec<Case>> {
    let longest = cases
        .iter()
        .flat_map(|case| case.request.questions().into_values())
        .max_by_key(|question| question.get().len());
    let crowd = |case: &Case| {
        let companion = longest.map(|question| (COMPANION.to_owned(), question));
        with_questions(case, companion.into_iter().chain(case.request.questions().into_iter().rev()).collect())
    };
    cases.iter().map(crowd).collect()
}

fn with_questions(case: &Case, questions: IndexMap<String, &RawValue>) -> Result<Case> {
    Ok(Case { request: case.request.with_questions(&questions)?, ..case.clone() })
}
