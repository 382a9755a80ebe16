"""Runs a test's Python statements, which write small graphs and arrays into the current folder."""

import sys
from pathlib import Path

import numpy as np
import onnx

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> graph '


def graph(name, text, **weights):
    """`text` is in ONNX's own syntax."""
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(it, n) for n, it in weights.items())
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, name)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


def test_data(folder, **sides):
    Path(folder).mkdir(parents=True)
    for side, arrays in sides.items():
        for index, array in enumerate(arrays):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), f"{folder}/{side}_{index}.pb")


random = np.random.default_rng(0)
exec(sys.argv[1])
