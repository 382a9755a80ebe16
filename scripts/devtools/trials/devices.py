"""What every device must do. One body of checks, for real GPUs and for software devices."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from devtools.paths import CAUSAL, ENCODER, MODELS, Word
from devtools.trials.harness import Harness, Result, with_fault

TRUE_FLOAT32 = 2e-5
# Some of the example packages' cases, for slow runs.
FEW = ("--tag", "lang:de")
MATMULS = ("MUL_MAT", "MatMul", "Gemm", "OpenVINO-EP-subgraph")


@dataclass(frozen=True)
class Absence:
    """A way to take a device away, and the words that must name the cause."""

    what: str
    env: Mapping[str, str]
    words: Sequence[str]


@dataclass(frozen=True)
class Subject:
    """A package on a device."""

    name: str
    package: Path
    device: str
    # The device, as the evidence of placement names it.
    evidence: str
    hardware: Literal["gpu", "software", "cpu"]
    # Its libraries and options.
    flags: Sequence[Word] = ()
    absences: Sequence[Absence] = ()
    # A planted fault that falls back to the CPU here, and the operators that do.
    fallback: tuple[str, Sequence[str]] | None = None
    # What `exact` must name, if it cannot reach float32 here.
    shortfall: str | None = None
    # Fewer cases for every run but the first, where the device is slow.
    few: Sequence[str] = ()


class DeviceChecks:
    def __init__(self, harness: Harness, work: Path, subject: Subject) -> None:
        self.harness, self.work, self.subject = harness, work, subject
        self.consent = ["--allow-software-device"] if subject.hardware == "software" else []

    def run(
        self,
        name: str,
        *more: Word,
        package: Path | None = None,
        command: str = "check",
        all_cases: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> Result:
        subject = self.subject
        target = ["--device", subject.device, *subject.flags, *self.consent]
        cases = () if all_cases else subject.few
        label = ("--label", f"{subject.name}-{name}")
        words = [command, package or subject.package, *target, *cases, *label, *more]
        return self.harness.run(f"{subject.name}/{name}", *words, env=env)

    def expect(self, holds: bool, claim: str, result: Result) -> None:
        self.harness.expect(holds, f"{self.subject.name}: {claim}", result)

    def judge(self, holds: bool, claim: str, result: Result) -> None:
        self.harness.judge(holds, f"{self.subject.name}: {claim}", result)

    def refused(self, result: Result, claim: str, *words: str) -> None:
        self.harness.refused(result, f"{self.subject.name}: {claim}", *words)

    def all(self) -> None:
        subject, is_accelerator = self.subject, self.subject.device != "cpu"
        steps: list[Callable[[], None]] = [self.passes, self.exact, self.doctor, self.absent]
        if is_accelerator:
            steps.append(self.cpu_run)
        if subject.hardware == "software":
            steps.append(self.needs_consent)
        if subject.fallback:
            steps.append(partial(self.node_on_cpu, *subject.fallback))
        if subject.package == CAUSAL and is_accelerator:
            steps += [self.layer_on_cpu, self.scaled_lookup]
        self.harness.attempt(*steps, self.bare_models, self.execution_paths)

    def passes(self) -> None:
        subject, run = self.subject, self.run("fast", all_cases=True)
        self.on_device(run, "fast")
        runtime = run.report["runtime"]
        name = runtime["device_name"] or run.report["machine"]["processor"]
        is_named = bool(name if subject.device == "cpu" else runtime["device_name"])
        named = runtime["hardware"] == subject.hardware and is_named
        self.judge(named, f"names its hardware: {runtime['hardware']}, {name}", run)
        caveats = ["software" in caveat for caveat in run.report["narrowed"]]
        software = subject.hardware == "software"
        honest = caveats == [True] * software and run.report["compatible"] != software
        self.expect(honest, f"has {'a' if software else 'no'} caveat about a software device", run)

    def exact(self) -> None:
        run, shortfall = self.run("exact", "--precision", "exact"), self.subject.shortfall
        said = run.partly_exact
        if shortfall:
            named = run.code == 0 and "partly exact" in run.text and shortfall in (said or "")
            self.expect(named, f"exact, at {run.drift:.1e}, is partly exact: {said}", run)
            run = self.run("float32", "--precision", "float32")
            said = run.partly_exact
        true = run.code == 0 and run.drift <= TRUE_FLOAT32 and said is None
        self.expect(true, f"{run.report['runtime']['precision']} is float32, {run.drift:.1e}", run)

    def weight_types(self) -> None:
        """A token at a time, Vulkan is as accurate as float32 on the same weights."""
        for kind in ("f16", "bf16", "experts"):
            package = with_fault(kind, CAUSAL, self.work)
            reference = self.harness.own_reference(package)
            run = self.run(
                kind, *reference, "--precision", "exact", "--set", "ubatch=1", package=package
            )
            true = run.drift <= TRUE_FLOAT32 and run.partly_exact is None
            self.expect(true, f"{kind}, a token at a time, is float32: {run.drift:.1e}", run)

    def doctor(self) -> None:
        subject = self.subject
        words = ["doctor", "--device", subject.device, *subject.flags, *self.consent]
        doctor = self.harness.run(f"{subject.name}/doctor", *words)
        self.expect(doctor.code == 0, "doctor passes it", doctor)

    def absent(self) -> None:
        for index, absence in enumerate(self.subject.absences):
            self.refused(self.run(f"absent-{index}", env=absence.env), absence.what, *absence.words)

    def cpu_run(self) -> None:
        run = self.harness.run(f"{self.subject.name}/cpu", "check", self.subject.package)
        used = {group["device"] for group in run.nodes}
        self.expect(run.code == 0 and used == {"CPU"}, f"--device cpu ran on {used}", run)

    def needs_consent(self) -> None:
        subject = self.subject
        for command in (["check", subject.package], ["record", subject.package], ["doctor"]):
            words = [*command, "--device", subject.device, *subject.flags]
            run = self.harness.run(f"{subject.name}/refused-{command[0]}", *words)
            self.refused(run, f"{command[0]} without --allow-software-device", "software")

    def node_on_cpu(self, kind: str, operators: Sequence[str]) -> None:
        planted = with_fault(kind, self.subject.package, self.work)
        self.refused(self.run(kind, package=planted), "nodes that it cannot run", *operators, "CPU")
        allow = [word for operator in operators for word in ("--allow-cpu-op", operator)]
        run = self.run(f"{kind}-allowed", *allow, package=planted)
        noted = any("--allow-cpu-op" in caveat for caveat in run.report["narrowed"])
        self.expect(
            run.code == 0 and noted, "the same passes with --allow-cpu-op, with a caveat", run
        )

    def layer_on_cpu(self) -> None:
        run = self.run("layer-on-cpu", "--set", "gpu_layers=3")
        self.refused(run, "a layer left on the CPU", "layers were not offloaded")

    def scaled_lookup(self) -> None:
        run = self.run("scaled-lookup", package=with_fault("scaled-lookup", CAUSAL, self.work))
        listed = {it["op"] for it in run.nodes if it["device"] == "CPU" and it["role"] == "lookup"}
        harmless = run.code == 0 and listed > {"GET_ROWS"}
        self.expect(harmless, f"what hangs on the lookup is listed, and no alarm: {listed}", run)

    def bare_models(self) -> None:
        """With no manifest: against PyTorch's answers, and as a newcomer first runs one."""
        gguf = self.subject.package == CAUSAL
        few = ("--tag", "case") if self.subject.few else ()
        name = "next-token" if gguf else "embed"
        model = MODELS / (f"{name}.gguf" if gguf else name)
        # An unoptimized graph computes shapes on the device, which the stand-in for CUDA cannot.
        precision = "float32" if gguf or self.harness.computes else "exact"
        against = ("--reference", MODELS / f"{name}.jsonl.gz", "--precision", precision)
        run = self.run(name, *against, *few, package=model, all_cases=True)
        self.on_device(run, f"{model.name} against PyTorch")
        said = run.partly_exact
        self.expect(bool(said) or run.drift <= TRUE_FLOAT32, f"it is {said or 'float32'}", run)
        model = MODELS / ("embed.gguf" if gguf else "classify")
        first = ("--against-float32", "--precision", "exact")
        run = self.run("against-float32", *first, *few, package=model, all_cases=True)
        self.on_device(run, f"{model.name} with --against-float32")

    def execution_paths(self) -> None:
        """A decoder's batch and decode paths, each with its own evidence of placement."""
        gguf = self.subject.package == CAUSAL
        model = MODELS / ("next-token.gguf" if gguf else "next-token")
        against = (
            "--reference",
            MODELS / "next-token.jsonl.gz",
            "--precision",
            "exact",
            "--tag",
            "chat",
        )
        fallback = self.subject.fallback
        # The export guards its own attention with IsNaN, which several providers lack.
        allow = () if gguf or self.subject.device == "cpu" else ("--allow-cpu-op", "IsNaN")
        run = self.run("paths", *against, *allow, package=model, all_cases=True)
        for path in run.report["paths"][1:]:
            nodes = path["placement"]["nodes"]
            devices = {it["device"] for it in nodes if it["op"].startswith(MATMULS)}
            claim = f"the {path['name']} path passes, {path['max_abs_dp']:.1e}, on {devices}"
            self.expect(run.code == 0 and devices == {self.subject.evidence}, claim, run)
        self.judge(len(run.report["paths"]) == 3, "it ran three paths", run)
        if fallback and not gguf:
            planted = with_fault("guarded-cached-branch", model, self.work)
            run = self.run("decode-fallback", *against, *allow, package=planted, all_cases=True)
            self.refused(run, "a fallback while decoding", "in the decode path")

    def on_device(self, run: Result, what: str) -> None:
        devices = {it["device"] for it in run.nodes if it["op"].startswith(MATMULS)}
        there = run.code == 0 and devices == {self.subject.evidence}
        self.expect(there, f"{what} passes, {run.drift:.1e}, with every matmul on {devices}", run)


