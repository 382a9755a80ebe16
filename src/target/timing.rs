//! How long a model takes once it is warm.

use super::answering::Answering;
use super::local::Local;
use super::options::LocalOptions;
use super::progress::Progress;
use super::worker::{Worker, order};
use crate::case::Case;
use crate::engine::protocol::{Order, Report};
use crate::failure::Result;
use crate::model::Model;
use crate::run::Run;

const REPEATS: usize = 3;
/// A shorter time is mostly the scheduler's, so a quick pass is made several times and averaged.
const SHORTEST_MS: f64 = 60.0;
const MOST_PASSES: f64 = 50.0;

/// Several times of the same cases, inside the runtime's compute calls.
#[derive(Clone, Default)]
pub struct Timing {
    /// In rising order.
    milliseconds: Vec<f64>,
    pub peak_memory: Option<u64>,
}

impl Timing {
    /// In a new worker, after one pass that is not timed.
    pub fn measure(
        options: &LocalOptions,
        model: &Model,
        cases: &[Case],
        timeout: std::time::Duration,
    ) -> Result<Self> {
        let blank = Run::named("").of_task(model.task());
        let mut local = Local::start(options, model, timeout, &mut blank.clone())?;
        let mut pass = || {
            let mut run = blank.clone();
            local.answer(cases, &mut run, &Progress::hidden()).map(|()| run.latency_ms.compute)
        };
        let passes = (SHORTEST_MS / pass()?).ceil().clamp(1.0, MOST_PASSES);
        let mut timing = Self::default();
        for _ in 0..REPEATS {
            timing.milliseconds.push((0..passes as usize).map(|_| pass()).sum::<Result<f64>>()? / passes);
        }
        timing.milliseconds.sort_by(f64::total_cmp);
        timing.peak_memory =
            order!(Worker::lock(&local.worker), Order::PeakMemory, Report::PeakMemory(bytes) => bytes)?;
        Ok(timing)
    }

    pub fn join(&mut self, other: Self) {
        self.milliseconds.extend(other.milliseconds);
        self.milliseconds.sort_by(f64::total_cmp);
        self.peak_memory = self.peak_memory.max(other.peak_memory);
    }

    pub fn median(&self) -> f64 {
        self.milliseconds[self.milliseconds.len() / 2]
    }

    /// From the fastest to the slowest, as a share of the median. Of many times, the slowest is left out.
    pub fn spread(&self) -> f64 {
        let kept = self.milliseconds.len() - usize::from(self.milliseconds.len() > 2 * REPEATS);
        (self.milliseconds[kept - 1] - self.milliseconds[0]) / self.median()
    }
}

#[cfg(test)]
mod tests {
    use super::Timing;

    #[test]
    fn one_stall_among_many_times_moves_neither_the_median_nor_the_spread() {
        let of = |milliseconds: [f64; 3]| Timing { milliseconds: milliseconds.into(), peak_memory: None };
        let mut timing = of([95.0, 100.0, 105.0]);
        assert_eq!((timing.median(), timing.spread()), (100.0, 0.1));
        timing.join(of([99.0, 100.0, 900.0]));
        timing.join(of([98.0, 100.0, 101.0]));
        assert_eq!((timing.median(), timing.spread()), (100.0, 0.1));
    }
}
