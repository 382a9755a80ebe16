//! `check` and `explain`, which differ only in what they do once the gate is open.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};

use super::arguments::{PackageArgs, PolicyArgs, TargetArgs, TrafficArgs};
use super::deliver::deliver;
use super::gates::ConfigArgs;
use super::given::Given;
use crate::explain::{explain, trace};
use crate::failure::{Failure, Outcome, Result};
use crate::gate::{Comparison, Explanation, Gate, Selection, Sources, Subject, check_invariance};
use crate::model;
use crate::model::{Found, Located, Model, OpenOptions, Package};
use crate::report::{Outputs, ReportFiles};
use crate::run::RunContext;
use crate::settings::{Device, Engine, Precision};
use crate::target::Target;
use crate::text::notice_left_out;
use crate::verdict::{JudgedRun, Policy};

#[derive(Args)]
pub struct Check {
    /// A model's folder, an .onnx or .gguf file, a package's manifest, or a folder of models [default: the gates of driftgate.toml]
    #[arg(value_name = "MODEL", required_unless_present_any = ["url", "command"])]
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
    /// A model's folder, an .onnx or .gguf file, or a package's manifest
    #[arg(value_name = "MODEL", required_unless_present_any = ["url", "command"])]
    package: Option<PathBuf>,
    /// The report of the check that failed, which spares running it again
    #[arg(long, value_name = "RUN")]
    from: Option<PathBuf>,
    /// Trace the worst pass beside a float32 one, and name the node where the error starts
    #[arg(long, conflicts_with_all = ["url", "command"])]
    layers: bool,
    /// The model that this one was made from: name the tensors that differ, and trace against it
    #[arg(long = "against", value_name = "ORIGINAL", conflicts_with_all = ["url", "command"])]
    original: Option<PathBuf>,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Args)]
#[command(group = ArgGroup::new("traffic").arg("requests").requires("against"))]
struct GateArgs {
    /// A run or a conformance file, in place of the package's own. A folder of NAME.json, for several packages
    #[arg(long, value_name = "FILE", group = "against")]
    reference: Option<PathBuf>,
    /// Record a float32 reference on this host's CPU first. It cannot show a faulty export
    #[arg(long, group = "against")]
    against_float32: bool,
    /// Only this case (repeatable)
    #[arg(long, value_name = "ID")]
    case: Vec<String>,
    /// Only the cases with this tag (repeatable)
    #[arg(long)]
    tag: Vec<String>,
    #[command(flatten)]
    traffic: TrafficArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    files: PackageArgs,
    #[command(flatten)]
    outputs: Outputs,
}

/// What to do with each gate, once it is open.
#[derive(Clone, Copy)]
enum Action<'a> {
    Check { fail_fast: bool, invariance: bool },
    Explain(&'a Explain),
}

/// The models of one command line, or of one gate, with their manifests read.
pub struct Work<'a> {
    arguments: &'a GateArgs,
    given: &'a Given,
    all: Vec<Sources>,
    several: bool,
    action: Action<'a>,
}

impl Check {
    pub fn work<'a>(&'a self, given: &'a Given) -> Work<'a> {
        let Found { packages, left_out, several } = model::discover(&self.packages);
        notice_left_out(&left_out, "as holding no model");
        let action = Action::Check { fail_fast: self.fail_fast, invariance: self.invariance };
        self.gate.work(packages, several, action, given)
    }
}

impl Explain {
    pub fn work<'a>(&'a self, given: &'a Given) -> Result<Work<'a>> {
        if self.gate.target.device == Some(Device::CudaAll) {
            return Err(Failure::usage("explain runs on one card", "name the one that failed, as --device cuda:N"));
        }
        let located = |path: &PathBuf| Located { path: path.clone(), name: model::model_name(path) };
        Ok(self.gate.work(self.package.iter().map(located).collect(), false, Action::Explain(self), given))
    }

    fn explain(&self, gate: &Gate) -> Result<(JudgedRun, Explanation)> {
        let original = self.original.as_ref().map(|path| self.open_original(path, gate)).transpose()?;
        let first = self.from.as_ref().map_or_else(|| Ok(gate.run()), |path| gate.recall(path))?;
        let mut explanation = explain(gate, &first, original.as_ref());
        if self.layers {
            explanation.layers = trace(gate, &first, original.as_ref(), &explanation);
        }
        Ok((first, explanation))
    }

