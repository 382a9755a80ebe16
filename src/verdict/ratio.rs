//! Judges a run against a baseline: the ratio of its mean error to the baseline's, on each path, tag and case.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::Serialize;

use super::baseline::{Approval, ApprovedRun, Baseline, Errors, mixes_requests};
use super::case::CaseVerdict;
use super::output_bounds::OutputBounds;
use super::policy::Policy;
use crate::run::{CaseResult, Caveat, CaveatKind, PathName, Run, TargetKind};
use crate::util::count;

/// The largest mean loss that a baseline may have.
pub const MOST_LOSS: f64 = 0.05;
/// How many standard errors a healthy ratio may be from 1: for a path, and for one of the many tags and cases.
const CHANCE_OF_A_PATH: f64 = 4.0;
const CHANCE_OF_A_PART: f64 = 6.0;
/// The other paths, and each tag and case, get this many times the limit.
const ROOM_OF_A_PATH: f64 = 4.0 / 3.0;
const ROOM_OF_A_PART: f64 = 2.0;
/// Which answer is the outlier changes between healthy runs, so any may have this many times the largest root.
pub const OUTLIER: f64 = 1.5;
/// Stands for the ratio to a baseline with no error, since JSON has no infinity.
const LARGEST_RATIO: f64 = 1e6;

#[derive(Clone, Serialize)]
pub struct DriftRatio {
    pub path: PathName,
    /// `case ID` or `tag TAG`, if this is not the whole path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
    pub questions: usize,
    pub ratio: f64,
    pub limit: f64,
}

#[derive(Clone, Default, Serialize)]
pub struct BaselineVerdict {
    pub max_drift_ratio: f64,
    pub approved: Vec<Approval>,
    /// Each path, starting with `single`, and each of its parts that is over its limit.
    pub ratios: Vec<DriftRatio>,
    /// How many answers pass only because of the baseline.
    pub covered: usize,
    /// The run's single path ran each request by itself.
    #[serde(skip)]
    is_unbatched: bool,
}

impl DriftRatio {
    pub fn holds(&self) -> bool {
        self.ratio <= self.limit
    }
}

impl std::fmt::Display for DriftRatio {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let times = |it: f64| if it < 100.0 { (it * 100.0).round() / 100.0 } else { it.round() };
        write!(
            f,
            "{:.*}× the approved drift (limit {}×)",
            if self.ratio < 100.0 { 2 } else { 0 },
            self.ratio,
            times(self.limit)
        )
    }
}

impl BaselineVerdict {
    pub fn new(policy: &Policy, run: &Run) -> Option<Self> {
        let mut approved = Vec::from_iter(policy.baseline.as_ref()?.runs.iter().map(|run| run.approval.clone()));
        approved.dedup_by(|a, b| {
            (&a.label, &a.device, a.checked_at.get(..10)) == (&b.label, &b.device, b.checked_at.get(..10))
        });
        let is_unbatched = run.runtime.target == TargetKind::Local && !mixes_requests(run);
        Some(Self { max_drift_ratio: policy.max_drift_ratio, approved, is_unbatched, ..Self::default() })
    }

    pub fn of_path(&self, path: PathName) -> Option<&DriftRatio> {
        self.ratios.iter().find(|it| it.path == path && it.part.is_none())
    }

