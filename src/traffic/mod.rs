//! Reading requests: JSON lines, or the requests of any file of answers.

mod keys;

use std::path::Path;

use crate::case::Case;
use crate::case::lines::{Line, each_line, read_case, split};
use crate::failure::{Failure, Result};
use crate::run::{self, Contents, distinct_ids};
use crate::task::{CHATS, Task};
use crate::text::{notice, some_of};
use crate::{files, limits};

pub fn read_cases(path: &Path, task: Task) -> Result<Vec<Case>> {
    let cases = parse_cases(&files::read_text(path, &limits::CASE_FILE)?, task).map_err(|it| it.at(path.display()))?;
    let unread = keys::unread(&cases, task);
    if !unread.is_empty() {
        notice(format_args!("warning: {}: the task {task} does not read {}", path.display(), some_of(unread, 8)));
    }
    Ok(cases)
}

/// Whether the file holds requests, of any task.
pub fn holds_requests(path: &Path) -> bool {
    let has_request = |text: String| split(&text).0.first().is_some_and(|line| read_case(line).is_ok());
    files::read_text(path, &limits::CASE_FILE).is_ok_and(has_request)
}

pub fn builtin_cases(task: Task, with_chats: bool) -> Vec<Case> {
    let text = task.definition().builtin_requests.concat() + if with_chats { CHATS } else { "" };
    parse_cases(&text, task).expect("the built-in requests are well formed")
}

fn parse_cases(text: &str, task: Task) -> Result<Vec<Case>> {
    let read = |line: &Line| {
        let case = read_case(line)?;
        match task {
            Task::Decision => keys::check_keys(line)?,
            _ => task.check_request(&case.request).map_err(|it| it.at(format_args!("line {}", line.number)))?,
        }
        Ok(case)
    };
    let mut cases = match run::parse(text)? {
        Contents::Lines(lines) => each_line(&lines, read)?,
        Contents::Run(run) if run.task.is_decision() != task.is_decision() => {
            let message = format!("it is a run of the task {}, and this is for the task {task}", run.task);
            return Err(Failure::invalid(message, "name the model that it is of, or give --task"));
        }
        Contents::Run(run) => {
            let cases = run.require_answers().and_then(|()| run.cases())?;
            cases.iter().try_for_each(|it| task.check_request(&it.request).map_err(|failure| failure.at(&it.id)))?;
            cases
        }
    };
    for (index, case) in cases.iter_mut().enumerate().filter(|(_, case)| case.id.is_empty()) {
        case.id = format!("request-{}", index + 1);
    }
    distinct_ids(cases.iter().map(|case| case.id.as_str()))?;
    Ok(cases)
}
