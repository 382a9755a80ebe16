"""Real models for the task `tensors`: each one's graph, its inputs, and its own framework.

Run as a module, this is the `--command` that answers with that framework.
"""

import pickle
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

RESNET, WAV2VEC2 = "microsoft/resnet-50", "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16_000
Model = Callable[[dict[str, NDArray[Any]]], dict[str, Any]]


def pytorch_model(repository: str) -> "torch.nn.Module":
    from transformers import AutoModelForCTC, AutoModelForImageClassification

    kind = AutoModelForImageClassification if repository == RESNET else AutoModelForCTC
    return kind.from_pretrained(repository).requires_grad_(False)


def export(repository: str, graph: Path) -> Path:
    """With `torch.onnx.export`, as a bare file."""
    import torch

    name, example, axes = {
        RESNET: ("pixel_values", torch.zeros(2, 3, 224, 224), {0: "batch"}),
        WAV2VEC2: ("input_values", torch.zeros(2, SAMPLE_RATE), {0: "batch", 1: "samples"}),
    }[repository]
    if not graph.exists():
        graph.parent.mkdir(parents=True, exist_ok=True)
        names: dict[str, Any] = {"input_names": [name], "output_names": ["logits"]}
        names["dynamic_axes"] = {
            name: axes,
            "logits": {it: f"{axes[it]}_out" if it else "batch" for it in axes},
        }
        torch.onnx.export(pytorch_model(repository), (example,), graph, dynamo=False, **names)
    return graph


def photograph_files(wheels: Path) -> list[Path]:
    return sorted(next(wheels.glob("scikit-image==*")).glob("skimage/data/*.[pj][np]g"))


def photographs(wheels: Path) -> dict[str, NDArray[np.float32]]:
    """The pictures in scikit-image's wheel, as ResNet's own processor gives them."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(RESNET, use_fast=False)
    images = {file.stem: Image.open(file).convert("RGB") for file in photograph_files(wheels)}
    return {name: processor(it, return_tensors="np").pixel_values for name, it in images.items()}


def vowels(seed: int, seconds: float) -> NDArray[np.float32]:
    """Synthetic speech: a gliding pitch through three formants, in syllables, over faint noise."""
    random, time = np.random.default_rng(seed), np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = random.uniform(90, 220) * (1 + 0.15 * np.sin(2 * np.pi * random.uniform(1, 3) * time))
    phase, sound = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE, np.zeros_like(time)
    syllable = (4 * time).astype(int)
    formants = random.uniform([300, 900, 2300], [800, 2200, 3000], (syllable[-1] + 1, 3))[syllable]
    for harmonic in range(1, 35):
        gain = (1 / (1 + ((harmonic * pitch[:, None] - formants) / 90) ** 2)).sum(axis=1)
        sound += gain * np.sin(harmonic * phase) / harmonic**0.5
    sound *= np.sin(4 * np.pi * time) ** 2
    return (0.3 * sound + random.normal(0, 0.003, time.size)).astype(np.float32)


def transformers_framework(repository: str) -> Model:
    import torch

    model = pytorch_model(repository)
    return lambda inputs: {"logits": model(*map(torch.from_numpy, inputs.values())).logits}


def silero_framework(script: str) -> Model:
    import torch

    # The outer module keeps the state itself, where the graph takes and gives it.
    model = torch.jit._serialization.load(script)._model

    def run(inputs: dict[str, NDArray[Any]]) -> dict[str, Any]:
        outputs = model(torch.from_numpy(inputs["input"]), torch.from_numpy(inputs["state"]))
        return dict(zip(["output", "stateN"], (it.detach() for it in outputs), strict=True))

    return run


def sklearn_framework(file: str) -> Model:
    model = pickle.loads(Path(file).read_bytes())
    return lambda inputs: {
        "output_label": model.predict(inputs["X"]),
        "output_probability": model.predict_proba(inputs["X"]),
    }


if __name__ == "__main__":
    from array_protocol import serve_arrays

    framework, source = sys.argv[1:]
    load, library = {
        "transformers": (transformers_framework, "torch"),
        "silero": (silero_framework, "torch"),
        "sklearn": (sklearn_framework, "scikit-learn"),
    }[framework]
    serve_arrays(lambda: (load(source), {library: metadata.version(library), "device": "cpu"}))
