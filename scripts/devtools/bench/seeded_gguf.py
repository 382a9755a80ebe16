"""A GGUF of Llama 3 8B's shape and Q4_K_M's types, with seeded random weights."""

from pathlib import Path

import gguf
import numpy as np

from devtools.bench.workloads import smollm2

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128_256
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def large(models: Path) -> Path:
    """Its vocabulary is SmolLM2's, filled up with unused tokens."""
    file, draft = models / "seeded-8b-q4_k_m.gguf", models / "draft.gguf"
    if file.exists():
        return file
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, gguf.GGUFReader(smollm2(models, "q8_0")))
    add_weights(writer, np.random.default_rng(17))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.rename(file)


def add_vocabulary(writer: gguf.GGUFWriter, donor: gguf.GGUFReader) -> None:
    tokens, types, merges = (
        donor.fields[f"tokenizer.ggml.{key}"].contents()
        for key in ("tokens", "token_type", "merges")
    )
    unused = [f"[unused{number}]" for number in range(len(tokens), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + unused)
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(unused))
    writer.add_token_merges(merges)


def add_weights(writer: gguf.GGUFWriter, random: np.random.Generator) -> None:
    def add_matrix(name: str, rows: int, columns: int, kind: gguf.GGMLQuantizationType) -> None:
        """A block's float16 scales give its random values a mean of 0, and a row a norm of 1."""
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (rows, columns // length, size), dtype=np.uint8)
        place, scales = (
            (slice(4), [1 / 258, 7.5 / 258]) if kind == Q4_K else (slice(-2, None), [1 / 1369])
        )
        blocks[..., place] = (np.array(scales) / columns**0.5).astype(np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    ones, kv_width = np.ones(WIDTH, np.float32), WIDTH // HEADS * KV_HEADS
    add_matrix("token_embd", VOCABULARY, WIDTH, Q4_K)
    add_matrix("output", VOCABULARY, WIDTH, Q6_K)
    writer.add_tensor("output_norm.weight", ones)
    heights = {"attn_q": WIDTH, "attn_k": kv_width, "attn_output": WIDTH}
    for layer in range(LAYERS):
        for name, rows in (heights | {"ffn_gate": HIDDEN, "ffn_up": HIDDEN}).items():
            add_matrix(f"blk.{layer}.{name}", rows, WIDTH, Q4_K)
        sensitive = Q6_K if layer % 2 else Q4_K
        add_matrix(f"blk.{layer}.attn_v", kv_width, WIDTH, sensitive)
        add_matrix(f"blk.{layer}.ffn_down", WIDTH, HIDDEN, sensitive)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
