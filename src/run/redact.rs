//! `--redact`: a run without its requests' text, which still compares with any other.

use super::Run;
use crate::case::Kind;
use crate::files;

impl Run {
    pub fn redact(&mut self) {
        if let Some(error) = &mut self.error {
            error.detail = None;
        }
        if std::mem::replace(&mut self.redacted, true) {
            return;
        }
        for result in &mut self.results {
            result.request = None;
            // Another program's refusal may quote the request.
            result.refusal = result.refusal.take().map(|_| "(redacted)".to_owned());
            // A choice's option names are request text too.
            for answer in result.answers.values_mut().filter(|answer| answer.kind == Kind::Choice) {
                let hashed = |name| format!("#{}", &files::sha256(format!("{}{name}", result.request_sha256))[..12]);
                answer.probabilities = answer.probabilities.drain(..).map(|(name, p)| (hashed(name), p)).collect();
            }
        }
    }
}
