"""Changes to a decoder's graph that only one execution path shows, and its exports' other forms."""

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from devtools.faults.model import Model
from devtools.faults.onnx_file import (
    OnnxFile,
    add_constant,
    divert_output,
    graph_input,
    rename_uses,
)
from devtools.faults.registry import fault, onnx_fault

CACHE = "past_key_values"


def prepend(graph: GraphProto, *nodes: NodeProto) -> None:
    for node in reversed(nodes):
        graph.node.insert(0, node)


def zero_inputs(graph: GraphProto, prefix: str) -> None:
    add_constant(graph, "nothing", 0, np.float32)
    for name in [it.name for it in graph.input if it.name.startswith(prefix)]:
        rename_uses(graph, name, f"{name}.lost")
        prepend(graph, helper.make_node("Mul", [name, "nothing"], [f"{name}.lost"]))


@onnx_fault("lost-cache")
def lose_cache(file: OnnxFile) -> None:
    """Reads zeros in place of its KV cache."""
    zero_inputs(file.graph, CACHE)


@onnx_fault("lost-cache-layer")
def lose_one_layer(file: OnnxFile) -> None:
    """Reads zeros in place of the second layer's cached values."""
    zero_inputs(file.graph, f"{CACHE}.1.value")


@onnx_fault("restarted-positions")
def restart_positions(file: OnnxFile) -> None:
    """Takes no position_ids, and counts from 0 in every pass, even after a cache."""
    graph = file.graph
    graph.input.remove(graph_input(graph, "position_ids"))
    add_constant(graph, "counted_axis", 1)
    add_constant(graph, "count_by", 1)
    prepend(
        graph,
        helper.make_node("Shape", ["input_ids"], ["counted_shape"]),
        helper.make_node("Expand", ["count_by", "counted_shape"], ["counted"]),
        helper.make_node("CumSum", ["counted", "counted_axis"], ["position_ids"], exclusive=1),
    )


@onnx_fault("window-1024")
def forget_past_1024(file: OnnxFile) -> None:
    """Attends only to the last 1,024 tokens of a sequence."""
    graph = file.graph
    rename_uses(graph, "attention_mask", "windowed")
    add_constant(graph, "window_axis", 1)
    add_constant(graph, "window", 1024)
    prepend(
        graph,
        helper.make_node("CumSum", ["attention_mask", "window_axis"], ["age"], reverse=1),
        helper.make_node("LessOrEqual", ["age", "window"], ["is_recent"]),
        helper.make_node("Cast", ["is_recent"], ["recent"], to=TensorProto.INT64),
        helper.make_node("Mul", ["attention_mask", "recent"], ["windowed"]),
    )


def branch_on_cache(graph: GraphProto, *cached: NodeProto) -> None:
    """As a merged decoder does. `cached` makes the tensor "cached" from "unbranched"."""

    def branch(output: str, *nodes: NodeProto) -> GraphProto:
        port = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        return helper.make_graph(nodes, output, [], [port])

    logits, switch = divert_output(graph, "unbranched"), "use_cache_branch"
    graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, [1]))
    first = branch("uncached", helper.make_node("Identity", ["unbranched"], ["uncached"]))
    later = branch("cached", *cached)
    graph.node.append(
        helper.make_node("If", [switch], [logits], then_branch=later, else_branch=first)
    )


@onnx_fault("nan-cached-branch")
def spoil_cached_branch(file: OnnxFile) -> None:
    """Is a merged decoder whose cached branch gives NaN."""
    add_constant(file.graph, "not_a_number", np.nan, np.float32)
    branch_on_cache(file.graph, helper.make_node("Mul", ["unbranched", "not_a_number"], ["cached"]))


@onnx_fault("guarded-cached-branch")
def guard_cached_branch(file: OnnxFile) -> None:
    """Is a merged decoder with the same answers, and IsInf and Sinh in its cached branch alone."""
    branch_on_cache(
        file.graph,
        helper.make_node("Sinh", ["unbranched"], ["grown"], "cached_sinh"),
        helper.make_node("IsInf", ["grown"], ["is_inf"], "cached_is_inf"),
        helper.make_node("Where", ["is_inf", "grown", "unbranched"], ["cached"]),
    )


@fault("two-graphs", "onnx")
def split_into_two_graphs(model: Model) -> None:
    """Becomes decoder_with_past_model.onnx, beside a decoder_model.onnx that takes no cache."""
    proto = onnx.load(model.weights)
    graph = proto.graph
    for port in [it for it in graph.input if it.name.startswith(CACHE)]:
        _, heads, _, size = (it.dim_value for it in port.type.tensor_type.shape.dim)
        batch, rest, shape = (f"{port.name}.{part}" for part in ["batch", "rest", "shape"])
        add_constant(graph, rest, [heads, 0, size])
        add_constant(graph, f"{batch}.axis", [0])
        prepend(
            graph,
            helper.make_node("Shape", ["input_ids"], [f"{batch}.all"]),
            helper.make_node("Gather", [f"{batch}.all", f"{batch}.axis"], [batch]),
            helper.make_node("Concat", [batch, rest], [shape], axis=0),
            helper.make_node("ConstantOfShape", [shape], [port.name]),
        )
        graph.input.remove(port)
    model.weights.rename(model.weights.with_name("decoder_with_past_model.onnx"))
    onnx.save(proto, model.weights.with_name("decoder_model.onnx"))
