"""Changes to an ONNX graph's inputs and outputs, mostly into forms that models on the hub have."""

from onnx import GraphProto, TensorProto, helper

from devtools.faults.errors import FaultError, first
from devtools.faults.onnx_file import (
    OnnxFile,
    add_constant,
    divert_output,
    graph_input,
    rename_uses,
)
from devtools.faults.registry import onnx_fault


def retype_input(graph: GraphProto, name: str, element_type: int) -> None:
    graph_input(graph, name).type.tensor_type.elem_type = element_type
    rename_uses(graph, name, f"{name}_int64")
    graph.node.insert(0, helper.make_node("Cast", [name], [f"{name}_int64"], to=TensorProto.INT64))


def replace_input(graph: GraphProto, name: str, value: int) -> None:
    """By a constant in the shape of the ids."""
    graph.input.remove(graph_input(graph, name))
    add_constant(graph, f"{name}_value", value)
    graph.node.insert(0, helper.make_node("Shape", ["input_ids"], [f"{name}_shape"]))
    graph.node.insert(1, helper.make_node("Expand", [f"{name}_value", f"{name}_shape"], [name]))


@onnx_fault("other-types")
def retype_inputs(file: OnnxFile) -> None:
    """Takes the ids as int32, and the attention mask as float32."""
    retype_input(file.graph, "input_ids", TensorProto.INT32)
    retype_input(file.graph, "attention_mask", TensorProto.FLOAT)


@onnx_fault("no-token-types")
def drop_token_types(file: OnnxFile) -> None:
    """Takes no token_type_ids, and uses zeros."""
    replace_input(file.graph, "token_type_ids", 0)


@onnx_fault("takes-positions")
def take_positions(file: OnnxFile) -> None:
    """Takes position_ids as an input."""
    lookups = (it for it in file.graph.node if it.input and "position_embeddings" in it.input[0])
    first(lookups, "position embeddings").input[1] = "position_ids"
    positions = helper.make_tensor_value_info("position_ids", TensorProto.INT64, ["b", "t"])
    file.graph.input.append(positions)


@onnx_fault("fixed-length")
def fix_length(file: OnnxFile) -> None:
    """Takes only one sequence of exactly 48 tokens."""
    for port in file.graph.input:
        dimensions = port.type.tensor_type.shape.dim
        if len(dimensions) != 2:
            raise FaultError(f"the input {port.name} is not of shape [batch, tokens]")
        dimensions[0].dim_value, dimensions[1].dim_value = 1, 48


@onnx_fault("unknown-input")
def add_unknown_input(file: OnnxFile) -> None:
    """Needs an input that no text gives: pixel_values."""
    pixels = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["b", 3])
    file.graph.input.append(pixels)


@onnx_fault("half-output")
def cast_output(file: OnnxFile) -> None:
    """Gives its first output as float16."""
    output = file.graph.output[0]
    cast = helper.make_node("Cast", [output.name], ["half"], to=TensorProto.FLOAT16)
    file.graph.node.append(cast)
    output.name, output.type.tensor_type.elem_type = "half", TensorProto.FLOAT16


@onnx_fault("pools-itself")
def pool_in_graph(file: OnnxFile) -> None:
    """Gives only sentence_embedding: the first token's hidden state."""
    graph, pooled = file.graph, "sentence_embedding"
    hidden = graph.output[0]
    width = hidden.type.tensor_type.shape.dim[-1].dim_value or "width"
    add_constant(graph, "first", 0)
    graph.node.append(helper.make_node("Gather", [hidden.name, "first"], [pooled], axis=1))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(pooled, TensorProto.FLOAT, ["b", width]))


@onnx_fault("keeps-logits")
def take_logits_to_keep(file: OnnxFile) -> None:
    """Gives logits only for as many of the last tokens as num_logits_to_keep says."""
    graph, count = file.graph, "num_logits_to_keep"
    logits = divert_output(graph, "all_logits")
    graph.input.append(helper.make_tensor_value_info(count, TensorProto.INT64, []))
    add_constant(graph, "minus_one", [-1])
    add_constant(graph, "end", [2**62])
    add_constant(graph, "token_axis", [1])
    graph.node.append(helper.make_node("Mul", [count, "minus_one"], ["start"]))
    graph.node.append(
        helper.make_node("Slice", ["all_logits", "start", "end", "token_axis"], [logits])
    )


@onnx_fault("symbolic-head-size")
def hide_head_size(file: OnnxFile) -> None:
    """Leaves the size of its cache's heads symbolic, as onnxruntime-genai's builder does."""
    for port in file.graph.input:
        if port.name.startswith("past_key_values"):
            port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"


@onnx_fault("no-mask")
def drop_mask(file: OnnxFile) -> None:
    """Takes no attention mask, so no server can pad for it."""
    replace_input(file.graph, "attention_mask", 1)
