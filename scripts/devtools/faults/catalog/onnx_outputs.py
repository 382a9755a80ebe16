"""Gives an ONNX graph more outputs, or changes one of them alone."""

import numpy as np
from onnx import GraphProto, TensorProto, helper

from devtools.faults.onnx_file import OnnxFile, add_constant, divert_output
from devtools.faults.registry import onnx_fault

POOLED = "sentence_embedding"


def add_output(graph: GraphProto, name: str) -> None:
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["b", "width"]))


def change_last_output(graph: GraphProto, operator: str, operand: float) -> None:
    old, constant = f"before_{len(graph.node)}", f"operand_{len(graph.node)}"
    name = divert_output(graph, old, -1)
    add_constant(graph, constant, operand, np.float32)
    graph.node.append(helper.make_node(operator, [old, constant], [name]))


@onnx_fault("also-pools")
def pool_by_mask(file: OnnxFile) -> None:
    """Also gives sentence_embedding: the mean of the tokens that are not padding."""
    graph = file.graph
    add_constant(graph, "token_axis", [1])
    graph.node.extend(
        [
            helper.make_node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
            helper.make_node(
                "Einsum", [graph.output[0].name, "kept"], ["sum"], equation="btw,bt->bw"
            ),
            helper.make_node("ReduceSum", ["kept", "token_axis"], ["count"]),
            helper.make_node("Div", ["sum", "count"], [POOLED]),
        ]
    )
    add_output(graph, POOLED)


@onnx_fault("also-pools-padding")
def pool_without_mask(file: OnnxFile) -> None:
    """Also gives sentence_embedding, from the padding as well as the text."""
    hidden = file.graph.output[0].name
    file.graph.node.append(helper.make_node("Einsum", [hidden], [POOLED], equation="btw->bw"))
    add_output(file.graph, POOLED)


@onnx_fault("also-probabilities")
def add_softmax(file: OnnxFile) -> None:
    """Also gives the softmax of its logits."""
    logits = file.graph.output[0].name
    file.graph.node.append(helper.make_node("Softmax", [logits], ["probabilities"]))
    add_output(file.graph, "probabilities")


@onnx_fault("nan-last-output")
def spoil_last_output(file: OnnxFile) -> None:
    """Makes its last output NaN, and no other."""
    change_last_output(file.graph, "Mul", np.nan)


@onnx_fault("shifted-last-output")
def shift_last_output(file: OnnxFile) -> None:
    """Adds 0.7 to its last output, and to no other."""
    change_last_output(file.graph, "Add", 0.7)


@onnx_fault("saturated")
def saturate(file: OnnxFile) -> None:
    """Gives scores near 5, where a sigmoid hardly moves."""
    change_last_output(file.graph, "Mul", 0.1)
    change_last_output(file.graph, "Add", 5)


@onnx_fault("also-label")
def add_argmax(file: OnnxFile) -> None:
    """Also gives the index of each top label, with no names for its axes."""
    graph = file.graph
    graph.node.append(
        helper.make_node("ArgMax", [graph.output[0].name], ["label"], axis=-1, keepdims=0)
    )
    graph.output.append(helper.make_tensor_value_info("label", TensorProto.INT64, None))
