"""SmolLM2 on x86 and on each emulated Arm CPU, as the drift report in references/arm."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools.converting import quietly
from devtools.paths import ROOT, Word
from devtools.servers import Servers
from devtools.trials.harness import Harness

KEPT = ROOT / "references/arm"
GATES = ("f16", "q4_k_m")


def make_gates(driftgate: Path, target: Path) -> None:
    """In the current folder. The quantized gate's baseline is this host's."""
    # It needs the hub's client, which only this step installs.
    from devtools.bench import workloads

    models = target / "bench/models"
    models.mkdir(parents=True, exist_ok=True)
    shutil.copy(KEPT / "requests.jsonl", ".")
    quantized = workloads.quantized_smollm2(models, GATES[1], Servers(target))
    for gate, model in zip(GATES, [workloads.smollm2(models, GATES[0]), quantized], strict=True):
        Path(model.name).hardlink_to(model)
        quietly(driftgate, "init", model.name, "--gate", gate, "--requests", "requests.jsonl")
    quietly(driftgate, "approve", "--gate", GATES[1])


def compare(host: Harness, arm: Harness, cpus: Sequence[str], target: Path) -> None:
    folder = host.out / "smollm2"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        make_gates(host.binary, target)
        hosts = [(host, "x86-64", ""), *((arm, f"emulated-{cpu}", cpu) for cpu in cpus)]
        for harness, label, cpu in hosts:
            for gate in GATES:
                check = ["check", "--gate", gate, "--label", label]
                run = harness.run(f"smollm2/runs/{label}/{gate}", *check, env={"QEMU_CPU": cpu})
                # F16 is held to the strict rule, and the report shows which CPUs meet it.
                codes = (0, 1) if gate == "f16" else (0,)
                claim = f"{label}: SmolLM2 {gate} exits {run.code}, {run.drift:.1e}"
                arm.expect(run.code in codes and run.drift < 0.5, claim, run)
        # `diff` would warn of the harness's transcripts among the runs.
        for transcript in Path("runs").rglob("*.txt"):
            transcript.unlink()
        reports: list[Word] = ["--markdown", "report.md", "--html", "report.html"]
        fleet = host.run("fleet", "diff", "--config", "driftgate.toml", "runs", *reports)
        arm.expect(fleet.code in (0, 1), f"diff compares them, and exits {fleet.code}", fleet)
    shutil.copytree(folder, KEPT, ignore=shutil.ignore_patterns("*.gguf"), dirs_exist_ok=True)
