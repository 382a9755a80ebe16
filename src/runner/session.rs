//! The interface that every runner implements.

use super::progress::Progress;
use crate::run::{CaseResult, Observed};
use crate::settings::Device;
use crate::task::Case;
use crate::util::{Failure, ProblemKind, Result, files};

/// Bounds the memory used by tokenized sequences, however many cases there are.
pub const LARGEST_CHUNK: usize = 256;

/// An open connection to a target. It keeps its observations, so that a run that fails halfway still reports them.
pub trait Session {
    /// The steps before the first case: running the self-test, loading the model, or checking a server's device.
    fn prepare(&mut self, _cases: &[Case]) -> Result<()> {
        Ok(())
    }

    /// Adds a result for each case, stopping at the first failure.
    fn answer(&mut self, cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()>;

    /// Adds the answers of the model's other execution paths to some of the results.
    fn run_paths(&mut self, _results: &mut [CaseResult]) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, _results: &[CaseResult]) -> Result<()> {
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed;
}

/// Placement cannot be observed for a server or a command, so the device that it reports must match.
pub fn check_claim(requested: Option<&Device>, claim: Option<&str>, who: &str) -> Result<()> {
    let Some(requested) = requested.filter(|&requested| !requested.is_claimed_by(claim.unwrap_or_default())) else {
        return Ok(());
    };
    let reported = claim.map_or("does not report which device it uses".to_owned(), |claim| {
        format!("reports that it runs on '{claim}'")
    });
    let message = format!("--device {requested} was requested, but {who} {reported}");
    let next = "start it on that device and make it report the device (`noulxp serve` does with --check), \
                or omit --device to check only its answers";
    Err(Failure::not_as_asked(message, next).of_kind(ProblemKind::WrongDevice))
}

/// Python writes `NaN` and `Infinity` in JSON. They become null, so the answer fails rather than the whole reply.
pub fn parse_reply(bytes: &[u8]) -> Option<serde_json::Value> {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);

    serde_json::from_str(&text).or_else(|_| serde_json::from_str(&files::without_python_floats(&text))).ok()
}
