//! Reads requests from JSON Lines, a run or a conformance file, or builds them from tables, logs, text, arrays
//! and images.

mod arrays;
mod folder;
mod images;
mod keys;
mod listed_images;
pub mod long_prompt;
mod table;
mod texts;

use std::path::{Path, PathBuf};

use arrays::ArrayReader;
pub use arrays::random_cases;
pub use images::generated_cases;

use crate::run;
use crate::run::{Contents, Run, distinct_ids};
use crate::task::arrays::Interface;
use crate::task::case::lines::{Line, each_line, items, read_case, split};
use crate::task::{CHATS, Case, RequestForm, Task};
use crate::util::{Failure, ProblemKind, Result, files, limits, notice, private, some_of, warn};

const JSON_FILES: [&str; 3] = ["json", "jsonl", "ndjson"];
const TABLE_FILES: [&str; 3] = ["csv", "tsv", "tab"];

/// A file of requests, and how to read it.
#[derive(Clone, Default)]
pub struct Traffic {
    pub path: PathBuf,
    /// The column or the key that holds the text.
    pub field: Option<String>,
    /// The column or the key that holds each case's id.
    pub id_field: Option<String>,
    /// A file with the questions to ask a decision model about each text.
    pub questions: Option<PathBuf>,
    /// Each row of an array is a request.
    pub split: bool,
}

impl Traffic {
    pub fn cases(&self, task: Task, RequestForm { interface, images }: RequestForm) -> Result<Vec<Case>> {
        if self.questions.is_some() && !task.has_questions() {
            let message = format!("--questions is only for decision models, but the task is {task}");
            return Err(Failure::usage(message, "remove the flag"));
        }
        let names_images = self.names_images(task.takes_tensors() && images.is_some())?;
        let has_images = names_images || task == Task::Detect || (images.is_some() && !task.takes_tensors());
        if has_images || task.takes_tensors() {
            let cases = if has_images {
                self.cases_of_images(task, images)?
            } else {
                self.cases_of_arrays(task, interface.as_ref())?
            };
            return distinct_ids(cases.iter().map(|case| case.id.as_str())).map(|()| cases);
        }
        if self.split {
            return Err(Failure::usage(
                format!("--split is only for arrays, but the task is {task}"),
                "remove the flag",
            ));
        }
        if self.id_field.is_some() && self.field.is_none() {
            return Err(Failure::usage(
                "--id-field needs --field",
                "name the text's column or key too; a whole request has its own \"id\"",
            ));
        }
        if self
            .id_field
            .as_ref()
            .zip(self.field.as_ref())
            .is_some_and(|(id, text)| id.to_lowercase() == text.to_lowercase())
        {
            return Err(Failure::usage(
                "--id-field names the text itself, and ids appear in every report",
                "name another column, or leave it out",
            ));
        }
        let name = self.path.display();
        let takes_whole_requests = self.field.is_none() && self.questions.is_none();
        let cases = match takes_whole_requests.then(|| run::stream_run(&self.path)).flatten() {
            Some(run) => cases_of(Contents::Run(run.into()), task).map_err(|it| it.at(&name))?,
            None => self.cases_in_text(task)?,
        };
        let ignored = keys::ignored(&cases, task);
        if !ignored.is_empty() {
            warn(format_args!("{name}: the task {task} ignores {}", private(some_of(ignored, 8))));
        }
        Ok(cases)
    }

    fn refuse_unused(&self, flag: &str, is_given: bool) -> Result<()> {
        let unused = || Failure::usage(format!("{flag} has no effect on {}", self.path.display()), "remove the flag");
        (!is_given).then_some(()).ok_or_else(unused)
    }

    /// The requests of a saved run, with their arrays. `None` for any other file.
    fn cases_of_run(&self, task: Task) -> Option<Result<Vec<Case>>> {
        let run = self.refuse_unused("--id-field", self.id_field.is_some()).and(Ok(run::stream_run(&self.path)?));
        let cases =
            |run: Run| run.with_arrays_beside(&self.path).and_then(|run| cases_of(Contents::Run(run.into()), task));
        Some(run.and_then(|run| cases(run).map_err(|failure| failure.at(self.path.display()))))
    }

    fn cases_of_arrays(&self, task: Task, interface: Option<&Interface>) -> Result<Vec<Case>> {
        let (mut reader, at_path) = (ArrayReader::new(interface), |failure: Failure| failure.at(self.path.display()));

        self.refuse_unused("--field", self.field.is_some())?;
        if self.path.is_dir() || arrays::is_array_file(&self.path) {
            self.refuse_unused("--id-field", self.id_field.is_some())?;
            return reader.read_path(&self.path, self.split).and_then(|()| reader.finish()).map_err(at_path);
        }
        self.refuse_unused("--split", self.split)?;
        if let Some(cases) = self.cases_of_run(task) {
            return cases;
        }
        let text = files::read_text(&self.path, &limits::CASE_FILE)?;
        if text.trim_start().starts_with(['{', '[']) {
            self.refuse_unused("--id-field", self.id_field.is_some())?;
            parse_cases(&text, task).and_then(|cases| reader.read_cases(cases)).map_err(at_path)?;
        } else {
            reader
                .read_table(&text.replace("\r\n", "\n").replace('\r', "\n"), self.id_field.as_deref())
                .map_err(at_path)?;
        }
        reader.finish().map_err(at_path)
    }

