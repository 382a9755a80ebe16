//! The local runtime: cases become rows, a worker reads them, and their logits become answers.

use std::slice;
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
use crate::engine::protocol::{Evidence, GgufFile, ModelFile, OnnxFile, Order, Report, Setup, Started};
use crate::failure::{Failure, Result};
use crate::model::{Model, Weights};
use crate::placement::Hardware;
use crate::run::{CaseResult, Narrowing, PaddedAnswer, Run, Runtime};
use crate::settings::{self, Batch, Device, Precision, Switch, WeightWidth};
use crate::task::decision::{Calibration, Plan};
use crate::task::{Answer, Reply, Row, Unplanned};
use crate::text::notice;

/// A graph that ignores its mask is wrong on any padded request, so a few short ones show it.
const PADDED_REQUESTS: usize = 3;

pub struct Local<'a> {
    model: &'a Model,
    calibration: Calibration,
    worker: Worker,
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
        let calibration = recalibrate(model, options, run)?;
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
        Ok(Self { model, calibration, worker, known_shortfall, guard_fired: false, to_pad })
    }

    fn reply(&self, plans: &[Plan], logits: &mut dyn Iterator<Item = Vec<f32>>) -> Reply {
        let answer = |plan: &Plan| {
            let (id, logits): (_, Vec<_>) = (&plan.question.id, logits.take(plan.rows.len()).collect());
            // Before any maximum is taken, since a NaN loses every comparison.
            if let Some(logit) = logits.iter().flatten().find(|logit| !logit.is_finite()) {
                return Err(format!("question '{id}' has a non-finite logit ({logit})"));
            }
            let probabilities = plan.probabilities(&logits, &self.calibration);
            if probabilities.iter().any(|p| !p.is_finite()) {
                return Err(format!("question '{id}' has a non-finite probability (NaN)"));
            }
            let probabilities =
                plan.question.options.iter().map(|option| option.key.clone()).zip(probabilities).collect();
            let token_hashes = plan.rows.iter().map(|row| row.token_hash()).collect();
            Ok((id.clone(), Answer { kind: plan.question.kind, probabilities, token_hashes }))
        };
        // Every question takes its rows, even after a fault, so that the next case starts at its own.
        let answers: Vec<_> = plans.iter().map(answer).collect();
        answers.into_iter().collect::<std::result::Result<_, _>>().map_or_else(Reply::Fault, Reply::Answers)
    }

    /// The shortest of `planned`, since they have the most room for padding and cost the least.
    fn read_some_padded(&mut self, mut planned: Vec<(&Case, &[Plan])>) -> Result<Vec<PaddedAnswer>> {
        let rows = |plans: &[Plan]| -> Vec<Row> { plans.iter().flat_map(|plan| plan.rows.clone()).collect() };
        planned
            .sort_by_key(|(_, plans)| plans.iter().flat_map(|plan| &plan.rows).map(|row| row.ids.len()).sum::<usize>());
        planned.truncate(self.to_pad);
        self.to_pad -= planned.len();
        if planned.is_empty() {
            return Ok(Vec::new());
        }
        let order = Order::ReadPadded(planned.iter().map(|(_, plans)| rows(plans)).collect());
        let bits = order!(self.worker, order, Report::Read(logits, _) => logits.bits)?;
        let (mut logits, mut padded) =
            (bits.into_iter().map(|row| row.into_iter().map(f32::from_bits).collect()), Vec::new());
        for (case, plan) in planned.iter().flat_map(|(case, plans)| plans.iter().map(move |plan| (case, plan))) {
            let probabilities = match self.reply(slice::from_ref(plan), &mut logits) {
                Reply::Answers(answers) => {
                    answers.into_values().flat_map(|answer| answer.probabilities.into_values()).collect()
                }
                _ => Vec::new(),
            };
            padded.push(PaddedAnswer { case: case.id.clone(), question: plan.question.id.clone(), probabilities });
        }
        Ok(padded)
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
        let profile = &self.model.profile;
        let plan = |case: &Case| match profile.plan(&case.request) {
            Ok(plans) => Ok(Ok(plans)),
            Err(Unplanned::Refused(refusal)) => Ok(Err(refusal)),
            Err(Unplanned::Failed(failure)) => Err(failure.at(format_args!("case '{}'", case.id))),
        };
        let planned: Vec<_> = cases.par_iter().map(plan).collect::<Result<_>>()?;
        let requests: Vec<Vec<_>> =
            planned.iter().flatten().map(|plans| plans.iter().flat_map(|plan| plan.rows.clone()).collect()).collect();
        let widths: Vec<usize> = requests.iter().flatten().map(|row| row.reads.len()).collect();
        let mut bits = Vec::new();
        if !requests.is_empty() {
            let done = run.results.len() as f64;
            let (logits, evidence) = match self
                .worker
                .ask(&Order::Read(requests), &|share| progress.reach(done + share * cases.len() as f64))?
            {
                Report::Read(logits, evidence) if logits.bits.iter().map(Vec::len).eq(widths) => (logits, evidence),
                Report::PrefixesDiffer => return self.start_over(cases, run, progress),
                _ => return Err(out_of_turn()),
            };
            let why = if self.guard_fired { ", since sharing prefixes changed a logit" } else { "" };
            run.runtime.reading = Some(logits.reading + why);
            run.runtime.shares_prefixes = logits.shares_prefixes;
            run.latency_ms.compute += logits.compute_ms;
            self.note_evidence(evidence, run);
            bits = logits.bits;
        }
        let mut logits = bits.into_iter().map(|row| row.into_iter().map(f32::from_bits).collect());
        let answerable = cases.iter().zip(&planned).filter_map(|(case, plans)| Some((case, plans.as_deref().ok()?)));
        run.padded.extend(self.read_some_padded(answerable.collect())?);
        for (case, plans) in cases.iter().zip(planned) {
            let reply = plans.map_or_else(|refusal| Reply::Refusal(refusal.0), |plans| self.reply(&plans, &mut logits));
            run.results.push(CaseResult::new(case, reply));
        }
        Ok(())
    }
}

fn recalibrate(model: &Model, options: &LocalOptions, run: &mut Run) -> Result<Calibration> {
    let mut calibration = model.calibration.clone();
    for (key, value) in options.assignments.iter().filter(|(key, _)| settings::is_temperature(key)) {
        let temperature = value.parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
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
    Ok(calibration)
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
