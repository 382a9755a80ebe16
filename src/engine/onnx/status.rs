//! The runtime's statuses as results.

use ort::session::builder::SessionBuilder;

pub fn checked(status: ort::sys::OrtStatusPtr) -> ort::Result<()> {
    // SAFETY: every caller passes a status that the runtime has just returned.
    unsafe { ort::Error::result_from_status(status) }
}

/// Drops the builder that an error carries, which cannot cross threads.
pub fn built(step: ort::session::builder::BuilderResult) -> ort::Result<SessionBuilder> {
    Ok(step?)
}
