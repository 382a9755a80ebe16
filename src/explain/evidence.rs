//! What the experiments showed.

use super::temperature::Fit;
use super::trials::Change;
use crate::verdict::JudgedRun;

pub struct Trial {
    pub change: Change,
    pub host: JudgedRun,
}

#[derive(Default)]
pub struct Evidence {
    pub fits: Vec<Fit>,
    /// The sample again, with nothing changed.
    pub again: Option<JudgedRun>,
    pub trials: Vec<Trial>,
    /// At float32: on all cases if that was tried, else on the sample.
    pub float32: Option<JudgedRun>,
    pub cured: Option<Trial>,
}

impl Evidence {
    pub fn passes_at_float32(&self) -> bool {
        self.float32.as_ref().is_some_and(|host| host.verdict().passed)
    }

    pub fn passes_on_cpu(&self) -> bool {
        self.trials.iter().any(|trial| trial.change.device.is_some() && trial.host.verdict().passed)
    }
}
