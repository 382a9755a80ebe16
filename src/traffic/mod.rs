//! Reading requests: JSON lines, or the requests of any file of answers.

mod keys;

use std::path::Path;

use crate::case::Case;
use crate::case::lines::{each_line, read_case};
use crate::failure::Result;
use crate::run::{self, Contents, distinct_ids};
use crate::{files, limits};

pub fn read_cases(path: &Path) -> Result<Vec<Case>> {
    parse_cases(&files::read_text(path, &limits::CASE_FILE)?).map_err(|failure| failure.at(path.display()))
}

pub fn builtin_cases() -> Vec<Case> {
    parse_cases(include_str!("../../fixtures/requests.jsonl")).expect("the built-in requests are well formed")
}

fn parse_cases(text: &str) -> Result<Vec<Case>> {
    let mut cases = match run::parse(text)? {
        Contents::Lines(lines) => {
            each_line(&lines, |line| read_case(line).and_then(|case| keys::check_keys(line).map(|()| case)))?
        }
        Contents::Run(run) => run.require_answers().and_then(|()| run.cases())?,
    };
    for (index, case) in cases.iter_mut().enumerate().filter(|(_, case)| case.id.is_empty()) {
        case.id = format!("request-{}", index + 1);
    }
    distinct_ids(cases.iter().map(|case| case.id.as_str()))?;
    Ok(cases)
}
