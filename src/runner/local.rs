//! The local runtime: tokenizes cases, runs the sequences in a worker, and turns their logits into answers.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use rayon::prelude::*;

use super::batching::Batching;
use super::model_file::model_file;
use super::options::{Depth, LocalOptions, PathChoice};
use super::progress::Progress;
use super::session::{LARGEST_CHUNK, Session};
use super::worker::{Worker, unexpected_response, with_vocabulary};
use super::{exact, runtime};
use crate::engine::protocol::{Evidence, Logits, ModelFile, ReducedPrecision, Setup, WorkerRequest, WorkerResponse};
use crate::model::weights::Port;
use crate::model::{Model, Weights};
use crate::run::{CaseResult, Execution, Observed, PrefixSharing, Run, Runtime};
use crate::settings::{self, Device, Precision};
use crate::task::decision::Profile;
use crate::task::{Answers, Case, ChatLayout, Plan, Planned, Reply, Request, Unplanned, Values};
use crate::util::{Failure, Result, note, notice};

/// A request may have a thousand sequences, so a chunk also ends once it has this many tokens.
const CHUNK_TOKENS: usize = 1 << 21;
/// Where a chunk ends must not depend on the number of threads, since it decides which sequences share a batch.
const PLANNED_TOGETHER: usize = 8;
const PLANNED_EARLY: usize = 64;

pub struct Local<'a> {
    pub(super) model: &'a Model,
    recalibrated: Option<Profile>,
    /// The plans that were made while the model loaded, by their request's hash.
    early_plans: Mutex<HashMap<String, Plan<'a>>>,
    pub(super) worker: Mutex<Worker>,
    pub(super) setup: Setup,
    pub(super) batching: Batching,
    pub(super) paths: PathChoice,
    /// The number of tokens of each case that has run.
    pub(super) lengths: HashMap<String, usize>,
    pub(super) reference: Option<&'a Run>,
    /// The tokens that follow each request, by its hash.
    pub(super) continuations: HashMap<String, Vec<u32>>,
    /// Each input that was cast to the graph's type.
    pub(super) casts: BTreeSet<String>,
    reduced_precision: BTreeSet<ReducedPrecision>,
    /// Why the run is not exact, judging only by the settings and the graph.
    known_inexactness: Option<String>,
    /// How many more requests should also be run with padding.
    to_pad: usize,
    pub(super) observed: Observed,
}

pub fn requested(options: &LocalOptions, model: &Model) -> Observed {
    let (device, precision) = (options.device.to_string(), Some(options.precision));
    Observed {
        runtime: Runtime { device, precision, ..Runtime::default() },

        caveats: runtime::temperature_caveats(options),
        preprocessing: model.preprocessing.clone(),
        labels: model.planner().labelling().map(|it| it.names.clone()).unwrap_or_default(),
        ..Observed::default()
    }
}

impl<'a> Local<'a> {
    /// Starts the runtime. `prepare` loads the model.
    pub fn open(
        options: &LocalOptions,
        model: &'a Model,
        reference: Option<&'a Run>,
        timeout: Duration,
    ) -> Result<Self> {
        let recalibrated = recalibrate(model, options)?;
        let (worker, setup, started) = options.start(model.weights.engine(), model.weights.defaults(), timeout)?;
        if options.device == Device::Auto {
            notice(format_args!("--device auto chose {}; to gate a deploy, specify the device", setup.device));
        }
        let known_inexactness =
            exact::known_inexactness(options, model, &setup).filter(|_| options.precision > Precision::Fast);
        let observed = Observed {
            caveats: [model.caveats.clone(), runtime::caveats(options, model, &setup, started.hardware)].concat(),
            runtime: Runtime {
                partly_exact: known_inexactness.clone(),
                ..runtime::describe(options, model, &setup, started)
            },
            ..requested(options, model)
        };
        let batching = Batching::of(model, &setup, reference);
        let (worker, to_pad) = (worker.into(), batching.padded_sample);
        let (paths, (lengths, continuations, casts, reduced_precision)) = (options.paths.clone(), Default::default());
        Ok(Self {
            model,
            recalibrated,
            early_plans: Mutex::default(),
            worker,
            setup,
            batching,
            paths,
            lengths,
            reference,
            continuations,
            casts,
            reduced_precision,
            known_inexactness,
            to_pad,
            observed,
        })
    }

