"""Builds tests/tools/dry_cuda.c under the name of each of NVIDIA's libraries."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from devtools.paths import ROOT, Word

SOURCE = ROOT / "tests/tools/dry_cuda.c"
LIBRARIES = [
    "cuda.so.1",
    "cudart.so.13",
    "cublas.so.13",
    "cublasLt.so.13",
    "curand.so.10",
    "cudnn.so.9",
]
PROVIDER = "libonnxruntime_providers_cuda.so"


def functions_called_by(library: Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", library], text=True)
    # ONNX Runtime looks cuDNN's up by name.
    looked_up = re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", library.read_bytes())
    return {*re.findall(r" ((?:__)?cu\w+)", listing), *map(bytes.decode, looked_up)}


def build(folder: Path, wheels: Path, backends: Sequence[Path]) -> Path:
    """`wheels` has CUDA's headers, and `backends` will load the result. Returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    headers = [f"-I{it}" for it in wheels.glob("nvidia-cuda-*/nvidia/*/include")]
    called = set[str]().union(*map(functions_called_by, backends))
    others = folder / "others.c"
    others.write_text(
        "".join(f"__attribute__((weak)) int {it}() {{ return 0; }}\n" for it in called)
    )
    for name in (f"lib{it}" for it in LIBRARIES):
        # NVIDIA gives each symbol its library's name as a version.
        options: list[Word] = [*headers, f"-Wl,-soname={name},--default-symver", "-O2"]
        command = ["cc", "-shared", "-fPIC", *options, SOURCE, others, "-o", folder / name]
        subprocess.run(command, check=True)
    return folder