    fn open_original(&self, path: &Path, gate: &Gate) -> Result<Model> {
        let package = Package::open(path, &OpenOptions { weights: None, ..self.gate.files.options() })?;
        if Some(package.engine()) != gate.model.map(|model| model.weights.engine())
            || package.task() != gate.context.task
        {
            return Err(Failure::invalid(
                format!("--against {} is of another format or task, so its nodes match none of these", path.display()),
                "name the package or the file that this one was made from, in the same format",
            ));
        }
        package.model(Some(&gate.reference.run))
    }
}

/// Several gates have one result and one set of reports, as several packages do.
pub fn run(works: &[Work]) -> Result<Outcome> {
    let outputs = &works[0].arguments.outputs;
    if works.iter().any(|work| work.arguments.outputs != *outputs) {
        let next = "give them in a [host.CLASS] or on the command line, or check one --gate at a time";
        return Err(Failure::usage("the gates differ in their reports or in redact, and are reported together", next));
    }
    let kind = report_files(works);
    let pending: Vec<Comparison> = works.iter().flat_map(Work::pending).collect();
    outputs.check(&pending, kind, &works.iter().flat_map(|it| input_files(&it.all, it.action)).collect::<Vec<_>>())?;
    let reserved = outputs.reserve(&pending, kind);
    deliver(works.iter().flat_map(|work| work.compare(reserved.clone())).collect(), outputs, kind)
}

fn report_files(works: &[Work]) -> ReportFiles {
    let Work { arguments, given, several, .. } = &works[0];
    // So that a script need not know how many gates there are.
    let names_a_folder = given.gate.is_some() && arguments.outputs.report.as_ref().is_some_and(|path| path.is_dir());
    match () {
        () if works.iter().any(|work| work.arguments.target.device == Some(Device::CudaAll)) => ReportFiles::ByCard,
        () if works.len() > 1 || *several || names_a_folder => ReportFiles::ByPackage,
        () => ReportFiles::OneRun,
    }
}

impl Work<'_> {
    /// A run that starts now, on this host.
    fn start(&self) -> RunContext {
        let GateArgs { policy, target, config, .. } = self.arguments;
        let (gate, host_class) = (self.given.gate.clone(), config.host.clone());
        RunContext {
            allowed_cpu_ops: policy.policy().allowed_cpu_ops,
            gate,
            host_class,
            ..RunContext::now(target.label.as_deref())
        }
    }

    fn pending(&self) -> Vec<Comparison> {
        let (start, policy) = (self.start(), self.arguments.policy.policy());
        self.all.iter().map(|sources| Comparison::unfinished(sources.title.clone(), start.clone(), &policy)).collect()
    }

    fn compare(&self, reserved: Result<()>) -> Vec<Comparison> {
        let arguments = self.arguments;
        let engines: Vec<_> = self.all.iter().filter_map(Sources::engine).collect();
        let target = arguments.target.target(Precision::Fast, &engines, &arguments.files);
        let target = reserved.and(arguments.check_reference(self.several)).and(target);
        let job = Job { target, policy: arguments.policy.policy(), start: self.start(), action: self.action };
        self.all.iter().map(|sources| self.given.complete(sources, !self.several, job.compare(sources))).collect()
    }
}