def first_on_loader_path(*folders: Path) -> dict[str, str]:
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": ":".join([*map(str, folders), *inherited])}


def unloadable(work: Path, *libraries: str) -> dict[str, str]:
    """Variables under which libraries do not load: empty files of their names come first."""
    folder = work / f"without-{libraries[0]}"
    folder.mkdir(exist_ok=True)
    for library in libraries:
        (folder / library).touch()
    return first_on_loader_path(folder)


def vulkan_absences(work: Path) -> list[Absence]:
    return [
        Absence("no Vulkan driver", {"VK_DRIVER_FILES": "/none.json"}, ["no Vulkan driver"]),
        Absence("no Vulkan loader", unloadable(work, "libvulkan.so.1"), ["no Vulkan loader"]),
    ]


def on_vulkan(hardware: Literal["gpu", "software"], work: Path, few: Sequence[str] = ()) -> Subject:
    absences = vulkan_absences(work)
    shortfall = "attention's operands"
    return Subject(
        "vulkan", CAUSAL, "vulkan", "Vulkan0", hardware, (), absences, None, shortfall, few
    )


def on_webgpu(hardware: Literal["gpu", "software"], work: Path, few: Sequence[str] = ()) -> Subject:
    absences, fallback = vulkan_absences(work), ("nan-guard", ["IsNaN"])
    return Subject("webgpu", ENCODER, "webgpu", "WebGpu", hardware, (), absences, fallback, few=few)
