"""Finds the device that was asked for, and sets its arithmetic."""

import platform
import sys
from importlib import metadata
from typing import Any

import torch

from worker_protocol import Failure, Json

LIBRARIES = ["transformers", "tokenizers", "sentence-transformers", "timm"]


def name_of(device: torch.device) -> str:
    """As a run's placement names it."""
    return f"{device.type.upper()}{'' if device.index is None else device.index}"


def wrong_device(message: str, advice: str) -> Failure:
    return Failure("not_as_asked", message, advice, kind="wrong_device")


def find_cuda(index: int) -> torch.device:
    if not torch.backends.cuda.is_built():
        message = f"cannot run on cuda:{index}: PyTorch {torch.__version__} was built without CUDA"
        raise wrong_device(message, f"install a CUDA build of torch for {sys.executable}")
    if index >= (count := torch.cuda.device_count()):
        raise wrong_device(
            f"cannot run on cuda:{index}: PyTorch finds {count or 'no'} NVIDIA GPU"
            + "s" * (count > 1),
            "check the driver and CUDA_VISIBLE_DEVICES; `driftgate doctor` lists the GPUs",
        )
    return torch.device("cuda", index)


def find(asked: str | Json) -> torch.device:
    if asked == "Cpu":
        return torch.device("cpu")
    if isinstance(asked, dict) and "Cuda" in asked:
        return find_cuda(asked["Cuda"])
    if asked == "Metal" and torch.backends.mps.is_available():
        return torch.device("mps", 0)
    message = "PyTorch cannot run on that device here"
    raise wrong_device(message, "for a checkpoint, use --device cpu or cuda, or metal on a Mac")


def installed(names: list[str]) -> Json:
    return {name: it.version for name in names for it in metadata.distributions(name=name)}


class Device:
    def __init__(self, setup: Json) -> None:
        self.torch = find(setup["device"])
        self.name = name_of(self.torch)
        torch.set_num_threads(setup["threads"])
        torch.set_grad_enabled(False)
        if (tf32 := setup["settings"]["tf32"]) != "auto" and self.torch.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32 == "on"

    def describe(self) -> Json:
        is_cuda = self.torch.type == "cuda"
        libraries = installed(LIBRARIES) | {"Python": platform.python_version()}
        if is_cuda:
            libraries |= {
                "CUDA": str(torch.version.cuda),
                "cuDNN": str(torch.backends.cudnn.version()),
            }
        return {
            "backend": f"pytorch {torch.__version__}",
            "library": sys.executable,
            "hardware": "cpu" if self.torch.type == "cpu" else "gpu",
            "device_name": torch.cuda.get_device_name(self.torch) if is_cuda else None,
            "libraries": libraries,
            "offers": [],
            "variables": {},
            "discrete": [],
        }

    def self_test(self) -> list[Any]:
        """The error of a float32 matmul against float64, and where it ran."""
        seeded = torch.Generator().manual_seed(0)
        left, right = (torch.randn(size, generator=seeded) for size in [(64, 256), (256, 128)])
        exact, observed = left.double() @ right.double(), left.to(self.torch) @ right.to(self.torch)
        error = (observed.cpu() - exact).abs().max() / exact.square().mean().sqrt()
        node = {"device": name_of(observed.device), "role": "work", "op": "matmul", "count": 1}
        matmul = {"weights": "F32", "error": error.nan_to_num(nan=1.0).item()}
        return [[matmul], {"expected": self.name, "nodes": [node]}]
