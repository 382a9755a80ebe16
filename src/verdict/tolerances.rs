//! `--tolerance`: the largest drift of any answer, or of one output of a graph.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexSet;

use crate::run::Run;
use crate::util::{Failure, Result, some_of};

#[derive(Clone, Debug)]
pub struct Tolerance {
    pub output: Option<String>,
    pub drift: f64,
}

/// Rejects a name that is not a float output, because its tolerance would hold nothing.
pub fn check_output_name(name: &str, reference: &Run) -> Result<()> {
    let answers = reference.results.iter().filter_map(|result| result.answers.held()).flatten();
    let floats = answers.filter(|(_, answer)| answer.tensor().is_some_and(|it| it.dtype.is_float()));
    let names = IndexSet::<&str>::from_iter(floats.map(|(name, _)| name.as_str()));
    let next = match names.is_empty() {
        true => "give the tolerance without a name".to_owned(),
        false => format!("it has {}", some_of(&names, 12)),
    };
    let unknown = || Failure::usage(format!("--tolerance {name}=… names no float output of the reference"), next);
    names.contains(name).then_some(()).ok_or_else(unknown)
}

impl FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (output, drift) = text.rsplit_once('=').map_or((None, text), |(name, it)| (Some(name.to_owned()), it));
        let drift = drift.parse().ok().filter(|drift| (0.0..=1.0).contains(drift) && output.as_deref() != Some(""));
        Ok(Self { output, drift: drift.ok_or("give a number from 0 to 1, such as 0.01 for 1%, or OUTPUT=NUMBER")? })
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.output.iter().try_for_each(|name| write!(f, "{name}="))?;
        write!(f, "{}", self.drift)
    }
}
