"""change_model.py KIND FILE: changes an .onnx or a .gguf file in place, into a form that the hub
has or into a fault."""

import sys
from pathlib import Path

import numpy as np
import onnx
from gguf import GGUFReader, GGUFValueType, GGUFWriter, TokenType
from onnx import TensorProto, helper, numpy_helper


def rename_uses(graph, old, new):
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]


def retype_input(graph, name, element):
    rename_uses(graph, name, f"{name}_int64")
    graph.node.insert(0, helper.make_node("Cast", [name], [f"{name}_int64"], to=TensorProto.INT64))
    next(it for it in graph.input if it.name == name).type.tensor_type.elem_type = element


def replace_input(graph, name, op, value):
    """By zeros or ones in the shape of the ids."""
    graph.input.remove(next(it for it in graph.input if it.name == name))
    graph.initializer.append(numpy_helper.from_array(np.array(value), f"{name}_value"))
    graph.node.insert(0, helper.make_node("Shape", ["input_ids"], [f"{name}_shape"]))
    graph.node.insert(1, helper.make_node(op, [f"{name}_value", f"{name}_shape"], [name]))


def other_types(graph):
    retype_input(graph, "input_ids", TensorProto.INT32)
    retype_input(graph, "attention_mask", TensorProto.FLOAT)


def half_output(graph):
    output = graph.output[0]
    cast = helper.make_node("Cast", [output.name], ["half"], to=TensorProto.FLOAT16)
    graph.node.append(cast)
    output.name, output.type.tensor_type.elem_type = "half", TensorProto.FLOAT16


def takes_positions(graph):
    lookup = next(it for it in graph.node if it.input and "position_embeddings" in it.input[0])
    lookup.input[1] = "position_ids"
    graph.input.append(helper.make_tensor_value_info("position_ids", TensorProto.INT64, ["b", "t"]))


def fixed_length(graph):
    for port in graph.input:
        for dimension, length in zip(port.type.tensor_type.shape.dim, [1, 48], strict=True):
            dimension.dim_value = length


def pools_itself(graph):
    graph.initializer.append(numpy_helper.from_array(np.array(0), "first"))
    pooled = "sentence_embedding"
    graph.node.append(helper.make_node("Gather", [graph.output[0].name, "first"], [pooled], axis=1))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(pooled, TensorProto.FLOAT, ["b", 32]))


def ignores_mask(graph):
    rename_uses(graph, "attention_mask", "ones")
    graph.input.append(helper.make_tensor_value_info("ones", TensorProto.INT64, None))
    replace_input(graph, "ones", "Expand", 1)


def scale_tensor(factor):
    def change(graph):
        tensor = next(it for it in graph.initializer if it.name.startswith("onnx::MatMul"))
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name)
        )

    return change


def ends_in(op, operand):
    def change(graph):
        name = graph.output[0].name
        next(it for it in graph.node if name in it.output).output[0] = "own"
        graph.initializer.append(numpy_helper.from_array(np.array(operand), "operand"))
        graph.node.append(helper.make_node(op, ["own", "operand"], [name]))

    return change


def unknown_input(graph):
    graph.input.append(helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["b", 3]))


GRAPH_CHANGES = {
    "other-types": other_types,
    "no-token-types": lambda graph: replace_input(graph, "token_type_ids", "Expand", 0),
    "half-output": half_output,
    "takes-positions": takes_positions,
    "fixed-length": fixed_length,
    "pools-itself": pools_itself,
    "external-data": lambda _: None,
    "ignores-mask": ignores_mask,
    "changed-tensor": scale_tensor(np.float32(-2)),
    "nan": scale_tensor(np.float32("nan")),
    # Both are right for a row alone.
    "mixes-rows": ends_in("CumSum", 0),
    "one-row-only": ends_in("Reshape", [1, -1]),
    "unknown-input": unknown_input,
}


LARGE_VOCABULARY = 70_000


def with_large_vocabulary(key, value):
    """And room for a text of several micro-batches."""
    if key == "tokenizer.ggml.tokens":
        return value + [f"[unused{number}]" for number in range(len(value), LARGE_VOCABULARY)]
    if key == "tokenizer.ggml.token_type":
        return value + [TokenType.UNUSED] * (LARGE_VOCABULARY - len(value))
    return {"llama.vocab_size": LARGE_VOCABULARY, "llama.context_length": 1024}.get(key, value)


def change_gguf(kind, path):
    reader = GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    draft = path.with_suffix(".new")
    writer = GGUFWriter(draft, architecture, split_max_tensors=8 if kind == "split" else 0)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = field.contents()
            if kind == "other-merges" and key == "tokenizer.ggml.merges":
                value = value[1:]
            if kind == "large-vocabulary":
                value = with_large_vocabulary(key, value)
            item = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(key, value, field.types[0], item)
    for tensor in reader.tensors:
        data = np.array(tensor.data)
        if kind == "changed-tensor" and tensor.name == "blk.1.ffn_up.weight":
            data *= -2
        if kind == "large-vocabulary" and tensor.name == "token_embd.weight":
            data = np.pad(data, [(0, LARGE_VOCABULARY - len(data)), (0, 0)])
        narrow = kind in ("split", "f16", "large-vocabulary") and data.ndim == 2
        writer.add_tensor(tensor.name, data.astype(np.float16) if narrow else data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.unlink()
    if kind != "split":
        draft.rename(path)


def main(kind, path):
    if path.suffix == ".gguf":
        return change_gguf(kind, path)
    model = onnx.load(path)
    if kind == "float16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        # The converter leaves a Cast to float as it is, and the graph then has two types.
        for cast in [it for it in model.graph.node if it.op_type == "Cast" and "norm/" in it.name]:
            model.graph.node.remove(cast)
            for node in model.graph.node:
                node.input[:] = [cast.input[0] if it == cast.output[0] else it for it in node.input]
        return onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
    GRAPH_CHANGES[kind](model.graph)
    outside = kind == "external-data"
    return onnx.save(model, path, save_as_external_data=outside, location="model.onnx_data")


main(sys.argv[1], Path(sys.argv[2]))