    pub fn load(
        options: &LocalOptions,
        model: &'a Model,
        reference: Option<&'a Run>,
        timeout: Duration,
    ) -> Result<Self> {
        let mut local = Self::open(options, model, reference, timeout)?;
        local
            .prepare(&Vec::from_iter(reference.iter().flat_map(|run| &run.results).filter_map(CaseResult::case)))
            .map(|()| local)
    }

    pub(super) fn plan(&self, request: &Request) -> Planned<Plan<'_>> {
        if let Some(plan) = self.early_plans.lock().ok().and_then(|mut plans| plans.remove(request.sha256())) {
            return Ok(plan);
        }
        let planner = self.recalibrated.as_ref().map_or(self.model.planner(), |profile| profile);
        let mut plan = with_vocabulary(self.model, Some(&self.worker), |vocabulary| planner.plan(request, vocabulary))?;
        plan.sequences[0].ids.extend(self.continuations.get(request.sha256()).into_iter().flatten());
        Ok(plan)
    }

    /// One reply per plan, or `None` if prefix sharing changed any bit of the logits.
    fn forward(&self, plans: &[&Plan], extra_padding: bool, progress: &dyn Fn(f64)) -> Result<Option<Forwarded>> {
        let batching = if extra_padding { self.batching.for_padded_sample() } else { self.batching };
        let request = WorkerRequest::Forward { batches: batching.batches(plans), extra_padding };
        let sequences = plans.iter().map(|plan| plan.sequences.len()).sum::<usize>();
        let (Logits { bits, others, compute_ms, execution }, evidence) =
            match Worker::lock(&self.worker).ask(request, progress)? {
                WorkerResponse::Forwarded(logits, evidence) if logits.bits.len() == sequences => (logits, evidence),
                WorkerResponse::PrefixesDiffer => return Ok(None),
                _ => return Err(unexpected_response()),
            };
        let mut numbers = bits.into_iter().map(|logits| logits.into_iter().map(f32::from_bits).collect());
        let mut others = others.into_iter();
        let reply = |plan: &&Plan| {
            let reply = plan.reply(&Vec::from_iter(numbers.by_ref().take(plan.sequences.len())));
            self.with_outputs(reply, &Vec::from_iter(others.by_ref().take(plan.sequences.len())))
        };
        Ok(Some(Forwarded { replies: plans.iter().map(reply).collect(), compute_ms, execution, evidence }))
    }

    /// Answers the first cases, as many as fit the bounds on a chunk. Returns how many, or `None` if prefix sharing
    /// changed a logit.
    fn answer_some(
        &mut self,
        cases: &[Case],
        results: &mut Vec<CaseResult>,
        progress: &Progress,
    ) -> Result<Option<usize>> {
        let skipped = self.skipped_long_cases();
        let plan = |case: &Case| match self.plan(&case.request) {
            _ if skipped.contains_key(&case.id) => Ok(Err(None)),
            Ok(plan) => Ok(Ok(plan)),
            Err(Unplanned::Refused(refusal)) => Ok(Err(Some(refusal))),
            Err(Unplanned::Failed(failure)) => Err(failure.at(format_args!("case '{}'", case.id))),
        };
        let mut planned = Vec::new();
        for group in cases[..cases.len().min(LARGEST_CHUNK)].chunks(PLANNED_TOGETHER) {
            planned.extend(group.par_iter().map(plan).collect::<Result<Vec<_>>>()?);
            if planned.iter().flatten().map(Plan::tokens).sum::<usize>() > CHUNK_TOKENS {
                break;
            }
        }
        let (cases, done) = (&cases[..planned.len()], results.len());
        let plans: Vec<&Plan> = planned.iter().flatten().collect();
        let reach = |share| progress.reach(done as f64 + share * cases.len() as f64);
        let forwarded = (!plans.is_empty()).then(|| self.forward(&plans, false, &reach)).transpose()?;
        let lengths: Vec<_> = planned.into_iter().map(|plan| plan.map(|plan| plan.tokens())).collect();
        let mut replies = match forwarded {
            None => Vec::new(),
            Some(None) => return Ok(None),
            Some(Some(Forwarded { replies, compute_ms, execution, evidence })) => {
                self.record_evidence(evidence);
                self.observed.latency_ms.compute += compute_ms;
                self.observed.runtime.execution = Some(execution);
                replies
            }
        }
        .into_iter();
        for (case, length) in cases.iter().zip(&lengths) {
            self.lengths.extend(length.as_ref().ok().map(|&tokens| (case.id.clone(), tokens)));
            let (reply, outputs) = match length {
                Ok(_) => replies.next().ok_or_else(unexpected_response)?,
                Err(Some(refusal)) => (Reply::Refusal(refusal.0.clone()), Answers::new()),
                Err(None) => (Reply::Answers(skipped[&case.id].clone()), Answers::new()),
            };
            let is_recorded_text = self.paths.depth == Depth::None && self.model.task().gives_vectors();
            let is_full = is_recorded_text && length.as_ref().is_ok_and(|&tokens| tokens == self.model.max_length());
            results.push(CaseResult { outputs: outputs.into(), is_full, ..CaseResult::new(case, reply) });
        }
        let answered =
            lengths.into_iter().zip(&results[done..]).filter_map(|(tokens, result)| Some((tokens.ok()?, result)));
        self.run_padded_sample(answered.collect()).map(|()| Some(cases.len()))
    }

    /// `bits` has each sequence's values of each of the graph's other outputs.
    pub(super) fn with_outputs(&self, reply: Reply, bits: &[Vec<Vec<u32>>]) -> (Reply, Answers) {
        let (Weights::Onnx { signature, .. }, Reply::Answers(_)) = (&self.model.weights, &reply) else {
            return (reply, Answers::new());
        };
        let mut outputs = Answers::new();
        for (index, Port { name, .. }) in signature.others.iter().enumerate() {
            let values: Box<[f32]> =
                bits.iter().flat_map(|sequence| &sequence[index]).copied().map(f32::from_bits).collect();
            if let Some(number) = values.iter().find(|number| !number.is_finite()) {
                return (
                    Reply::Fault(format!("the graph's output {name} has a non-finite number ({number})")),
                    Answers::new(),
                );
            }
            outputs.extend((!values.is_empty()).then(|| (name.clone(), Values::Vector(values).into())));
        }
        (reply, outputs)
    }

    /// Runs the shortest requests again with padding, since they have the most room for it and cost the least.
    fn run_padded_sample(&mut self, mut answered: Vec<(usize, &CaseResult)>) -> Result<()> {
        answered.sort_by_key(|(tokens, _)| *tokens);
        answered.truncate(self.to_pad);
        let plans = Vec::from_iter(answered.iter().filter_map(|(_, result)| self.plan(result.request.as_ref()?).ok()));
        if plans.is_empty() {
            return Ok(());
        }
        let padded = self.forward(&Vec::from_iter(&plans), true, &|_| ())?.ok_or_else(unexpected_response)?;
        drop(plans);
        self.to_pad -= answered.len();
        self.record_evidence(padded.evidence);
        for ((_, result), (reply, _)) in answered.into_iter().zip(padded.replies) {
            let answers = if let Reply::Answers(answers) = reply { answers } else { Answers::new() };
            self.observed.padded.extend(result.as_padded(&answers));
        }
        Ok(())
    }

    pub(super) fn record_evidence(&mut self, evidence: Evidence) {
        self.observed.placement = Some(evidence.placement);
        self.note_reduced_precision(evidence.reduced_precision);
    }

    pub(super) fn note_reduced_precision(&mut self, seen: BTreeSet<ReducedPrecision>) {
        let runtime = &mut self.observed.runtime;
        self.reduced_precision.extend(seen);
        if runtime.precision > Some(Precision::Fast) {
            let seen = exact::describe_reduced_precision(&self.reduced_precision, &runtime.device);
            let reasons: Vec<String> = self.known_inexactness.iter().cloned().chain(seen).collect();
            runtime.partly_exact = (!reasons.is_empty()).then(|| reasons.join("; "));
        }
    }
}

