"""Changes to the graph of an encoder-markers package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

from devtools.faults.noise import with_noise
from devtools.faults.package import DeriveError, Package

BLOCK = 32


def linear_weights(graph: GraphProto) -> list[TensorProto]:
    """The float32 matrices that MatMul nodes multiply by, in the order of first use."""
    matrices = {
        tensor.name: tensor
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT
    }
    operands = dict.fromkeys(node.input[1] for node in graph.node if node.op_type == "MatMul")
    weights = [matrices[name] for name in operands if name in matrices]
    if not weights:
        raise DeriveError("no MatMul of this graph takes a float32 initializer")
    return weights


def assign(tensor: TensorProto, values: NDArray[np.float32]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def round_to_int8(tensor: TensorProto) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Symmetric, with one scale per column."""
    weight = numpy_helper.to_array(tensor)
    peaks = np.abs(weight).max(axis=0)
    scales = np.where(peaks > 0, peaks / 127, 1).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


def store_as_int8(graph: GraphProto) -> None:
    for tensor in linear_weights(graph):
        name = tensor.name
        integers, scales = round_to_int8(tensor)
        inputs = [f"{name}.int8", f"{name}.scale"]
        tensor.CopyFrom(numpy_helper.from_array(integers, inputs[0]))
        graph.initializer.append(numpy_helper.from_array(scales, inputs[1]))
        node = helper.make_node("DequantizeLinear", inputs, [name], f"{name}.dequantize", axis=1)
        graph.node.insert(0, node)


def store_rounded(graph: GraphProto) -> None:
    for tensor in linear_weights(graph):
        integers, scales = round_to_int8(tensor)
        assign(tensor, integers.astype(np.float32) * scales)


def plant_nan(graph: GraphProto) -> None:
    # In the last matrix, past any softmax kernel that might clamp it away.
    tensor = linear_weights(graph)[-1]
    weight = numpy_helper.to_array(tensor).copy()
    weight[0, 0] = np.nan
    assign(tensor, weight)


def add_noise(graph: GraphProto) -> None:
    for seed, tensor in enumerate(linear_weights(graph)):
        assign(tensor, with_noise(numpy_helper.to_array(tensor), seed))


def change_weights(change: Callable[[GraphProto], None], package: Package) -> None:
    model = onnx.load(package.path("weights"))
    change(model.graph)
    if any(node.domain == "com.microsoft" for node in model.graph.node):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    save(model, package)


def save(model: onnx.ModelProto, package: Package) -> None:
    path, entry = package.path("weights"), package.manifest["weights"]
    for old in entry.get("data", []):
        (package.folder / old["path"]).unlink()
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    entry["data"] = [{"path": f"{entry['path']}.data"}]


def quantize_activations(package: Package) -> None:
    path = package.path("weights")
    # The full range is what saturates on x86 processors without VNNI.
    quantize_dynamic(
        onnx.load(path),
        path,
        op_types_to_quantize=["MatMul"],
        weight_type=QuantType.QInt8,
        reduce_range=False,
    )
    save(onnx.load(path), package)


def insert_after_softmax(
    make_nodes: Callable[[str, str], list[NodeProto]], package: Package
) -> None:
    """`make_nodes` gets the names of its first input and its last output."""
    path = package.path("weights")
    model = onnx.load(path, load_external_data=False)
    nodes = model.graph.node
    index = next((i for i, node in enumerate(nodes) if node.op_type == "Softmax"), None)
    if index is None:
        raise DeriveError("this graph has no Softmax to put the nodes after")
    result = nodes[index].output[0]
    nodes[index].output[0] = f"{result}.plain"
    for node in reversed(make_nodes(f"{result}.plain", result)):
        nodes.insert(index + 1, node)
    path.write_bytes(model.SerializeToString())


def cpu_only_nodes(weights: str, result: str) -> list[NodeProto]:
    """Sinh and Asinh have no CUDA kernels, and cancel on a softmax's values of 0 to 1."""
    return [
        helper.make_node("Sinh", [weights], [f"{result}.sinh"], "cpu_only_sinh"),
        helper.make_node("Asinh", [f"{result}.sinh"], [result], "cpu_only_asinh"),
    ]


