//! What made a set of answers, as its maker states it.

use crate::settings::Assignments;

/// Provenance in any shape, as names and texts.
pub fn flatten_provenance(provenance: &serde_json::Map<String, serde_json::Value>) -> Assignments {
    let mut flat = Assignments::new();
    for (name, value) in provenance {
        match value {
            serde_json::Value::Object(inner) => flat.extend(flatten_provenance(inner)),
            serde_json::Value::String(text) => _ = flat.insert(name.clone(), text.clone()),
            other => _ = flat.insert(name.clone(), other.to_string()),
        }
    }
    flat
}
