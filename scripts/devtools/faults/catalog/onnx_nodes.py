"""Changes to an ONNX graph's nodes: CPU fallback, optimizer bugs, and batching bugs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, helper

from devtools.faults.errors import first
from devtools.faults.onnx_file import (
    OnnxFile,
    add_constant,
    divert_output,
    graph_input,
    rename_uses,
)
from devtools.faults.registry import onnx_fault


def insert_after_softmax(
    graph: GraphProto, make_nodes: Callable[[str, str], list[NodeProto]]
) -> None:
    """`make_nodes` gets the names of its first input and its last output."""
    nodes = graph.node
    index = first((i for i, node in enumerate(nodes) if node.op_type == "Softmax"), "Softmax node")
    result = nodes[index].output[0]
    nodes[index].output[0] = f"{result}.plain"
    for node in reversed(make_nodes(f"{result}.plain", result)):
        nodes.insert(index + 1, node)


@onnx_fault("cpu-only-node")
def add_cpu_only_nodes(file: OnnxFile) -> None:
    """Adds Sinh and Asinh, which have no CUDA kernels, and cancel on a softmax's output."""

    def nodes(weights: str, result: str) -> list[NodeProto]:
        return [
            helper.make_node("Sinh", [weights], [f"{result}.sinh"], "cpu_only_sinh"),
            helper.make_node("Asinh", [f"{result}.sinh"], [result], "cpu_only_asinh"),
        ]

    insert_after_softmax(file.graph, nodes)


@onnx_fault("nan-guard")
def add_nan_guard(file: OnnxFile) -> None:
    """Guards a softmax as PyTorch exports attention, with IsNaN, which has no WebGPU kernel."""

    def nodes(weights: str, result: str) -> list[NodeProto]:
        zero, is_nan = f"{result}.zero", f"{result}.is_nan"
        return [
            helper.make_node("Constant", [], [zero], "nan_guard_zero", value_float=0.0),
            helper.make_node("IsNaN", [weights], [is_nan], "nan_guard_test"),
            helper.make_node("Where", [is_nan, zero, weights], [result], "nan_guard_where"),
        ]

    insert_after_softmax(file.graph, nodes)


@onnx_fault("nameless-nodes")
def drop_node_names(file: OnnxFile) -> None:
    """Leaves every node without a name, as some exporters do."""
    # A Constant goes first, which the runtime does not count.
    file.graph.node.insert(0, helper.make_node("Constant", [], ["unused"], value_float=0.0))
    for node in file.graph.node:
        node.name = ""


@onnx_fault("identity-transpose")
def halve_if_transposed(file: OnnxFile) -> None:
    """Adds nodes that halve the logits under the optimizer of ONNX Runtime 1.20 to 1.27.

    It folds a Transpose that moves no axis into a Gemm as a real one (its issue 32228), and the
    result looks just like a temperature.
    """
    graph = file.graph
    constants: dict[str, ArrayLike] = {
        "upper": [[0, 1], [0, 0]],
        "unit": np.eye(2),
        "ones": [1, 1],
        "zero": 0,
    }
    for name, value in constants.items():
        add_constant(graph, name, value, np.float32)
    add_constant(graph, "lower_left", [1, 0])
    logits = divert_output(graph, "whole")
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


@onnx_fault("ignores-mask")
def raise_mask_to_ones(file: OnnxFile) -> None:
    """Raises the attention mask to ones: right alone, and wrong in a padded batch."""
    rename_uses(file.graph, graph_input(file.graph, "attention_mask").name, "unmasked")
    add_constant(file.graph, "unmasked.floor", 1)
    node = helper.make_node("Max", ["attention_mask", "unmasked.floor"], ["unmasked"])
    file.graph.node.insert(0, node)


def end_in(graph: GraphProto, op: str, operand: ArrayLike) -> None:
    output = divert_output(graph, "own")
    add_constant(graph, "operand", operand)
    graph.node.append(helper.make_node(op, ["own", "operand"], [output]))


@onnx_fault("mixes-rows")
def mix_sequences(file: OnnxFile) -> None:
    """Adds each sequence's output to the next one's: right only in a batch of one."""
    end_in(file.graph, "CumSum", 0)


@onnx_fault("one-row-only")
def flatten_batch(file: OnnxFile) -> None:
    """Reshapes the output to one sequence's: right only in a batch of one."""
    end_in(file.graph, "Reshape", [1, -1])


@onnx_fault("large-epsilon")
def enlarge_epsilon(file: OnnxFile) -> None:
    """Gives the first node that has an epsilon one of 0.1."""
    attributes = (it for node in file.graph.node for it in node.attribute)
    first((it for it in attributes if it.name == "epsilon"), "node with an epsilon").f = 0.1


@onnx_fault("frozen-branch")
def negate_long_sequences(file: OnnxFile) -> None:
    """Is wrong from 64 tokens on, like a trace that kept only its short example's branch."""
    graph, output = file.graph, divert_output(file.graph, "own")
    add_constant(graph, "length_axis", 1)
    add_constant(graph, "traced_length", 64)
    steps = [
        ("Shape", ["input_ids"], "ids_shape"),
        ("Gather", ["ids_shape", "length_axis"], "ids_length"),
        ("Less", ["ids_length", "traced_length"], "is_short"),
        ("Neg", ["own"], "negated"),
        ("Where", ["is_short", "own", "negated"], output),
    ]
    graph.node.extend(helper.make_node(op, inputs, [result]) for op, inputs, result in steps)
