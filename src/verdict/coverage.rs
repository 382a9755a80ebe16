//! What a set of cases exercises, against the minimum in section 9.2 of the NoulXP specification.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde::Serialize;

use crate::run::CaseResult;
use crate::task::{Answer, Kind};

#[derive(Clone, Default, Serialize)]
pub struct Coverage {
    pub ok: bool,
    cases: usize,
    questions_by_type: BTreeMap<Kind, usize>,
    choice_option_counts: BTreeSet<usize>,
    languages: BTreeSet<String>,
    longest_state_chars: usize,
    checks: IndexMap<&'static str, bool>,
    #[serde(skip)]
    lacking: Vec<&'static str>,
}

impl Coverage {
    pub fn of(results: &[CaseResult]) -> Self {
        let mut coverage = Self { cases: results.len(), ..Self::default() };
        for result in results {
            coverage.longest_state_chars = coverage.longest_state_chars.max(result.characters);
            coverage
                .languages
                .extend(result.tags.iter().filter_map(|tag| tag.strip_prefix("lang:")).map(str::to_owned));
            for (kind, options) in result.answers.peek().values().filter_map(Answer::distribution) {
                *coverage.questions_by_type.entry(kind).or_default() += 1;
                coverage.choice_option_counts.extend((kind == Kind::Choice).then_some(options.len()));
            }
        }
        let counts = &coverage.choice_option_counts;
        let checks = [
            ("cases", coverage.cases >= 40, "40 cases"),
            (
                "question_types",
                Kind::ALL.iter().all(|kind| coverage.questions_by_type.get(kind) >= Some(&5)),
                "5 questions of each type",
            ),
            (
                "choice_2_to_10_options",
                (2..=10).all(|count| counts.contains(&count)),
                "a choice of every size from 2 to 10",
            ),
            ("more_than_10_options", counts.last() > Some(&10), "a choice of more than 10"),
            ("languages", coverage.languages.len() >= 3, "3 languages"),
            ("long_state", coverage.longest_state_chars >= 2000, "a state of 2,000 characters"),
        ];
        coverage.checks = checks.map(|(name, met, _)| (name, met)).into();
        coverage.lacking = checks.into_iter().filter(|(_, met, _)| !met).map(|(.., need)| need).collect();
        coverage.ok = coverage.lacking.is_empty();
        coverage
    }

    pub fn shortfalls(&self) -> String {
        format!("it needs {}", self.lacking.join(", "))
    }
}