    /// Lets the answers of one path drift and flip, wherever their ratio holds.
    pub fn cover(&mut self, path: PathName, cases: Vec<(&CaseResult, &mut CaseVerdict)>, policy: &Policy) {
        let Some(baseline) = &policy.baseline else { return };
        let mut parts: IndexMap<Option<String>, Vec<usize>> = IndexMap::new();
        for (index, (expected, _)) in cases.iter().enumerate().filter(|(_, (_, case))| !case.questions.is_empty()) {
            let tags = expected.tags.iter().map(|tag| Some(format!("tag {tag}")));
            for part in [None, Some(format!("case {}", expected.id))].into_iter().chain(tags) {
                parts.entry(part).or_default().push(index);
            }
        }
        // Batches are noisier, and would loosen the limit for a run that has none.
        let mut runs = Vec::from_iter(&baseline.runs);
        if self.is_unbatched && path != PathName::Batch && runs.iter().any(|run| !run.mixes_requests) {
            runs.retain(|run| !run.mixes_requests);
        }
        let mut uncovered = HashSet::new();
        for (part, members) in parts {
            // A duplicate request adds no evidence.
            let distinct: IndexMap<_, _> =
                members.iter().map(|&index| (&cases[index].0.request_sha256, &*cases[index].1)).collect();
            let ratio = measure(&runs, path, part, &Vec::from_iter(distinct.into_values()), self.max_drift_ratio);
            let is_news = !ratio.holds() && !members.iter().all(|index| uncovered.contains(index));
            if is_news {
                uncovered.extend(members);
            }
            if is_news || ratio.part.is_none() {
                self.ratios.push(ratio);
            }
        }
        let bounds = OutputBounds::new(baseline, self.max_drift_ratio, cases.iter().map(|(_, case)| &**case));
        for (_, (_, case)) in cases.into_iter().enumerate().filter(|(index, _)| !uncovered.contains(index)) {
            case.revise_failing(|id, question| {
                if !question.crossed.is_empty() || question.tokens_differ {
                    return None;
                }
                let excess = bounds.exceeded_by(id, question);
                if excess.is_none() {
                    (question.ok, question.within_baseline) = (true, true);
                    self.covered += 1;
                }
                excess
            });
        }
    }

    /// A run that passes by the plain tolerance owes nothing to its baseline.
    pub fn caveats(&self, baseline: &Baseline) -> Vec<Caveat> {
        let Some(single) = self.ratios.first().filter(|_| self.covered > 0) else { return Vec::new() };
        let message =
            format!("{} drifted or flipped, and only the baseline accepts them", count(self.covered, "answer"));
        let few = (single.limit > self.max_drift_ratio).then(|| CaveatKind::FewAnswers.because(format!(
            "with {}, a ratio of {:.2} can be chance, so a fault that stays below it is missed: record more requests", count(single.questions, "answer"), single.limit)));
        [CaveatKind::Baseline.because(message)].into_iter().chain(few).chain(baseline.caveats.clone()).collect()
    }
}

/// Compares with the baseline's noisiest run on these answers.
fn measure(
    runs: &[&ApprovedRun],
    path: PathName,
    part: Option<String>,
    cases: &[&CaseVerdict],
    most: f64,
) -> DriftRatio {
    let all = || cases.iter().flat_map(|case| case.questions.entries().map(|(id, it)| (&case.id, id, it)));
    let answers = || all().filter(|(.., it)| it.has_an_error()).map(|(case, id, it)| (case, id, it.error));
    let questions = answers().count();
    let sum = |errors: &Errors| answers().map(|(case, id, _)| errors.of(case, &id)).sum::<f64>();
    let batched = runs.iter().map(|run| &run.in_a_batch).filter(|_| path == PathName::Batch);
    let all = runs.iter().map(|run| &run.alone).chain(batched);
    let errors = all.max_by(|a, b| sum(a).total_cmp(&sum(b))).expect("a baseline has a run");
    // A few answers may have been close in the baseline by luck.
    let least = if part.is_some() { errors.mean() * questions as f64 } else { 0.0 };
    let (own, approved) = (answers().map(|(.., error)| error.root).sum::<f64>(), sum(errors).max(least));
    let weights = || {
        answers().map(|(case, id, error)| {
            (f64::midpoint(errors.of(case, &id), errors.mean()).max(f64::MIN_POSITIVE.sqrt()), error.spread)
        })
    };
    let standard_error = weights().map(|(weight, spread)| (weight * spread).powi(2)).sum::<f64>().sqrt()
        / weights().map(|(weight, _)| weight).sum::<f64>();
    let (room, chance) = match (path, &part) {
        (PathName::Single, None) => (1.0, CHANCE_OF_A_PATH),
        (_, None) => (ROOM_OF_A_PATH, CHANCE_OF_A_PATH),
        _ => (ROOM_OF_A_PART, CHANCE_OF_A_PART),
    };
    let ratio = if own > 0.0 { (own / approved).powi(2).min(LARGEST_RATIO) } else { 0.0 };
    let outlier = if approved > 0.0 {
        OUTLIER * runs.iter().map(|run| run.alone.largest).fold(errors.largest, f64::max) / approved
    } else {
        0.0
    };
    DriftRatio {
        path,
        part,
        questions,
        ratio,
        limit: (room * most).max((1.0 + chance * standard_error).max(outlier).powi(2)),
    }
}
