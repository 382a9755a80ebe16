//! What every kind of target does, and what commands and servers share.

use super::progress::Progress;
use crate::run::{CaseResult, Observed};
use crate::settings::Device;
use crate::task::case::Case;
use crate::util::{Failure, ProblemKind, Result};

/// Bounds the memory that rows take, however many cases there are.
pub const LARGEST_CHUNK: usize = 256;

/// A target that has been reached. It keeps what it observes, so that a run which fails halfway still shows that.
pub trait Session {
    /// What must hold before the first case: the self-test, the loaded model, or the device that a server claims.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Adds a result for each case, or for those before a failure.
    fn answer(&mut self, cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()>;

    fn finish(&mut self, _results: &[CaseResult]) -> Result<()> {
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed;
}

/// Where the nodes of a server or a command ran cannot be observed, so its own word must match.
pub fn check_claim(asked: Option<&Device>, claim: Option<&str>, who: &str) -> Result<()> {
    let Some(asked) = asked.filter(|&asked| !asked.is_claimed_by(claim.unwrap_or_default())) else { return Ok(()) };
    let says =
        claim.map_or("does not say which device it uses".to_owned(), |claim| format!("says that it runs on '{claim}'"));
    Err(Failure::not_as_asked(
        format!("--device {asked} was asked for, and {who} {says}"),
        "start it on that device and have it say so (`noulxp serve` does with --check), or leave out --device to gate its numbers alone",
    ).of_kind(ProblemKind::WrongDevice))
}

/// Python writes `NaN` and `Infinity` into JSON. They are read as null, so that the answer fails as an answer.
pub fn parse_reply(bytes: &[u8]) -> Option<serde_json::Value> {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    let finite = || text.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
    serde_json::from_str(&text).or_else(|_| serde_json::from_str(&finite())).ok()
}
