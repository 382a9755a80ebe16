//! A run that is valid as a reference, and how far it can be trusted.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use super::case::{Rounding, Rules};
use super::claims::contradiction;
use super::coverage::Coverage;
use super::placement::judge_placement;
use super::policy::{Policy, STANDARD_TIE_MARGIN, STANDARD_TOLERANCE, allowed_on_cpu};
use super::thresholds::QuestionRef;
use crate::run::{CaseResult, Caveat, CaveatKind, Run, TargetKind};
use crate::settings::{CacheType, Device, Key, Precision};
use crate::task::{Answer, Neighbours, Task, Values};
use crate::util::{Failure, Result, some_of};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferenceKind {
    PackageConformance,
    /// ONNX's `test_data_set_N` folders.
    TestData,
    /// A conformance file or another tool's results, with no manifest to verify it.
    File,
    Float32Run,
    Run,
}

#[derive(Clone, Serialize)]
pub struct Origin {
    pub kind: ReferenceKind,
    pub name: String,
    /// What passing against this reference proves.
    pub trust: String,
    /// The reference was recorded just now, from the same files that are being checked.
    #[serde(skip)]
    pub of_own_files: bool,
}

#[derive(Clone)]
pub struct Reference {
    pub run: Run,
    pub origin: Origin,
    pub coverage: Coverage,
    /// Computed over the whole reference, even if only some cases are run.
    pub neighbours: Arc<Neighbours>,
}

impl Reference {
    pub fn new(run: Run, name: String, of_package: bool) -> Result<Self> {
        let broke = run.error.clone().or(judge_placement(&run, &run.allowed_cpu_ops)).or(contradiction(&run));
        let faulty =
            || run.results.iter().find_map(|result| Some(format!("case '{}': {}", result.id, result.fault.as_ref()?)));
        let partial = || run.stopped_early.then(|| "--fail-fast stopped it early".to_owned());
        let empty = || (!run.has_answers()).then(|| "it has no answers".to_owned());
        if let Some(problem) = broke.map(|it| it.message).or_else(faulty).or_else(partial).or_else(empty) {
            return Err(Failure::invalid(
                format!("{name} cannot be a reference: {problem}"),
                "record it again with `driftgate record`",
            ));
        }
        let runtime = &run.runtime;
        let kind = match (runtime.target, runtime.precision) {
            _ if of_package && run.task.takes_tensors() => ReferenceKind::TestData,
            _ if of_package => ReferenceKind::PackageConformance,
            (TargetKind::Imported, _) => ReferenceKind::File,
            (TargetKind::Local, Some(Precision::Float32)) if runtime.partly_exact.is_none() => {
                ReferenceKind::Float32Run
            }
            _ => ReferenceKind::Run,
        };
        let (coverage, neighbours) =
            (Coverage::of(&run.results), Neighbours::of(run.results.iter().map(|it| (&it.id, &it.answers))).into());
        let origin = Origin { kind, name, trust: String::new(), of_own_files: false };
        let mut reference = Self { coverage, neighbours, origin, run };
        reference.origin.trust = reference.trust();
        Ok(reference)
    }

    pub fn of_own_files(run: Run) -> Result<Self> {
        let mut reference = Self::new(run, "--against-float32".into(), false)?;
        reference.origin.of_own_files = true;
        Ok(reference)
    }

