//! The local runtime: cases become rows, a worker reads them, and their logits become answers.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use indexmap::IndexSet;
use indicatif::HumanBytes;
use rayon::prelude::*;

use super::answering::{Answering, LARGEST_CHUNK};
use super::exact;
use super::options::LocalOptions;
use super::progress::Progress;
use super::worker::{Worker, order, out_of_turn};
use crate::case::Case;
use crate::engine::protocol::{Evidence, GgufFile, Logits, ModelFile, OnnxFile, Order, Report, Setup, Started};
use crate::failure::{Failure, Result};
use crate::model::{Model, Weights};
use crate::placement::Hardware;
use crate::run::{CaseResult, Narrowing, PaddedAnswer, Run, Runtime};
use crate::settings::{self, Batch, Device, Precision, Switch, WeightWidth};
use crate::task::decision::Profile;
use crate::task::{Answer, Answers, Plan, Planner, Reply, Row, Unplanned};
use crate::text::notice;

/// A graph that ignores its mask is wrong on any padded request, so a few short ones show it.
const PADDED_REQUESTS: usize = 3;

pub struct Local<'a> {
    model: &'a Model,
    recalibrated: Option<Profile>,
    worker: Mutex<Worker>,
    /// Of `exact`, from the settings and the graph.
    known_shortfall: Option<String>,
    guard_fired: bool,
    /// How many more requests to read padded too.
    to_pad: usize,
}

impl<'a> Local<'a> {
    pub fn start(options: &LocalOptions, model: &'a Model, timeout: Duration, run: &mut Run) -> Result<Self> {
        run.package = model.info.clone();
        run.runtime.device = options.device.to_string();
        run.runtime.precision = Some(options.precision);
        let recalibrated = recalibrate(model, options, run)?;
        let (mut worker, setup, started) = options.start(model.weights.engine(), model.weights.baseline(), timeout)?;
        if options.device == Device::Auto {
            run.narrowed.push(Narrowing::AutoDevice(setup.device.to_string()));
            notice(format_args!("--device auto chose {}; name the device when this is a gate", setup.device));
        }
        run.narrowed.extend(hardware_narrowing(&setup.device, started.hardware));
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
        let file = model_file(model, &setup)?;
        if matches!(&file, ModelFile::Onnx(file) if file.raise_accuracy) {
            run.runtime.server_settings.push("the graph's MatMulNBits nodes changed to accuracy_level=1".into());
        }
        let reads_no_padding =
            matches!(&file, ModelFile::Onnx(file) if !file.batched) && setup.settings.batch == Batch::Auto;
        let to_pad = if reads_no_padding { PADDED_REQUESTS } else { 0 };
        order!(worker, Order::Load(file), Report::Loaded => ())?;
        Ok(Self { model, recalibrated, worker: worker.into(), known_shortfall, guard_fired: false, to_pad })
    }

    fn planner(&self) -> &dyn Planner {
        self.recalibrated.as_ref().unwrap_or(&self.model.profile)
    }

