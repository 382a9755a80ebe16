//! Runs cases on a target: the local runtime, a command, or a server.

mod batching;
mod child;
mod command;
mod continuation;
mod exact;
mod local;
mod model_file;
mod options;
mod paths;
mod progress;
mod runtime;
mod server;
mod session;
mod tensor_paths;
mod tensors;
mod timing;
mod tracing;

pub mod worker;

use std::time::{Duration, Instant};

pub use batching::Batching;
pub use local::Local;
pub use options::{Depth, LocalOptions, PathChoice};
pub use progress::Progress;
pub use server::{Server, Tracked};
use session::{LARGEST_CHUNK, Session};
pub use timing::Timing;

use crate::model::Model;
use crate::run::{CaseResult, CaveatKind, Latency, ModelInfo, Observed, Run, RunContext, TargetKind};
use crate::settings::Device;
use crate::task::images::ImageRequest;
use crate::task::{Case, Source, Task, value_of};
use crate::util::{Failure, Result, count, secrets};

#[derive(Clone)]
pub enum Place {
    Local(LocalOptions),
    /// A command or a URL comes with the device that it must report using.
    Command(String, Option<Device>),
    Url(Server, Option<Device>),
}

#[derive(Clone)]
pub struct Target {
    pub place: Place,
    /// How long to wait without any progress.
    pub timeout: Duration,
}

/// Returns true for a result that should end the run early.
pub type StopAt<'a> = Option<&'a dyn Fn(&CaseResult) -> bool>;

impl Target {
    pub fn local(&self) -> Option<&LocalOptions> {
        if let Place::Local(options) = &self.place { Some(options) } else { None }
    }

    pub fn kind(&self) -> TargetKind {
        match self.place {
            Place::Local(_) => TargetKind::Local,
            Place::Command(..) => TargetKind::Command,
            Place::Url(..) => TargetKind::Url,
        }
    }

    /// Unless it serves a decision model, a server may need the model's vocabulary, labels or max length.
    pub fn uses_model(&self, task: Task) -> bool {
        self.local().is_some() || (matches!(self.place, Place::Url(..)) && !task.has_questions())
    }

    pub fn with_options(&self, options: LocalOptions) -> Self {
        Self { place: Place::Local(options), timeout: self.timeout }
    }

    pub fn with_depth(&self, depth: Depth) -> Self {
        let mut target = self.clone();
        match &mut target.place {
            Place::Local(LocalOptions { paths, .. }) | Place::Url(Server { paths, .. }, _) => paths.depth = depth,
            Place::Command(..) => {}
        }
        target
    }

    pub fn paths(&self) -> Option<&PathChoice> {
        match &self.place {
            Place::Local(LocalOptions { paths, .. }) | Place::Url(Server { paths, .. }, _) => Some(paths),
            Place::Command(..) => None,
        }
    }

    /// This target, or for `cuda:all` one target per GPU, each with its own context.
    pub fn each_gpu(&self, context: &RunContext) -> Result<Vec<(Self, RunContext)>> {
        let Some(options) = self.local().filter(|options| options.device == Device::CudaAll) else {
            return Ok(vec![(self.clone(), context.clone())]);
        };
        let (cuda, mut context) = (worker::survey_cuda(self.timeout)?, context.clone());
        // Count the GPUs that CUDA cannot see too, so that their runs fail and report why.
        let mut gpus = cuda.cards.len().max(cuda.attached).max(1);
        if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() && (1..gpus).contains(&cuda.cards.len()) {
            gpus = cuda.cards.len();
            let message = format!("CUDA_VISIBLE_DEVICES: {gpus} of this host's {} GPUs", cuda.attached);
            context.caveats = context.caveats.and([CaveatKind::HiddenGpus.because(message)]);
        }
        context.gpus = Some(gpus);
        let on = |device: Device| {
            let context = RunContext { label: format!("{}/{device}", context.label), ..context.clone() };
            (self.with_options(LocalOptions { device, ..options.clone() }), context)
        };
        Ok((0..gpus).map(Device::Cuda).map(on).collect())
    }

