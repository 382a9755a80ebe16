//! What the reference and the model's files tell of how a server is to be asked.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::address::Server;
use super::http::{Asked, Stop};
use crate::case::{Case, Request};
use crate::failure::Failure;
use crate::model::{Head, Model};
use crate::run::{CaseResult, Run};
use crate::task::{Labelling, Task, Values};

pub struct Known<'a> {
    pub task: Task,
    pub reference: Option<&'a Run>,
    pub model: Option<&'a Model>,
    expected: HashMap<&'a str, &'a CaseResult>,
    /// Where the reference cut its texts.
    pub max_length: Option<usize>,
    pub normalize: bool,
    pub labelling: Labelling,
}

impl<'a> Known<'a> {
    pub fn new(task: Task, server: &Server, reference: Option<&'a Run>, model: Option<&'a Model>) -> Self {
        let stated = |run: &Run| {
            let of_command = || run.runtime.libraries.get("max length");
            run.package.inferred.get("max length").map(|it| &it.value).or_else(of_command)?.parse().ok()
        };
        let of_model =
            model.and_then(|it| if let Head::Text { max_length, .. } = it.head { Some(max_length) } else { None });
        let longest = || {
            reference?
                .results
                .iter()
                .map(|it| it.answers.len())
                .max()
                .filter(|_| matches!(task, Task::NextToken | Task::Tag))
        };
        let normalizes = || model?.info.inferred.get("normalize")?.value.parse().ok();
        let of_reference = || {
            let answer = reference?.results.iter().find_map(|result| result.answers.values().next())?;
            Some(Labelling {
                names: reference?.labels.clone(),
                multi_label: matches!(answer.values, Values::Independent(_)),
            })
        };
        Self {
            task,
            reference,
            model,
            expected: reference.map(Run::by_id).unwrap_or_default(),
            max_length: server.max_length.or(reference.and_then(stated)).or(of_model).or_else(longest),
            normalize: server.normalize.or(reference.and_then(Run::is_normalized)).or_else(normalizes).unwrap_or(true),
            labelling: model
                .and_then(|model| model.planner().labelling().cloned())
                .or_else(of_reference)
                .unwrap_or_default(),
        }
    }

    pub fn expected(&self, case: &Case) -> Option<&'a CaseResult> {
        self.expected.get(case.id.as_str()).copied()
    }

    /// For a server that gives logits in the model's own order, with no names.
    pub fn name_logits(&self, logits: &Value) -> Asked<Value> {
        let (names, count) = (&self.labelling.names, logits.as_array().map_or(0, Vec::len));
        if names.is_empty() {
            let message = "this server gives its labels by number, and nothing here names them";
            return Err(Failure::invalid(message, "name the model's folder too, for its config.json").into());
        }
        if names.len() != count {
            return Err(Stop::Fault(format!("the server gave {count} logits for {} labels", names.len())));
        }
        Ok(self.activate(names.iter().cloned().zip(logits.as_array().into_iter().flatten().cloned()).collect()))
    }

    /// A logit that is no number stays one, so that the answer fails.
    pub fn activate(&self, named: Map<String, Value>) -> Value {
        let Some(logits) = named.values().map(Value::as_f64).collect::<Option<Vec<_>>>() else { return named.into() };
        named.into_iter().map(|(name, _)| name).zip(self.labelling.probabilities(logits)).collect()
    }
}

/// A member of a request that has been checked against its task.
pub fn member(request: &Request, key: &str) -> Value {
    request.members().get(key).and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}
