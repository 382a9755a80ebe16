//! Opening what a check needs, in the order in which its failures rank: the package, the reference, the model.

use std::path::{Path, PathBuf};

use super::record::Recorder;
use crate::input::Traffic;
use crate::model::{Model, OpenOptions, StoredModel};
use crate::run::{CaseResult, Caveat, CaveatKind, RunContext};
use crate::runner::Target;
use crate::settings::Engine;
use crate::task::Task;
use crate::task::decision::Calibration;
use crate::util::{Failure, Result, count, notice, shell_line, some_of};
use crate::verdict::{Policy, Reference};
use crate::{model, run};

/// Which cases `--case` and `--tag` ask for. Empty asks for all.
#[derive(Clone, Default)]
pub struct Selection {
    pub cases: Vec<String>,
    pub tags: Vec<String>,
}

/// What the command line names for one check.
pub struct Sources {
    pub title: String,
    /// Its path, and its manifest, which is read once.
    pub package: Option<(PathBuf, Result<StoredModel>)>,
    pub reference: Option<PathBuf>,
    /// In place of a reference: where to record one first.
    pub float32: Option<Target>,
    /// To record, or for a reference that was saved without its requests.
    pub requests: Option<Traffic>,
    pub options: OpenOptions,
    pub selection: Selection,
}

pub struct Subject {
    /// With only the chosen cases.
    pub reference: Reference,
    pub selection: Option<Caveat>,
    pub model: Option<Model>,
    pub calibration: Option<Calibration>,
    /// The reference's file holds no text.
    pub was_redacted: bool,
}

impl Sources {
    pub fn opened(&self) -> Option<&StoredModel> {
        self.package.as_ref()?.1.as_ref().ok()
    }

    pub fn engine(&self) -> Option<Engine> {
        self.opened().map(StoredModel::engine)
    }

    /// The package and the reference, as a command line names them.
    pub fn arguments(&self) -> Vec<String> {
        self.words("--reference", self.reference.as_ref())
    }

    /// The same for `record`, which takes the reference's requests.
    pub fn record_arguments(&self) -> Vec<String> {
        let file = self.reference.as_ref().filter(|path| self.requests.is_none() && !model::is_package(path));
        self.words("--requests", file)
    }

    fn words(&self, flag: &str, file: Option<&PathBuf>) -> Vec<String> {
        let word = |path: &Path| {
            let text = path.display().to_string();
            if text.starts_with('-') && text != "-" { format!("./{text}") } else { text }
        };
        let flagged = file.into_iter().flat_map(|path| [flag.to_owned(), word(path)]);
        self.package.iter().map(|(path, _)| word(path)).chain(flagged).collect()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let own = match &self.package {
            Some((_, Ok(package))) => package.files(),
            Some((path, Err(_))) => model::files_of(path),
            None => Vec::new(),
        };
        let reference = self.reference.iter().flat_map(|path| model::files_of(path));
        let requests = self.requests.iter().flat_map(Traffic::files);
        own.into_iter().chain(reference).chain(requests).chain(self.options.files()).collect()
    }

    /// So that even a check that fails to start names its model.
    pub fn describe(&self, context: RunContext) -> RunContext {
        self.opened().into_iter().fold(context, |context, package| package.describe(context))
    }

