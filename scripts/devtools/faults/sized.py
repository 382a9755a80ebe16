"""Faults of a chosen size in a quantized model, to find the smallest that a baseline catches."""

from collections.abc import Callable

import numpy as np
from onnx import helper, numpy_helper

from devtools.faults.gguf_file import GgufFile
from devtools.faults.onnx_file import OnnxFile, add_constant, assign, divert_output


def middle_block(file: GgufFile) -> str:
    return f"blk.{file.field(f'{file.architecture}.block_count') // 2}"


def scale_field(key: str) -> Callable[[GgufFile, float], None]:
    def change(file: GgufFile, factor: float) -> None:
        name = f"{file.architecture}.{key}"
        file.set_field(name, file.field(name) * factor)

    return change


def scale_norm(file: GgufFile, factor: float) -> None:
    name = f"{middle_block(file)}.ffn_norm.weight"
    file.store(name, file.values(name) * np.float32(factor))


def scale_logits(file: GgufFile, factor: float) -> None:
    file.store("output_norm.weight", file.values("output_norm.weight") * np.float32(factor))


def lose_head(file: GgufFile, share: float) -> None:
    """Zeroes a share of one head's values. A quantized block of zero bytes holds zeros."""
    name = f"{middle_block(file)}.attn_v.weight"
    rows, kind = file.stored(name)
    size = len(rows) // file.field(f"{file.architecture}.attention.head_count_kv")
    rows = np.array(rows)
    rows[: round(share * size)] = 0
    file.tensors[name] = rows, kind


def confuse_cyrillic(file: GgufFile, share: float) -> None:
    """Gives a share of the Cyrillic tokens the embedding of the next one."""
    tokens = file.field("tokenizer.ggml.tokens")
    # In a byte-level vocabulary, these stand for the first byte of a Cyrillic letter.
    ids = [at for at, text in enumerate(tokens) if text.lstrip("Ġ")[:1] in ("Ð", "Ñ")]
    rows, kind = file.stored("token_embd.weight")
    step, changed = round(1 / share), np.array(rows)
    changed[ids[::step]] = rows[np.roll(ids, -1)[::step]]
    file.tensors["token_embd.weight"] = changed, kind


def scale_onnx_norm(file: OnnxFile, factor: float) -> None:
    names = ("layernorm.weight", "layer_norm.weight", "norm.weight")
    norms = [it for it in file.graph.initializer if it.name.lower().endswith(names)]
    middle = norms[len(norms) // 2]
    values = numpy_helper.to_array(middle)
    assign(middle, (values * factor).astype(values.dtype))


def scale_onnx_logits(file: OnnxFile, factor: float) -> None:
    logits = divert_output(file.graph, "unscaled")
    add_constant(file.graph, "logit_scale", factor, np.float32)
    file.graph.node.append(helper.make_node("Mul", ["unscaled", "logit_scale"], [logits]))
