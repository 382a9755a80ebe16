//! `check` and `explain`, which differ only in what they do once the gate is open.

use std::path::{Path, PathBuf};

use clap::Args;

use super::arguments::{PackageArgs, PolicyArgs, TargetArgs};
use crate::explain;
use crate::failure::{Failure, Outcome, Result};
use crate::gate::Gate;
use crate::gate::subject::{Selection, Sources, Subject};
use crate::model::{self, Package};
use crate::report::{Comparison, Layout, Outputs};
use crate::run::Run;
use crate::settings::{Device, Precision};
use crate::target::Target;
use crate::verdict::{Host, Policy};

#[derive(Args)]
pub struct Check {
    /// A package's folder, its manifest, or a folder of packages
    #[arg(value_name = "PACKAGE", required_unless_present_any = ["url", "command"])]
    packages: Vec<PathBuf>,
    /// Ask the riskiest cases first, and stop at a failure
    #[arg(long)]
    fail_fast: bool,
    /// Also ask each question again, alone, and among others, and fail if its answer moves
    #[arg(long)]
    invariance: bool,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Args)]
pub struct Explain {
    /// A package's folder or its manifest
    #[arg(required_unless_present_any = ["url", "command"])]
    package: Option<PathBuf>,
    /// The report of the check that failed, which spares running it again
    #[arg(long, value_name = "RUN")]
    from: Option<PathBuf>,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Args)]
struct GateArgs {
    /// A run or a conformance file, in place of the package's own. A folder of NAME.json, for several packages
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    /// The requests, for a reference that was saved without them
    #[arg(long, value_name = "FILE", requires = "reference")]
    requests: Option<PathBuf>,
    /// Only this case (repeatable)
    #[arg(long, value_name = "ID")]
    case: Vec<String>,
    /// Only the cases with this tag (repeatable)
    #[arg(long)]
    tag: Vec<String>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    files: PackageArgs,
    #[command(flatten)]
    outputs: Outputs,
}

/// Adds one run to the comparison.
type Work<'a> = &'a dyn Fn(&Gate, &mut Comparison) -> Result<()>;

impl Check {
    pub fn run(&self, flags: &[String]) -> Result<Outcome> {
        let packages = model::expand(&self.packages);
        let several = packages != self.packages || packages.len() > 1;
        self.gate.run(packages, several, None, flags, &|gate, comparison| {
            let host = if self.fail_fast { gate.run_until_failure() } else { gate.run() };
            comparison.hosts.push(if self.invariance {
                crate::gate::invariance::check_invariance(gate, host)
            } else {
                host
            });
            Ok(())
        })
    }
}

impl Explain {
    pub fn run(&self, flags: &[String]) -> Result<Outcome> {
        if self.gate.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("explain runs on one card", "name the one that failed, as --device cuda:N"));
        }
        self.gate.run(
            self.package.iter().cloned().collect(),
            false,
            self.from.as_deref(),
            flags,
            &|gate, comparison| {
                let first = self.from.as_ref().map_or_else(|| Ok(gate.run()), |path| gate.recall(path))?;
                comparison.explanation = Some(explain::explain(gate, &first));
                comparison.hosts.push(first);
                Ok(())
            },
        )
    }
}

impl GateArgs {
    fn run(
        &self,
        packages: Vec<PathBuf>,
        several: bool,
        other_input: Option<&Path>,
        flags: &[String],
        work: Work,
    ) -> Result<Outcome> {
        let layout = match (&self.target.device, several) {
            (Some(Device::CudaAll), _) => Layout::ByCard,
            (_, true) => Layout::ByPackage,
            (_, false) => Layout::OneRun,
        };
        let engines: Vec<_> = packages
            .iter()
            .filter_map(|path| Some(Package::open(path, &self.files.options()).ok()?.engine()))
            .collect();
        let (policy, target) = (self.policy.policy(), self.target.target(Precision::Fast, &engines));
        let blank = Run { allowed_cpu_ops: policy.allowed_cpu_ops.clone(), ..Run::begin(self.target.label.as_deref()) };
        let packages: Vec<Option<PathBuf>> =
            if packages.is_empty() { vec![None] } else { packages.into_iter().map(Some).collect() };
        let all: Vec<Sources> = packages
            .into_iter()
            .map(|package| self.sources(package, several, target.as_ref().is_ok_and(|target| target.local().is_some())))
            .collect();

        let pending: Vec<Comparison> =
            all.iter().map(|sources| Comparison::unfinished(sources.title(), &blank, &policy)).collect();
        let inputs: Vec<PathBuf> = all.iter().flat_map(Sources::files).chain(other_input.map(Path::to_owned)).collect();
        self.outputs.check(&pending, layout, &inputs)?;
        let target = self.outputs.reserve(&pending, layout).and(target);
        let comparisons = all.iter().map(|sources| compare(sources, &target, &policy, blank.clone(), flags, work));
        super::deliver(comparisons.collect(), &self.outputs, layout)
    }

    fn sources(&self, package: Option<PathBuf>, several: bool, needs_model: bool) -> Sources {
        let in_folder = |folder: &PathBuf| {
            package.as_ref().filter(|_| several).map(|path| folder.join(format!("{}.json", model::folder_name(path))))
        };
        Sources {
            reference: self.reference.as_ref().map(|path| in_folder(path).unwrap_or(path.clone())),
            requests: self.requests.clone(),
            options: self.files.options(),
            selection: Selection { cases: self.case.clone(), tags: self.tag.clone() },
            package,
            needs_model,
        }
    }
}

fn compare(
    sources: &Sources,
    target: &Result<Target>,
    policy: &Policy,
    mut blank: Run,
    flags: &[String],
    work: Work,
) -> Comparison {
    let mut comparison = Comparison {
        title: sources.title(),
        arguments: [&sources.arguments(), flags].concat(),
        ..Comparison::default()
    };
    let ran = match (sources.open(policy, &mut blank), target) {
        (Ok(Subject { reference, model, calibration }), Ok(target)) => {
            let cards = target.each_card(&blank);
            let ran = cards.and_then(|cards| {
                cards.iter().try_for_each(|(target, blank)| {
                    work(
                        &Gate {
                            target,
                            model: model.as_ref(),
                            calibration: calibration.as_ref(),
                            reference: &reference,
                            policy,
                            blank,
                        },
                        &mut comparison,
                    )
                })
            });
            comparison.reference = Some(reference);
            ran
        }
        (Err(failure), Err(other)) if failure.outcome >= other.outcome => Err(failure),
        (_, Err(failure)) => Err(failure.clone()),
        (Err(failure), _) => Err(failure),
    };
    if let Err(failure) = ran {
        comparison.hosts.push(Host::judge(blank.failed(failure), comparison.reference.as_ref(), policy));
    }
    comparison
}
