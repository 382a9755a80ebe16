"""Run the checks of devices and tasks on Arm: on this host, or as three CPUs under QEMU."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.paths import CAUSAL, ENCODER, MODELS, ROOT, Word
from devtools.trials import arm_fleet, mac
from devtools.trials.devices import FEW, TRUE_FLOAT32, DeviceChecks, Subject
from devtools.trials.harness import Harness, Result, with_fault

VISION = ROOT / "fixtures/vision"
EXACT = ("--precision", "exact", "--tolerance", "1e-4")
TEXT_MODELS = ("classify", "multi-label", "tag", "embed", "rerank", "next-token")
IMAGE_MODELS = ("classify", "embed", "detect")
# Each model, with the flags that it needs. These come with PyTorch's answers.
WITH_ANSWERS: dict[str, list[Word]] = {
    **{it.name: [it] for it in (ENCODER, CAUSAL, MODELS / "next-token.gguf")},
    **{name: [MODELS / name] for name in TEXT_MODELS},
    **{f"image-{name}": [VISION / name] for name in IMAGE_MODELS},
}
EVERY_TASK: dict[str, list[Word]] = {
    **WITH_ANSWERS,
    "embed.gguf": [MODELS / "embed.gguf"],
    "rerank.gguf": [MODELS / "rerank.gguf", "--task", "rerank"],
    "tensors": [VISION / "classify/model.onnx", "--task", "tensors"],
}


@dataclass(frozen=True)
class Cpu:
    """QEMU's name for it, what driftgate must detect, and the variant that it must then load."""

    name: str
    flags: str
    variant: str


CPUS = (
    Cpu("cortex-a72", "neon", "armv8.0_1"),
    Cpu("neoverse-n1", "neon fp16 dotprod", "armv8.2_2"),
    Cpu("neoverse-n2", "neon fp16 dotprod i8mm bf16 sve sve2", "armv8.6_2"),
)


class ArmChecks:
    def __init__(self, harness: Harness, host: Harness, work: Path, name: str) -> None:
        """`host` records references, which takes minutes under QEMU."""
        self.harness, self.host, self.work, self.name = harness, host, work, name
        self.first = self.run("first", "check", CAUSAL, *FEW)
        self.flags = self.first.report["machine"]["cpu_flags"]

    def run(self, name: str, *words: Word) -> Result:
        return self.harness.run(f"{self.name}/{name}", *words)

    def expect(self, holds: bool, claim: str, result: Result) -> None:
        self.harness.expect(holds, f"{self.name}: {claim}", result)

    def is_detected_as(self, cpu: Cpu) -> None:
        found = [" ".join(self.flags), self.first.report["runtime"]["libraries"]["CPU variant"]]
        self.expect(found == [cpu.flags, cpu.variant], f"is detected as {found}", self.first)

    def devices(self) -> None:
        for package in (ENCODER, CAUSAL):
            subject = Subject(f"{self.name}/{package.name}", package, "cpu", "CPU", "cpu", few=FEW)
            DeviceChecks(self.harness, self.work, subject).all()

    def against_pytorch(self) -> None:
        """The fixtures' answers came from PyTorch on x86."""
        for name, model in WITH_ANSWERS.items():
            stored = (Path(model[0]).with_suffix(it) for it in (".jsonl.gz", ".json"))
            reference = [word for it in stored if it.exists() for word in ("--reference", str(it))]
            self.passes(name, self.run(name, "check", *model, *reference, *EXACT), "PyTorch's")

    def against(self, references: Path) -> None:
        for name, model in EVERY_TASK.items():
            run = self.run(
                name, "check", *model, "--reference", references / f"{name}.json", *EXACT
            )
            self.passes(name, run, "x86's")

    def passes(self, name: str, run: Result, whose: str) -> None:
        claim = f"{name} passes {whose} reference, {largest_drift(run):.1e}"
        self.expect(run.code == 0, claim, run)

    def changed(self, fault: str, model: Path) -> list[Word]:
        """The arguments that check a changed model against float32 on its own weights."""
        changed = with_fault(fault, model, self.work)
        return ["check", changed, *self.host.own_reference(changed), "--tolerance", "1"]

    def float16_sums(self) -> None:
        check = [*self.changed("f16", CAUSAL), *FEW]
        exact = self.run("f16-exact", *check, "--precision", "exact")
        said = exact.partly_exact or ""
        is_named = ("accumulate in 16 bits" in said) == ("fp16" in self.flags)
        self.expect(is_named, f"F16 at exact, {exact.drift:.1e}: {said}", exact)
        run = self.run("f16-float32", *check, "--precision", "float32")
        self.is_float32(run, "F16 at float32")

    def is_float32(self, run: Result, what: str) -> None:
        true = run.drift <= TRUE_FLOAT32 and run.partly_exact is None
        self.expect(true, f"{what} is float32, {run.drift:.1e}", run)

    def with_and_without(self, key: str, check: list[Word], line: str) -> None:
        """Both are measured, and `serve with` says how to turn it off."""
        on, off = (self.run(f"{key}-{it}", *check, "--set", f"{key}={it}") for it in ("on", "off"))
        said = [line in " ".join(it.report["runtime"]["server_settings"]) for it in (on, off)]
        claim = f"{key} on and off: {on.drift:.2e} and {off.drift:.2e}"
        self.expect(max(on.drift, off.drift) < 0.5 and said == [False, True], claim, off)

    def quantized_kernels(self) -> None:
        for key, line, fault, package in [
            ("repack", "--no-repack", "q8_0", CAUSAL),
            ("kleidiai", "mlas.disable_kleidiai=1", "int4-blocks-level-4", ENCODER),
        ]:
            check = [*self.changed(fault, package), *FEW]
            self.with_and_without(key, check, line)
            exact = self.run(f"{fault}-exact", *check, "--precision", "exact")
            said = exact.partly_exact
            self.expect(bool(said), f"{fault} at exact is partly exact: {said}", exact)
            self.is_float32(
                self.run(fault, *check, "--precision", "float32"), f"{fault} at float32"
            )

    def fast_math(self) -> None:
        words: list[Word] = [ENCODER, *FEW, *EXACT, "--set", "fast_math=on"]
        run = self.run("fast-math", "check", *words)
        if "bf16" not in self.flags or sys.platform != "linux":
            self.is_float32(run, "fast_math=on, which this host ignores,")
            return
        named = "bfloat16" in (run.partly_exact or "")
        self.expect(run.code == 1 and named, f"fast_math=on fails, {run.drift:.1e}", run)
        why = self.run("fast-math-explain", "explain", *words)
        self.expect(why.fix == ["--set", "fast_math=off"], f"explain fixes it: {why.fix}", why)

    def arithmetic(self) -> None:
        self.float16_sums()
        self.quantized_kernels()
        self.fast_math()


