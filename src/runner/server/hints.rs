//! Settings for a server's requests, taken from the flags, the reference and the model's files.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::http::{HttpResult, Server, Stop};
use crate::model::Model;
use crate::run::{CaseResult, Run};
use crate::task::{Activation, Case, Labelling, Preprocessing, Request, Scoring, Source, Task, Values, value_of};
use crate::util::Failure;

const POSITIONS: usize = 64;

pub struct RequestHints<'a> {
    server: &'a Server,
    pub task: Task,
    pub reference: Option<&'a Run>,
    pub model: Option<&'a Model>,
    expected: HashMap<&'a str, &'a CaseResult>,
    pub preprocessing: Preprocessing,
    pub labelling: Labelling,
}

impl<'a> RequestHints<'a> {
    pub fn new(task: Task, server: &'a Server, reference: Option<&'a Run>, model: Option<&'a Model>) -> Self {
        let of_model = model.map(|model| model.preprocessing.clone()).unwrap_or_default();
        let longest = || {
            reference?
                .results
                .iter()
                .map(|it| it.first_position() + it.answers.len())
                .max()
                .filter(|_| task.is_per_token())
        };
        let max_length = Source::Flag
            .gave(server.max_length.value)
            .or(Source::Reference.gave(reference.and_then(|run| value_of(&run.preprocessing.max_length))))
            .or(of_model.max_length)
            .or(Source::Reference.gave(longest()));
        let normalize = Source::Flag
            .gave(server.normalize.value)
            .or(Source::Reference.gave(reference.and_then(Run::is_normalized)))
            .or(of_model.normalize)
            .or(Source::Default.gave(task.gives_vectors().then_some(true)));
        let recorded = reference.map(|run| run.preprocessing.clone()).unwrap_or_default();
        let prompt = Source::Reference.gave(value_of(&recorded.prompt)).or(of_model.prompt);
        let lower_case = Source::Reference.gave(value_of(&recorded.lower_case)).or(of_model.lower_case);
        let of_reference = || {
            let answer = reference?.results.iter().find_map(|result| result.answers.values().next())?;
            let activation = match answer.values {
                Values::Independent(_) => Activation::Sigmoid,
                Values::Numbers(_) => Activation::None,
                _ => Activation::Softmax,
            };
            Some(Labelling { names: reference?.labels.clone(), activation })
        };
        let of_planner = model.and_then(|model| model.planner().labelling().cloned());
        Self {
            server,
            task,
            reference,
            model,
            expected: reference.map(Run::by_id).unwrap_or_default(),
            preprocessing: Preprocessing { max_length, normalize, prompt, lower_case, ..Preprocessing::default() },
            labelling: of_planner.or_else(of_reference).unwrap_or_default(),
        }
    }

    pub fn max_length(&self) -> Option<usize> {
        self.server.max_length.read().or(value_of(&self.preprocessing.max_length))
    }

    /// Which positions to send, for an API that needs a request for each. The last `generated` are the continuation.
    pub fn positions(&self, case: &Case, tokens: usize, generated: usize) -> impl Fn(usize) -> bool + use<> {
        let (first, most) = (
            Scoring::of(&case.request).first(tokens.saturating_sub(generated)),
            self.server.positions.read().unwrap_or(POSITIONS),
        );
        // Each position of a long prompt costs a pass over all of it.
        let is_chosen = sample(tokens - first, if first > 0 { 2 } else { most });
        move |position| position.checked_sub(first).is_some_and(&is_chosen)
    }

    pub fn continuation(&self, case: &Case) -> Vec<u32> {
        self.expected(case).map(CaseResult::continuation).unwrap_or_default()
    }

    pub fn normalizes(&self) -> bool {
        self.server.normalize.read().or(value_of(&self.preprocessing.normalize)) == Some(true)
    }

    pub fn expected(&self, case: &Case) -> Option<&'a CaseResult> {
        self.expected.get(case.id.as_str()).copied().filter(|result| result.request_sha256 == case.request.sha256())
    }

    /// Names the logits of a server that returns them unlabelled, in the model's order.
    pub fn name_logits(&self, logits: &Value) -> HttpResult<Value> {
        let (names, count) = (&self.labelling.names, logits.as_array().map_or(0, Vec::len));
        if names.is_empty() {
            let message = "this server returns labels by index, and their names are unknown";
            return Err(Failure::invalid(message, "also pass the model's folder, whose config.json lists them").into());
        }
        if names.len() != count {
            return Err(Stop::Fault(format!("the server returned {count} logits for {} labels", names.len())));
        }
        Ok(self.activate(names.iter().cloned().zip(logits.as_array().into_iter().flatten().cloned()).collect()))
    }

    /// Turns logits into probabilities. If any is not a number, all are left as they are, so that the answer fails.
    pub fn activate(&self, named: Map<String, Value>) -> Value {
        let Some(logits) = named.values().map(Value::as_f64).collect::<Option<Vec<_>>>() else { return named.into() };
        named.into_iter().map(|(name, _)| name).zip(self.labelling.probabilities(logits)).collect()
    }
}

/// A field of a request that has already been validated for its task.
pub fn member(request: &Request, key: &str) -> Value {
    request.members().get(key).and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

/// Selects at most `most` evenly spaced token positions, including the first and the last.
fn sample(tokens: usize, most: usize) -> impl Fn(usize) -> bool {
    let step = tokens.saturating_sub(1).div_ceil(most.max(2) - 1).max(1);
    move |position| position.is_multiple_of(step) || position + 1 == tokens
}
