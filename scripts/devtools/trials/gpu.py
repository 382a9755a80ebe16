"""Assert on a real GPU what the docs claim of one, and save the runs."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.paths import CAUSAL, ENCODER
from devtools.trials.cuda import CudaChecks, on_cuda
from devtools.trials.devices import DeviceChecks, on_vulkan, on_webgpu
from devtools.trials.harness import Harness


def check_cuda(harness: Harness, work: Path, arguments: argparse.Namespace) -> None:
    for subject in on_cuda(work):
        DeviceChecks(harness, work, subject).all()
    check = CudaChecks(harness, work)
    check.host()
    check.tf32("encoder", ENCODER)
    check.tf32("causal", CAUSAL)
    check.kernels()
    if arguments.base_encoder:
        check.base_encoder(arguments.base_encoder)
    if arguments.smollm2:
        check.smollm2(arguments.smollm2)
        check.bare("next-token", arguments.smollm2 / "model.gguf")
        if arguments.pytorch_reference:
            check.smollm2_against_pytorch(arguments.smollm2, arguments.pytorch_reference)
    if arguments.minilm:
        check.bare("minilm", arguments.minilm, "--task", "embed", "--pooling", "mean")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "vulkan", "webgpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("target/gpu-check"), help="for the runs")
    parser.add_argument("--smollm2", type=Path, help="CUDA: a package of SmolLM2 in BF16")
    parser.add_argument(
        "--pytorch-reference",
        type=Path,
        help="with --smollm2: smollm2/pytorch.json, from scripts/test-hub-models",
    )
    parser.add_argument("--base-encoder", type=Path, help="CUDA: a package of a base-size encoder")
    parser.add_argument("--minilm", type=Path, help="CUDA: the folder of Xenova/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out, verbose=True)
    with TemporaryDirectory() as folder:
        work = Path(folder)
        if arguments.device == "cuda":
            check_cuda(harness, work, arguments)
        else:
            subject = on_vulkan if arguments.device == "vulkan" else on_webgpu
            DeviceChecks(harness, work, subject("gpu", work)).all()
    harness.finish()


if __name__ == "__main__":
    main()
