"""The checks that only CUDA has: TF32, cuBLAS, ggml's own kernels and several GPUs."""

from collections.abc import Mapping
from pathlib import Path

from devtools.paths import CAUSAL, ENCODER, ROOT, Word
from devtools.trials import devices
from devtools.trials.devices import Absence, Subject, unloadable
from devtools.trials.harness import Harness, Result, with_fault

# On real models, which are deeper than the examples.
TRUE_FLOAT32 = 1e-4
SMOLLM2_REFERENCE = ROOT / "references/smollm2/float32.json"


def on_cuda(work: Path) -> list[Subject]:
    without_cublas = unloadable(work, "libcublas.so.12", "libcublas.so.13")
    absences = [
        Absence("the GPU hidden", {"CUDA_VISIBLE_DEVICES": ""}, ["CUDA_VISIBLE_DEVICES"]),
        Absence("CUDA's libraries out of reach", without_cublas, ["libcublas", "missing"]),
    ]
    fallback = ("cpu-only-node", ["Sinh", "Asinh"])
    return [
        Subject("encoder", ENCODER, "cuda", "CUDA", "gpu", absences=absences, fallback=fallback),
        Subject("causal", CAUSAL, "cuda", "CUDA0", "gpu", absences=absences),
    ]


class CudaChecks:
    def __init__(self, harness: Harness, work: Path) -> None:
        self.harness, self.work = harness, work
        self.expect, self.refused = harness.expect, harness.refused

    def on_gpu(
        self,
        name: str,
        package: Path,
        precision: str,
        *more: Word,
        command: str = "check",
        env: Mapping[str, str] | None = None,
    ) -> Result:
        target = ["--device", "cuda", "--precision", precision, "--label", Path(name).name]
        return self.harness.run(name, command, package, *target, *more, env=env)

    def host(self) -> None:
        doctor = self.harness.run("doctor", "doctor", "--device", "cuda")
        self.expect(
            doctor.text.count("reduced precision: TF32") >= 2, "doctor sees TF32 in both runtimes"
        )
        absent = self.harness.run("absent", "check", CAUSAL, "--device", "cuda:999")
        self.refused(absent, "a GPU that is not there", "cuda:999")
        every = self.harness.run("all-gpus", "check", CAUSAL, ENCODER, "--device", "cuda:all")
        runs = list((self.harness.out / "all-gpus.json").glob("*.cuda0.json"))
        self.expect(every.code == 0 and len(runs) == 2, "cuda:all gives a run for each GPU")
        chosen = self.harness.run("gpu", "check", CAUSAL, "--device", "gpu")
        device = chosen.report["runtime"]["device"]
        self.expect(chosen.code == 0 and device == "cuda:0", f"gpu takes {device}")

    def tf32(self, name: str, package: Path) -> None:
        fast = self.on_gpu(f"{name}/cuda-fast", package, "fast")
        env = {"NVIDIA_TF32_OVERRIDE": "1"}
        exact = self.on_gpu(f"{name}/cuda-exact-override", package, "exact", env=env)
        self.expect(exact.drift < TRUE_FLOAT32, f"{name}: exact under {env}, {exact.drift:.1e}")
        further = fast.code in (0, 1) and 10 * exact.drift < fast.drift < 1
        self.expect(further, f"{name}: fast is further off, {fast.drift:.1e}")
        forced = self.on_gpu(f"{name}/self-test", package, "exact", "--set", "tf32=on")
        self.refused(forced, f"{name}: exact with TF32 forced on", "self-test")
        why = self.on_gpu(
            f"{name}/explain", package, "fast", "--tolerance", "5e-5", "--layers", command="explain"
        )
        blamed = why.causes[:1] == ["arithmetic"] and "TF32" in why.text and bool(why.fix)
        self.expect(blamed, f"{name}: explain blames TF32, and fixes it with {why.fix}")
        first = why.report.get("layers", {}).get("first") or {}
        self.expect(first.get("layer") == 0, f"{name}: TF32's error starts at {first.get('name')}")

    def kernels(self) -> None:
        """The number of tokens picks the kernel. A run that is called exact must be float32."""
        few = ("--tag", "lang:de")
        for kind in ("f32", "bf16", "f16", "experts"):
            package = with_fault(kind, CAUSAL, self.work)
            self.harness.run(f"kernels/{kind}", "record", package)
            reference = ("--reference", self.harness.out / f"kernels/{kind}.json")
            for setting in ("ubatch=1", "ubatch=3", "ubatch=4", "ubatch=16", "logit_rows=32"):
                name = f"kernels/{kind}-{setting.replace('=', '-')}"
                run = self.on_gpu(name, package, "exact", *reference, *few, "--set", setting)
                said = run.report["runtime"]["partly_exact"]
                honest = run.code in (0, 1) and (bool(said) or run.drift <= devices.TRUE_FLOAT32)
                self.expect(honest, f"{kind} with {setting}: {run.drift:.1e}, {said or 'exact'}")

    def smollm2(self, bf16: Path) -> None:
        """As a decision model, against the reference that the CPUs' runs in references/ share."""
        f16, reference = with_fault("f16", bf16, self.work), ("--reference", SMOLLM2_REFERENCE)
        fast = self.on_gpu("smollm2/cuda-bf16-fast", bf16, "fast", *reference)
        exact = self.on_gpu("smollm2/cuda-bf16-exact", bf16, "exact", *reference)
        self.is_float32(exact, "SmolLM2 bf16")
        further = fast.code in (0, 1) and 10 * exact.drift < fast.drift < 1
        self.expect(further, f"SmolLM2 bf16: fast is further off, {fast.drift:.1e}, {replay(fast)}")
        plain = self.on_gpu("smollm2/cuda-f16-exact", f16, "exact", *reference)
        self.expect(
            "logit_rows=32" in plain.text, f"SmolLM2 f16 is partly exact: {plain.drift:.1e}"
        )
        rows = ("--set", "logit_rows=32")
        fixed = self.on_gpu("smollm2/cuda-f16-exact-rows", f16, "exact", *reference, *rows)
        self.is_float32(fixed, "SmolLM2 f16 with logit_rows=32")

    def smollm2_against_pytorch(self, bf16: Path, recorded: Path) -> None:
        """The package's GGUF alone, against the next tokens that PyTorch gave."""
        files = {kind: with_fault(kind, bf16, self.work) / "model.gguf" for kind in ("f16", "q8_0")}
        reference = ("--reference", recorded)
        run = self.on_gpu("pytorch/bf16", bf16 / "model.gguf", "exact", *reference)
        self.is_float32(run, "SmolLM2 bf16 against PyTorch")
        run = self.on_gpu("pytorch/f16", files["f16"], "exact", *reference)
        said = run.report["runtime"]["partly_exact"]
        honest = run.code in (0, 1) and (bool(said) or run.drift < TRUE_FLOAT32)
        self.expect(honest, f"SmolLM2 f16 against PyTorch: {run.drift:.1e}, {said or 'exact'}")
        why = self.on_gpu("pytorch/q8_0", files["q8_0"], "exact", *reference, command="explain")
        blamed = why.code == 1 and why.causes[:1] == ["weights"]
        self.expect(blamed, f"SmolLM2 q8_0 exits 1 at {why.drift:.1e}, for {why.causes}")

    def is_float32(self, run: Result, what: str) -> None:
        true = run.code == 0 and run.drift < TRUE_FLOAT32 and "partly exact" not in run.text
        self.expect(true, f"{what} is float32: {run.drift:.1e}, {replay(run)}")

    def bare(self, name: str, model: Path, *flags: Word) -> None:
        """A real model with no manifest, as a newcomer first runs it."""
        against = ("--against-float32", *flags)
        fast = self.on_gpu(f"{name}/cuda-fast", model, "fast", *against)
        exact = self.on_gpu(f"{name}/cuda-exact", model, "exact", *against)
        said = exact.report["runtime"]["partly_exact"]
        honest = exact.code == 0 and (bool(said) or exact.drift < TRUE_FLOAT32)
        self.expect(honest, f"{name}: {exact.drift:.1e}, {said or 'exact'}, {replay(exact)}")
        further = fast.code in (0, 1) and exact.drift < fast.drift < 1
        self.expect(further, f"{name}: fast is further off, {fast.drift:.1e}, {replay(fast)}")

    def base_encoder(self, package: Path) -> None:
        for precision in ("fast", "exact"):
            run = self.on_gpu(f"pytorch/base-{precision}", package, precision)
            quick = run.code in (0, 1) and run.report["latency_ms"]["replay"] < 2000
            self.expect(quick, f"base encoder {precision}: {run.drift:.1e}, {replay(run)}")
        self.expect(run.code == 0 and run.drift < TRUE_FLOAT32, "base encoder: exact is float32")


def replay(run: Result) -> str:
    return f"replayed in {run.report['latency_ms']['replay']:.0f} ms of {run.seconds:.1f} s"
