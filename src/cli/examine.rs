//! `validate` and `doctor`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::arguments::{LibraryArgs, ModelArgs};
use super::values::Seconds;
use crate::diagnose::{Examination, doctor, validate};
use crate::model;
use crate::report::terminal::Screen;
use crate::settings::Device;
use crate::util::{Failure, Outcome, Result, files, notice_left_out};

#[derive(Args)]
pub struct Validate {
    /// A model's folder, an .onnx or .gguf file, a package's manifest, or a folder of models
    #[arg(value_name = "MODEL", required = true)]
    packages: Vec<PathBuf>,
    /// List the tensors whose type is narrower than in this package or weights file
    #[arg(long, value_name = "ORIGINAL")]
    against: Option<PathBuf>,
    /// What was found, as JSON; - is stdout
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    files: ModelArgs,
}

#[derive(Args)]
pub struct Doctor {
    /// Fail unless this device runs, and passes the probe of exact
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// The longest wait for a driver or a runtime
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: Seconds,
    /// What was found, as JSON; - is stdout
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    libraries: LibraryArgs,
}

impl Validate {
    pub fn run(&self) -> Result<Outcome> {
        let found = model::discover(&self.packages);
        notice_left_out(&found.left_out, "as holding no model");
        let paths = found.packages.iter().map(|located| &located.path).chain(&self.against);
        let is_report = |input: &PathBuf| self.report.as_ref().is_some_and(|report| files::same_file(report, input));
        if let Some(input) = paths.flat_map(|path| model::files_of(path)).find(is_report) {
            return Err(Failure::usage(
                format!("--report would replace {}", input.display()),
                "write it to a file of its own",
            ));
        }
        let examine = |package| validate::examine_package(package, &self.files.options(), self.against.as_deref());
        deliver(&found.packages.iter().map(examine).collect::<Vec<_>>(), self.report.clone())
    }
}

impl Doctor {
    pub fn run(&self) -> Result<Outcome> {
        let options = self.libraries.options(self.device.clone().unwrap_or_default(), &[])?;
        deliver(&[doctor::examine_host(&options, self.device.as_ref(), self.timeout.0)], self.report.clone())
    }
}

fn deliver(examinations: &[Examination], report: Option<PathBuf>) -> Result<Outcome> {
    let outcome = Outcome::worst(examinations.iter().map(Examination::outcome));
    Screen::show(report.as_deref().is_some_and(files::is_stdout), |screen| {
        examinations.iter().for_each(|each| screen.examination(each))
    })?;
    let json =
        json!({"passed": outcome == Outcome::Passed, "exit_code": outcome.exit_code(), "examined": examinations});
    report.map_or(Ok(()), |path| files::write_json(&path, &json)).map(|()| outcome)
}
