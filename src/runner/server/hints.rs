//! Settings for a server's requests, taken from the flags, the reference and the model's files.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::http::{HttpResult, Server, Stop};
use crate::model::Model;
use crate::run::{CaseResult, PathName, Run};
use crate::runner::options::Depth;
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

    /// The path on which a server generates from this request.
    pub fn path_of(case: &Case, expected: &CaseResult) -> PathName {
        match member(&case.request, "messages") {
            _ if expected.is_long() => PathName::LongContext,
            Value::Null => PathName::Decode,
            _ => PathName::Chat,
        }
    }

    /// Whether the case is left to the long-context path, which may be skipped.
    pub fn is_left_to_long_path(&self, case: &Case) -> bool {
        self.server.paths.depth != Depth::None && self.expected(case).is_some_and(CaseResult::is_long)
    }

    /// Which positions to send, for an API that needs a request for each. Of its `tokens`, the first `prompt` are the
    /// request's. The others are sent too if the server will not generate them.
    pub fn positions(&self, case: &Case, prompt: usize, tokens: usize) -> impl Fn(usize) -> bool + use<> {
        let (first, most) =
            (Scoring::of(&case.request).first(prompt), self.server.positions.read().unwrap_or(POSITIONS));
        let path = self.expected(case).map(|expected| Self::path_of(case, expected));
        let end = match path.is_some_and(|path| self.server.paths.obstacle_to(path).is_none()) {
            _ if self.is_left_to_long_path(case) => first,
            true => prompt.min(tokens),
            false => tokens,
        };
        // Each position of a long prompt costs a pass over all of it.
        let is_chosen = sample(end.saturating_sub(first), if first > 0 { 2 } else { most });
        move |position| (first..end).contains(&position) && is_chosen(position - first)
    }

    pub fn continuation(&self, case: &Case) -> Vec<u32> {
        self.expected(case).map(CaseResult::continuation).unwrap_or_default()
    }

    /// What `--normalize` says that clients ask for. Without it, the server's own default is tested.
    pub fn normalize(&self) -> Option<bool> {
        self.server.normalize.read()
    }

    pub fn expected(&self, case: &Case) -> Option<&'a CaseResult> {
        self.expected.get(case.id.as_str()).copied().filter(|result| result.request_sha256 == case.request.sha256())
    }

    /// Names the values of a server that returns them unlabelled, in the model's order.
    pub fn name_labels(&self, values: &Value) -> HttpResult<Map<String, Value>> {
        let (names, count) = (&self.labelling.names, values.as_array().map_or(0, Vec::len));
        if names.is_empty() {
            let message = "this server returns labels by index, and their names are unknown";
            return Err(Failure::invalid(message, "also pass the model's folder, whose config.json lists them").into());
        }
        if names.len() != count {
            return Err(Stop::Fault(format!("the server returned {count} values for {} labels", names.len())));
        }
        Ok(names.iter().cloned().zip(values.as_array().into_iter().flatten().cloned()).collect())
    }

    /// A regression model's clients must ask for its raw outputs. Any other's take the server's probabilities.
    pub fn wants_raw_scores(&self) -> bool {
        self.labelling.activation == Activation::None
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
