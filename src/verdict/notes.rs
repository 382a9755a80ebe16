//! What a reader needs to know to interpret the numbers. None of it changes the outcome.

use super::case::CaseVerdict;
use super::changed_files::changed_files;
use super::policy::Policy;
use super::ratio::MOST_LOSS;
use super::reference::Reference;
use super::scores::Scores;
use crate::run::{Overflow, PathName, Run, TargetKind};
use crate::settings::{Advice, Device, Key, Precision, Switch};
use crate::task::Unit;
use crate::util::{count, some_of};

pub fn warnings(run: &Run, reference: Option<&Reference>) -> Vec<String> {
    let log = run.runtime.log.iter().flat_map(|log| log.lines()).map(|line| format!("the command's stderr: {line}"));
    let of_files = reference.into_iter().flat_map(Reference::warnings).chain(run.package.contradictions());
    of_files.chain(unused_dot_products(run)).chain(unused_fast_math(run)).chain(log).collect()
}

fn unused_fast_math(run: &Run) -> Option<String> {
    let message = "fast_math=on had no effect on this host: to test it, check on a Linux Arm CPU with bfloat16";
    (run.runtime.setting(Key::FastMath) == Some(Switch::On) && !run.machine.has_fast_math()).then(|| message.into())
}

/// Cargo applies `scripts/lib/llama.cmake` only in a checkout. Without it, llama.cpp is built for the oldest Arm CPU.
fn unused_dot_products(run: &Run) -> Option<String> {
    let variant = run.runtime.libraries.get("CPU variant").filter(|_| run.runtime.device() == Some(Device::Cpu))?;
    (variant.starts_with("built in") && !variant.contains("DOTPROD") && run.machine.has_flag("dotprod")).then(|| {
        "this build of llama.cpp does not use the CPU's dot-product and float16 instructions, so a server's kernels \
         differ: use the wheel, or install again with RUSTFLAGS='-C target-cpu=native'"
            .into()
    })
}

pub fn notes(run: &Run, reference: Option<&Reference>, scores: &Scores, policy: &Policy) -> Vec<String> {
    if run.summary.is_some() {
        let tool = &run.runtime.implementation;
        return vec![format!("this is {tool}'s own verdict: its report has no answers or placement evidence")];
    }
    let Some(reference) = reference else { return Vec::new() };
    let mut notes = Vec::new();

    let changed = changed_files(&reference.run.package, &run.package);
    let (weights, others): (Vec<_>, Vec<_>) = changed.iter().partition(|file| file.role.starts_with("weights"));
    if reference.has_other_weights(run) {
        let names =
            some_of(weights.iter().filter(|it| run.package.file_names.contains_key(&it.role)).map(|it| &it.name), 8);
        let names = if names.is_empty() { names } else { format!(" ({names})") };
        notes.push(format!("the weights differ from those that the reference was recorded with{names}"));
    }
    if !others.is_empty() {
        notes.push(format!("compared with the reference's files, {}", some_of(others, usize::MAX)));
    }
    notes.extend(truncated_texts(run, scores).into_iter().chain(about_baselines(run, reference, scores)));
    if !scores.failures.is_empty() {
        let sides = [reference.run.by_id(), run.by_id()];
        let answers = |case: &CaseVerdict| sides.each_ref().map(|results| &results[case.id.as_str()].answers);
        let failing = Vec::from_iter(scores.failures.iter().map(answers));
        notes.extend((run.task.definition().recognize_fault)(&failing, policy.max_abs_dp).map(str::to_owned));
    }
    if reference.run.takes_images() {
        notes.push(
            "the pixels are the reference's, so the serving code's own decoding and resizing are not checked".into(),
        );
    }
    notes.extend(run.overflow.as_ref().map(describe_overflow));
    if scores.differ_in_length_alone() {
        let how = run.runtime.api.map_or("see --normalize", |api| Advice::of(api).normalize);
        notes.push(format!("the vectors differ from the reference only in length: one side normalizes them ({how})"));
    }
    if let retokenized @ 1.. = scores.questions().filter(|question| question.tokens_differ).count() {
        notes.push(format!(
            "{} had different token ids from the reference, so the model's input changed",
            count(retokenized, run.task.words().unit)
        ));
    }
    notes
}

