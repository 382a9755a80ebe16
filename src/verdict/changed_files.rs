//! The model's files that are not those that the reference was recorded from.

use std::fmt;
use std::fmt::Display;

use indexmap::IndexSet;
use serde::Serialize;

use crate::run::ModelInfo;

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    #[strum(to_string = "differs")]
    Differs,
    #[strum(to_string = "is gone")]
    Gone,
    #[strum(to_string = "is new")]
    New,
}

#[derive(Clone, Serialize)]
pub struct ChangedFile {
    pub role: String,
    pub name: String,
    pub change: Change,
}

pub fn changed_files(reference: &ModelInfo, model: &ModelInfo) -> Vec<ChangedFile> {
    // An exporter writes every file anew.
    if reference.is_checkpoint != model.is_checkpoint {
        return Vec::new();
    }
    let (before, now) = (&reference.files, &model.files);
    // A GGUF has no tokenizer file, and a run whose model was not opened has no files at all.
    let are_alike = before.contains_key("tokenizer") && now.contains_key("tokenizer");
    let change = |role: &String| match (before.get(role), now.get(role)) {
        (Some(before), Some(now)) => (before != now).then_some(Change::Differs),
        (Some(_), None) => are_alike.then_some(Change::Gone),
        _ => (are_alike && (ModelInfo::is_in_digest(role) || !reference.file_names.is_empty())).then_some(Change::New),
    };
    let changed = |role: &String| {
        let name = model.file_names.get(role).or(reference.file_names.get(role));
        Some(ChangedFile {
            change: change(role)?,
            role: role.clone(),
            name: name.cloned().unwrap_or(format!("the {role} file")),
        })
    };
    IndexSet::<&String>::from_iter(before.keys().chain(now.keys())).into_iter().filter_map(changed).collect()
}

impl Display for ChangedFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.name, self.change)
    }
}