    /// The rules for judging `run`.
    pub fn rules<'a>(&'a self, run: &'a Run, policy: &'a Policy) -> Rules<'a> {
        let vocabularies = [&self.run.vocabulary, &run.vocabulary];
        Rules { vocabularies, ..Rules::new(policy, Rounding::of(&self.run, run), &self.neighbours) }
    }

    pub fn warnings(&self) -> Vec<String> {
        let thin = self.origin.kind == ReferenceKind::PackageConformance && !self.coverage.ok;
        let thin = thin.then(|| format!("coverage is below NoulXP's minimum: {}", self.coverage.shortfalls()));
        thin.into_iter().chain(mostly_refusals(&self.run)).collect()
    }

    /// The reference's caveats and weaknesses carry over to every run that is compared with it.
    pub fn caveats(&self, policy: &Policy) -> Vec<Caveat> {
        let own = self.run.caveats.and(allowed_on_cpu(&self.run.allowed_cpu_ops));
        let mut caveats: Vec<Caveat> = own.iter().map(Caveat::inherit).collect();
        if self.origin.of_own_files {
            caveats.push(CaveatKind::OwnReference.because(
                "--against-float32: both runs use the same files, so this cannot detect a faulty export, a wrong \
                 tokenizer or quantization loss",
            ));
            caveats.extend(self.run.runtime.partly_exact.as_ref().map(|why| {
                let message = format!("--against-float32: the reference is not float32 throughout, since {why}");
                CaveatKind::ReferenceNotFloat32.because(message)
            }));
        }
        // A looser policy already has its own caveat.
        let at_most_standard = Policy {
            max_abs_dp: policy.max_abs_dp.min(STANDARD_TOLERANCE),
            by_output: Default::default(),
            tie_margin: policy.tie_margin.min(STANDARD_TIE_MARGIN),
            ..policy.clone()
        };
        caveats.extend(weakness(&self.run, &at_most_standard));
        caveats
    }

    fn trust(&self) -> String {
        let Run { runtime, label, .. } = &self.run;
        let source = match (self.origin.kind, runtime.target) {
            (ReferenceKind::PackageConformance, _) => "the package's own conformance file".to_owned(),
            (ReferenceKind::TestData, _) => "the test data beside the graph".to_owned(),
            (ReferenceKind::File, _) => "a file of answers, not verified by a manifest".to_owned(),
            (ReferenceKind::Float32Run, _) if self.run.package.is_checkpoint => {
                "a float32 run of the PyTorch checkpoint".to_owned()
            }
            (ReferenceKind::Float32Run, _) => {
                "a float32 run of the ONNX or GGUF file, not of the model that it was exported from".to_owned()
            }
            (_, TargetKind::Local) => {
                format!("the run '{label}', at {} on {}", runtime.precision.unwrap_or_default(), runtime.device)
            }
            _ => format!("the run '{label}', answered by a {}", runtime.backend),
        };
        self.reduced_precision().map_or(source.clone(), |how| {
            format!("{source}; recorded with {how}, whose results vary between machines and versions")
        })
    }

    /// Evidence that the reference was not computed in float32, which ties it to the machine that recorded it.
    pub fn reduced_precision(&self) -> Option<String> {
        let Run { runtime, package, .. } = &self.run;
        if runtime.target == TargetKind::Local {
            let is_reduced = self.run.has_reduced_weights()
                || runtime.setting(Key::KvCache).is_some_and(|cache: CacheType| cache != CacheType::F32);
            let rounds =
                runtime.precision == Some(Precision::Fast) && (is_reduced || runtime.device() != Some(Device::Cpu));
            return (rounds || runtime.partly_exact.is_some())
                .then(|| format!("{} on {} weights", runtime.backend, package.weight_types.join(", ")));
        }
        let telling = runtime.libraries.iter().filter(|(name, value)| {
            let is_reduced = name.contains("dtype") && !["32", "64"].iter().any(|bits| value.contains(bits));
            is_reduced || name.starts_with("llama_cpp") || name.starts_with("llama.cpp") || name.contains("quantiz")
        });
        Some(some_of(telling.map(|(name, value)| format!("{name} {value}")), 3)).filter(|text| !text.is_empty())
    }

    pub fn has_other_weights(&self, run: &Run) -> bool {
        let hashes = |run: &Run| {
            let weights = run.package.files.iter().filter(|(role, _)| role.starts_with("weights"));
            Vec::from_iter(weights.map(|(_, hash)| hash.clone()))
        };
        let (ours, theirs) = (hashes(&self.run), hashes(run));
        // An export is meant to be another file than its checkpoint.
        self.run.package.is_checkpoint == run.package.is_checkpoint
            && !ours.is_empty()
            && !theirs.is_empty()
            && ours != theirs
    }

    /// The same reference, restricted to some of its cases.
    pub fn with_results(&self, results: Vec<CaseResult>) -> Self {
        let (origin, coverage, neighbours) = (self.origin.clone(), self.coverage.clone(), self.neighbours.clone());
        Self { run: self.run.with_results(results), origin, coverage, neighbours }
    }
}

/// A caveat if a model could pass by ignoring the request, with one fixed answer per type and number of options.
pub fn weakness(reference: &Run, policy: &Policy) -> Option<Caveat> {
    let rules = Rules::new(policy, Rounding::default(), Neighbours::NONE);
    let is_weak = match &reference.results[..] {
        [first, others @ ..] if reference.task.takes_tensors() => {
            !others.is_empty() && others.iter().all(|other| rules.judge_case(other, first).ok)
        }
        all if reference.task == Task::Detect => {
            all.iter().flat_map(|it| it.answers.values()).filter_map(Answer::detections).all(|it| it.found.is_empty())
        }
        _ => constants_pass(reference, &rules),
    };
    let why = match reference.task {
        Task::Detect => {
            "nothing was detected in any image, so no box is checked; use other images or a lower --min-score"
        }
        _ => "a model that ignores its input would pass",
    };
    is_weak.then(|| CaveatKind::WeakReference.because(format!("the reference is weak: {why}")))
}

/// Answers of one type and one number of options.
struct Group {
    first: Answer,
    count: usize,
    /// Each option's least and greatest value.
    ranges: Vec<(f64, f64)>,
}

fn constants_pass(reference: &Run, rules: &Rules) -> bool {
    let answers = || reference.answers().filter(|answer| answer.is_asked());
    let kind = |answer: &Answer| (answer.distribution().map(|(kind, _)| kind), answer.numbers().len());
    let mut groups: HashMap<_, Group> = HashMap::new();
    for answer in answers() {
        let numbers = answer.numbers();
        let group = groups.entry(kind(&answer)).or_insert_with(|| Group {
            first: answer.into_owned(),
            count: 0,
            ranges: vec![(f64::MAX, f64::MIN); numbers.len()],
        });
        group.count += 1;
        for ((least, most), number) in group.ranges.iter_mut().zip(numbers) {
            (*least, *most) = (least.min(number), most.max(number));
        }
    }
    // A single answer can always be matched by a constant, so it is not evidence of weakness.
    groups.values().any(|group| group.count > 1) && answers().all(|it| midpoint_passes(&it, &groups[&kind(&it)], rules))
}

/// The midpoint of each option's range is the closest that one answer can be to all of its group.
fn midpoint_passes(expected: &Answer, group: &Group, rules: &Rules) -> bool {
    let middle = Vec::from_iter(group.ranges.iter().map(|&(least, most)| f64::midpoint(least, most)));
    // Options come with the request, but top-k tokens do not.
    let names = if matches!(expected.values, Values::Top(_)) { &group.first } else { expected };
    rules.judge_question(QuestionRef::default(), expected, &names.with_numbers(&middle)).is_some_and(|it| it.ok)
}

pub fn mostly_refusals(reference: &Run) -> Option<String> {
    let (refused, all) =
        (reference.results.iter().filter(|result| result.refusal.is_some()).count(), reference.results.len());
    (2 * refused > all)
        .then(|| format!("{refused} of the reference's {all} requests are refusals, which never reach the model"))
}
