"""Assert on a real GPU what the docs claim of one. Each run is saved as soon as it ends."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from unittest.mock import patch
from zipfile import ZipFile

from devtools.paths import ROOT
from devtools.trials import dry_cuda
from devtools.trials.cuda import CudaChecks
from devtools.trials.cuda_dispatch import DispatchChecks
from devtools.trials.devices import FEW, DeviceChecks, first_on_loader_path, on_vulkan, on_webgpu
from devtools.trials.gpu_models import ModelChecks
from devtools.trials.harness import Harness

STAGES = ["quick", "cuda", "cuda-models", "vulkan", "vulkan-models", "webgpu"]
CUDA_BACKEND = "libggml-cuda.so"


def find_in(kit: Path, pattern: str) -> Path:
    for found in kit.glob(pattern):
        return found
    raise FileNotFoundError(f"{kit} has no {pattern}: scripts/gpu-kit makes it")


def install_wheel(kit: Path, prefix: Path) -> Path:
    """As pip lays it out, on a host that may have no pip. Returns the binary."""
    ZipFile(find_in(kit, "wheel/driftgate-*.whl")).extractall(prefix)
    data = next(prefix.glob("driftgate-*.data"))
    (data / "data/lib").rename(prefix / "lib")
    binary = (data / "scripts").rename(prefix / "bin") / "driftgate"
    binary.chmod(0o755)
    return binary


@dataclass
class Stages:
    harness: Harness
    work: Path
    arguments: argparse.Namespace

    def __post_init__(self) -> None:
        self.kit: Path = self.arguments.kit.absolute()
        self.is_rehearsal = bool(self.arguments.rehearse)
        self.hardware: Literal["software", "gpu"] = "software" if self.is_rehearsal else "gpu"
        self.consent = ["--allow-software-device"] if self.is_rehearsal else []

    def unpacked(self, pattern: str) -> Path:
        wheel = find_in(self.kit, pattern)
        if not (folder := self.work / wheel.stem).exists():
            ZipFile(wheel).extractall(folder)
        return folder

    def can_plant_faults(self) -> None:
        """The host's Python has NumPy, onnx and onnxruntime, and the kit has the rest."""
        os.environ["PYTHONPATH"] += f":{self.unpacked('python/gguf-*.whl')}"

    def models_on(self, device: str) -> ModelChecks:
        consent = self.consent if device == "vulkan" else []
        models = find_in(self.kit, "models")
        return ModelChecks(self.harness, self.work, models, ["--device", device, *consent])

    def quick(self) -> None:
        """It needs only the wheel, a Vulkan loader and Python's standard library."""
        checks = DeviceChecks(self.harness, self.work, on_vulkan(self.hardware, self.work, FEW))
        first = [checks.passes, checks.exact, checks.layer_on_cpu]
        self.harness.attempt(*first, checks.execution_paths, checks.doctor, checks.cpu_run)

    def vulkan(self) -> None:
        self.can_plant_faults()
        checks = DeviceChecks(self.harness, self.work, on_vulkan(self.hardware, self.work, FEW))
        checks.all()
        checks.weight_types()

    def vulkan_models(self) -> None:
        self.can_plant_faults()
        self.models_on("vulkan").quantized()

    def webgpu(self) -> None:
        self.can_plant_faults()
        os.environ["ORT_DYLIB_PATH"] = str(self.unpacked("webgpu/onnxruntime_webgpu-*.whl"))
        DeviceChecks(self.harness, self.work, on_webgpu(self.hardware, self.work, FEW)).all()

    def cuda(self) -> None:
        self.set_up_cuda()
        checks = CudaChecks(self.harness, self.work)
        checks.all()
        if self.is_rehearsal:
            DispatchChecks(checks).all()

    def cuda_models(self) -> None:
        self.set_up_cuda()
        checks = self.models_on("cuda")
        # PyTorch's own CUDA libraries do not load on the stand-in.
        torch = replace(checks, target=["--device", "cpu"]) if self.is_rehearsal else checks
        steps = [checks.quantized, checks.bf16, checks.embedder, checks.image_classifier]
        self.harness.attempt(*steps, torch.checkpoint, checks.other_weight_types)
        packages = {"smollm2": checks.decisions, "base_encoder": checks.base_encoder}
        for name, check in packages.items():
            if package := getattr(self.arguments, name):
                self.harness.attempt(partial(check, package))
            else:
                self.harness.say(f"not run what needs --{name.replace('_', '-')}")

    def set_up_cuda(self) -> None:
        self.can_plant_faults()
        # A CUDA bundle has both runtimes, and its caller has set the loader's path.
        if "DRIFTGATE" in os.environ:
            return
        runtime = self.unpacked("cuda/onnxruntime_gpu-*.whl") / "onnxruntime/capi"
        os.environ["ORT_DYLIB_PATH"] = str(runtime)
        backends = self.harness.binary.parents[1] / "lib/driftgate"
        # If it does not build, ONNX Runtime is still worth checking.
        self.harness.attempt(partial(self.add_cuda_backend, backends))
        if self.is_rehearsal:
            users = [*backends.glob(CUDA_BACKEND), runtime / dry_cuda.PROVIDER]
            folders = [dry_cuda.build(self.work / "dry", self.arguments.rehearse / "wheels", users)]
            self.harness.computes = False
        else:
            # PyTorch's wheels bring CUDA and cuDNN.
            folders = list(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))
        os.environ |= first_on_loader_path(*folders)

    def add_cuda_backend(self, backends: Path) -> None:
        """Built once. A rehearsal's has no device code, so it is kept away from the kit."""
        target: Path | None = self.arguments.rehearse
        folder = target / "gpu-rehearsal" if target else self.kit / "cuda"
        if not (folder / CUDA_BACKEND).exists():
            shutil.unpack_archive(find_in(self.kit, "cuda/llama.cpp.tar.xz"), self.work)
            subprocess.run(
                [ROOT / "scripts/cuda-backend", self.work / "llama.cpp", folder], check=True
            )
        shutil.copy(folder / CUDA_BACKEND, backends)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    add("--kit", type=Path, default=Path("dist/gpu-kit"), help="from scripts/gpu-kit")
    add("--out", type=Path, default=Path("target/gpu-check"), help="gets a folder for each stage")
    add("--smollm2", type=Path, help="for cuda-models: a decision package of SmolLM2 in BF16")
    add("--base-encoder", type=Path, help="for cuda-models: a package of a base-size encoder")
    add("--rehearse", type=Path, metavar="TARGET", help="scripts/gpu-rehearsal passes this")
    add("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(unknown)}")
    has_packages = arguments.smollm2 or arguments.base_encoder
    if has_packages and "cuda-models" not in (arguments.stages or STAGES):
        parser.error("--smollm2 and --base-encoder are only for the stage cuda-models")
    return arguments


def run_stage(stage: str, binary: Path, work: Path, arguments: argparse.Namespace) -> bool:
    began, out = time.monotonic(), arguments.out.absolute() / stage
    shutil.rmtree(out, ignore_errors=True)
    harness = Harness(binary, out, arguments.verbose)
    harness.say(f"== {stage}{', rehearsed without a GPU' if arguments.rehearse else ''}")
    with patch.dict(os.environ):
        harness.attempt(getattr(Stages(harness, work, arguments), stage.replace("-", "_")))
    harness.say(f"{stage} took {time.monotonic() - began:.0f} s")
    return harness.conclude()


def main() -> None:
    arguments = parse_arguments()
    with TemporaryDirectory() as folder:
        work, named = Path(folder), os.environ.get("DRIFTGATE")
        binary = Path(named) if named else install_wheel(arguments.kit, work / "driftgate")
        passed = [run_stage(it, binary, work, arguments) for it in arguments.stages or STAGES]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
