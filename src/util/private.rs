//! The one rule for private text: a message quotes a request or a reply only through `private`, or in a failure's
//! `detail`. Under `--redact`, neither reaches any output.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

pub const REDACTED: &str = "(redacted)";

/// It holds for the whole process, since gates share their terminal and their reports.
static IS_REDACTING: AtomicBool = AtomicBool::new(false);

pub fn start_redacting() {
    IS_REDACTING.store(true, Ordering::Relaxed);
}

pub fn is_redacting() -> bool {
    IS_REDACTING.load(Ordering::Relaxed)
}

/// Any part of a request or a reply, for a message. In a malformed one, even a key or a number may be the user's text.
pub fn private(text: impl Display) -> String {
    if is_redacting() { REDACTED.to_owned() } else { text.to_string() }
}
