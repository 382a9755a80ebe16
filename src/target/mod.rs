//! What answers cases: the local runtime, a command, or a server.

mod answering;
mod batching;
mod child;
mod clock;
mod command;
mod exact;
mod gguf_vocabulary;
mod local;
mod model_file;
mod options;
mod progress;
mod room;
mod server;
mod timing;
mod tracing;
pub mod worker;

use std::time::{Duration, Instant};

use answering::{Answering, LARGEST_CHUNK};
pub use batching::Batching;
use clock::{milliseconds, tenths};
pub use options::LocalOptions;
use progress::Progress;
pub use server::Server;
pub use timing::Timing;
pub use tracing::Traceable;

use crate::case::Case;
use crate::failure::{Failure, Result};
use crate::model::Model;
use crate::run::{CaseResult, CaveatKind, Run, TargetKind};
use crate::secrets;
use crate::settings::Device;
use crate::task::Task;

#[derive(Clone)]
pub enum Place {
    Local(LocalOptions),
    /// With the device that it must claim.
    Command(String, Option<Device>),
    Url(Server, Option<Device>),
}

#[derive(Clone)]
pub struct Target {
    pub place: Place,
    /// The longest wait with no progress.
    pub timeout: Duration,
}

/// Says whether a result is reason to ask no more.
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

    /// A server of a model with no manifest may need its vocabulary, its labels or its length.
    pub fn uses_model(&self, task: Task) -> bool {
        self.local().is_some() || (matches!(self.place, Place::Url(..)) && !task.is_decision())
    }

    pub fn with_options(&self, options: LocalOptions) -> Self {
        Self { place: Place::Local(options), timeout: self.timeout }
    }

    /// This target, or one for each card of `cuda:all`, each with the run to fill in.
    pub fn each_card(&self, blank: &Run) -> Result<Vec<(Self, Run)>> {
        let Some(options) = self.local().filter(|options| options.device == Device::CudaAll) else {
            return Ok(vec![(self.clone(), blank.clone())]);
        };
        let (cuda, mut blank) = (worker::survey_cuda(self.timeout)?, blank.clone());
        // A run on a card that is missing says why.
        let mut cards = cuda.cards.len().max(cuda.attached).max(1);
        if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() && (1..cards).contains(&cuda.cards.len()) {
            cards = cuda.cards.len();
            let message = format!("CUDA_VISIBLE_DEVICES: {cards} of this host's {} cards", cuda.attached);
            blank.caveats = blank.caveats.and([CaveatKind::HiddenGpus.because(message)]);
        }
        blank.runtime.cards = Some(cards);
        let on = |device: Device| {
            let run = Run { label: format!("{}/{device}", blank.label), ..blank.clone() };
            (self.with_options(LocalOptions { device, ..options.clone() }), run)
        };
        Ok((0..cards).map(Device::Cuda).map(on).collect())
    }

    /// Fills in `run`. A failure is recorded in it, beside whatever was measured until then. The reference tells a
    /// server's client how to ask, and never what to answer.
    pub fn ask(
        &self,
        model: Option<&Model>,
        reference: Option<&Run>,
        cases: &[Case],
        stop_at: StopAt,
        mut run: Run,
    ) -> Run {
        let progress = Progress::new(cases.len());
        run.error = self.replay((model, reference), cases, stop_at, &mut run, &progress).err();
        if let Place::Command(line, _) = &self.place {
            let said = run.error.iter_mut().flat_map(|error| &mut error.detail).chain(&mut run.runtime.log);
            said.for_each(|text| *text = secrets::scrub(text, line));
        }
        if run.runtime.target != TargetKind::Local {
            run.settle_rounding();
            let message = "the package's hashes are unverified: nothing shows which weights answered";
            let unverified =
                run.package.manifest_sha256.as_ref().map(|_| CaveatKind::UnverifiedWeights.because(message));
            run.caveats = run.caveats.and(unverified);
        }
        run
    }

    fn replay(
        &self,
        (model, reference): (Option<&Model>, Option<&Run>),
        cases: &[Case],
        stop_at: StopAt,
        run: &mut Run,
        progress: &Progress,
    ) -> Result<()> {
        let began = Instant::now();
        let mut target: Box<dyn Answering> = match (&self.place, model) {
            (Place::Local(options), Some(model)) => Box::new(local::Local::begin(options, model, self.timeout, run)?),
            (Place::Local(_), None) => {
                return Err(Failure::usage("a local run needs a package", "name one, or give --url or --command"));
            }
            (Place::Command(line, device), _) => {
                Box::new(command::Piped::start(line, device.clone(), self.timeout, run)?)
            }
            (Place::Url(server, device), _) => {
                Box::new(server::Client::start(server, device.as_ref(), (reference, model), self.timeout, run)?)
            }
        };
        run.latency_ms.load = milliseconds(began);
        let (mut left, mut size) = (cases, if stop_at.is_some() { 2 } else { LARGEST_CHUNK });
        while !left.is_empty() {
            let (chunk, rest) = left.split_at(size.min(left.len()));
            let before = run.results.len();
            target.answer(chunk, run, progress)?;
            run.latency_ms.replay = tenths(milliseconds(began) - run.latency_ms.load).max(0.0);
            if stop_at.is_some_and(|stop_at| run.results[before..].iter().any(stop_at)) {
                run.stopped_early = !rest.is_empty();
                break;
            }
            (left, size) = (rest, (size * 2).min(LARGEST_CHUNK));
        }
        target.finish(run)
    }
}