def largest_drift(run: Result) -> float:
    return max([run.drift, *(path["max_abs_dp"] for path in run.report.get("paths", []))])


def record_all(harness: Harness, folder: str) -> Path:
    for name, model in EVERY_TASK.items():
        run = harness.run(f"{folder}/{name}", "record", *model)
        if run.code:
            sys.exit(run.text)
    return harness.out / folder


def emulated(host: Harness, arm: Harness, work: Path, steps: list[str], cpus: list[Cpu]) -> None:
    references = record_all(host, "x86-references") if "tasks" in steps else None
    for cpu in cpus:
        arm.variables["QEMU_CPU"] = cpu.name
        checks = ArmChecks(arm, host, work, cpu.name)
        checks.is_detected_as(cpu)
        if "devices" in steps:
            checks.devices()
        if references:
            checks.against(references)
        if "arithmetic" in steps:
            checks.arithmetic()
    if "reverse" in steps:
        arm.variables["QEMU_CPU"] = CPUS[1].name
        references = record_all(arm, "arm-references")
        for name, model in EVERY_TASK.items():
            reference: list[Word] = ["--reference", references / f"{name}.json"]
            run = host.run(f"x86/{name}", "check", *model, *reference, *EXACT)
            claim = f"x86: {name} passes {CPUS[1].name}'s reference, {largest_drift(run):.1e}"
            arm.expect(run.code == 0, claim, run)


def on_this_host(harness: Harness, work: Path) -> None:
    checks = ArmChecks(harness, harness, work, "this-host")
    checks.devices()
    checks.against_pytorch()
    checks.arithmetic()
    if sys.platform == "darwin":
        mac.check_all(harness, work)


def main() -> None:
    usual = ["devices", "tasks", "arithmetic", "reverse"]
    parser = argparse.ArgumentParser(prog="scripts/test-arm", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", help=f"under QEMU, some of {', '.join(usual)} and smollm2")
    add("--cpu", action="append", choices=[it.name for it in CPUS], help="by default, all three")
    add("--emulate", type=Path, metavar="FOLDER", help="the build for aarch64")
    add("--target", type=Path, help="where the servers are installed")
    add("--out", type=Path, required=True, help="for the runs")
    add("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - {*usual, "smollm2"}:
        parser.error(f"unknown steps: {', '.join(unknown)}")
    if not arguments.emulate and (arguments.steps or arguments.cpu):
        parser.error("steps and --cpu are for QEMU; an Arm host runs every check on its own CPU")
    harness = host = Harness(Path(os.environ["DRIFTGATE"]), arguments.out, arguments.verbose)
    with TemporaryDirectory() as work:
        if build := arguments.emulate:
            variables = {"ORT_DYLIB_PATH": str(build / "lib")}
            harness = Harness(build / "driftgate", host.out, host.verbose, variables)
            cpus = [it for it in CPUS if it.name in (arguments.cpu or it.name)]
            if arguments.steps != ["smollm2"]:
                emulated(host, harness, Path(work), arguments.steps or usual, cpus)
            if "smollm2" in arguments.steps:
                arm_fleet.compare(host, harness, [it.name for it in CPUS], arguments.target)
        else:
            on_this_host(harness, Path(work))
    harness.finish()


if __name__ == "__main__":
    main()
