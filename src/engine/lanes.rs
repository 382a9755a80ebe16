//! Runs independent jobs in parallel over one copy of the weights. A lane is one thread and its state.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread;
use std::time::Instant;

use super::backend::Progress;

/// Each lane takes the next job when it is free, so put the longest first. Results come back in the jobs' order.
pub fn run<Lane: Send, Job: Sync, Done: Send>(
    lanes: &mut [Lane],
    jobs: &[Job],
    work: impl Fn(&mut Lane, &Job) -> anyhow::Result<Done> + Sync,
) -> anyhow::Result<Vec<Done>> {
    let next = AtomicUsize::new(0);
    let drain = |lane: &mut Lane| {
        let mine = std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)).filter(|&index| index < jobs.len()));
        let done = mine.map(|index| Ok((index, work(lane, &jobs[index])?))).collect::<anyhow::Result<Vec<_>>>();
        done.inspect_err(|_| next.store(jobs.len(), Relaxed))
    };
    let by_lane: anyhow::Result<Vec<_>> = thread::scope(|scope| {
        let running: Vec<_> = lanes.iter_mut().map(|lane| scope.spawn(|| drain(lane))).collect();
        running.into_iter().map(|lane| lane.join().expect("a lane panicked")).collect()
    });
    let mut done: Vec<_> = by_lane?.into_iter().flatten().collect();
    done.sort_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}

/// Counts the tokens done and the time spent computing them.
pub struct Meter<'a> {
    progress: Progress<'a>,
    total: usize,
    done: AtomicUsize,
    lanes: AtomicU64,
    nanoseconds: AtomicU64,
}

impl<'a> Meter<'a> {
    pub fn new(total: usize, progress: Progress<'a>) -> Self {
        Self { progress, total, done: AtomicUsize::new(0), lanes: AtomicU64::new(1), nanoseconds: AtomicU64::new(0) }
    }

    /// Sets how many calls run in parallel, so that each one adds only its share of the elapsed time.
    pub fn share_among(&self, lanes: usize) {
        self.lanes.store(lanes as u64, Relaxed);
    }

    pub fn compute<T>(&self, tokens: usize, call: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = call();
        self.nanoseconds.fetch_add(began.elapsed().as_nanos() as u64 / self.lanes.load(Relaxed), Relaxed);
        (self.progress)(self.done.fetch_add(tokens, Relaxed) + tokens, self.total);
        result
    }

    pub fn milliseconds(&self) -> f64 {
        self.nanoseconds.load(Relaxed) as f64 / 1e6
    }
}