    /// Each plan's reply. `None` where sharing prefixes changed a bit.
    fn read(
        &self,
        order: fn(Vec<Vec<Row>>) -> Order,
        plans: &[&Plan],
        run: &mut Run,
        progress: &dyn Fn(f64),
    ) -> Result<Option<(Vec<Reply>, Logits)>> {
        let order = order(plans.iter().map(|plan| plan.rows.clone()).collect());
        let rows = plans.iter().map(|plan| plan.rows.len()).sum::<usize>();
        let (mut logits, evidence) = match self.worker().ask(&order, progress)? {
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

    fn worker(&self) -> MutexGuard<'_, Worker> {
        self.worker.lock().expect("no thread panics while it asks the worker")
    }

    /// The shortest of `answered`, since they have the most room for padding and cost the least. Gives how many.
    fn read_some_padded(&self, mut answered: Vec<(usize, &Plan)>, run: &mut Run) -> Result<usize> {
        answered.sort_by_key(|(_, plan)| plan.tokens());
        let (results, plans): (Vec<usize>, Vec<&Plan>) = answered.into_iter().take(self.to_pad).unzip();
        if plans.is_empty() {
            return Ok(0);
        }
        let (replies, _) = self.read(Order::ReadPadded, &plans, run, &|_| ())?.ok_or_else(out_of_turn)?;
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
        let plan = |case: &Case| match self.planner().plan(&case.request) {
            Ok(plan) => Ok(Ok(plan)),
            Err(Unplanned::Refused(refusal)) => Ok(Err(refusal)),
            Err(Unplanned::Failed(failure)) => Err(failure.at(format_args!("case '{}'", case.id))),
        };
        let planned: Vec<_> = cases.par_iter().map(plan).collect::<Result<_>>()?;
        let (plans, done): (Vec<&Plan>, _) = (planned.iter().flatten().collect(), run.results.len());
        let mut replies = Vec::new().into_iter();
        if !plans.is_empty() {
            let reach = |share| progress.reach(done as f64 + share * cases.len() as f64);
            let Some((read, logits)) = self.read(Order::Read, &plans, run, &reach)? else {
                drop(planned);
                return self.start_over(cases, run, progress);
            };
            let why = if self.guard_fired { ", since sharing prefixes changed a logit" } else { "" };
            run.runtime.reading = Some(logits.reading + why);
            run.runtime.shares_prefixes = logits.shares_prefixes;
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
}

/// The model at the temperatures of `--set`, if it gives any.
fn recalibrate(model: &Model, options: &LocalOptions, run: &mut Run) -> Result<Option<Profile>> {
    let mut profile = None;
    for (key, value) in options.assignments.iter().filter(|(key, _)| settings::is_temperature(key)) {
        let temperature = value.parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
        let calibration = &mut profile.get_or_insert_with(|| model.profile.clone()).calibration;
        if !temperature.is_some_and(|temperature| calibration.set(key, temperature)) {
            return Err(Failure::usage(
                format!("--set {key}={value} names no temperature of this package, or no number above 0"),
                "use temperature.TYPE, or temperature.TYPE.MIN-MAX for an entry of by_option_count",
            ));
        }
        run.narrowed.push(Narrowing::Temperature { key: key.clone(), value: value.clone() });
        run.runtime.settings.insert(key.clone(), value.clone());
        run.runtime.server_settings.push(format!("calibration: {key} = {value}"));
    }
    Ok(profile)
}

fn hardware_narrowing(device: &Device, hardware: Hardware) -> Option<Narrowing> {
    match hardware {
        Hardware::Cpu | Hardware::Gpu => None,
        Hardware::Software => Some(Narrowing::SoftwareDevice(device.to_string())),
        Hardware::Unobserved => Some(Narrowing::UnobservedHardware(device.to_string())),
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

fn model_file(model: &Model, setup: &Setup) -> Result<ModelFile> {
    let (path, settings, limits) = (model.weights_path.clone(), &setup.settings, model.profile.limits);
    Ok(match &model.weights {
        Weights::Onnx { graph, names } => {
            let raise_accuracy = graph.asks_for_int8 && settings.weights == WeightWidth::F32;
            let quantized = graph.quantizes_activations
                || (graph.asks_for_int8 && !raise_accuracy)
                || (graph.dequantizes_weights && settings.int8_activations == Switch::On);
            ModelFile::Onnx(Box::new(OnnxFile {
                path,
                external: graph.external.keys().cloned().collect(),
                names: names.clone(),
                pad_id: model.profile.pad_id(),
                max_tokens: limits.max_tokens,
                max_options: limits.max_options,
                batched: settings.batch == Batch::Request || (settings.batch == Batch::Auto && quantized),
                has_branches: graph.has_branches,
                raise_accuracy,
                roles: graph.roles.clone(),
                axes: graph.axes.clone(),
            }))
        }
        Weights::Gguf { header, .. } => {
            let widen = settings.weights == WeightWidth::F32 && header.tensors.iter().any(|tensor| tensor.is_narrow());
            if widen {
                check_room(header.widened_size())?;
            }
            ModelFile::Gguf(GgufFile { path, widen })
        }
    })
}

fn check_room(needed: u64) -> Result<()> {
    let folder = std::env::temp_dir();
    let need = format!("widening the weights to F32 needs {} in {}", HumanBytes(needed), folder.display());
    if let Some(free) = fs4::available_space(&folder).ok().filter(|&free| free < needed) {
        return Err(Failure::could_not_run(
            format!("{need}, which has {}", HumanBytes(free)),
            "set TMPDIR to a folder with more room",
        ));
    }
    notice(need);
    Ok(())
}