    pub fn open(&self, policy: &Policy, target: Option<&Target>) -> Result<Subject> {
        let package = self.package.as_ref().map(|(_, opened)| opened.as_ref().map_err(Failure::clone)).transpose()?;
        package.map(StoredModel::identify).transpose()?;
        policy.wrong_model(&self.describe(RunContext::default()).package).map_or(Ok(()), Err)?;
        // With no target the model is still opened, since its failure may be the graver one.
        let needs_model = package.is_some_and(|it| target.is_none_or(|target| target.uses_model(it.task())));
        let mut model = None;
        let mut was_redacted = false;
        let reference = match (&self.reference, package, &self.float32) {
            (Some(path), ..) => {
                let mut reference = read_reference(path, &OpenOptions { weights: None, ..self.options.clone() })?;
                was_redacted = reference.run.redacted;
                if let Some(requests) = self.requests.as_ref().filter(|_| !model::is_package(path)) {
                    reference.run.adopt_requests(requests.cases(reference.run.task)?);
                    reference = Reference::new(reference.run, reference.origin.name, false)?;
                }
                reference
            }
            (None, Some(package), Some(target)) => self.record(package, model.insert(package.model(None)?), target)?,
            (None, Some(package), None) => own_reference(package)?,
            (None, None, _) => {
                return Err(Failure::usage(
                    "there is nothing to compare with",
                    "name a package, or give --reference FILE",
                ));
            }
        };
        check_task(&reference, package.map(StoredModel::task).or(self.options.task))?;
        reference.run.cases().map_err(|failure| failure.at(&reference.origin.name))?;
        policy.check_thresholds(&reference.run)?;
        if let Some(package) = package.filter(|_| needs_model && model.is_none()) {
            model = Some(package.model(Some(&reference.run))?);
        }
        let (reference, selection) = self.selection.apply(reference)?;
        let calibration = package.and_then(StoredModel::calibration);
        Ok(Subject { reference, selection, model: model.filter(|_| needs_model), calibration, was_redacted })
    }

    /// `--against-float32`.
    fn record(&self, package: &StoredModel, model: &Model, target: &Target) -> Result<Reference> {
        let cases = match &self.requests {
            Some(requests) => requests.cases(package.task())?,
            None => package.usual_cases()?,
        };
        notice(format_args!("recording {} at float32 on the CPU", count(cases.len(), "case")));
        let recorder = Recorder::new(target, Some(model));
        let run = recorder.ask(Some(package), &cases, RunContext::now(Some("float32")));
        let recorded = recorder.make_reference(run).reference;
        Reference::of_own_files(recorded.map_err(|failure| failure.at("--against-float32"))?)
    }
}

pub fn check_task(reference: &Reference, asked: Option<Task>) -> Result<()> {
    let Some(asked) = asked.filter(|&asked| asked != reference.run.task) else { return Ok(()) };
    Err(Failure::invalid(
        format!(
            "{} is of the task {}, and this check is of the task {asked}",
            reference.origin.name, reference.run.task
        ),
        "name the model's own reference, or its task with --task",
    ))
}

fn own_reference(package: &StoredModel) -> Result<Reference> {
    let Some(run) = package.conformance()? else {
        let path = package.path().to_string_lossy();
        let record = shell_line(["driftgate", "record", &path, "--output", "reference.json"]);
        let lacks = if package.task().has_questions() { "conformance file" } else { "reference" };
        return Err(Failure::invalid(
            format!("{path} has no {lacks} to check against"),
            format!(
                "add --against-float32 to record one here first; or run `{record}`, then check with --reference reference.json"
            ),
        ));
    };
    let name = run.label.clone();
    Reference::new(run, name, true)
}

/// A run, a conformance file, or a package for its own.
pub fn read_reference(path: &Path, options: &OpenOptions) -> Result<Reference> {
    if model::is_package(path) {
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
            return Err(Failure::usage(
                format!("--case {id} matches no case"),
                format!("the ids are {}", some_of(all.iter().map(|result| &result.id), 8)),
            ));
        }
        let tags: indexmap::IndexSet<&String> = all.iter().flat_map(|result| &result.tags).collect();
        if let Some(tag) = self.tags.iter().find(|tag| !tags.contains(tag)) {
            return Err(Failure::usage(
                format!("--tag {tag} matches no case"),
                format!("the tags are [{}]", some_of(&tags, 20)),
            ));
        }
        let is_chosen =
            |it: &&CaseResult| self.cases.contains(&it.id) || it.tags.iter().any(|tag| self.tags.contains(tag));
        let chosen = Vec::from_iter(all.iter().filter(is_chosen).cloned());
        if chosen.iter().all(|result| result.answers.is_empty()) {
            return Err(Failure::usage(
                "every chosen case is a refusal, so the model would not run",
                "choose a case that has an answer too",
            ));
        }
        let case_flags = self.cases.iter().map(|id| format!("--case {id}"));
        let flags = case_flags.chain(self.tags.iter().map(|tag| format!("--tag {tag}")));
        let message = format!("{}: {} of {} cases", some_of(flags, 4), chosen.len(), all.len());
        Ok((reference.with_results(chosen), Some(CaveatKind::SomeCases.because(message))))
    }
}
