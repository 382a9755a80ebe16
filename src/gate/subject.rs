//! Opens a check's inputs in the order that their errors take priority: the model's files, the reference, the weights.

use std::collections::HashSet;
use std::mem::take;
use std::path::{Path, PathBuf};

use super::baseline::with_baseline;
use super::record::{Recorder, long_case};
use crate::input::Traffic;
use crate::input::long_prompt::long_prompt_of;
use crate::model::{Model, OpenOptions, StoredModel};
use crate::run::{CaseResult, Caveat, CaveatKind, Run, RunContext, TargetKind};
use crate::runner::{LocalOptions, Target};
use crate::settings::{Device, Precision};
use crate::task::decision::Calibration;
use crate::task::images::{ImageForm, Transform};
use crate::task::{Case, Preprocessing, RequestForm, Source, Task, value_of};
use crate::util::{Failure, Outcome, Result, count, notice, shell_line, some_of, warn};
use crate::verdict::{Policy, Reference};
use crate::{input, model, run};

/// The cases selected by `--case` and `--tag`. If both are empty, every case is selected.
#[derive(Clone, Default)]
pub struct Selection {
    pub cases: Vec<String>,
    pub tags: Vec<String>,
}

/// The inputs that the command line gives for one check.
pub struct Sources {
    pub title: String,
    /// The model's path, and the result of opening it, which is done only once.
    pub stored: Option<(PathBuf, Result<StoredModel>)>,
    pub reference: Option<PathBuf>,
    /// For `--against-float32` or a checkpoint: the target on which to record the reference first.
    pub float32: Option<Target>,
    /// The requests to record, or to fill in a reference that was saved without them.
    pub requests: Option<Traffic>,
    pub new_requests: NewRequests,
    pub options: OpenOptions,
    pub selection: Selection,
}

/// What to do if the requests file has requests that the reference lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum NewRequests {
    Refuse,
    /// The file is a gate's own, which is there for `record`.
    Leave,
    Record,
}

pub struct Subject {
    /// The reference, reduced to the selected cases.
    pub reference: Reference,
    pub selection: Option<Caveat>,
    /// With its baseline loaded.
    pub policy: Policy,
    pub model: Option<Model>,
    pub calibration: Option<Calibration>,
    /// Whether the reference file was saved without the text of its requests.
    pub was_redacted: bool,
    /// The requests file's cases, if they are to be recorded in place of the reference's.
    pub new_cases: Option<Vec<Case>>,
}

impl Sources {
    pub fn opened(&self) -> Option<&StoredModel> {
        self.stored.as_ref()?.1.as_ref().ok()
    }

    /// The model and the reference, as command-line arguments.
    pub fn arguments(&self) -> Vec<String> {
        self.words("--reference", self.reference.as_ref())
    }

    /// The same for `record`, which reads its requests from the reference.
    pub fn record_arguments(&self) -> Vec<String> {
        let file = self
            .reference
            .as_ref()
            .filter(|path| self.requests.is_none() && self.float32.is_none() && !model::holds_own_reference(path));
        self.words("--requests", file)
    }

    fn words(&self, flag: &str, file: Option<&PathBuf>) -> Vec<String> {
        let word = |path: &Path| {
            let text = path.display().to_string();
            if text.starts_with('-') && text != "-" { format!("./{text}") } else { text }
        };
        let flagged = file.into_iter().flat_map(|path| [flag.to_owned(), word(path)]);
        self.stored.iter().map(|(path, _)| word(path)).chain(flagged).collect()
    }

    /// The model and its reference, which for a folder of models are not on the command line.
    pub fn files(&self) -> Vec<PathBuf> {
        self.stored.iter().map(|(path, _)| path).chain(&self.reference).cloned().collect()
    }

    /// Adds the model's details, so that even a check that fails to start identifies its model.
    pub fn describe(&self, context: RunContext) -> RunContext {
        self.opened().into_iter().fold(context, |context, stored| stored.describe(context))
    }