fn describe_overflow(Overflow { case, node, largest }: &Overflow) -> String {
    match node {
        Some(node) => format!(
            "this is float16 overflow: in case '{case}', the node {node} gives an infinity, since float16 ends at \
             65504. Keep that node in float32, or scale its inputs down"
        ),
        None => format!(
            "this is not float16 overflow: in case '{case}', no node gives a value above {largest:.0}, and the limit is 65504"
        ),
    }
}

/// No model truncates a text that is shorter than this.
const LONG_TEXT: usize = 200;
/// With fewer passing cases than this, they could be the shortest ones by chance.
const FEWEST_PASSING: usize = 4;

pub fn truncated_texts(run: &Run, scores: &Scores) -> Option<String> {
    // Per-token answers already show truncation directly.
    if run.runtime.target == TargetKind::Local || run.task.definition().unit != Unit::Request {
        return None;
    }
    let results = run.by_id();
    let failing: Vec<_> = scores.failures.iter().filter_map(|case| results.get(case.id.as_str())).collect();
    if !failing.is_empty() && scores.cases_passed > 0 && failing.iter().all(|result| result.cut_by_server) {
        let ids = some_of(failing.iter().map(|result| &result.id), 3);
        return Some(format!("the server truncated {}, and only those fail ({ids})", count(failing.len(), "text")));
    }
    let ids = only_the_longest_fail(run, scores)?;
    Some(format!(
        "only the longest texts fail ({ids}): they are probably being silently truncated at a different length"
    ))
}

/// Some of the failing cases' ids, if each is longer than every case that passes.
pub fn only_the_longest_fail(run: &Run, scores: &Scores) -> Option<String> {
    let results = run.by_id();
    let failing: Vec<_> = scores.failures.iter().filter_map(|case| results.get(case.id.as_str())).collect();
    let passing = || scores.judged.iter().filter(|case| case.ok).filter_map(|case| results.get(case.id.as_str()));
    let (shortest, longest_passing) =
        (failing.iter().map(|it| it.characters).min()?, passing().map(|it| it.characters).max()?);
    let is_telling = failing.iter().all(|result| !result.answers.is_empty()) && passing().count() >= FEWEST_PASSING;
    let is_apart = shortest > longest_passing && (shortest >= LONG_TEXT || shortest >= 2 * longest_passing);
    (is_telling && is_apart).then(|| some_of(failing.iter().map(|result| &result.id), 3))
}

/// Backends differ in whether they quantize activations, so one's baseline can be far too loose for another.
const FAR_BELOW: f64 = 0.25;

fn about_baselines(run: &Run, reference: &Reference, scores: &Scores) -> Option<String> {
    if let Some(baseline) = &scores.baseline {
        let is_loose = baseline.covered > 0 && baseline.of_path(PathName::Single)?.ratio < FAR_BELOW;
        return is_loose.then(|| "this host drifts far less than the baseline, which could hide a fault here: approve one for its own class of host".into());
    }
    let local = if run.runtime.target == TargetKind::Local { run } else { &reference.run };
    let is_reduced = local.has_reduced_weights() && run.runtime.precision != Some(Precision::Float32);
    let is_noise =
        scores.paths.iter().all(|path| path.mean_loss <= MOST_LOSS) && scores.paths.first()?.passed == Some(false);
    (is_reduced && is_noise && !reference.has_other_weights(run)).then(|| {
    "a model that computes in fewer than 32 bits is expected to fail the strict rule. If this host is healthy, `driftgate approve` gates the model by its mean drift instead".into()
  })
}
