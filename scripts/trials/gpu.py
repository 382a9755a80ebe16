"""Assert on a real GPU what the docs claim of one, and save the runs."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from devices import Absence, DeviceChecks, Subject, on_vulkan, unloadable
from harness import CAUSAL, ENCODER, Harness, Result, Word, derive

PROFILES = {"encoder": ENCODER, "causal": CAUSAL}
# On real models, which are deeper than the examples.
TRUE_FLOAT32 = 1e-4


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
    """What only CUDA has: TF32, cuBLAS and several cards."""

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
        self.expect(doctor.text.count("narrowed: TF32") >= 2, "doctor sees TF32 in both runtimes")
        absent = self.harness.run("absent", "check", CAUSAL, "--device", "cuda:999")
        self.refused(absent, "a card that is not there", "cuda:999")
        every = self.harness.run("cards", "check", CAUSAL, ENCODER, "--device", "cuda:all")
        runs = list((self.harness.out / "cards.json").glob("*.cuda0.json"))
        self.expect(every.code == 0 and len(runs) == 2, "cuda:all gives a run for each card")

    def tf32(self, name: str, package: Path) -> None:
        fast = self.on_gpu(f"{name}/cuda-fast", package, "fast")
        env = {"NVIDIA_TF32_OVERRIDE": "1"}
        exact = self.on_gpu(f"{name}/cuda-exact-override", package, "exact", env=env)
        self.expect(exact.dp < TRUE_FLOAT32, f"{name}: exact under {env}, {exact.dp:.1e}")
        further = fast.code in (0, 1) and 10 * exact.dp < fast.dp < 1
        self.expect(further, f"{name}: fast is further off, {fast.dp:.1e}")
        probed = self.on_gpu(f"{name}/probe", package, "exact", "--set", "tf32=on")
        self.refused(probed, f"{name}: exact with TF32 forced on", "probe")
        why = self.on_gpu(
            f"{name}/explain", package, "fast", "--tolerance", "5e-5", command="explain"
        )
        blamed = why.causes[:1] == ["arithmetic"] and "TF32" in why.text and bool(why.cure)
        self.expect(blamed, f"{name}: explain blames TF32, and cures it with {why.cure}")

    def smollm2(self, bf16: Path) -> None:
        """First against PyTorch's answers, then on our own requests, for runs that can be kept."""
        packages = {"bf16": bf16} | {
            kind: derive(kind, bf16, self.work) for kind in ("f16", "q8_0")
        }
        for kind, more in (("bf16", ()), ("f16", ("--set", "logit_rows=32"))):
            exact = self.on_gpu(f"pytorch/{kind}", packages[kind], "exact", *more)
            self.expect(exact.dp < TRUE_FLOAT32, f"SmolLM2 {kind} exact {more}: {exact.dp:.1e}")
        plain = self.on_gpu("pytorch/f16-plain", packages["f16"], "exact")
        self.expect("partly exact" in plain.text, f"SmolLM2 f16 is partly exact: {plain.dp:.1e}")
        why = self.on_gpu("pytorch/q8_0", packages["q8_0"], "exact", command="explain")
        blamed = why.code == 1 and why.causes[:1] == ["weights"]
        self.expect(blamed, f"SmolLM2 q8_0 exits 1 at {why.dp:.1e}, for {why.causes}")

        requests = ENCODER.parents[1] / "fixtures/requests.jsonl"
        recorded = self.harness.run(
            "smollm2/float32", "record", bf16, "--requests", requests, "--label", "cpu-float32"
        )
        self.expect(recorded.code == 0, "SmolLM2 is recorded at float32 on the CPU")
        reference = ("--reference", self.harness.out / "smollm2/float32.json")
        self.harness.run("smollm2/cpu-bf16", "check", bf16, "--label", "cpu-bf16", *reference)
        for precision in ("fast", "exact"):
            run = self.on_gpu(f"smollm2/cuda-bf16-{precision}", bf16, precision, *reference)
            self.expect(run.code in (0, 1), f"SmolLM2 {precision}: {run.dp:.1e}, {replay(run)}")

    def base_encoder(self, package: Path) -> None:
        for precision in ("fast", "exact"):
            run = self.on_gpu(f"pytorch/base-{precision}", package, precision)
            quick = run.code in (0, 1) and run.report["latency_ms"]["replay"] < 2000
            self.expect(quick, f"base encoder {precision}: {run.dp:.1e}, {replay(run)}")
        self.expect(run.code == 0 and run.dp < TRUE_FLOAT32, "base encoder: exact is float32")


def replay(run: Result) -> str:
    return f"replayed in {run.report['latency_ms']['replay']:.0f} ms of {run.seconds:.1f} s"


def check_cuda(harness: Harness, work: Path, arguments: argparse.Namespace) -> None:
    for subject in on_cuda(work):
        DeviceChecks(harness, work, subject).all()
    check = CudaChecks(harness, work)
    check.host()
    for name, package in PROFILES.items():
        check.tf32(name, package)
    if arguments.base_encoder:
        check.base_encoder(arguments.base_encoder)
    if arguments.smollm2:
        check.smollm2(arguments.smollm2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "vulkan"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("target/gpu-check"), help="for the runs")
    parser.add_argument("--smollm2", type=Path, help="CUDA: a package of SmolLM2 in BF16")
    parser.add_argument("--base-encoder", type=Path, help="CUDA: a package of a base-size encoder")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out, verbose=True)
    with TemporaryDirectory() as folder:
        work = Path(folder)
        if arguments.device == "cuda":
            check_cuda(harness, work, arguments)
        else:
            DeviceChecks(harness, work, on_vulkan("gpu", work)).all()
    harness.finish()


if __name__ == "__main__":
    main()
