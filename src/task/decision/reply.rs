//! Parses a `/v1/systemone` reply, in any of the forms that servers use.

use indexmap::IndexMap;
use serde_json::Value;

use crate::task::rounding::{REPLY_SUM_SLACK, SUM_SLACK};
use crate::task::{
    Answer, Kind, Outline, Probabilities, Reply, Request, Values, decimals, half_unit, reply_sums_to_one,
};

/// `None` if the reply has no `answers` at all.
pub fn read_reply(request: &Request, reply: &Value) -> Option<Reply> {
    let given = reply.get("answers")?.as_object()?;
    let answers = request.outline().into_iter().map(|(id, outline)| {
        let answer = given.get(&id).ok_or("is missing from the reply").and_then(|answer| read_answer(outline, answer));
        answer.map(|answer| (id.clone(), answer)).map_err(|problem| format!("question '{id}' {problem}"))
    });
    Some(match answers.collect::<Result<IndexMap<_, _>, String>>() {
        Ok(answers) if answers.is_empty() => Reply::Fault("a request with no questions was not refused".into()),
        Ok(answers) => Reply::Answers(answers),
        Err(fault) => Reply::Fault(fault),
    })
}

fn read_answer(outline: Option<Outline>, answer: &Value) -> Result<Answer, &'static str> {
    let Outline { kind, keys } = outline.ok_or("is malformed, but was not refused")?;
    if answer.get("type").is_some_and(|stated| stated != kind.name()) {
        return Err("has an answer of the wrong type");
    }
    let noul = answer.get("noul").filter(|_| kind == Kind::Noul);
    let scalar = noul.and_then(Value::as_f64);
    let map = answer.get("probabilities").and_then(Value::as_object).or(noul.and_then(Value::as_object));
    // If both are sent, the map is used, since a NaN sent as 0 shows only in the map's sum.
    let probabilities: IndexMap<String, f64> = match (map, scalar) {
        (Some(map), _) if map.len() != keys.len() => return Err("has a different number of options than requested"),
        (Some(map), _) => {
            let probability = |key: String| map.get(&key)?.as_f64().map(|p| (key, p));
            keys.into_iter().map(probability).collect::<Option<_>>().ok_or("is missing a probability")?
        }
        (None, Some(p)) => keys.into_iter().zip([1.0 - p, p]).collect(),
        (None, None) => return Err("has no probabilities"),
    };
    let values = || probabilities.values().copied();
    let rounding = decimals(values());
    // Either of the two may be the rounded one.
    let slack = half_unit(rounding) + half_unit(decimals(scalar.into_iter())) + SUM_SLACK;
    if scalar.is_some_and(|p| (p - probabilities["true"]).abs() > slack) {
        return Err("has a noul value that contradicts its probabilities");
    }
    if !reply_sums_to_one(values(), rounding) {
        return Err("has probabilities that are outside 0 to 1 or do not sum to 1 (some servers send NaN as 0)");
    }
    check_decision(answer, kind, &probabilities, slack)?;
    Ok(Values::Distribution(kind, probabilities).into())
}

/// A client acts on `choice` and `score`, so they must agree with the probabilities that are compared.
fn check_decision(stated: &Value, kind: Kind, probabilities: &Probabilities, slack: f64) -> Result<(), &'static str> {
    let given = |key| stated.get(key).filter(|value| !value.is_null());
    let top = probabilities.values().copied().fold(0.0, f64::max);
    let is_top =
        |choice: &Value| choice.as_str().and_then(|key| probabilities.get(key)).is_some_and(|p| top - p <= 2.0 * slack);
    let highest = (probabilities.len() - 1) as f64;
    let is_a_level =
        |score: &Value| score.as_f64().is_some_and(|score| (0.0..=highest * (1.0 + REPLY_SUM_SLACK)).contains(&score));
    match kind {
        Kind::Choice if !given("choice").is_none_or(is_top) => Err("has a choice that is not its top option"),
        Kind::Score if !given("score").is_none_or(is_a_level) => Err("has a score outside the range of its levels"),
        _ => Ok(()),
    }
}

/// Whether a reply has both an `error` and `answers`, in which case neither can be trusted.
pub fn has_error_and_answers(reply: &Value) -> bool {
    let has = |key| reply.get(key).is_some_and(|value| !value.is_null() && *value != false && *value != "");
    has("error") && reply["answers"].as_object().is_some_and(|answers| !answers.is_empty())
}
