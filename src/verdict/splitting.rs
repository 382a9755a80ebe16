//! Where each token is a question, two runs compare only if they split the text alike.

use crate::run::CaseResult;
use crate::task::Pieces;
use crate::util::count;

const TOKENS_BEFORE: usize = 6;

/// `vocabularies` are the reference's and the run's.
pub fn split_otherwise(expected: &CaseResult, observed: &CaseResult, vocabularies: [&Pieces; 2]) -> Option<String> {
    let [was, now] = [expected, observed].map(|result| result.answers.values().map(|it| it.token).collect::<Vec<_>>());
    let differing = was.iter().zip(&now).position(|(was, now)| was.is_some() && now.is_some() && was != now);
    let Some(place) = differing else {
        // A missing answer to any other kind of question is named by the caller.
        let by_token = was.iter().chain(&now).any(Option::is_some) || now.len() > was.len();
        let (here, there) = (count(now.len(), "token"), was.len());
        return (by_token && now.len() != there)
            .then(|| format!("the text has {here} here, and {there} in the reference: it was cut or split otherwise"));
    };
    let piece = |token: Option<u32>, side: usize| vocabularies[side].get(&token?);
    let show = |token: Option<u32>, side| {
        let id = token.unwrap_or_default();
        piece(token, side).map_or(id.to_string(), |piece| format!("{id} {piece:?}"))
    };
    let before = now[place.saturating_sub(TOKENS_BEFORE)..place].iter().filter_map(|&token| piece(token, 1));
    let before: String = before.map(String::as_str).collect();
    let after = if before.is_empty() { String::new() } else { format!(", after {before:?},") };
    let (here, there) = (show(now[place], 1), show(was[place], 0));
    Some(format!("the text is split otherwise: token {place}{after} is {here} here, and {there} in the reference"))
}
