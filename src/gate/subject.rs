//! Opening what a check needs, in the order in which its failures rank: the package, the reference, the model.

use std::path::{Path, PathBuf};

use crate::failure::{Failure, Result};
use crate::model::{self, Model, OpenOptions, Package};
use crate::run::{self, Run};
use crate::task::decision::Calibration;
use crate::text::{shell_line, some_of};
use crate::verdict::{Policy, Reference};

/// Which cases `--case` and `--tag` ask for. Empty asks for all.
#[derive(Clone, Default)]
pub struct Selection {
    pub cases: Vec<String>,
    pub tags: Vec<String>,
}

pub struct Sources {
    pub package: Option<PathBuf>,
    pub reference: Option<PathBuf>,
    /// For a reference that was saved without its requests.
    pub requests: Option<PathBuf>,
    pub options: OpenOptions,
    pub selection: Selection,
    pub needs_model: bool,
}

pub struct Subject {
    pub reference: Reference,
    pub model: Option<Model>,
    pub calibration: Option<Calibration>,
}

impl Sources {
    pub fn title(&self) -> String {
        let reference = || self.reference.as_ref()?.file_name().map(|name| name.to_string_lossy().into_owned());
        self.package.as_deref().map(model::folder_name).or_else(reference).unwrap_or_else(|| "check".into())
    }

    /// The package and the reference, as a command line names them.
    pub fn arguments(&self) -> Vec<String> {
        let reference = self.reference.iter().flat_map(|path| ["--reference".to_owned(), path.display().to_string()]);
        self.package.iter().map(|path| path.display().to_string()).chain(reference).collect()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let named = self.package.iter().chain(&self.reference).flat_map(|path| model::files_of(path));
        named.chain(self.requests.clone()).chain(self.options.tokenizer.clone()).collect()
    }

    /// `blank` learns which package it is of, even where a later step fails.
    pub fn open(&self, policy: &Policy, blank: &mut Run) -> Result<Subject> {
        let package = self.package.as_ref().map(|path| Package::open(path, &self.options)).transpose()?;
        package.iter().for_each(|package| package.describe(blank));
        policy.wrong_package(blank).map_or(Ok(()), Err)?;
        let reference = match (&self.reference, &package) {
            (Some(path), _) => read_reference(path, self.requests.as_deref(), &self.options)?,
            (None, Some(package)) => own_reference(package)?,
            (None, None) => {
                return Err(Failure::usage(
                    "there is nothing to compare with",
                    "name a package, or give --reference FILE",
                ));
            }
        };
        reference.run.cases().map_err(|failure| failure.at(&reference.origin.name))?;
        let reference = self.selection.apply(reference, blank)?;
        let calibration = package.as_ref().and_then(|package| package.calibration().ok());
        let model = package.filter(|_| self.needs_model).map(|package| package.model()).transpose()?;
        Ok(Subject { reference, model, calibration })
    }
}

fn own_reference(package: &Package) -> Result<Reference> {
    let Some(run) = package.conformance()? else {
        let path = package.path().to_string_lossy();
        let record = shell_line(["driftgate", "record", &path, "--output", "reference.json"]);
        return Err(Failure::invalid(
            format!("{path} has no conformance file to check against"),
            format!("run `{record}`, then check with --reference reference.json"),
        ));
    };
    let name = run.label.clone();
    Reference::new(run, name, true)
}

/// A run, a conformance file, or a package for its own.
pub fn read_reference(path: &Path, requests: Option<&Path>, options: &OpenOptions) -> Result<Reference> {
    if model::is_package(path) {
        return own_reference(&Package::open(path, options)?);
    }
    let mut run = run::read_run(path)?;
    if let Some(requests) = requests {
        run.adopt_requests(run::read_cases(requests)?);
    }
    Reference::new(run, path.display().to_string(), false)
}

impl Selection {
    fn apply(&self, reference: Reference, blank: &mut Run) -> Result<Reference> {
        if self.cases.is_empty() && self.tags.is_empty() {
            return Ok(reference);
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
        let chosen: Vec<_> = all
            .iter()
            .filter(|result| self.cases.contains(&result.id) || result.tags.iter().any(|tag| self.tags.contains(tag)))
            .cloned()
            .collect();
        if chosen.iter().all(|result| result.answers.is_empty()) {
            return Err(Failure::usage(
                "every chosen case is a refusal, so the model would not run",
                "choose a case that has an answer too",
            ));
        }
        let flags = self
            .cases
            .iter()
            .map(|id| format!("--case {id}"))
            .chain(self.tags.iter().map(|tag| format!("--tag {tag}")));
        blank.narrowed.push(format!("{}: {} of {} cases", some_of(flags, 4), chosen.len(), all.len()));
        Ok(reference.with_results(chosen))
    }
}
