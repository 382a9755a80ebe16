"""Real models on a GPU, against the references that scripts/gpu-kit recorded on a CPU."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devtools.paths import ROOT, Word
from devtools.trials.cuda import REDUCED_PRECISION, TRUE_FLOAT32, has_tf32
from devtools.trials.harness import DECODER_PATHS, Harness, Result, by_path, ratios, with_fault

DECISION_RUNS = ROOT / "references/smollm2"


def replay(run: Result) -> str:
    return f"replayed in {run.report['latency_ms']['replay']:.0f} ms of {run.seconds:.1f} s"


@dataclass
class ModelChecks:
    harness: Harness
    work: Path
    models: Path
    # The flags that choose the device.
    target: Sequence[str]

    def run(self, name: str, model: Path, *flags: Word, command: str = "check") -> Result:
        label = ("--label", f"{self.target[1]}-{Path(name).name}")
        return self.harness.run(name, command, model, *self.target, *label, *flags)

    def against_pytorch(self, name: str) -> list[Word]:
        return ["--reference", self.models / f"references/{name}.json"]

    def is_float32(self, run: Result, what: str) -> None:
        self.harness.judge(run.partly_exact is None, f"{what} is not called partly exact", run)
        drift = max(path["max_abs_dp"] for path in run.report["paths"])
        claim = f"{what} is float32: {by_path(run)}, {replay(run)}"
        self.harness.expect(run.code == 0 and drift < TRUE_FLOAT32, claim, run)

    def both_precisions(self, name: str, model: Path, *flags: Word) -> list[Result]:
        """For float32 weights. The two times give the cost of `exact`."""
        exact = self.run(f"{name}/exact", model, "--precision", "exact", *flags)
        self.is_float32(exact, f"{name} at exact")
        fast = self.run(f"{name}/fast", model, *flags)
        claim = f"{name} at fast passes: {by_path(fast)}, {replay(fast)}"
        self.harness.expect(fast.code == 0, claim, fast)
        return [exact, fast]

    def quantized(self) -> None:
        model = self.models / "smollm2-q4_k_m.gguf"
        against: list[Word] = ["--reference", self.models / "references/q4_k_m.json"]
        for baseline in sorted(self.models.glob("references/q4_k_m.baseline*.json")):
            against += ["--baseline", baseline]
        healthy = self.run("q4_k_m/healthy", model, *against)
        passed = [path["name"] for path in healthy.report["paths"] if path["passed"]]
        claim = f"Q4_K_M passes the CPU's baseline in {passed}: {ratios(healthy)}"
        self.harness.expect(healthy.code == 0 and passed == DECODER_PATHS, claim, healthy)
        faulty = with_fault("halved-rope-base", model, self.work) / model.name
        run = self.run("q4_k_m/faulty", faulty, *against, "--skip-path", "long-context")
        caught = run.code == 1 and healthy.code == 0
        self.harness.expect(
            caught, f"only with half its RoPE base does it fail: {ratios(run)}", run
        )

    def bf16(self) -> None:
        model = self.models / "smollm2-bf16.gguf"
        exact = [*self.against_pytorch("smollm2"), "--precision", "exact"]
        run = self.run("bf16/exact", model, *exact)
        if run.partly_exact:
            # Its prompts of up to 16 tokens get ggml's own kernel.
            claim = f"BF16 is partly exact: {by_path(run)}, {replay(run)}"
            self.harness.expect(run.code in (0, 1) and run.drift < REDUCED_PRECISION, claim, run)
            run = self.run("bf16/exact-ubatch-1", model, *exact, "--set", "ubatch=1")
        self.is_float32(run, "SmolLM2 BF16 against PyTorch")

    def other_weight_types(self) -> None:
        bf16 = self.models / "smollm2-bf16.gguf"
        f16, q8_0 = (with_fault(kind, bf16, self.work) / bf16.name for kind in ("f16", "q8_0"))
        exact = [*self.against_pytorch("smollm2"), "--precision", "exact"]
        exact += ["--skip-path", "long-context"]
        run = self.run("f16/exact", f16, *exact)
        honest = run.drift < (REDUCED_PRECISION if run.partly_exact else TRUE_FLOAT32)
        claim = f"SmolLM2 F16 against PyTorch: {run.drift:.1e}, {run.partly_exact or 'exact'}"
        self.harness.expect(run.code in (0, 1) and honest, claim, run)
        why = self.run("q8_0/explain", q8_0, *exact, command="explain")
        blamed = why.code == 1 and why.causes[:1] == ["weights"]
        self.harness.expect(blamed, f"Q8_0 exits 1 at {why.drift:.1e}, for {why.causes}", why)

    def embedder(self) -> None:
        model, against = self.models / "minilm", self.against_pytorch("minilm")
        exact, fast = self.both_precisions("minilm", model, *against)
        if not has_tf32(exact):
            self.harness.say("not run explain --layers: this GPU has no TF32")
            return
        self.harness.expect(exact.drift < fast.drift, "minilm: fast is further off", fast)
        self.explain_tf32(model, against)

    def explain_tf32(self, model: Path, against: Sequence[Word]) -> None:
        strict = ("--tolerance", str(TRUE_FLOAT32), "--layers")
        why = self.run("minilm/explain", model, *against, *strict, command="explain")
        first = why.first_layer
        blamed = why.causes[:1] == ["arithmetic"] and "TF32" in why.text and first.get("layer") == 0
        self.harness.expect(blamed, f"minilm: explain blames TF32, from {first.get('name')}", why)

    def image_classifier(self) -> None:
        self.both_precisions("resnet", self.models / "resnet", *self.against_pytorch("resnet"))

    def checkpoint(self) -> None:
        model = self.models / "minilm/model.safetensors"
        flags = [*self.against_pytorch("minilm"), "--python", sys.executable]
        self.both_precisions("checkpoint", model, *flags)

    def base_encoder(self, package: Path) -> None:
        for run in self.both_precisions("base-encoder", package):
            quick = run.code == 0 and run.report["latency_ms"]["replay"] < 2000
            self.harness.expect(quick, f"base-encoder: its cases are {replay(run)}", run)

    def decisions(self, bf16: Path) -> None:
        """SmolLM2 as a decision model, against the reference that the CPU's saved runs share."""
        reference = DECISION_RUNS / "float32.json"

        def run_at(name: str, package: Path, *flags: Word) -> Result:
            return self.run(
                f"decisions/{name}", package, "--reference", reference, "--precision", *flags
            )

        exact, fast = run_at("bf16-exact", bf16, "exact"), run_at("bf16-fast", bf16, "fast")
        self.is_float32(exact, "SmolLM2's decisions from BF16")
        claim = f"fast is further off: {fast.drift:.1e}, {replay(fast)}"
        self.harness.expect(fast.code in (0, 1) and 10 * exact.drift < fast.drift < 1, claim, fast)
        f16 = with_fault("f16", bf16, self.work)
        plain = run_at("f16-exact", f16, "exact")
        claim = f"F16 is partly exact, at {plain.drift:.1e}"
        self.harness.judge("logit_rows=32" in (plain.partly_exact or ""), claim, plain)
        fixed = run_at("f16-exact-rows", f16, "exact", "--set", "logit_rows=32")
        self.is_float32(fixed, "F16 with logit_rows=32")
        folder = self.harness.out / "decisions"
        runs = [*sorted(DECISION_RUNS.glob("cpu-*.json")), *sorted(folder.glob("*.json"))]
        reports: list[Word] = ["--markdown", folder / "report.md", "--html", folder / "report.html"]
        fleet = self.harness.run("decisions-fleet", "diff", reference, *runs, *reports)
        self.harness.judge(fleet.code in (0, 1), "diff compares them with the CPU's runs", fleet)
