//! What the experiments showed.

use super::temperature::Fit;
use super::trials::Change;
use crate::gate::{ChangedTensor, Cure};
use crate::verdict::{JudgedRun, Neighbours, distance};

#[derive(Clone)]
pub struct Trial {
    pub change: Change,
    pub host: JudgedRun,
}

impl Trial {
    pub fn as_cure(&self) -> Cure {
        Cure {
            args: self.change.args(),
            server_settings: self.host.run().runtime.server_settings.clone(),
            max_abs_dp: self.host.verdict().scores.max_abs_dp,
        }
    }
}

#[derive(Default)]
pub struct Evidence {
    /// Only those at which every case passes.
    pub fits: Vec<Fit>,
    /// The sample again, with nothing changed.
    pub again: Option<JudgedRun>,
    pub trials: Vec<Trial>,
    /// At float32 on the CPU, and at the fitted temperatures: on all cases if that was tried, else on the sample.
    pub float32: Option<JudgedRun>,
    pub cured: Option<Trial>,
    pub changed_tensors: Option<Vec<ChangedTensor>>,
}

impl Evidence {
    pub fn passes_at_float32(&self) -> bool {
        self.float32.as_ref().is_some_and(|host| host.verdict().passed)
    }

    pub fn passes_on_cpu(&self) -> bool {
        self.trials.iter().any(|trial| trial.change.device.is_some() && trial.host.verdict().passed)
    }

    pub fn passes_on_its_device(&self) -> bool {
        self.trials.iter().any(|trial| trial.change.device.is_none() && trial.host.verdict().passed)
    }

    /// How far a run is from float32 on the same weights.
    pub fn kernels(&self, host: &JudgedRun) -> Option<f64> {
        distance(host.run(), self.float32.as_ref()?.run(), Neighbours::NONE).map(|(dp, _)| dp)
    }
}