    pub fn open(&self, policy: &Policy, target: Option<&Target>) -> Result<Subject> {
        let stored = self.stored.as_ref().map(|(_, opened)| opened.as_ref().map_err(Failure::clone)).transpose()?;
        // A model whose hash is pinned is not loaded until it has been identified.
        let hashes_while_loading = target.and_then(Target::local).is_some() && policy.expected_sha256.is_none();
        if !hashes_while_loading {
            stored.map(StoredModel::identify).transpose()?;
            policy.wrong_model(&self.describe(RunContext::default()).package).map_or(Ok(()), Err)?;
        }
        // Without a target the model is still opened, since its failure may be the more severe one.
        let needs_model = stored.is_some_and(|it| target.is_none_or(|target| target.uses_model(it.task())));
        let mut model = None;
        let (mut was_redacted, mut new_cases) = (false, None);
        let reference = match (&self.reference, stored, &self.float32) {
            (Some(path), _, Some(target)) => {
                let (checkpoint, model) = self.open_checkpoint(path, stored)?;
                let run = self.record(&checkpoint, &model, target).map_err(|failure| failure.at(path.display()))?;
                Reference::new(run, checkpoint.info.hub.unwrap_or_else(|| path.display().to_string()), false)?
            }
            (Some(path), ..) => {
                let mut reference = read_reference(path, &OpenOptions { weights: None, ..self.options.clone() })?;
                was_redacted = reference.run.redacted;
                if self.new_requests != NewRequests::Leave {
                    self.options.refuse_shapes("the reference has its own")?;
                }
                new_cases = self.read_requests(&mut reference)?;
                reference
            }
            (None, Some(stored), Some(target)) => {
                let run = self.record(stored, model.insert(stored.model(None)?), target);
                Reference::of_own_files(run.map_err(|failure| failure.at("--against-float32"))?)?
            }
            (None, Some(stored), None) => {
                let reference = own_reference(stored)?;
                self.options.refuse_shapes("the model has its own requests").map(|()| reference)?
            }
            (None, None, _) => {
                let next = "give a model, or pass --reference FILE";
                return Err(Failure::usage("there is no reference to compare with", next));
            }
        };
        check_task(&reference, stored.map(StoredModel::task).or(self.options.task))?;
        if stored.is_some() && reference.run.takes_images() && self.request_form(&reference.run)?.images.is_none() {
            let message = format!("{} was recorded from images, which this model does not take", reference.origin.name);
            return Err(Failure::invalid(message, "use this model's own reference"));
        }
        reference.run.cases().map_err(|failure| failure.at(&reference.origin.name))?;
        policy.check_names(&reference.run)?;
        if let Some(stored) = stored.filter(|_| needs_model && model.is_none()) {
            let open = if hashes_while_loading { StoredModel::model_while_hashing } else { StoredModel::model };
            model = Some(open(stored, Some(&reference.run))?);
        }
        let on_cpu = || self.run_on_cpu(stored.zip(target), &reference);
        let policy = with_baseline(policy, &reference, target.map(|_| &on_cpu as _))?;
        let (reference, selection) = self.selection.apply(reference)?;
        let calibration = stored.and_then(StoredModel::calibration);
        Ok(Subject {
            reference,
            selection,
            policy,
            model: model.filter(|_| needs_model),
            calibration,
            was_redacted,
            new_cases,
        })
    }

    /// From the model if there is one, and else from the reference.
    fn request_form(&self, reference: &Run) -> Result<RequestForm> {
        let Preprocessing { image, min_score, .. } = &reference.preprocessing;
        let form = |keys| {
            Transform::new(keys).map(|transform| ImageForm {
                transform,
                source: Source::Reference,
                min_score: value_of(min_score),
            })
        };
        let recorded =
            RequestForm { interface: reference.package.interface.clone(), images: value_of(image).map(form) };
        self.opened().map_or(Ok(recorded), |stored| stored.request_form(Some(reference)))
    }

