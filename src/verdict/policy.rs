//! What the caller will accept.

use serde::Serialize;

use crate::failure::Failure;
use crate::run::Run;

pub const STANDARD_TOLERANCE: f64 = 0.01;
pub const STANDARD_TIE_MARGIN: f64 = 0.001;

/// Set by the caller alone: nothing in a package or a run can loosen it.
#[derive(Clone, Debug, Serialize)]
pub struct Policy {
    pub max_abs_dp: f64,
    pub tie_margin: f64,
    pub thresholds: Vec<f64>,
    #[serde(skip)]
    pub allowed_cpu_ops: Vec<String>,
    #[serde(skip)]
    pub expected_sha256: Option<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_abs_dp: STANDARD_TOLERANCE,
            tie_margin: STANDARD_TIE_MARGIN,
            thresholds: Vec::new(),
            allowed_cpu_ops: Vec::new(),
            expected_sha256: None,
        }
    }
}

impl Policy {
    pub fn narrowings(&self) -> Vec<String> {
        let looser = |flag, value: f64, standard| {
            (value > standard).then(|| format!("{flag} {value}: looser than the standard's {standard}"))
        };
        let allowed = (!self.allowed_cpu_ops.is_empty())
            .then(|| format!("--allow-cpu-op: {} may run on the CPU", self.allowed_cpu_ops.join(", ")));
        let looser = [
            looser("--tolerance", self.max_abs_dp, STANDARD_TOLERANCE),
            looser("--tie-margin", self.tie_margin, STANDARD_TIE_MARGIN),
        ];
        looser.into_iter().chain([allowed]).flatten().collect()
    }

    pub fn wrong_package(&self, run: &Run) -> Option<Failure> {
        let (expected, found) =
            (self.expected_sha256.as_ref()?, run.package.manifest_sha256.as_deref().unwrap_or("none"));
        let message =
            format!("this is not the package that was meant: its manifest's sha256 is {found}, not {expected}");
        (!expected.eq_ignore_ascii_case(found))
            .then(|| Failure::invalid(message, "deploy the right package, or update --expect-sha256"))
    }
}
