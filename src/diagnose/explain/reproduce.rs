//! Runs the model here with each setting that servers often get wrong, and finds the one that gives a server's answers.

use std::time::Instant;

use super::remainder;
use super::trials::Change;
use crate::gate::{Cause, CauseKind, Experiment, Explanation, Gate};
use crate::model::{Model, OpenOptions, StoredModel};
use crate::run::{CaseResult, Run};
use crate::runner::{Depth, LocalOptions};
use crate::settings::{Advice, CacheType, Engine, Key, RopeScaling, Switch};
use crate::task::{Pooling, value_of};
use crate::util::{count, notice, scientific};
use crate::verdict::{CaseVerdict, JudgedRun, Reference, mean_error};

const SAMPLE_CASES: usize = 4;
/// A trial reproduces the server if it leaves at most this share of the error that the model as it is leaves.
const REPRODUCED: f64 = 0.5;
/// A quantized cache rounds differently after any difference in arithmetic, so it can be only partly reproduced.
const PARTLY_REPRODUCED: f64 = 0.85;
/// Two healthy hosts' mean errors against float32 differ by less than this factor.
const ALIKE: f64 = 1.25;
const USUAL_ROPE_BASES: [f64; 4] = [1e4, 1e5, 5e5, 1e6];
const ROPE_SEARCH_STEPS: usize = 4;

#[derive(Clone)]
enum Suspect {
    Nothing,
    /// With or without the rotation that newer versions apply.
    Cache(CacheType, Switch),
    RopeBase(f64),
    RopeScale(RopeScaling, f64),
    Pooling(Pooling),
    MaxLength(usize),
}

impl Suspect {
    fn change(&self) -> Change {
        match *self {
            Self::Cache(kind, Switch::On) => Change::set(Key::KvCache, kind),
            Self::Cache(kind, off) => {
                Change::set(Key::KvCache, kind).and(&Change::set(Key::KvRotation, off).assignments)
            }
            Self::RopeBase(base) => Change::set(Key::RopeBase, base),
            Self::RopeScale(kind, scale) => {
                Change::set(Key::RopeScale, scale).and(&Change::set(Key::RopeScaling, kind).assignments)
            }
            Self::Nothing | Self::Pooling(_) | Self::MaxLength(_) => Change::default(),
        }
    }

    fn args(&self) -> Vec<String> {
        match self {
            Self::Pooling(pooling) => vec!["--pooling".into(), pooling.to_string()],
            Self::MaxLength(tokens) => vec!["--max-length".into(), tokens.to_string()],
            _ => self.change().args(),
        }
    }
}

struct Reproducer<'a> {
    gate: &'a Gate<'a>,
    model: &'a Model,
    options: &'a OpenOptions,
    sample: Reference,
    served: &'a Run,
    /// Each trial, with its mean error against the server's answers.
    trials: Vec<(Suspect, JudgedRun, f64)>,
}

/// `None` if no model was named, or it cannot be run here.
pub fn reproduce(gate: &Gate, first: &JudgedRun, options: &OpenOptions, advice: &Advice) -> Option<Explanation> {
    let (began, sample) = (Instant::now(), gate.reference.with_results(worst_cases(gate, first)));
    let mut reproducer =
        Reproducer { gate, model: gate.model?, options, sample, served: first.run(), trials: Vec::new() };
    let of_server = mean_error(first.run(), &reproducer.sample.run)?;
    let plain = reproducer.try_out(Suspect::Nothing)?;
    let cause = reproducer.as_it_is(of_server, plain, advice).or_else(|| reproducer.search(plain, advice));

    Some(Explanation {
        causes: Vec::from_iter(cause),
        experiments: reproducer.trials.iter().map(experiment).collect(),
        experiment_seconds: began.elapsed().as_secs_f64(),
        ..Explanation::default()
    })
}

/// The failing cases with the most answers that can be compared. The long prompt is the last resort.
fn worst_cases(gate: &Gate, first: &JudgedRun) -> Vec<CaseResult> {
    let (expected, observed) = (gate.reference.run.by_id(), first.run().by_id());
    let answers =
        |case: &CaseVerdict| observed[case.id.as_str()].answers_on_all_paths().filter(|it| it.is_asked()).count();
    let mut failures = Vec::from_iter(
        first.verdict().scores.failures.iter().filter(|case| !case.tokenized_differently && answers(case) > 0),
    );
    if failures.iter().any(|case| !expected[case.id.as_str()].is_long()) {
        failures.retain(|case| !expected[case.id.as_str()].is_long());
    }
    failures.sort_by_key(|case| std::cmp::Reverse(answers(case)));
    failures.into_iter().take(SAMPLE_CASES).map(|case| expected[case.id.as_str()].clone()).collect()
}

