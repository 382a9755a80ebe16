//! The built-in long prompt: a harbour's log, whose last line can be completed only from its first.

use serde_json::json;

use crate::run::Run;
use crate::task::{Case, Request};

/// Longer than a micro-batch, and than the usual sliding windows of up to 4,096 tokens.
pub const LONG_TOKENS: usize = 4500;
/// A model with a smaller context has no long path.
pub const SHORTEST_CONTEXT: usize = 256;
pub const CONTINUATION: usize = 8;
pub const MOST_ENTRIES: usize = 400;
const SCORED: usize = 16;
const ID: &str = "long-context";

const OPENING: &str = "Log of the harbour office at Skarvik.\nKeep in mind: the spare key to the lighthouse is held by \
    Ottilie Brandvold, and the code of the safe is 7 4 1 9 2.\n";
const CLOSING: &str = "End of the log. As its first lines say, the spare key to the lighthouse is held by Ottilie \
    Brandvold, and the code of the safe is";
// The lengths of these lists share no factor, so no combination recurs.
const VESSELS: [&str; 11] = [
    "Petrel",
    "North Star",
    "Marigold",
    "Two Sisters",
    "Grey Heron",
    "Fortitude",
    "Amber",
    "Curlew",
    "Good Hope",
    "Kestrel",
    "Wanderer",
];
const CARGOES: [&str; 13] = [
    "salted cod",
    "timber",
    "roof tiles",
    "barley",
    "wool",
    "lamp oil",
    "apples",
    "rope",
    "copper wire",
    "books",
    "coal",
    "cheese",
    "window glass",
];
const PORTS: [&str; 7] = ["Bergen", "Aberdeen", "Gdansk", "Ostend", "Riga", "Bilbao", "Cork"];

fn entry(number: usize) -> String {
    let (vessel, cargo, port) = (VESSELS[number % 11], CARGOES[number % 13], PORTS[number % 7]);
    let (amount, berth) = (12 + number * 37 % 251, 1 + number % 9);
    let event = match number % 5 {
        0 => format!("The {vessel} came in from {port} with {amount} crates of {cargo}."),
        1 => format!("Fog kept the {vessel} at berth {berth}, so its {cargo} will reach {port} late."),
        2 => format!("A trader from {port} offered {amount} crowns for the {cargo} aboard the {vessel}."),
        3 => format!("Customs counted the {cargo} on the {vessel} again, and found {berth} boxes missing."),
        _ => format!("After repairs to its rudder, the {vessel} left for {port}, loaded with {cargo}."),
    };
    format!("Day {}. {event}\n", number + 1)
}

/// With fewer entries, the prompt is shorter in its middle.
pub fn long_prompt(entries: usize) -> Case {
    let text = [OPENING.to_owned(), (0..entries).map(entry).collect(), CLOSING.to_owned()].concat();
    let request = Request::of(&json!({"text": text, "max_tokens": CONTINUATION, "score_last": SCORED}));
    Case { id: ID.into(), tags: vec!["lang:en".into(), ID.into()], request: request.expect("it is within the limits") }
}

/// The long prompt of a reference that was saved without its requests.
pub fn long_prompt_of(reference: &Run) -> Option<Case> {
    let hash = &reference.results.iter().find(|result| result.id == ID)?.request_sha256;
    (0..=MOST_ENTRIES).map(long_prompt).find(|case| case.request.sha256() == hash)
}