def nan_guard(weights: str, result: str) -> list[NodeProto]:
    """As PyTorch exports attention. IsNaN has no WebGPU kernel."""
    zero, is_nan = f"{result}.zero", f"{result}.is_nan"
    return [
        helper.make_node("Constant", [], [zero], "nan_guard_zero", value_float=0.0),
        helper.make_node("IsNaN", [weights], [is_nan], "nan_guard_test"),
        helper.make_node("Where", [is_nan, zero, weights], [result], "nan_guard_where"),
    ]


def drop_node_names(package: Package) -> None:
    """As some exporters leave them. A Constant goes first, which the runtime does not count."""
    path = package.path("weights")
    model = onnx.load(path, load_external_data=False)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["unused"], value_float=0.0))
    for node in model.graph.node:
        node.name = ""
    path.write_bytes(model.SerializeToString())


def halve_if_transposed(graph: GraphProto) -> None:
    """Halves the logits where a Transpose that moves no axis is folded into a Gemm as a real one.

    ONNX Runtime 1.20 to 1.27 do so (its issue 32228), and it looks just like a temperature.
    """
    constants = {"upper": [[0, 1], [0, 0]], "unit": np.eye(2), "ones": [1, 1], "zero": 0}
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
    graph.initializer.append(numpy_helper.from_array(np.array([1, 0]), "lower_left"))
    logits = graph.output[0].name
    last = next(node for node in graph.node if logits in node.output)
    last.output[0] = "whole"
    steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
        # The matrix must depend on the input, or it is folded away before the Gemm is made.
        ("ReduceMin", ["whole"], "least", {"keepdims": 0}),
        ("Mul", ["least", "zero"], "nothing", {}),
        ("Add", ["upper", "nothing"], "matrix", {}),
        ("Transpose", ["matrix"], "unmoved", {"perm": [0, 1]}),
        ("MatMul", ["unmoved", "unit"], "product", {}),
        ("Add", ["product", "ones"], "divisors", {}),
        ("GatherND", ["divisors", "lower_left"], "divisor", {}),
        ("Div", ["whole", "divisor"], logits, {}),
    ]
    for op, inputs, output, attributes in steps:
        graph.node.append(helper.make_node(op, inputs, [output], f"head/{output}", **attributes))


def attend_to_padding(graph: GraphProto) -> None:
    """The mask becomes all ones: right for a row alone, and wrong in a padded batch."""
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name == "attention_mask":
                node.input[index] = "unmasked"
    graph.initializer.append(numpy_helper.from_array(np.array(1, np.int64), "unmasked.floor"))
    graph.node.insert(
        0, helper.make_node("Max", ["attention_mask", "unmasked.floor"], ["unmasked"])
    )


def store_in_blocks(accuracy_level: int, graph: GraphProto) -> None:
    """8-bit MatMulNBits nodes. At accuracy level 4 they ask for int8 activations too."""
    for tensor in linear_weights(graph):
        name, (inner, columns) = tensor.name, tensor.dims
        blocks = numpy_helper.to_array(tensor).T.reshape(columns, inner // BLOCK, BLOCK)
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
        integers = (np.rint(blocks / scales) + 128).astype(np.uint8)
        sizes = {"K": inner, "N": columns, "bits": 8, "block_size": BLOCK}
        tensor.CopyFrom(numpy_helper.from_array(integers, name))
        graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}.scales"))
        for node in graph.node:
            if node.op_type == "MatMul" and node.input[1] == name:
                node.op_type, node.domain = "MatMulNBits", "com.microsoft"
                node.input.append(f"{name}.scales")
                for key, value in (sizes | {"accuracy_level": accuracy_level}).items():
                    node.attribute.append(helper.make_attribute(key, value))


CHANGES: dict[str, Callable[[Package], None]] = {
    "int8-weights": partial(change_weights, store_as_int8),
    "int8-dequantized": partial(change_weights, store_rounded),
    "dynamic-int8": quantize_activations,
    "cpu-only-node": partial(insert_after_softmax, cpu_only_nodes),
    "nan-guard": partial(insert_after_softmax, nan_guard),
    "nameless-nodes": drop_node_names,
    "ignores-mask": partial(change_weights, attend_to_padding),
    "int8-blocks": partial(change_weights, partial(store_in_blocks, 1)),
    "int8-blocks-level-4": partial(change_weights, partial(store_in_blocks, 4)),
    "identity-transpose": partial(change_weights, halve_if_transposed),
    "nan-weight": partial(change_weights, plant_nan),
    "noisy-weights": partial(change_weights, add_noise),
}
