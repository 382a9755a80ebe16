//! A request that has no plan.

use super::Refusal;
use crate::util::Failure;

/// Why a request has no plan. Only `Refused` can match an expected refusal.
pub enum Unplanned {
    Refused(Refusal),
    Failed(Failure),
}

impl From<Refusal> for Unplanned {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Failure> for Unplanned {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub type Planned<T> = Result<T, Unplanned>;
