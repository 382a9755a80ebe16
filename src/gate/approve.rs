//! `approve`: runs a gate under a few equivalent settings, and checks that the runs are fit to be its baseline.

use std::sync::Arc;

use super::record::Recorder;
use super::subject::{Sources, Subject};
use crate::model::Model;
use crate::run::{ModelInfo, Run, RunContext, TargetKind};
use crate::runner::{Depth, Target};
use crate::settings::{Engine, Key, WeightWidth};
use crate::util::{Failure, Outcome, Result, Table, is_redacting, notice, scientific, warn};
use crate::verdict::{JudgedRun, Policy, Reference, Verdict, any_drift, baseline_of, judge_placement};

pub struct Approving<'a> {
    pub sources: &'a Sources,
    pub target: &'a Target,
    pub float32: Target,
    pub policy: &'a Policy,
    pub context: RunContext,
}

pub struct Accepted {
    pub runs: Vec<Run>,
    /// A reference of the model's own weights, if the gate's is of the original's.
    pub reference: Option<Run>,
    pub table: Table,
}

/// Settings that a healthy host may serve with. The gate's own keys are never overridden.
fn variants(target: &Target, model: Option<&Model>) -> Vec<(String, Target)> {
    let mut all = vec![("the gate's settings".to_owned(), target.with_depth(Depth::Wide))];
    let Some((options, model)) = target.local().zip(model) else { return all };
    let settings: &[(Key, &str)] = match model.weights.engine() {
        Engine::Llama => &[(Key::FlashAttention, "disabled"), (Key::BatchRows, "4")],
        Engine::Onnx if model.weights.quantizes_activations() => &[(Key::Batch, "mixed"), (Key::Int8Saturation, "off")],
        Engine::Onnx => &[(Key::Optimization, "basic")],
        Engine::Torch if model.arrays().is_some() => &[(Key::Batch, "mixed")],
        Engine::Torch => &[(Key::Attention, "eager")],
    };
    for (key, value) in settings.iter().filter(|(key, _)| !options.assignments.contains_key(key.name())) {
        let mut options = options.clone();
        options.assignments.insert(key.name().into(), (*value).into());
        all.push((format!("{}={value}", key.name()), target.with_options(options)));
    }
    all
}

fn row(name: String, host: &JudgedRun) -> Vec<String> {
    let scores = &host.verdict().scores;
    let flips = format!("{} of {}", scores.questions().filter(|it| it.flipped()).count(), scores.questions);
    vec![
        name,
        scientific(scores.paths.first().map_or(0.0, |path| path.mean_loss)),
        scientific(scores.max_abs_dp),
        flips,
    ]
}

fn is_of_same_weights(reference: &Reference, model: &ModelInfo) -> bool {
    reference.run.runtime.target == TargetKind::Local && reference.run.package.weights_sha256 == model.weights_sha256
}

