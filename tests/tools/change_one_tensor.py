"""change_one_tensor.py FILE SEED: adds noise to one tensor, chosen at random, and prints it."""

import json
import re
import sys

import numpy as np
import onnx
from gguf import GGUFReader
from onnx import numpy_helper

path, random = sys.argv[1], np.random.default_rng(int(sys.argv[2]))


def noisy(values):
    size = 10 ** random.uniform(-2, -0.5) * max(values.std(), 0.1)
    return (values + size * random.standard_normal(values.shape)).astype(np.float32)


if path.endswith(".gguf"):
    tensors = GGUFReader(path, "r+").tensors
    tensor = tensors[random.integers(len(tensors))]
    tensor.data[...] = noisy(tensor.data)
    witness = tensor.name
else:
    model = onnx.load(path)
    tensors = [it for it in model.graph.initializer if it.data_type == 1 and np.prod(it.dims) > 8]
    tensor = tensors[random.integers(len(tensors))]
    tensor.CopyFrom(numpy_helper.from_array(noisy(numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, path)
    # PyTorch's older exporter numbers its matrices, and names only their nodes.
    reader = next(node for node in model.graph.node if tensor.name in node.input)
    witness = reader.name if tensor.name.startswith("onnx::") else tensor.name

layer = re.search(r"(?:blk|layers?)\.(\d+)", witness)
print(json.dumps({"name": tensor.name, "layer": layer and int(layer[1])}))
