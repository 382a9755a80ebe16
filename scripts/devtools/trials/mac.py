"""Metal and Core ML. Neither has run yet, since they need a Mac."""

from pathlib import Path

from devtools.paths import CAUSAL, ENCODER, ROOT, Word
from devtools.trials.devices import DeviceChecks, Subject
from devtools.trials.harness import Harness, with_fault


def metal(harness: Harness, work: Path) -> None:
    checks = DeviceChecks(harness, work, Subject("metal", CAUSAL, "metal", "MTL0", "gpu"))
    checks.refused(checks.run("exact", "--precision", "exact"), "exact", "no exact mode")
    checks.cpu_run()
    run = checks.run("fast")
    # A virtual machine's GPU lacks the SIMD-group reductions that llama.cpp's matmuls need.
    if "Paravirtual" in (run.report["runtime"]["device_name"] or ""):
        checks.refused(run, "a virtual GPU", "MUL_MAT", "CPU")
        return
    checks.passes()
    checks.doctor()
    checks.layer_on_cpu()
    checks.scaled_lookup()


def core_ml(harness: Harness, work: Path) -> None:
    model = ROOT / "fixtures/vision/classify"
    words: list[Word] = ["check", model, "--reference", model.with_suffix(".json")]
    run = harness.run("coreml/images", *words, "--device", "coreml")
    devices = {it["device"] for it in run.nodes if it["role"] == "work"}
    harness.expect(run.code == 0 and devices == {"CoreML"}, f"a ResNet runs on {devices}", run)
    harness.expect("cannot be observed" in run.text, "its hardware is a caveat", run)
    # Core ML has no Sinh, so the provider must leave that node to the CPU.
    planted = with_fault("cpu-only-node", ENCODER, work)
    run = harness.run("coreml/fallback", "check", planted, "--device", "coreml")
    harness.refused(run, "a node that Core ML cannot run", "CPU")


def check_all(harness: Harness, work: Path) -> None:
    metal(harness, work)
    core_ml(harness, work)
