//! The local runtime: cases become rows, a worker reads them, and their logits become answers.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indexmap::IndexSet;
use rayon::prelude::*;

use super::answering::{Answering, LARGEST_CHUNK};
use super::batching::Batching;
use super::clock::{milliseconds, tenths};
use super::exact;
use super::gguf_vocabulary::GgufVocabulary;
use super::model_file::model_file;
use super::options::LocalOptions;
use super::progress::Progress;
use super::worker::{Worker, out_of_turn};
use crate::case::Case;
use crate::engine::protocol::{Evidence, Logits, ModelFile, Order, Report, Setup, Started};
use crate::failure::{Failure, Result};
use crate::model::{Head, Model};
use crate::placement::Hardware;
use crate::run::{CaseResult, Caveat, CaveatKind, PaddedAnswer, PrefixSharing, Run, Runtime};
use crate::settings;
use crate::settings::{Device, Precision};
use crate::task::decision::Profile;
use crate::task::{Answer, Answers, Plan, Planner, Reply, Unplanned, Vocabulary};
use crate::text::notice;

pub struct Local<'a> {
    pub(super) model: &'a Model,
    recalibrated: Option<Profile>,
    pub(super) worker: Mutex<Worker>,
    pub(super) batching: Batching,
    /// Of `exact`, from the settings and the graph.
    known_shortfall: Option<String>,
    guard_fired: bool,
    /// How many more requests to read padded too.
    to_pad: usize,

    /// When the worker was told to load the model, until it has.
    loading_since: Mutex<Option<Instant>>,
}

impl<'a> Local<'a> {
    pub fn start(options: &LocalOptions, model: &'a Model, timeout: Duration, run: &mut Run) -> Result<Self> {
        let local = Self::begin(options, model, timeout, run)?;
        local.finish_loading(run).map(|()| local)
    }

    /// Leaves the model loading, so that the first cases are tokenized meanwhile.
    pub fn begin(options: &LocalOptions, model: &'a Model, timeout: Duration, run: &mut Run) -> Result<Self> {
        (run.package, run.preprocessing) = (model.info.clone(), model.preprocessing.clone());
        run.runtime.device = options.device.to_string();
        run.runtime.precision = Some(options.precision);
        let recalibrated = recalibrate(model, options, run)?;
        run.labels = model.planner().labelling().map(|it| it.names.clone()).unwrap_or_default();
        let (mut worker, setup, started) = options.start(model.weights.engine(), model.weights.baseline(), timeout)?;
        if options.device == Device::Auto {
            let message = format!("--device auto: any device would have passed, and this was {}", setup.device);
            run.caveats = run.caveats.and([CaveatKind::AutoDevice.because(message)]);
            notice(format_args!("--device auto chose {}; name the device when this is a gate", setup.device));
        }
        run.caveats = run.caveats.and(hardware_caveat(&setup.device, started.hardware));
        run.runtime.server_settings.extend(settings::library_path_line(&options.cuda_folders(&setup)));
        describe(&setup, started, &mut run.runtime);
        let mut known_shortfall = None;
        if options.precision > Precision::Fast {
            known_shortfall = exact::known_shortfall(options, model, &setup);
            run.runtime.partly_exact = known_shortfall.clone();
            if setup.device != Device::Cpu {
                exact::probe(&mut worker, &setup, &mut run.runtime)?;
            }
        }
        let batching = Batching::of(model, &setup);
        let file = model_file(model, &setup, batching)?;
        if matches!(&file, ModelFile::Onnx(file) if file.raise_accuracy) {
            run.runtime.server_settings.push("the graph's MatMulNBits nodes changed to accuracy_level=1".into());
        }

        worker.send(&Order::Load(file))?;
        Ok(Self {
            model,
            recalibrated,
            worker: worker.into(),
            batching,
            known_shortfall,
            guard_fired: false,
            to_pad: batching.padded_sample,
            loading_since: Some(Instant::now()).into(),
        })
    }

    fn finish_loading(&self, run: &mut Run) -> Result<()> {
        let Some(since) = self.loading_since.lock().expect("no holder panics").take() else { return Ok(()) };
        let Report::Loaded = Worker::lock(&self.worker).receive(&|_| ())? else { return Err(out_of_turn()) };
        run.latency_ms.load = tenths(run.latency_ms.load + milliseconds(since));
        Ok(())
    }

    pub(super) fn planner(&self) -> &dyn Planner {
        self.recalibrated.as_ref().map_or(self.model.planner(), |profile| profile)
    }

