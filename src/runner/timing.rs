//! How long a model takes once it is warm.

use std::time::Duration;

use super::local::Local;
use super::options::LocalOptions;
use super::session::{Progress, Session};
use super::worker::{Worker, request};
use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::model::Model;
use crate::task::Case;
use crate::util::Result;

const REPEATS: usize = 5;
/// A shorter time is mostly the scheduler's, so a quick pass is made several times and averaged.
const SHORTEST_MS: f64 = 30.0;
const MOST_PASSES: f64 = 50.0;

/// Several times of the same cases, inside the runtime's compute calls. Other work on the machine only ever adds
/// to a time, so the shortest is the one that can be repeated.
#[derive(Clone, Default)]
pub struct Timing {
    /// In rising order.
    milliseconds: Vec<f64>,
    pub peak_memory: Option<u64>,
}

impl Timing {
    /// In a new worker, after one pass that is not timed.
    pub fn measure(options: &LocalOptions, model: &Model, cases: &[Case], timeout: Duration) -> Result<Self> {
        let mut local = Local::load(options, model, timeout)?;
        let mut pass = || -> Result<f64> {
            local.answer(cases, &mut Vec::new(), &Progress::hidden())?;
            Ok(std::mem::take(&mut local.observed.latency_ms.compute))
        };
        let passes = (SHORTEST_MS / pass()?).ceil().clamp(1.0, MOST_PASSES);
        let mut timing = Self::default();
        for _ in 0..REPEATS {
            timing.milliseconds.push((0..passes as usize).map(|_| pass()).sum::<Result<f64>>()? / passes);
        }
        timing.milliseconds.sort_by(f64::total_cmp);
        timing.peak_memory = request!(Worker::lock(&local.worker), WorkerRequest::PeakMemory, WorkerResponse::PeakMemory(bytes) => bytes)?;
        Ok(timing)
    }

    /// Adds another process's shortest time, so that the spread is that between processes.
    pub fn add_round(&mut self, round: &Self) {
        self.milliseconds.push(round.shortest());
        self.milliseconds.sort_by(f64::total_cmp);
        self.peak_memory = self.peak_memory.max(round.peak_memory);
    }

    pub fn shortest(&self) -> f64 {
        self.milliseconds[0]
    }

    /// How much longer the third shortest is. `None` with fewer than three.
    pub fn spread(&self) -> Option<f64> {
        Some(self.milliseconds.get(2)? / self.shortest() - 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Timing;

    #[test]
    fn a_disturbed_round_moves_neither_the_time_nor_the_spread() {
        let mut timing = Timing::default();
        for shortest in [110.0, 900.0, 100.0, 125.0] {
            timing.add_round(&Timing { milliseconds: vec![shortest, 2000.0], peak_memory: None });
        }
        assert_eq!((timing.shortest(), timing.spread()), (100.0, Some(0.25)));
    }
}
