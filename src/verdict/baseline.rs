//! A baseline: how far each answer was from the reference in the runs that the team has accepted.

use std::collections::HashMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::run::{Caveat, Run};
use crate::settings::{Batch, Key};

pub const STANDARD_RATIO: f64 = 1.3;

#[derive(Clone, Debug, PartialEq)]
pub enum BaselineSource {
    Run(PathBuf),
    /// A run to make now, on this host's CPU.
    Cpu,
}

#[derive(Debug, Default)]
pub struct Baseline {
    pub runs: Vec<ApprovedRun>,
    /// The largest drift of each of a graph's outputs.
    pub outputs: HashMap<String, f64>,
    /// For each output of integers or strings: the share of all its elements that changed, and the most in one case.
    pub changes: HashMap<String, [f64; 2]>,
    /// The largest lead in the reference that a prediction lost.
    pub widest_flip: f64,
    pub caveats: Vec<Caveat>,
}

#[derive(Debug)]
pub struct ApprovedRun {
    pub approval: Approval,
    pub alone: Errors,
    /// A graph that quantizes its activations has other noise in a batch. Empty for any other model.
    pub in_a_batch: Errors,
    /// Even `alone` is of batches, with that noise.
    pub mixes_requests: bool,
}

/// When and on what a run was made.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Approval {
    pub label: String,
    pub checked_at: String,
    pub device: String,
    pub backend: String,
}

/// The root of each answer's error, by case and answer.
#[derive(Debug, Default)]
pub struct Errors {
    by_case: HashMap<String, HashMap<String, f64>>,
    sum: f64,
    count: usize,
    pub largest: f64,
}

impl Errors {
    pub fn add(&mut self, case: &str, answer: &str, root: f64) {
        self.by_case.entry(case.to_owned()).or_default().insert(answer.to_owned(), root);
        (self.sum, self.count, self.largest) = (self.sum + root, self.count + 1, self.largest.max(root));
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count.max(1) as f64
    }

    /// The mean stands in for an answer that this run was not asked for.
    pub fn of(&self, case: &str, answer: &str) -> f64 {
        self.by_case.get(case).and_then(|answers| answers.get(answer)).copied().unwrap_or(self.mean())
    }
}

/// Whether a run's own answers may come from batches in which requests share the scale of their activations.
pub fn mixes_requests(run: &Run) -> bool {
    run.package.quantizes_activations && run.runtime.setting(Key::Batch) == Some(Batch::Mixed)
}

impl Baseline {
    /// Two healthy runs are up to twice the error apart, and the largest drift varies more than the mean.
    pub fn largest_allowed(approved: f64, max_drift_ratio: f64) -> f64 {
        approved * (4.0 * max_drift_ratio).sqrt()
    }

    pub fn mean_root(&self) -> f64 {
        self.runs.iter().map(|run| run.alone.mean()).fold(0.0, f64::max)
    }
}