    fn cases_in_text(&self, task: Task) -> Result<Vec<Case>> {
        let read = |path: &PathBuf| {
            texts::read_questions(&files::read_text(path, &limits::SETTINGS_FILE)?).map_err(|it| it.at(path.display()))
        };
        let (questions, name) = (self.questions.as_ref().map(read).transpose()?, self.path.display());
        let text = files::read_text(&self.path, &limits::CASE_FILE)?;
        let Some(texts) = self.texts(&text).map_err(|it| it.at(&name))? else {
            return parse_cases(&text, task).map_err(|it| it.at(&name));
        };
        let of_ids = |field: &String| Self { field: Some(field.clone()), ..self.clone() }.texts(&text);
        let ids =
            self.id_field.as_ref().map(of_ids).transpose().map_err(|it| it.at(format_args!("{name}: --id-field")))?;
        let (cases, rows) =
            texts::into_cases(texts, ids.flatten(), task, questions.as_deref()).map_err(|it| it.at(&name))?;
        notice(format_args!("{name}: {rows}"));
        Ok(cases)
    }

    fn has_extension(&self, extensions: &[&str]) -> bool {
        let name = self.path.to_string_lossy().to_lowercase();
        extensions.iter().any(|extension| name.trim_end_matches(".gz").ends_with(&format!(".{extension}")))
    }

    /// Returns `None` if the file contains complete requests instead of texts.
    fn texts(&self, text: &str) -> Result<Option<texts::Texts>> {
        let is_array = text.trim_start().starts_with('[');
        let starts_as_json = text.trim_start().starts_with(['{', '[']);
        let is_prose = || self.has_extension(&["txt"]) || self.has_extension(&TABLE_FILES) || is_array;
        let is_valid_json = || if is_array { items(text).is_ok() } else { first_line_is_json(text) };
        let may_be_prose = !self.has_extension(&JSON_FILES) && !text.trim().is_empty();
        if may_be_prose && (!starts_as_json || (is_prose() && !is_valid_json())) {
            return self.texts_of_lines(&text.replace("\r\n", "\n").replace('\r', "\n")).map(Some);
        }
        let field = self.field.as_deref().or(self.questions.as_ref().map(|_| "state"));
        let first = text.trim_start().trim_start_matches('[').trim_start();
        if field.is_none() && !first.starts_with('"') {
            return Ok(None);
        }
        let (values, failure) = if is_array { (items(text)?, None) } else { split(text) };
        failure.map_or_else(|| texts::of_values(&values, field).map(Some), Err)
    }

    fn texts_of_lines(&self, text: &str) -> Result<texts::Texts> {
        match &self.field {
            Some(field) => table::column(text, field).map(texts::of_strings),
            None if self.has_extension(&TABLE_FILES) || table::looks_like_a_table(text) => Err(Failure::invalid(
                format!("this is a table, but no text column was chosen from {}", table::columns(text)),
                "choose one with --field (if the file is not really a table, save its lines as a JSON array)",
            )),
            None => Ok(texts::of_strings(text.lines().map(|line| (!line.trim().is_empty()).then(|| line.to_owned())))),
        }
    }
}

fn first_line_is_json(text: &str) -> bool {
    serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>().next().is_some_and(|it| it.is_ok())
}

/// Whether the file holds requests, of any task.
pub fn holds_requests(path: &Path) -> bool {
    let has_request = |text: String| split(&text).0.first().is_some_and(|line| read_case(line).is_ok());
    let is_table = Traffic { path: path.to_owned(), ..Traffic::default() }.has_extension(&TABLE_FILES);
    ((is_table || arrays::is_array_file(path) || images::is_image_file(path)) && path.is_file())
        || files::read_text(path, &limits::CASE_FILE).is_ok_and(has_request)
}

pub fn builtin_cases(task: Task, with_chats: bool) -> Vec<Case> {
    let text = task.definition().builtin_requests.concat() + if with_chats && task.is_causal() { CHATS } else { "" };
    if text.is_empty() { Vec::new() } else { parse_cases(&text, task).expect("the built-in requests are well formed") }
}

fn parse_cases(text: &str, task: Task) -> Result<Vec<Case>> {
    cases_of(if text.trim_start().starts_with('[') { Contents::Lines(items(text)?) } else { run::parse(text)? }, task)
}

fn cases_of(contents: Contents, task: Task) -> Result<Vec<Case>> {
    let read = |line: &Line| {
        let case = read_case(line).map_err(|failure| match texts::keys_of(line) {
            keys if failure.kind == ProblemKind::NoRequest => Failure {
                next: format!("choose the text's key with --field (found {keys}), or {}", failure.next),
                ..failure
            },
            _ => failure,
        })?;
        match task.has_questions() {
            true => keys::check_keys(line)?,
            false => task.check_request(&case.request).map_err(|it| it.at(format_args!("line {}", line.number)))?,
        }
        Ok(case)
    };
    let mut cases = match contents {
        Contents::Lines(lines) => each_line(&lines, read)?,
        Contents::Run(run) if run.task.has_questions() != task.has_questions() => {
            let message = format!("this run was recorded for the task {}, not {task}", run.task);
            return Err(Failure::invalid(message, "pass the model that it was recorded from, or --task"));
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