    /// A failure is recorded in the run, along with whatever was measured before it. A server's client uses the
    /// reference only to build requests, never to fill in answers.
    pub fn ask(
        &self,
        model: Option<&Model>,
        reference: Option<&Run>,
        cases: &[Case],
        stop_at: StopAt,
        context: RunContext,
    ) -> Run {
        let began = Instant::now();
        let image = cases.first().and_then(|case| ImageRequest::of(&case.request).ok());
        let mut observed = match self.open(context.task, image.is_some(), model, reference) {
            Ok(session) => replay(session, cases, stop_at, began),
            Err(failure) => Observed { error: Some(failure), ..self.requested(context.task, model) },
        };
        let transform = model.and_then(|it| it.preprocessing.image.clone());
        let transform = transform.or_else(|| Source::Reference.gave(value_of(&reference?.preprocessing.image)));
        observed.preprocessing.image = transform.filter(|_| image.is_some());
        observed.preprocessing.min_score = Source::Reference.gave(image.and_then(|it| it.min_score));
        if let Place::Command(line, _) = &self.place {
            let logs = observed.error.iter_mut().flat_map(|error| &mut error.detail).chain(&mut observed.runtime.log);
            logs.for_each(|text| *text = secrets::scrub(text, line));
        }
        if self.local().is_some() {
            // A damaged file explains any other failure.
            match model.map(Model::identify).transpose() {
                Ok(info) => {
                    let quantizes_activations = model.is_some_and(|it| it.weights.quantizes_activations());
                    observed.package = info.map(|info| ModelInfo { quantizes_activations, ..info });
                }
                Err(failure) => observed.error = Some(failure),
            }
            return Run::new(context, observed);
        }
        let message = "the model's hashes are unverified: driftgate cannot check which weights produced the answers";
        observed
            .caveats
            .extend(context.package.manifest_sha256.iter().map(|_| CaveatKind::UnverifiedWeights.because(message)));
        Run::new(context, observed).with_rounding_settled()
    }

    /// What can be recorded about a run that did not start.
    fn requested(&self, task: Task, model: Option<&Model>) -> Observed {
        match &self.place {
            Place::Local(options) => model.map(|model| local::requested(options, model)).unwrap_or_default(),
            Place::Command(line, _) => command::requested(line),
            Place::Url(server, _) => server::requested(server, task, server.api.filter(|_| !task.has_questions())),
        }
    }

    fn open<'a>(
        &'a self,
        task: Task,
        has_images: bool,
        model: Option<&'a Model>,
        reference: Option<&'a Run>,
    ) -> Result<Box<dyn Session + 'a>> {
        let no_model = || Failure::usage("a local run needs a model", "pass a model, or use --url or --command");
        Ok(match &self.place {
            Place::Local(options) => {
                Box::new(Local::open(options, model.ok_or_else(no_model)?, reference, self.timeout)?)
            }
            Place::Command(line, device) => Box::new(command::Piped::open(line, task, device.clone(), self.timeout)?),
            Place::Url(server, device) => {
                server::open(server, device.as_ref(), (task, has_images), (reference, model), self.timeout)?
            }
        })
    }
}

fn replay(mut session: Box<dyn Session + '_>, cases: &[Case], stop_at: StopAt, began: Instant) -> Observed {
    let (mut results, mut latency) = (Vec::new(), Latency::default());
    let mut stopped_early = false;
    let error = session.prepare(cases).and_then(|()| {
        latency.load = milliseconds(began);
        let progress = Progress::new(count(cases.len(), "case"), cases.len());
        let mut size = if stop_at.is_some() { 2 } else { LARGEST_CHUNK };
        while results.len() < cases.len() && !stopped_early {
            let done = results.len();
            session.answer(&cases[done..cases.len().min(done + size)], &mut results, &progress)?;
            latency.replay = tenths(milliseconds(began) - latency.load).max(0.0);
            stopped_early =
                stop_at.is_some_and(|fails| results[done..].iter().any(fails)) && results.len() < cases.len();
            size = (size * 2).min(LARGEST_CHUNK);
        }
        drop(progress);
        if !stopped_early {
            session.run_paths(&mut results)?;
        }
        session.finish(&results)
    });
    let observed = session.observed();
    let latency_ms = Latency { compute: observed.latency_ms.compute, ..latency };
    Observed { results, stopped_early, error: error.err(), latency_ms, ..observed }
}

fn milliseconds(since: Instant) -> f64 {
    tenths(since.elapsed().as_secs_f64() * 1e3)
}

fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