    /// Each plan's reply. `None` where sharing prefixes changed a bit.
    fn read(
        &self,
        extra_padding: bool,
        plans: &[&Plan],
        run: &mut Run,
        progress: &dyn Fn(f64),
    ) -> Result<Option<(Vec<Reply>, Logits)>> {
        let batching = if extra_padding { self.batching.for_padded_sample() } else { self.batching };
        let order = Order::Read { batches: batching.batches(plans), extra_padding };
        let rows = plans.iter().map(|plan| plan.rows.len()).sum::<usize>();
        let (mut logits, evidence) = match Worker::lock(&self.worker).ask(&order, progress)? {
            Report::Read(logits, evidence) if logits.bits.len() == rows => (logits, evidence),
            Report::PrefixesDiffer => return Ok(None),
            _ => return Err(out_of_turn()),
        };
        self.note_evidence(evidence, run);
        let mut numbers = logits.bits.drain(..).map(|row| row.into_iter().map(f32::from_bits).collect());
        let reply = |plan: &&Plan| plan.reply(&numbers.by_ref().take(plan.rows.len()).collect::<Vec<_>>());
        let replies = plans.iter().map(reply).collect();
        drop(numbers);
        Ok(Some((replies, logits)))
    }

    pub(super) fn with_vocabulary<T>(&self, work: impl FnOnce(&dyn Vocabulary) -> T) -> T {
        match &self.model.head {
            Head::Text { tokenizer: Some(tokenizer), .. } => work(&**tokenizer),
            _ => work(&GgufVocabulary { worker: &self.worker, max_length: self.model.max_length() }),
        }
    }

    /// The shortest of `answered`, since they have the most room for padding and cost the least. Gives how many.
    fn read_some_padded(&self, mut answered: Vec<(usize, &Plan)>, run: &mut Run) -> Result<usize> {
        answered.sort_by_key(|(_, plan)| plan.tokens());
        let (results, plans): (Vec<usize>, Vec<&Plan>) = answered.into_iter().take(self.to_pad).unzip();
        if plans.is_empty() {
            return Ok(0);
        }
        let (replies, _) = self.read(true, &plans, run, &|_| ())?.ok_or_else(out_of_turn)?;
        for (result, reply) in results.into_iter().map(|index| &run.results[index]).zip(replies) {
            let answers = if let Reply::Answers(answers) = reply { answers } else { Answers::new() };
            run.padded.extend(result.answers.keys().map(|question| PaddedAnswer {
                case: result.id.clone(),
                question: question.clone(),
                probabilities: answers.get(question).map(Answer::numbers).unwrap_or_default(),
            }));
        }
        Ok(plans.len())
    }

    fn note_evidence(&self, evidence: Evidence, run: &mut Run) {
        run.placement = Some(evidence.placement);
        if run.runtime.precision > Some(Precision::Fast) {
            let seen = exact::describe_narrow(&evidence.narrow, &run.runtime.device);
            let shortfalls: Vec<String> = self.known_shortfall.iter().cloned().chain(seen).collect();
            run.runtime.partly_exact = (!shortfalls.is_empty()).then(|| shortfalls.join("; "));
        }
    }

    /// Sharing prefixes changed a bit, so nothing that was read that way can stand.
    fn start_over(&mut self, cases: &[Case], run: &mut Run, progress: &Progress) -> Result<()> {
        if std::mem::replace(&mut self.guard_fired, true) {
            return Err(out_of_turn());
        }
        notice("sharing prefixes changed a logit here, so every row is read alone");
        let all: Vec<Case> =
            run.results.drain(..).filter_map(|result| result.case()).chain(cases.iter().cloned()).collect();
        all.chunks(LARGEST_CHUNK).try_for_each(|chunk| self.answer(chunk, run, progress))
    }
}