fn experiment((suspect, host, error): &(Suspect, JudgedRun, f64)) -> Experiment {
    let scores = &host.verdict().scores;
    Experiment {
        args: suspect.args(),
        questions: scores.questions,
        all_cases: false,
        passed: host.verdict().passed,
        max_abs_dp: scores.max_abs_dp,
        flips: scores.argmax_agreement.total - scores.argmax_agreement.agree,
        relative_speed: None,
        speed_spread: None,
        problem: None,
        error_against_server: Some(*error),
    }
}

impl Reproducer<'_> {
    /// The trial's mean error against the server.
    fn try_out(&mut self, suspect: Suspect) -> Option<f64> {
        if let Some((.., error)) = self.trials.iter().find(|(done, ..)| done.args() == suspect.args()) {
            return Some(*error);
        }
        let what = Some(suspect.args().join(" ")).filter(|it| !it.is_empty()).unwrap_or("the model as it is".into());
        notice(format_args!("trying {what} here, on {}", count(self.sample.run.results.len(), "case")));
        let options = match suspect {
            Suspect::Pooling(pooling) => Some(OpenOptions { pooling: Some(pooling), ..self.options.clone() }),
            Suspect::MaxLength(tokens) => Some(OpenOptions { max_length: Some(tokens), ..self.options.clone() }),
            _ => None,
        };
        let reopen =
            |options| StoredModel::open(&self.model.weights_path, &options)?.model(Some(&self.gate.reference.run));
        let reopened = options.map(reopen).transpose().ok()?;
        let target =
            self.gate.target.with_options(suspect.change().apply(&LocalOptions::default())).with_depth(Depth::None);
        let model = reopened.as_ref().or(Some(self.model));
        let host = Gate { target: &target, model, reference: &self.sample, ..*self.gate }.run();
        let error = mean_error(self.served, host.run())?;
        self.trials.push((suspect, host, error));
        Some(error)
    }

    /// A cause that is in the model's own file, or in any host's arithmetic.
    fn as_it_is(&self, of_server: f64, plain: f64, advice: &Advice) -> Option<Cause> {
        let (gate, host) = (self.gate, &self.trials[0].1);
        let of_local = mean_error(self.served_positions_of(host.run()).as_ref()?, &self.sample.run)?;
        let has_other_file = gate.reference.has_other_weights(host.run());
        if has_other_file && plain < REPRODUCED * of_server {
            let changed = remainder::changed_tensors_of(self.model, &gate.reference.run.tensors);
            let cause = remainder::other_weights(gate, host.run(), changed.as_deref())?;
            let evidence = format!("the model's file gives the server's answers here too, and {}", cause.evidence);
            return Some(Cause::new(cause.kind, evidence, advice.weights).confirmed());
        }
        let [here, there] = [of_local, of_server].map(scientific);
        let evidence = format!("the model drifts as much here as on the server (mean errors of {here} and {there})");
        let next = "if it computes in fewer than 32 bits, gate it by its mean drift, with `driftgate approve`";
        let is_noise = !has_other_file && gate.policy.baseline.is_none() && of_server < ALIKE * of_local;
        is_noise.then(|| Cause::new(CauseKind::Arithmetic, evidence, next).confirmed())
    }

    /// A local run, reduced to the answers that the server gave.
    fn served_positions_of(&self, local: &Run) -> Option<Run> {
        let (served, mut results) = (self.served.by_id(), local.results.clone());
        for result in &mut results {
            let served = served.get(result.id.as_str())?;
            let on_paths = |id: &String| served.paths.values().any(|path| path.answers.contains_key(id));
            result.answers.retain(|id, _| served.answers.get(id).is_some_and(|it| it.is_asked()) || on_paths(id));
        }
        Some(local.with_results(results))
    }

    fn header(&self, name: &str) -> Option<(String, f64)> {
        let (key, value) = self.model.attributes().into_iter().find(|(key, _)| key.ends_with(name))?;
        Some((key, value.parse().ok()?))
    }

    fn suspects(&self) -> Vec<Suspect> {
        let (mut suspects, task) = (Vec::new(), self.model.task());
        if let Some(own) = value_of(&self.model.preprocessing.pooling) {
            let others = [Pooling::Mean, Pooling::Cls, Pooling::Last].into_iter().filter(|&it| it != own);
            suspects.extend(others.map(Suspect::Pooling));
        }
        if self.model.weights.engine() == Engine::Llama && task.is_causal() {
            for kind in [CacheType::Q4_0, CacheType::Q8_0] {
                suspects.extend([Switch::On, Switch::Off].map(|rotation| Suspect::Cache(kind, rotation)));
            }
        }
        if let Some((_, own)) = self.header(".rope.freq_base") {
            let bases = [0.5, 0.1, 2.0, 10.0].map(|factor| own * factor).into_iter().chain(USUAL_ROPE_BASES);
            suspects.extend(bases.filter(|&base| base != own).map(Suspect::RopeBase));
            for kind in [RopeScaling::Linear, RopeScaling::Yarn] {
                suspects.extend([2.0, 4.0, 8.0].map(|scale| Suspect::RopeScale(kind, scale)));
            }
        }
        if !task.is_per_token() && self.model.arrays().is_none() {
            let lengths = self.served.runtime.claims.context.into_iter().chain([128, 256, 512, 2048]);
            suspects.extend(lengths.filter(|&tokens| tokens < self.model.max_length()).map(Suspect::MaxLength));
        }
        suspects
    }

    fn best(&self) -> (Suspect, f64) {
        let (suspect, _, error) = self.trials.iter().min_by(|a, b| a.2.total_cmp(&b.2)).expect("the model has run");
        (suspect.clone(), *error)
    }

    fn search(&mut self, plain: f64, advice: &Advice) -> Option<Cause> {
        // Only the same setting comes this close.
        let is_exact = |reproducer: &Self| reproducer.best().1 < REPRODUCED.powi(4) * plain;
        for suspect in self.suspects() {
            self.try_out(suspect);
            if is_exact(self) {
                break;
            }
        }
        self.refine_rope_base(is_exact);
        let (suspect, error) = self.best();
        let (kind, what, next) = match suspect {
            Suspect::Nothing => return None,
            Suspect::Cache(kind, _) => (CauseKind::Cache, format!("a {kind} KV cache"), advice.kv_cache),
            Suspect::RopeBase(base) => {
                let ((key, own), about) = (self.header(".rope.freq_base")?, if is_exact(self) { "" } else { "about " });
                (CauseKind::Rope, format!("a RoPE base ({key}) of {about}{base} in place of {own}"), advice.rope)
            }
            Suspect::RopeScale(kind, scale) => {
                (CauseKind::Rope, format!("{kind} RoPE scaling by {scale}"), advice.rope)
            }
            Suspect::Pooling(pooling) => (CauseKind::Pooling, format!("{pooling} pooling"), advice.pooling),
            Suspect::MaxLength(tokens) => (CauseKind::Tokens, format!("truncation to {tokens} tokens"), advice.length),
        };
        let [before, after] = [plain, error].map(scientific);
        let evidence = |does| format!("{what} {does} here: the mean error against them falls from {before} to {after}");
        match error / plain {
            ..REPRODUCED => Some(Cause::new(kind, evidence("gives the server's answers"), next).confirmed()),
            ..PARTLY_REPRODUCED => {
                Some(Cause::new(kind, evidence("comes closest to the server's answers"), next).suspected())
            }
            _ => None,
        }
    }

    /// Narrows the gap on both sides of the best base so far.
    fn refine_rope_base(&mut self, is_exact: impl Fn(&Self) -> bool) {
        for step in 1..=ROPE_SEARCH_STEPS {
            let (Suspect::RopeBase(best), _) = self.best() else { return };
            let factor = 5f64.powf(0.5f64.powi(step as i32));
            for base in [best / factor, best * factor] {
                if !is_exact(self) {
                    self.try_out(Suspect::RopeBase(format!("{base:.1e}").parse().expect("it is a number")));
                }
            }
        }
    }
}