impl Approving<'_> {
    pub fn run(&self) -> Result<Accepted> {
        let Subject { mut reference, model, was_redacted, .. } = self.sources.open(self.policy, Some(self.target))?;
        let (task, lenient) = (reference.run.task, any_drift(self.policy));
        let context =
            self.sources.describe(RunContext { task, kept_from: reference.run.kept_from, ..self.context.clone() });
        let (mut rows, mut own_reference) = (Vec::new(), None);
        if let Some(own) = self.record_own_weights(&reference, model.as_ref())? {
            let against_original = JudgedRun::new(own.clone(), Some(&reference), &lenient);
            // The new reference could never show a fault of the conversion, such as a wrong tokenizer.
            let Verdict { problems, scores, .. } = against_original.verdict();
            let fault = scores
                .failures
                .first()
                .map(|case| format!("case '{}': {}", case.id, case.reason.as_deref().unwrap_or_default()));
            if let Some(fault) = problems.first().map(|it| it.message.clone()).or(fault) {
                let message = format!("this model differs from the original by more than drift: {fault}");
                return Err(Failure::new(Outcome::Differs, message, "convert it again; nothing was approved"));
            }
            let name = match is_of_same_weights(&reference, &own.package) {
                true => "true float32 against the old reference",
                false => "the weights' own loss against the original",
            };
            rows.push(row(name.into(), &against_original));
            reference = Reference::new(own.clone(), "the new reference".into(), false)?;
            own_reference = Some(own);
        }
        let mut runs = Vec::new();
        for (name, target) in variants(self.target, model.as_ref()) {
            notice(format_args!("running with {name}"));
            let run = target.ask(model.as_ref(), Some(&reference.run), &reference.run.cases()?, None, context.clone());
            judge_placement(&run, &self.policy.allowed_cpu_ops).or(run.error.clone()).map_or(Ok(()), Err)?;
            let host = JudgedRun::new(run, Some(&reference), &lenient);
            rows.push(row(name.clone(), &host));
            runs.push((
                format!("the run with {name}"),
                Run { approved_for: Some(reference.run.recording_id()), ..host.run().clone() },
            ));
        }
        let not_approved = |failure: Failure| Failure {
            outcome: Outcome::Differs,
            next: "find the cause with `driftgate explain`; nothing was approved".into(),
            ..failure
        };
        let baseline = baseline_of(runs.clone(), &reference, self.policy).map_err(not_approved)?;
        // A path that is far worse than the rest of its own run is a fault, and not noise.
        let policy = Policy { baseline: Some(Arc::new(baseline)), ..self.policy.only_allowances() };
        let first_failure = |run: &Run| {
            let host = JudgedRun::new(run.clone(), Some(&reference), &policy);
            let case = host.verdict().scores.failures.first()?;
            Some(format!("case '{}' fails {}", case.id, case.reason.as_deref().unwrap_or_default()))
        };
        let failures = Vec::from_iter(runs.iter().map(|(name, run)| (name, first_failure(run))));
        if let Some((name, Some(why))) = failures.iter().find(|(_, failure)| failure.is_some()) {
            let sound = failures.iter().find(|(_, failure)| failure.is_none());
            let exception = sound.map_or(String::new(), |(name, _)| format!(", but {name} does not"));
            let message = format!("{name} fails even against itself{exception}: {why}");
            return Err(not_approved(Failure::invalid(message, "")));
        }
        let mut runs = Vec::from_iter(runs.into_iter().map(|(_, run)| run));
        runs.iter_mut().chain(&mut own_reference).filter(|_| was_redacted || is_redacting()).for_each(Run::redact);
        let header = ["run", &format!("mean {}", task.loss_name()), &format!("max {}", task.words().drift), "flips"];
        Ok(Accepted { runs, reference: own_reference, table: Table::new("What is being accepted", &header, rows) })
    }

    /// The loss from quantizing is far larger than a host's noise, so a baseline against the original would hide faults.
    fn record_own_weights(&self, reference: &Reference, model: Option<&Model>) -> Result<Option<Run>> {
        let Some((stored, model)) = self.sources.opened().zip(model).filter(|(_, model)| model.weights.is_quantized())
        else {
            return Ok(None);
        };
        let (is_own, can_bypass) =
            (is_of_same_weights(reference, &model.identify()?), model.weights.can_bypass_quantization());
        if model.weights.quantizes_activations() && !can_bypass {
            if is_own {
                warn(
                    "this graph quantizes its activations at float32 too, so this baseline may not hold on other \
                     hosts or versions; a reference of the original model would",
                );
            }
            return Ok(None);
        }
        if is_own && (!can_bypass || reference.run.runtime.setting(Key::Activations) == Some(WeightWidth::F32)) {
            return Ok(None);
        }
        notice("recording these weights at float32, since the reference has other weights or quantized activations");
        let mut options = self.float32.local().cloned().unwrap_or_default();
        options.assignments.extend(can_bypass.then(|| (Key::Activations.name().into(), WeightWidth::F32.to_string())));
        let float32 = self.float32.with_options(options);
        let recorder =
            Recorder { previous: Some(&reference.run), will_save: true, ..Recorder::new(&float32, Some(model)) };
        let run = recorder.run(
            Some(stored),
            &reference.run.cases()?,
            RunContext { task: reference.run.task, ..RunContext::now(None) },
        );
        recorder.make_reference(run).reference.map(Some)
    }
}