impl Answering for Local<'_> {
    fn answer(&mut self, cases: &[Case], run: &mut Run, progress: &Progress) -> Result<()> {
        let plan = |case: &Case, vocabulary: &dyn Vocabulary| match self.planner().plan(&case.request, vocabulary) {
            Ok(plan) => Ok(Ok(plan)),
            Err(Unplanned::Refused(refusal)) => Ok(Err(refusal)),
            Err(Unplanned::Failed(failure)) => Err(failure.at(format_args!("case '{}'", case.id))),
        };
        // A GGUF's own vocabulary is in the worker.
        if matches!(self.model.head, Head::Text { tokenizer: None, .. }) {
            self.finish_loading(run)?;
        }
        let planned: Result<Vec<_>> = self.with_vocabulary(|it| cases.par_iter().map(|case| plan(case, it)).collect());
        self.finish_loading(run)?;
        let planned = planned?;
        let (plans, done): (Vec<&Plan>, _) = (planned.iter().flatten().collect(), run.results.len());
        let mut replies = Vec::new().into_iter();
        if !plans.is_empty() {
            let reach = |share| progress.reach(done as f64 + share * cases.len() as f64);
            let Some((read, logits)) = self.read(false, &plans, run, &reach)? else {
                drop(planned);
                return self.start_over(cases, run, progress);
            };
            (run.runtime.execution, run.runtime.reading) = (Some(logits.execution), Some(logits.execution.to_string()));
            run.runtime.shares_prefixes =
                matches!(logits.execution.prefixes, PrefixSharing::Verified | PrefixSharing::Unverified);
            run.latency_ms.compute += logits.compute_ms;
            replies = read.into_iter();
        }
        for (case, plan) in cases.iter().zip(&planned) {
            let reply = match plan {
                Ok(_) => replies.next().ok_or_else(out_of_turn)?,
                Err(refusal) => Reply::Refusal(refusal.0.clone()),
            };
            run.results.push(CaseResult::new(case, reply));
        }
        let answered = (done..).zip(&planned).filter_map(|(index, plan)| Some((index, plan.as_ref().ok()?)));
        let padded = self.read_some_padded(answered.collect(), run)?;
        drop(planned);
        self.to_pad -= padded;
        Ok(())
    }

    /// Spells the tokens that the answers name, so that a report needs no model.
    fn finish(&mut self, run: &mut Run) -> Result<()> {
        self.finish_loading(run)?;
        let answers = run.results.iter().flat_map(|result| result.answers.values());
        let ids: Vec<u32> = answers
            .flat_map(|it| it.token.into_iter().chain(it.likeliest_ids()))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        if !ids.is_empty() {
            let pieces = self.with_vocabulary(|vocabulary| vocabulary.pieces(&ids))?;
            run.vocabulary = ids.into_iter().zip(pieces).collect();
        }
        Ok(())
    }
}

/// The model at the temperatures of `--set`, if it gives any.
fn recalibrate(model: &Model, options: &LocalOptions, run: &mut Run) -> Result<Option<Profile>> {
    let mut profile: Option<Profile> = None;
    for (key, value) in options.assignments.iter().filter(|(key, _)| settings::is_temperature(key)) {
        let temperature = value.parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
        profile = profile.or_else(|| model.profile().cloned());
        if !temperature.zip(profile.as_mut()).is_some_and(|(temperature, it)| it.calibration.set(key, temperature)) {
            return Err(Failure::usage(
                format!("--set {key}={value} names no temperature of this package, or no number above 0"),
                "use temperature.TYPE, or temperature.TYPE.MIN-MAX for an entry of by_option_count",
            ));
        }
        let message = format!("--set {key}={value}: not the package's own calibration");
        run.caveats = run.caveats.and([CaveatKind::Temperature.because(message)]);
        run.runtime.settings.insert(key.clone(), value.clone());
        run.runtime.server_settings.push(format!("calibration: {key} = {value}"));
    }
    Ok(profile)
}

fn hardware_caveat(device: &Device, hardware: Hardware) -> Option<Caveat> {
    match hardware {
        Hardware::Cpu | Hardware::Gpu => None,
        Hardware::Software => Some(CaveatKind::SoftwareDevice.because(format!(
            "--allow-software-device: {device} is a software device, so this shows nothing of a real GPU"
        ))),
        Hardware::Unobserved => Some(
            CaveatKind::UnobservedHardware
                .because(format!("the hardware behind {device} cannot be observed, and may be the CPU")),
        ),
    }
}

fn describe(setup: &Setup, started: Started, runtime: &mut Runtime) {
    let Setup { engine, device, settings, .. } = setup;
    let overruled = settings.environment(*engine, device);
    runtime.backend = started.backend;
    runtime.address = started.library;
    runtime.device = device.to_string();
    runtime.hardware = Some(started.hardware);
    runtime.provider_options = setup.provider_options.clone();
    runtime.device_name = started.device_name;
    runtime.libraries = started.libraries;
    runtime.threads = Some(setup.threads);
    runtime.settings.extend(settings.assignments(engine.keys()));
    runtime
        .server_settings
        .extend(started.variables.iter().map(|(name, value)| settings::variable_line(name, Some(value))));
    runtime.server_settings.extend(setup.plugin.iter().map(|file| format!("register the plugin {}", file.display())));
    runtime.server_settings.extend(settings.server_lines(*engine, device, &setup.provider_options));
    // The worker may have set a variable that the settings set too.
    runtime.server_settings = runtime.server_settings.drain(..).collect::<IndexSet<_>>().into_iter().collect();
    runtime.inherited = settings::inherited_variables();
    runtime.inherited.retain(|name, _| {
        overruled.iter().all(|(set, _)| set != name)
            && !started.variables.contains_key(name)
            && device.reads_variable(name)
    });
}
