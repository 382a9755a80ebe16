//! Text output: escaping untrusted text, formatting numbers, and notices on stderr.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;

use serde::Serialize;

/// The cells are unescaped, since each report format escapes them differently.
#[derive(Clone, Serialize)]
pub struct Table {
    pub title: String,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// The index of the result column, and whether each row passed. The list is empty if there is no such column.
    #[serde(skip)]
    pub results: (usize, Vec<Option<bool>>),
}

impl Table {
    pub fn new(title: impl Into<String>, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let header = header.iter().map(|&name| name.to_owned()).collect();
        Self { title: title.into(), header, rows: rows.into_iter().collect(), results: Default::default() }
    }

    pub fn with_results(self, column: usize, passed: impl IntoIterator<Item = Option<bool>>) -> Self {
        Self { results: (column, passed.into_iter().collect()), ..self }
    }

    pub fn result_at(&self, row: &usize, column: &usize) -> Option<bool> {
        *self.results.1.get(*row).filter(|_| *column == self.results.0)?
    }
}

/// Escapes control characters and bidi overrides, so that text cannot control a terminal or reorder a line.
pub fn plain(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let is_special = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        if c.is_control() || is_special { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// Like `plain`, but keeps line breaks.
pub fn plain_lines(text: &str) -> String {
    text.lines().map(plain).collect::<Vec<_>>().join("\n")
}

pub fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// For a count that JSON leaves out when it is 0.
pub fn is_zero(number: &usize) -> bool {
    *number == 0
}

/// `8.20e-03`, as C and Python print it.
pub fn scientific(value: f64) -> String {
    let text = format!("{value:.2e}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A command line that is safe to paste into a shell.
pub fn shell_line(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    // Only a NUL cannot be quoted, and no argument or path holds one.
    let quote = |word: &str| shlex::try_quote(word).map_or_else(|_| plain(word), String::from);
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// Prints a line on stderr. Write errors are ignored, so that they cannot change the exit code.
pub fn notice(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", plain(&message.to_string()));
}

/// Prints a warning once, however many gates or runs it applies to.
pub fn warn(message: impl Display) {
    notice_once(format!("warning: {message}"));
}

pub fn note(message: impl Display) {
    notice_once(format!("note: {message}"));
}

fn notice_once(line: String) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if PRINTED.lock().is_ok_and(|mut printed| printed.insert(line.clone())) {
        notice(line);
    }
}

/// Lists the paths that a command skipped, so that nothing is dropped silently.
pub fn notice_left_out(paths: &[PathBuf], why: &str) {
    if !paths.is_empty() {
        notice(format_args!("warning: left out, {why}: {}", some_of(paths.iter().map(|path| path.display()), 20)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_python_prints_them() {
        assert_eq!([0.0082, 0.0, 1.0, 1.5e-12].map(scientific), ["8.20e-03", "0.00e+00", "1.00e+00", "1.50e-12"]);
    }

    #[test]
    fn control_characters_are_escaped_and_other_scripts_are_kept() {
        assert_eq!(plain("a\u{1b}[2J\n\u{202e}नमस्ते"), "a\\u{1b}[2J\\n\\u{202e}नमस्ते");
    }

    #[test]
    fn a_shell_reads_back_the_same_words() {
        let words = ["check", "a b", "it's", "$(id)", "", "k=v"];
        assert_eq!(shlex::split(&shell_line(words)).unwrap(), words);
    }
}
