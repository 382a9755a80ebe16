"""The checks that only CUDA has, on the small models in this repository."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from devtools.paths import CAUSAL, ENCODER, MODELS, ROOT, Word
from devtools.trials import devices
from devtools.trials.devices import FEW, Absence, DeviceChecks, Subject, unloadable
from devtools.trials.harness import Harness, Result, with_fault

# The limits on drift from a whole model in float32, and from one that has 16-bit matmuls.
TRUE_FLOAT32, REDUCED_PRECISION = 1e-4, 5e-2
PACKAGES = {"encoder": ENCODER, "causal": CAUSAL}
DECODER = MODELS / "next-token.gguf"
AGAINST_PYTORCH = ("--reference", MODELS / "next-token.jsonl.gz")

# The number of tokens picks the kernel.
KERNEL_SETTINGS = ("ubatch=1", "ubatch=3", "ubatch=4", "ubatch=16", "ubatch=2048", "logit_rows=32")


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


def has_tf32(run: Result) -> bool:
    return float(run.report["runtime"]["libraries"]["compute capability"]) >= 8


@dataclass
class CudaChecks:
    harness: Harness
    work: Path

    def all(self) -> None:
        self.harness.attempt(self.graphs)
        for subject in on_cuda(self.work):
            DeviceChecks(self.harness, self.work, subject).all()
        for name in PACKAGES:
            self.harness.attempt(partial(self.tf32, name), partial(self.keep_runs, name))
        self.harness.attempt(self.host, self.kernels, self.convolutions, self.keep_placements)

    def on_gpu(
        self,
        name: str,
        model: Path,
        precision: str,
        *more: Word,
        command: str = "check",
        env: Mapping[str, str] | None = None,
    ) -> Result:
        target = ["--device", "cuda", "--precision", precision, "--label", Path(name).name]
        return self.harness.run(name, command, model, *target, *more, env=env)

    @cached_property
    def has_tf32(self) -> bool:
        return has_tf32(self.on_gpu("capability", ENCODER, "exact", *FEW))

    def graphs(self) -> None:
        """A small model has crashed with them on an H200. If one does, its advice must work."""
        crashed = False
        models: dict[str, list[Word]] = {"causal": [CAUSAL], "decoder": [DECODER, *AGAINST_PYTORCH]}
        for name, words in models.items():
            check = ["check", *words, "--device", "cuda"]
            on = self.harness.run(f"graphs/{name}-on", *check, "--set", "cuda_graphs=on")
            advised = on.code == 5 and "--set cuda_graphs=off" in on.text
            outcome = "crashes, and names them" if advised else f"passes, {on.drift:.1e}"
            self.harness.expect(advised or on.code == 0, f"{name} with CUDA graphs {outcome}", on)
            off = self.harness.run(f"graphs/{name}-off", *check, "--set", "cuda_graphs=off")
            self.harness.expect(off.code == 0, f"{name} passes without them, {off.drift:.1e}", off)
            crashed |= advised
        if crashed:
            self.harness.say("The other checks follow that advice: GGML_CUDA_DISABLE_GRAPHS=1")
            self.harness.variables["GGML_CUDA_DISABLE_GRAPHS"] = "1"

    def host(self) -> None:
        harness = self.harness
        doctor = harness.run("doctor", "doctor", "--device", "cuda")
        seen = doctor.text.count("reduced precision: TF32")
        claim = f"doctor sees TF32 in {'both runtimes' if self.has_tf32 else 'neither runtime'}"
        harness.judge(seen == 2 * self.has_tf32, claim, doctor)
        absent = harness.run("absent", "check", CAUSAL, "--device", "cuda:999")
        harness.refused(absent, "a GPU that is not there", "cuda:999")
        every = harness.run("all-gpus", "check", CAUSAL, ENCODER, "--device", "cuda:all")
        runs = list((harness.out / "all-gpus.json").glob("*.cuda0.json"))
        harness.expect(every.code == 0, "cuda:all passes", every)
        harness.judge(len(runs) == 2, "it gives a run for each GPU", every)
        chosen = harness.run("gpu", "check", CAUSAL, "--device", "gpu")
        device = chosen.report["runtime"]["device"]
        harness.judge(device == "cuda:0", f"gpu takes {device}", chosen)
        harness.expect(chosen.code == 0, "and passes on it", chosen)

    def tf32(self, name: str) -> None:
        harness, package = self.harness, PACKAGES[name]
        fast = self.on_gpu(f"{name}/cuda-fast", package, "fast")
        env = {"NVIDIA_TF32_OVERRIDE": "1"}
        exact = self.on_gpu(f"{name}/cuda-exact", package, "exact", env=env)
        claim = f"{name}: exact under {env}, {exact.drift:.1e}"
        harness.expect(exact.code == 0 and exact.drift < TRUE_FLOAT32, claim, exact)
        forced = self.on_gpu(f"{name}/self-test", package, "exact", "--set", "tf32=on")
        if not self.has_tf32:
            claim = f"{name}: with no TF32, fast is float32 too, {fast.drift:.1e}"
            harness.expect(fast.code == 0 and fast.drift <= TRUE_FLOAT32, claim, fast)
            harness.expect(forced.code == 0, f"{name}: tf32=on changes nothing", forced)
            return
        further = fast.code in (0, 1) and 10 * exact.drift < fast.drift < 1
        harness.expect(further, f"{name}: fast is further off, {fast.drift:.1e}", fast)
        harness.refused(forced, f"{name}: exact with TF32 forced on", "self-test")
        strict = ("--tolerance", "5e-5", "--layers")
        why = self.on_gpu(f"{name}/explain", package, "fast", *strict, command="explain")
        blamed = why.causes[:1] == ["arithmetic"] and "TF32" in why.text and bool(why.fix)
        harness.expect(blamed, f"{name}: explain blames TF32, and fixes it with {why.fix}", why)
        first = why.first_layer
        claim = f"{name}: TF32's error starts at {first.get('name')}"
        harness.expect(first.get("layer") == 0, claim, why)

    def weight_types(self) -> list[str]:
        # With no TF32, the host reads which experts the GPU chose, and the stand-in chooses none.
        has_experts = self.harness.computes or self.has_tf32
        return ["f32", "bf16", "f16", *(["experts"] if has_experts else [])]

    def with_weights(self, kind: str) -> tuple[Path, list[Word]]:
        """The causal package, and the flags that hold it to float32 on the same weights."""
        package = with_fault(kind, CAUSAL, self.work)
        return package, [*self.harness.own_reference(package), "--tag", "json"]

    def kernels(self) -> None:
        """A run that is called exact must be float32."""
        for kind in self.weight_types():
            package, against = self.with_weights(kind)
            for setting in KERNEL_SETTINGS:
                name = f"kernels/{kind}-{setting.replace('=', '-')}"
                run = self.on_gpu(name, package, "exact", *against, "--set", setting)
                honest = run.drift <= (
                    REDUCED_PRECISION if run.partly_exact else devices.TRUE_FLOAT32
                )
                claim = f"{kind} with {setting}: {run.drift:.1e}, {run.partly_exact or 'exact'}"
                self.harness.expect(run.code in (0, 1) and honest, claim, run)

    def convolutions(self) -> None:
        model = ROOT / "fixtures/vision/classify"
        against: list[Word] = ["--reference", model.with_suffix(".json"), "--tolerance", "1e-4"]
        run = self.on_gpu("images/exact", model, "exact", *against)
        self.harness.expect(run.code == 0, f"a ResNet matches PyTorch: {run.drift:.1e}", run)
        without = unloadable(self.work, "libcudnn.so.9", "libcudnn.so")
        run = self.on_gpu("images/no-cudnn", model, "exact", *against, env=without)
        self.harness.refused(run, "a ResNet with cuDNN out of reach", "needs cuDNN")

    def keep_runs(self, name: str) -> None:
        """With their drift report, laid out as they would be in the repository."""
        kept = self.harness.out / "repository/references/cuda" / name
        kept.mkdir(parents=True)
        self.harness.run(f"{name}/cpu", "check", PACKAGES[name], "--label", "cpu")
        labels = ("cpu", "cuda-fast", "cuda-exact")
        runs = [shutil.copy(self.harness.out / name / f"{it}.json", kept) for it in labels]
        reports: list[Word] = ["--markdown", kept / "report.md", "--html", kept / "report.html"]
        fleet = self.harness.run(f"{name}/fleet", "diff", PACKAGES[name], *runs, *reports)
        self.harness.expect(fleet.code == 0, f"{name}: diff passes the GPU and the CPU", fleet)

    def keep_placements(self) -> None:
        kept = self.harness.out / "repository/fixtures/placement"
        kept.mkdir(parents=True)
        runs = ["encoder/fast", "encoder/cpu-only-node"]
        for name in [*runs, "causal/fast", "causal/layer-on-cpu", "causal/scaled-lookup"]:
            placement = json.loads((self.harness.out / f"{name}.json").read_text())["placement"]
            (kept / f"run-cuda-{name.replace('/', '-')}.json").write_text(json.dumps(placement))
