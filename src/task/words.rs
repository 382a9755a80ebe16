//! The nouns that reports use for a task.

use crate::task::Request;

pub struct Words {
    /// What one answer is for.
    pub unit: &'static str,
    /// What must not flip.
    pub prediction: &'static str,

    /// Before "from A to B".
    pub flipped: &'static str,
    pub drift: &'static str,
    /// The drift is a share of the answer's own size, and not a difference of probabilities.
    pub is_relative: bool,
    /// One of the things that a prediction is chosen from.
    pub option: &'static str,
    pub options_shown: usize,
    /// What a point of the scatter plot is.
    pub mark: &'static str,

    pub changes_title: &'static str,
    pub name_option: fn(&dyn Texts, &str) -> String,
    /// What an option of a question stands for, where the requests say.
    pub describe_option: fn(&dyn Texts, &Request, &str, &str) -> Option<String>,
}

/// The texts behind the ids in a comparison. `None` where they were redacted, or never saved.
pub trait Texts {
    fn of_token(&self, id: u32) -> Option<&str>;

    fn of_case(&self, id: &str) -> Option<String>;
}

impl Words {
    pub(super) const LABELS: Self = Self {
        unit: "text",
        prediction: "label",
        flipped: "flipped",
        drift: "drift",
        is_relative: false,
        option: "label",
        options_shown: 12,
        mark: "each label",

        changes_title: "Labels that changed",
        name_option: |_, name| name.to_owned(),
        describe_option: |_, _, _, _| None,
    };
}
