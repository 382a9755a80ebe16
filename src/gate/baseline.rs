//! Loads a policy's baseline: from saved runs, or by making a run on this host's CPU.

use std::sync::Arc;

use crate::run;
use crate::run::Run;
use crate::util::{Failure, Result};
use crate::verdict::{BaselineSource, Policy, Reference, baseline_of};

/// `cpu` makes the run for `--baseline cpu`, where there is a model to run.
pub fn with_baseline(policy: &Policy, reference: &Reference, cpu: Option<&dyn Fn() -> Result<Run>>) -> Result<Policy> {
    if policy.baseline_sources.is_empty() {
        return Ok(policy.clone());
    }
    let (mut names, mut runs) = (Vec::new(), Vec::new());
    for source in &policy.baseline_sources {
        let (name, run) = match (source, cpu) {
            (BaselineSource::Run(path), _) => (path.display().to_string(), run::read_run(path)?),
            (BaselineSource::Cpu, Some(cpu)) => ("the run on the CPU".to_owned(), cpu()?),
            (BaselineSource::Cpu, None) => {
                return Err(Failure::usage(
                    "--baseline cpu works only in check and explain",
                    "pass a saved run, such as one from `driftgate approve`",
                ));
            }
        };
        names.push(name);
        runs.push(run);
    }
    let mut reference = reference.clone();
    run::align(&mut reference.run, &mut runs);
    let baseline = baseline_of(names.into_iter().zip(runs).collect(), &reference, policy)?;
    Ok(Policy { baseline: Some(Arc::new(baseline)), ..policy.clone() })
}
