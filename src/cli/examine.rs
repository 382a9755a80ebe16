//! `validate` and `doctor`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::arguments::{LibraryArgs, ModelArgs, Options};
use super::protected::Protected;
use super::values::Seconds;
use crate::diagnose::{Examination, doctor, validate};
use crate::model;
use crate::report::terminal::Screen;
use crate::runner::LocalOptions;
use crate::settings::Device;
use crate::util::{Outcome, Result, files, notice_left_out};

#[derive(Args)]
pub struct Validate {
    /// The model: a Hugging Face folder or hf: id, an .onnx or .gguf file, or a decision package. A folder of models validates
    /// them all
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<PathBuf>,
    /// List the tensors that are stored at a lower precision than in this original model or weights file
    #[arg(long, value_name = "ORIGINAL")]
    against: Option<PathBuf>,
    /// Write the findings as JSON to this file, or - for stdout
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    files: ModelArgs,
}

#[derive(Args)]
pub struct Doctor {
    /// Fail unless this device works and passes the float32 matmul self-test
    #[arg(long)]
    device: Option<Device>,
    /// How long to wait for a driver or a runtime to respond
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: Seconds,
    /// Write the findings as JSON to this file, or - for stdout
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Also test the PyTorch of this Python
    #[arg(long, value_name = "FILE")]
    python: Option<PathBuf>,
    #[command(flatten)]
    libraries: LibraryArgs,
}

impl Validate {
    pub fn run(&self) -> Result<Outcome> {
        let found = model::discover(&self.models);
        notice_left_out(&found.left_out, "since no model was found there");
        let paths = found.packages.iter().map(|located| &located.path).chain(&self.against);
        let protected =
            Protected::of_gates(None).and_paths(paths.chain(&self.files.tokenizer).chain(&self.files.weights).cloned());
        self.report.iter().try_for_each(|report| protected.check_report(report))?;
        let examine = |located| validate::examine_package(located, &self.files.options(), self.against.as_deref());
        deliver(&found.packages.iter().map(examine).collect::<Vec<_>>(), self.report.clone())
    }
}

impl Doctor {
    pub fn run(&self) -> Result<Outcome> {
        let mut given = Options::default();
        given.run.target.libraries = self.libraries.clone();
        self.report.iter().try_for_each(|report| Protected::of_gates(None).and(&given).check_report(report))?;
        let options = self.libraries.options(self.device.clone().unwrap_or_default())?;
        let options = LocalOptions { python: self.python.clone(), ..options };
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