struct Forwarded {
    /// Each reply, with the values of the graph's other outputs.
    replies: Vec<(Reply, Answers)>,
    compute_ms: f64,
    execution: Execution,
    evidence: Evidence,
}

impl Session for Local<'_> {
    fn prepare(&mut self, cases: &[Case]) -> Result<()> {
        let passes = cases.iter().map(|case| 1 + self.tokens_to_generate(&case.request, 0)).sum();
        let (mut worker, runtime) = (Worker::lock(&self.worker), &mut self.observed.runtime);
        if runtime.precision > Some(Precision::Fast) && self.setup.device != Device::Cpu {
            let error = runtime.probe_error.insert(exact::self_test(&mut worker)?);
            exact::check_self_test(*error, &self.setup.device)?;
        }
        let file = model_file(self.model, &self.setup, self.batching, runtime.precision, passes)?;
        if matches!(&file, ModelFile::Onnx(file) if file.dequantize.is_some()) {
            runtime.server_settings.push("the graph's MatMulNBits weights dequantized to float32".into());
        } else if matches!(&file, ModelFile::Onnx(file) if file.raise_accuracy) {
            runtime.server_settings.push("the graph's MatMulNBits nodes changed to accuracy_level=1".into());
        }
        // A decision model tokenizes its prompt for every option, which can take as long as loading.
        let profile = self.model.profile().filter(|_| self.recalibrated.is_none());
        let plan = |Case { request, .. }: &Case| Some((request.sha256().to_owned(), profile?.plan(request).ok()?));
        let loading = &mut *worker;
        let (loaded, plans) = rayon::join(
            || loading.ask(WorkerRequest::Load(file), &|_| ()),
            || cases.par_iter().take(PLANNED_EARLY).filter_map(plan).collect(),
        );
        self.early_plans = Mutex::new(plans);
        match loaded? {
            WorkerResponse::Loaded => {}
            WorkerResponse::LoadedWith(loaded) => {
                runtime.server_settings.push(settings::from_pretrained_line(&loaded));
                runtime.settings.extend(loaded);
            }
            _ => return Err(unexpected_response()),
        }
        drop(worker);
        self.model.identify()?;
        self.prepare_language_model(cases)
    }

    fn run_paths(&mut self, results: &mut [CaseResult]) -> Result<()> {
        match self.model.arrays() {
            Some(arrays) => self.run_tensor_paths(arrays, results),
            None => self.run_each_path(results),
        }
    }

    fn answer(&mut self, mut cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()> {
        if let Some(arrays) = self.model.arrays() {
            return self.answer_tensors(arrays, cases, results, progress);
        }
        while !cases.is_empty() {
            let Some(answered) = self.answer_some(cases, results, progress)? else {
                notice("prefix sharing changed a logit on this host, so each sequence is run separately");
                let all = Vec::from_iter(results.drain(..).filter_map(|it| it.case()).chain(cases.iter().cloned()));
                return self.answer(&all, results, progress);
            };
            cases = &cases[answered..];
        }
        Ok(())
    }

    /// Detokenizes the ids in the answers, so that a report can be rendered without the model.
    fn finish(&mut self, results: &[CaseResult]) -> Result<()> {
        self.casts.iter().for_each(note);
        let answers = results.iter().flat_map(CaseResult::answers_on_all_paths);
        // `collect` would first list every occurrence.
        let mut ids = BTreeSet::new();
        ids.extend(answers.flat_map(|it| it.token.into_iter().chain(it.top_ids())));
        if !ids.is_empty() {
            let pieces = with_vocabulary(self.model, Some(&self.worker), |it| it.pieces(&Vec::from_iter(ids.clone())))?;
            self.observed.vocabulary = ids.into_iter().zip(pieces).collect();
        }
        if let Some(template) = self.model.planner().chat_template().filter(|_| self.paths.depth == Depth::None) {
            self.observed.chat_layout =
                with_vocabulary(self.model, Some(&self.worker), |it| ChatLayout::of(template, it));
        }
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed {
        let Observed { runtime, .. } = self.observed;
        let reading = runtime.execution.map(|execution| execution.to_string());
        let sharing = runtime.execution.map(|execution| execution.prefixes);
        let shares_prefixes = matches!(sharing, Some(PrefixSharing::Verified | PrefixSharing::Unverified));
        Observed { runtime: Runtime { reading, shares_prefixes, ..runtime }, ..self.observed }
    }
}

/// The model's profile with the temperatures from `--set`, if there are any.
fn recalibrate(model: &Model, options: &LocalOptions) -> Result<Option<Profile>> {
    let mut profile: Option<Profile> = None;
    for (key, value) in options.temperatures() {
        let temperature = value.parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
        profile = profile.or_else(|| model.profile().cloned());
        if !temperature.zip(profile.as_mut()).is_some_and(|(temperature, it)| it.calibration.set(key, temperature)) {
            let message = format!(
                "--set {key}={value}: the package has no such temperature, or the value is not a number above 0"
            );
            let next = "use temperature.TYPE, or temperature.TYPE.MIN-MAX for an entry of by_option_count";
            return Err(Failure::usage(message, next));
        }
    }
    Ok(profile)
}
