"""Write the real models of scripts/gpu-kit, with the references that a GPU is held to."""

import argparse
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools import graph_models
from devtools.bench import workloads
from devtools.converting import quietly
from devtools.paths import Word
from devtools.servers import Servers
from devtools.trials.gpu import install_wheel
from devtools.vision_exports import export_checkpoint

RESNET = "timm/resnet18.a1_in1k"


def write_models(driftgate: Path, target: Path) -> None:
    """Into the current folder."""

    def record(name: str, checkpoint: Word, *flags: Word) -> None:
        output = ["--output", f"references/{name}.json", "--python", sys.executable]
        quietly(driftgate, "record", checkpoint, *flags, *output)

    cache = target / "bench/models"
    cache.mkdir(parents=True, exist_ok=True)
    quantized = workloads.quantized_smollm2(cache, "q4_k_m", Servers(target))
    for file in (quantized, workloads.smollm2(cache, "bf16")):
        shutil.copy(file, ".")
    quietly(driftgate, "init", quantized.name, "--gate", "q4_k_m")
    quietly(driftgate, "approve")
    record("smollm2", f"hf:{workloads.SMOLLM2}")

    shutil.copytree(workloads.minilm(cache), "minilm", ignore=shutil.ignore_patterns(".cache"))
    record("minilm", "minilm/model.safetensors")

    export_checkpoint(RESNET, Path("resnet"))
    with TemporaryDirectory() as photos:
        for file in graph_models.photograph_files(target / "wheels"):
            shutil.copy(file, photos)
        record("resnet", f"hf:{RESNET}", "--requests", photos)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-kit", description=__doc__)
    parser.add_argument("--kit", type=Path, required=True)
    parser.add_argument("--target", type=Path, required=True)
    arguments = parser.parse_args()
    models = arguments.kit / "models"
    shutil.rmtree(models, ignore_errors=True)
    models.mkdir()
    with TemporaryDirectory() as folder, chdir(models):
        write_models(install_wheel(arguments.kit, Path(folder)), arguments.target)


if __name__ == "__main__":
    main()