impl GateArgs {
    fn work<'a>(&'a self, packages: Vec<Located>, several: bool, action: Action<'a>, given: &'a Given) -> Work<'a> {
        let mut all = self.open_manifests(packages, several);
        for (sources, gate) in all.iter_mut().zip(given.gate.iter().cycle()) {
            sources.title = if several { format!("{gate}/{}", sources.title) } else { gate.clone() };
        }
        Work { arguments: self, given, all, several, action }
    }

    fn check_reference(&self, several: bool) -> Result<()> {
        match &self.reference {
            Some(file) if several && file.is_file() => Err(Failure::invalid(
                format!("--reference {} is one file, and there are several packages", file.display()),
                "check one package, or name a folder that holds NAME.json for each",
            )),
            _ => Ok(()),
        }
    }

    /// With no package, one check of a server or a command against `--reference`.
    fn open_manifests(&self, packages: Vec<Located>, several: bool) -> Vec<Sources> {
        let sources = |title: String, package, reference| Sources {
            title,
            package,
            reference,
            float32: self.against_float32.then(|| self.target.float32_on_cpu()),
            requests: self.traffic.traffic(),
            options: self.files.options(),
            selection: Selection { cases: self.case.clone(), tags: self.tag.clone() },
        };
        let mut all = Vec::new();
        for Located { path, name: title } in packages {
            let opened = Package::open(&path, &self.files.options());
            let own_file = |folder: PathBuf| if several { folder.join(format!("{title}.json")) } else { folder };
            let reference = self.reference.clone().map(own_file);
            all.push(sources(title, Some((path, opened)), reference));
        }
        if all.is_empty() {
            let name = self.reference.as_deref().and_then(Path::file_name);
            all.push(sources(
                name.map_or("check".into(), |name| name.to_string_lossy().into_owned()),
                None,
                self.reference.clone(),
            ));
        }
        all
    }
}

fn input_files(all: &[Sources], action: Action) -> Vec<PathBuf> {
    let named = if let Action::Explain(explain) = action { vec![&explain.from, &explain.original] } else { Vec::new() };
    all.iter().flat_map(Sources::files).chain(named.into_iter().flatten().flat_map(|it| model::files_of(it))).collect()
}

/// What is the same for every package.
struct Job<'a> {
    /// Or what keeps any package from being asked.
    target: Result<Target>,
    policy: Policy,
    /// A run that starts now, on this host.
    start: RunContext,
    action: Action<'a>,
}

impl Job<'_> {
    fn compare(&self, sources: &Sources) -> Comparison {
        let (title, mut context) = (sources.title.clone(), sources.describe(self.start.clone()));
        let (subject, target) = match self.open(sources) {
            Ok(opened) => opened,
            Err(failure) => return Comparison::failed(title, context, failure, &self.policy),
        };
        context.task = subject.reference.run.task;
        context.kept_from = subject.reference.run.kept_from;
        context.caveats = context.caveats.and(subject.selection.clone());
        let failed = |failure| JudgedRun::new(context.clone().failed(failure), Some(&subject.reference), &self.policy);
        let (hosts, explanation) =
            self.ask_each_card(&subject, target, &context).unwrap_or_else(|failure| (vec![failed(failure)], None));
        Comparison { title, reference: Some(subject.reference), hosts, explanation, ..Comparison::default() }
    }

    /// Where both the subject and the target fail, the graver failure is told, and else the command line's.
    fn open(&self, sources: &Sources) -> Result<(Subject, &Target)> {
        if let (Err(failure), Some(_)) = (&self.target, &sources.float32) {
            return Err(failure.clone());
        }
        if let (Ok(target), Some(Engine::Onnx)) = (&self.target, sources.engine()) {
            target.local().inspect(|options| options.warm_up(target.timeout));
        }
        match (sources.open(&self.policy, self.target.as_ref().ok()), &self.target) {
            (Ok(subject), Ok(target)) => Ok((subject, target)),
            (Err(failure), Err(other)) if failure.outcome > other.outcome => Err(failure),
            (_, Err(failure)) => Err(failure.clone()),
            (Err(failure), _) => Err(failure),
        }
    }

    fn ask_each_card(
        &self,
        subject: &Subject,
        target: &Target,
        context: &RunContext,
    ) -> Result<(Vec<JudgedRun>, Option<Explanation>)> {
        let (mut hosts, mut explanation) = (Vec::new(), None);
        for (target, context) in &target.each_card(context)? {
            let (model, calibration) = (subject.model.as_ref(), subject.calibration.as_ref());
            let gate =
                Gate { target, model, calibration, reference: &subject.reference, policy: &self.policy, context };
            hosts.push(match self.action {
                Action::Check { fail_fast, invariance } => {
                    let host = if fail_fast { gate.run_until_failure() } else { gate.run() };
                    if invariance { check_invariance(&gate, host) } else { host }
                }
                Action::Explain(explain) => {
                    let (first, found) = explain.explain(&gate)?;
                    explanation = Some(found);
                    first
                }
            });
        }
        Ok((hosts, explanation))
    }
}