    /// Restores any requests that the reference was saved without. Returns the file's cases if they are to be recorded.
    fn read_requests(&self, reference: &mut Reference) -> Result<Option<Vec<Case>>> {
        let (run, name) = (&mut reference.run, &reference.origin.name);
        let is_complete = run.results.iter().all(|result| result.request.is_some());
        let requests = self.requests.as_ref().filter(|_| !(is_complete && self.new_requests == NewRequests::Leave));
        let cases = match requests {
            Some(requests) => requests.cases(run.task, self.request_form(run)?)?,
            None if is_complete => return Ok(None),
            None if run.takes_images() => {
                self.request_form(run)?.images.map_or(Ok(Vec::new()), |form| input::generated_cases(&form?))?
            }
            None => input::builtin_cases(run.task, true).into_iter().chain(long_prompt_of(run)).collect(),
        };
        run.adopt_requests(cases.iter().cloned());
        let known: HashSet<&str> = run.results.iter().map(|result| result.request_sha256.as_str()).collect();
        let new = cases.iter().filter(|case| !known.contains(case.request.sha256())).count();
        let was_kept_from_these = run.kept_from == Some(cases.len()) && cases.len() - new >= run.results.len();
        let (new, file) = (if was_kept_from_these { 0 } else { new }, requests.map(|it| it.path.display()));
        let mut new_cases = None;
        match (file, new, self.new_requests) {
            (None, ..) => {}
            (_, 0, _) if !is_complete => {}
            (_, 0, NewRequests::Record) if cases.len() < run.results.len() => new_cases = Some(cases),
            (Some(file), 0, _) => warn(format_args!("{file} has no new request, so those of {name} are run")),
            (_, _, NewRequests::Record) => new_cases = Some(cases),
            (Some(file), new, how) => {
                let message = format!("{file} has {} that {name} has no answer for", count(new, "request"));
                // Such a reference needs the file, and may hold only part of it: a server's refusals are left out, for one.
                let is_partial = matches!(run.runtime.target, TargetKind::Url | TargetKind::Imported)
                    || run.caveats.iter().any(|it| it.kind == CaveatKind::SomeCases);
                if how == NewRequests::Refuse && (is_complete || !is_partial) {
                    let next = "leave them out, or record them first with `driftgate renew --requests FILE --accept`";
                    return Err(Failure::usage(message, next));
                }
                warn(format_args!("{message}; to check them too, record it again"));
            }
        }
        if !is_complete {
            *reference = Reference::new(take(&mut reference.run), take(&mut reference.origin.name), false)?;
        }
        Ok(new_cases)
    }

    /// The run for `--baseline cpu`.
    fn run_on_cpu(&self, subject: Option<(&StoredModel, &Target)>, reference: &Reference) -> Result<Run> {
        let next = "give the model, with --device or --url; or approve a baseline with `driftgate approve`";
        let is_elsewhere = |(_, target): &(_, &Target)| {
            target.local().is_none_or(|it| ![Device::Cpu, Device::Auto].contains(&it.device))
        };
        let (stored, target) = subject.filter(is_elsewhere).ok_or_else(|| {
            Failure::usage("--baseline cpu needs a model, and a device or a server to compare with the CPU", next)
        })?;
        notice("measuring the baseline on the CPU");
        let options = LocalOptions {
            precision: Precision::Fast,
            ..target.local().map(LocalOptions::float32_on_cpu).unwrap_or_default()
        };
        let context = stored.describe(RunContext { task: reference.run.task, ..RunContext::now(None) });
        let model = stored.model(Some(&reference.run))?;
        Ok(target.with_options(options).ask(Some(&model), Some(&reference.run), &reference.run.cases()?, None, context))
    }

    /// Flags only fill in what the checkpoint's files do not say. A wrong one would otherwise be wrong on both sides.
    fn open_checkpoint(&self, path: &Path, checked: Option<&StoredModel>) -> Result<(StoredModel, Model)> {
        let open = |options: &OpenOptions| {
            let stored = StoredModel::open_checkpoint(path, options)?;
            stored.model(None).map(|model| (stored, model))
        };
        let flags = OpenOptions { tokenizer: None, weights: None, ..self.options.clone() };
        let by_its_files = OpenOptions { pooling: None, normalize: None, image: Default::default(), ..flags.clone() };
        match open(&by_its_files) {
            Err(failure) if failure.outcome == Outcome::Invalid => {
                open(&OpenOptions { task: flags.task.or(checked.map(StoredModel::task)), ..flags })
            }
            opened => opened,
        }
    }

