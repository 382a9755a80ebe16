//! Shared utilities: errors, files, limits, private text, secrets and text.

pub mod blobs;
pub mod drafts;
mod failure;
pub mod files;
pub mod limits;
mod private;
pub mod secrets;
mod spooled;
mod text;
pub mod tls;

pub use failure::{Failure, Outcome, ProblemKind, Result};
pub use private::{REDACTED, is_redacting, private, start_redacting};
pub(crate) use spooled::stays_in_memory;
pub use spooled::{Spoolable, Spooled};
pub use text::{
    Table, count, is_zero, note, notice, notice_left_out, plain, plain_lines, scientific, shell_line, shorten, some_of,
    warn,
};
