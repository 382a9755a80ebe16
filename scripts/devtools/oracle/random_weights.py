"""Tiny seeded models, whose answers depend on the ids and on where they are read."""

from pathlib import Path

import gguf
import numpy as np
import onnx

WIDTH = 32
OPSET = 18
# A running sum, so that a marker in the wrong place changes its logit.
ENCODER = f"""
<ir_version: 8, opset_import: ["" : {OPSET}]>
encoder (
    int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask,
    int64[batch, options] marker_positions, bool[batch, options] marker_mask,
    int64[batch] question_type
) => (float[batch, options] option_logits) <int64 along = {{1}}> {{
    values = Gather(token_values, input_ids)
    attended = Cast<to = 1>(attention_mask)
    real = Mul(values, attended)
    running = CumSum(real, along)
    at_markers = GatherElements<axis = 1>(running, marker_positions)
    by_type = Gather(type_values, question_type)
    phase = Add(at_markers, by_type)
    waves = Sin(phase)
    offered = Cast<to = 1>(marker_mask)
    option_logits = Mul(waves, offered)
}}
"""


def write_onnx(path: Path, vocabulary: int, rng: np.random.Generator) -> None:
    model = onnx.parser.parse_model(ENCODER)
    for name, shape in {"token_values": (vocabulary,), "type_values": (3, 1)}.items():
        values = rng.standard_normal(shape, dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)


def write_gguf(path: Path, vocabulary: int, context: int, rng: np.random.Generator) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(vocabulary)

    square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    heights = {"token_embd": vocabulary, "output": vocabulary}
    for name, height in (heights | {f"blk.0.{name}": WIDTH for name in square}).items():
        values = rng.standard_normal((height, WIDTH), dtype=np.float32) / WIDTH**0.5
        writer.add_tensor(f"{name}.weight", values)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, dtype=np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