    /// Records the reference for this one check.
    fn record(&self, stored: &StoredModel, model: &Model, target: &Target) -> Result<Run> {
        let cases = match &self.requests {
            Some(requests) => requests.cases(stored.task(), stored.request_form(None)?)?,
            None => stored.usual_cases()?.into_iter().chain(long_case(stored, Some(model), target)?).collect(),
        };
        notice(format_args!("recording {} at float32 on the CPU", count(cases.len(), "case")));
        let recorder = Recorder::new(target, Some(model));
        let run = recorder.run(Some(stored), &cases, RunContext::now(Some("float32")));
        recorder.make_reference(run).reference
    }
}

pub fn check_task(reference: &Reference, asked: Option<Task>) -> Result<()> {
    let Some(asked) = asked.filter(|&asked| asked != reference.run.task) else { return Ok(()) };
    let (name, task) = (&reference.origin.name, reference.run.task);
    let message = format!("{name} was recorded for the task {task}, but this check is for the task {asked}");
    Err(Failure::invalid(message, "use this model's own reference, or set the task with --task"))
}

fn own_reference(stored: &StoredModel) -> Result<Reference> {
    let Some(run) = stored.conformance()? else {
        let path = stored.info.hub.clone().unwrap_or_else(|| stored.path().display().to_string());
        let record = shell_line(["driftgate", "record", &path, "--output", "reference.json"]);
        let missing = if stored.task().has_questions() { "conformance file" } else { "reference" };
        let next = format!(
            "for a one-off comparison with a float32 run on this CPU, add --against-float32; \
             to save a reference, run `{record}` and then pass --reference reference.json"
        );
        return Err(Failure::invalid(format!("{path} has no {missing} to check against"), next));
    };
    let name = run.label.clone();
    Reference::new(run, name, true)
}

/// Reads a recorded run, a conformance file, or a model's own conformance file or test data.
pub fn read_reference(path: &Path, options: &OpenOptions) -> Result<Reference> {
    if model::names_a_checkpoint(path) {
        let message = format!("{} is a checkpoint, but this command needs a saved reference", path.display());
        let record = shell_line(["driftgate", "record", &path.to_string_lossy(), "--output", "reference.json"]);
        return Err(Failure::usage(message, format!("run `{record}`, and use that file")));
    }
    if model::holds_own_reference(path) {
        return own_reference(&StoredModel::open(path, options)?);
    }
    Reference::new(run::read_run(path)?, path.display().to_string(), false)
}

impl Selection {
    fn apply(&self, reference: Reference) -> Result<(Reference, Option<Caveat>)> {
        if self.cases.is_empty() && self.tags.is_empty() {
            return Ok((reference, None));
        }
        let all = &reference.run.results;
        if let Some(id) = self.cases.iter().find(|&id| all.iter().all(|result| result.id != *id)) {
            let next = format!("the ids are {}", some_of(all.iter().map(|result| &result.id), 8));
            return Err(Failure::usage(format!("--case {id} matches no case"), next));
        }
        let tags: indexmap::IndexSet<&String> = all.iter().flat_map(|result| &result.tags).collect();
        if let Some(tag) = self.tags.iter().find(|tag| !tags.contains(tag)) {
            let next = format!("the tags are [{}]", some_of(&tags, 20));
            return Err(Failure::usage(format!("--tag {tag} matches no case"), next));
        }
        let is_chosen =
            |it: &&CaseResult| self.cases.contains(&it.id) || it.tags.iter().any(|tag| self.tags.contains(tag));
        let chosen = Vec::from_iter(all.iter().filter(is_chosen).cloned());
        if chosen.iter().all(|result| result.answers.is_empty()) {
            let message = "every selected case is an expected refusal, so the model would not run";
            return Err(Failure::usage(message, "also select a case that has an answer"));
        }
        let case_flags = self.cases.iter().map(|id| format!("--case {id}"));
        let flags = case_flags.chain(self.tags.iter().map(|tag| format!("--tag {tag}")));
        let message = format!("{}: {} of {} cases", some_of(flags, 4), chosen.len(), all.len());
        Ok((reference.with_results(chosen), Some(CaveatKind::SomeCases.because(message))))
    }
}
