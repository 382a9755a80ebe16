"""Noise in the weights, in both formats."""

import re
from zlib import crc32

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from devtools.faults.errors import FaultError, first
from devtools.faults.gguf_file import GgufFile
from devtools.faults.onnx_file import OnnxFile, assign, linear_weights
from devtools.faults.registry import Details, gguf_fault, onnx_fault

RELATIVE_NOISE = 0.1


def with_noise(weight: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
    noise = np.random.default_rng(seed).standard_normal(weight.shape, dtype=np.float32)
    return weight + noise * np.float32(RELATIVE_NOISE * weight.std())


@onnx_fault("noisy-weights")
def add_noise_to_onnx(file: OnnxFile) -> None:
    """Adds 10% noise to every MatMul weight."""
    for seed, tensor in enumerate(linear_weights(file.graph)):
        assign(tensor, with_noise(numpy_helper.to_array(tensor), seed))


@gguf_fault("noisy-weights")
def add_noise_to_gguf(file: GgufFile) -> None:
    """Adds 10% noise to every matrix."""
    for name in file.tensors:
        weight = file.values(name)
        if weight.ndim == 2:
            file.store(name, with_noise(weight, crc32(name.encode())))


def with_noise_of_any_size(values: NDArray[np.float32], random: Generator) -> NDArray[np.float32]:
    size = 10 ** random.uniform(-2, -0.5) * max(values.std(), 0.1)
    return (values + size * random.standard_normal(values.shape)).astype(np.float32)


def layer_in(name: str) -> int | None:
    found = re.search(r"(?:blk|layers?)\.(\d+)", name)
    return int(found[1]) if found else None


@onnx_fault("one-noisy-tensor", seeded=True)
def add_noise_to_one_onnx_tensor(file: OnnxFile, random: Generator) -> Details:
    """Adds noise to a tensor that --seed chooses, and prints its name and layer."""
    tensors = [
        tensor
        for tensor in file.graph.initializer
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > 8
    ]
    if not tensors:
        raise FaultError("this model has no float32 weights")
    tensor = tensors[random.integers(len(tensors))]
    assign(tensor, with_noise_of_any_size(numpy_helper.to_array(tensor), random))
    named = tensor.name
    if named.startswith("onnx::"):
        # PyTorch's older exporter numbers its matrices, and names only their nodes.
        named = first((it.name for it in file.graph.node if named in it.input), f"use of {named}")
    return {"name": tensor.name, "layer": layer_in(named)}


@gguf_fault("one-noisy-tensor", seeded=True)
def add_noise_to_one_gguf_tensor(file: GgufFile, random: Generator) -> Details:
    """Adds noise to a tensor that --seed chooses, and prints its name and layer."""
    name = list(file.tensors)[random.integers(len(file.tensors))]
    file.store(name, with_noise_of_any_size(file.values(name), random))
    return {"name": name, "layer": layer_in(name)}
