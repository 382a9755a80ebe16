//! What is read from the files of a model with no manifest, each with the file or the flag that says so.

use std::fmt::Display;

use indexmap::IndexMap;

use super::options::OpenOptions;
use crate::failure::{Failure, Result};
use crate::limits;
use crate::run::Inferred;
use crate::task::Pooling;

/// A value, and what says so.
pub type Said<T> = (T, String);

pub struct Inference<'a> {
    pub options: &'a OpenOptions,
    /// Whether the reference's vectors have length 1, if it has any.
    pub reference_is_normalized: Option<bool>,
    pub noted: IndexMap<String, Inferred>,
}

pub fn by_flag<T>(given: Option<T>, flag: &str) -> Option<Said<T>> {
    given.map(|value| (value, flag.to_owned()))
}

impl Inference<'_> {
    pub fn note<T: Display>(&mut self, name: &str, (value, from): Said<T>) -> T {
        self.noted.insert(name.to_owned(), Inferred { value: value.to_string(), from });
        value
    }

    pub fn pooling(&mut self, stated: Result<Option<Said<Pooling>>>) -> Result<Pooling> {
        let said = by_flag(self.options.pooling, "--pooling").map_or(stated, |given| Ok(Some(given)))?;
        let unsaid = || {
            Failure::invalid(
                "the model's files do not say how its tokens' vectors are pooled",
                "give --pooling mean, cls, last or max, as the model's card says",
            )
        };
        Ok(self.note("pooling", said.ok_or_else(unsaid)?))
    }

    /// Where the files do not say, scaling a vector is the server's step and not the model's, so the reference does.
    pub fn normalize(&mut self, stated: Option<Said<bool>>, otherwise: Said<bool>) -> bool {
        let of_reference = self.reference_is_normalized.map(|it| (it, "the lengths of the reference's vectors".into()));
        let said = by_flag(self.options.normalize, "--normalize").or(stated).or(of_reference);
        self.note("normalize", said.unwrap_or(otherwise))
    }

    /// `stated` is where the model's own library cuts, and `most` is what the model can take.
    pub fn max_length(&mut self, stated: Option<Said<usize>>, most: Option<Said<usize>>) -> Result<usize> {
        let said = match (by_flag(self.options.max_length, "--max-length"), most) {
            (Some((given, _)), Some((most, from))) if given > most => {
                let message = format!("--max-length {given} is more than the model's {most} positions ({from})");
                return Err(Failure::invalid(message, format!("give {most} or less")));
            }
            (Some(given), _) => Some(given),
            (None, most) => stated.into_iter().chain(most).min_by_key(|(length, _)| *length),
        };
        let unsaid = || Failure::invalid("the model's files do not say where a text is cut", "give --max-length N");
        let (length, from) = said.filter(|(length, _)| *length > 0).ok_or_else(unsaid)?;
        Ok(self.note("max length", (length.min(limits::ROW_TOKENS.most), from)))
    }
}
