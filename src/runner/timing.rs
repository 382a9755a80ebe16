//! Measures a model's latency after warm-up.

use std::time::Duration;

use super::local::Local;
use super::options::LocalOptions;
use super::progress::Progress;
use super::session::Session;
use super::worker::{Worker, request};
use crate::engine::protocol::{WorkerRequest, WorkerResponse};
use crate::model::Model;
use crate::task::Case;
use crate::util::Result;

const REPEATS: usize = 5;
/// Below this, scheduler noise dominates, so a fast pass is repeated and averaged.
const SHORTEST_MS: f64 = 30.0;
const MOST_PASSES: f64 = 50.0;

/// Repeated timings of the same cases, counting only the runtime's compute calls. Other load on the machine can only
/// add time, so the minimum is the most reproducible figure.
#[derive(Clone, Default)]
pub struct Timing {
    /// Sorted in ascending order.
    milliseconds: Vec<f64>,
    pub peak_memory: Option<u64>,
}

impl Timing {
    /// Measures in a new worker, after one untimed warm-up pass.
    pub fn measure(options: &LocalOptions, model: &Model, cases: &[Case], timeout: Duration) -> Result<Self> {
        let mut local = Local::load(options, model, None, timeout)?;
        let mut pass = || -> Result<f64> {
            local.answer(cases, &mut Vec::new(), &Progress::hidden())?;
            Ok(std::mem::take(&mut local.observed.latency_ms.compute))
        };
        let passes = (SHORTEST_MS / pass()?).ceil().clamp(1.0, MOST_PASSES);
        let (mut timing, progress) = (Self::default(), Progress::new("the timed passes".into(), REPEATS));
        for repeat in 1..=REPEATS {
            timing.milliseconds.push((0..passes as usize).map(|_| pass()).sum::<Result<f64>>()? / passes);
            progress.reach(repeat as f64);
        }
        timing.milliseconds.sort_by(f64::total_cmp);
        let mut worker = Worker::lock(&local.worker);
        timing.peak_memory = request!(worker, WorkerRequest::PeakMemory, WorkerResponse::PeakMemory(bytes) => bytes)?;
        Ok(timing)
    }

    /// Adds the best time of another process, so that the spread measures variation between processes.
    pub fn add_round(&mut self, round: &Self) {
        self.milliseconds.push(round.shortest());
        self.milliseconds.sort_by(f64::total_cmp);
        self.peak_memory = self.peak_memory.max(round.peak_memory);
    }

    pub fn shortest(&self) -> f64 {
        self.milliseconds[0]
    }

    /// How much slower the third best time is than the best, as a fraction. `None` with fewer than three times.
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
