//! `tensors`: named arrays go into a graph, and each of its outputs is an answer.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::answer::{Answers, Reply, Values};
use super::arrays::{Arrays, Interface, SavedArray, StoredArray, nan_in};
use super::case::Request;
use super::definition::{Definition, Output, USUAL, Unit};
use super::images::is_image;
use super::words::Words;
use super::{Plan, Planned, Planner, Vocabulary};
use crate::util::{Failure, Result};

pub const DEFINITION: Definition = Definition {
    name: "tensors",
    keys: &[],
    options: &["inputs"],
    request: r#"{"inputs": {NAME: {"dtype": DTYPE, "shape": [N, ...], "data": [x, ...]}}}"#,
    answer: r#"{"outputs": {NAME: {"dtype": DTYPE, "shape": [N, ...], "base64": BYTES}}}"#,
    builtin_requests: &[],
    check_request: |request| inputs_of(request).map(drop),
    describe_request: |request| describe_request(request).unwrap_or_default(),
    read_answer,
    format_version: 3,
    unit: Unit::Output,
    output: Output::Tensors,
    words: Words {
        unit: "output",
        prediction: "prediction",
        flipped: "changed",
        is_relative: true,
        option: "element",
        changes_title: "Predictions that changed",
        ..Words::LABELS
    },
    ..USUAL
};

/// The tag of a case whose inputs are seeded noise.
pub const RANDOM_TAG: &str = "random-inputs";

#[derive(Serialize, Deserialize)]
struct WithInputs<T> {
    inputs: IndexMap<String, T>,
}

pub fn inputs_of(request: &Request) -> Result<IndexMap<String, StoredArray>> {
    Ok(request.parse::<WithInputs<StoredArray>>()?.inputs)
}

pub fn load_inputs(request: &Request) -> Result<Arrays> {
    inputs_of(request)?.into_iter().map(|(name, array)| Ok((name, array.load()?))).collect()
}

/// The same arrays give the same request, in whatever order and from whatever kind of file.
pub fn request_of(mut arrays: Arrays) -> Result<Request> {
    arrays.sort_keys();
    let mut inputs = IndexMap::new();
    for (name, array) in arrays {
        inputs.entry(name).or_insert(StoredArray::new(array)?).detach();
    }
    Request::of(&WithInputs { inputs })
}

/// The request as one line of JSON that holds every value.
pub fn whole_request(request: &Request) -> Result<String> {
    let inputs = load_inputs(request)?.iter().map(|(name, array)| (name.clone(), SavedArray::whole(array))).collect();
    Ok(serde_json::to_string(&WithInputs { inputs }).expect("arrays are JSON"))
}

/// For reports: the type and shape of each input, and its values if there are few.
fn describe_request(request: &Request) -> Option<String> {
    const FEW: usize = 32;
    let describe = |(name, array): (&String, &StoredArray)| {
        let values = (array.len() <= FEW).then(|| array.load().ok()).flatten();
        let values = values.map(|array| format!(" = {}", Value::from(array.values()))).unwrap_or_default();
        format!("{name}: {} {:?}{values}", array.dtype, array.shape)
    };
    Some(Vec::from_iter(inputs_of(request).ok()?.iter().map(describe)).join("\n"))
}

pub fn reply_of(outputs: Arrays) -> Result<Reply> {
    if let Some(fault) = outputs.iter().find_map(|(name, output)| nan_in(name, output)) {
        return Ok(Reply::Fault(fault));
    }
    let answer = |(name, output)| Ok((name, Values::Tensor(StoredArray::new(output)?.into()).into()));
    let answers: Answers = outputs.into_iter().map(answer).collect::<Result<_>>()?;
    Ok(if answers.is_empty() { Reply::Fault("there are no outputs".into()) } else { Reply::Answers(answers) })
}

fn read_answer(request: &Request, reply: &Value) -> Option<Reply> {
    let outputs =
        reply.get("outputs").filter(|_| request.members().contains_key("inputs") || is_image(request))?.as_object()?;
    let read = |(name, output): (&String, &Value)| {
        let array = crate::util::files::parse_json::<SavedArray>(&output.to_string()).and_then(SavedArray::into_array);
        Ok((name.clone(), array.map_err(|failure| failure.at(format_args!("the output {name}")))?))
    };
    let reply = outputs.iter().map(read).collect::<Result<_>>().and_then(reply_of);
    Some(reply.unwrap_or_else(|failure| Reply::Fault(failure.message)))
}

/// A request of arrays needs no tokenizing, labels or chat template.
impl Planner for Interface {
    fn plan(&self, _: &Request, _: &dyn Vocabulary) -> Planned<Plan<'_>> {
        Err(Failure::invalid("a graph of arrays takes no tokens", "pass the model's own task with --task").into())
    }
}
