"""Turns a small Llama GGUF into architectures that keep their past in other ways."""

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from devtools.faults.gguf_file import GgufFile
from devtools.faults.registry import gguf_fault

F32 = GGMLQuantizationType.F32


def rename(file: GgufFile, architecture: str) -> None:
    file.architecture = architecture
    file.fields = {k.replace("llama.", f"{architecture}.", 1): it for k, it in file.fields.items()}


@gguf_fault("long-rope")
def add_long_rope(file: GgufFile) -> None:
    """Has two sets of RoPE factors, as Phi-3.5 has. llama.cpp picks one by its context size."""
    pairs = file.field("llama.rope.dimension_count") // 2
    file.set_count("llama.context_length", 131072)
    file.set_count("llama.rope.scaling.original_context_length", 4096)
    file.fields["llama.rope.scaling.type"] = ("longrope", GGUFValueType.STRING, None)
    file.store("rope_factors_long.weight", np.linspace(1.5, 40, pairs, dtype=np.float32), F32)
    file.store("rope_factors_short.weight", np.ones(pairs, np.float32), F32)


@gguf_fault("sliding-window")
def add_sliding_window(file: GgufFile) -> None:
    """Becomes an OLMo 3, whose attention sees only the last 8 tokens."""
    for layer in range(file.field("llama.block_count")):
        block = f"blk.{layer}"
        for old, new in {"attn_norm": "post_attention_norm", "ffn_norm": "post_ffw_norm"}.items():
            file.tensors[f"{block}.{new}.weight"] = file.tensors.pop(f"{block}.{old}.weight")
        for name in ["attn_q", "attn_k"]:
            rows = len(file.values(f"{block}.{name}.weight"))
            file.store(f"{block}.{name}_norm.weight", np.ones(rows, np.float32), F32)
    file.tensors.setdefault("output.weight", file.stored("token_embd.weight"))
    file.set_count("llama.attention.sliding_window", 8)
    rename(file, "olmo2")


@gguf_fault("halved-rope-base")
def halve_rope_base(file: GgufFile) -> None:
    """Has half of its RoPE base."""
    key = f"{file.architecture}.rope.freq_base"
    file.set_field(key, file.field(key) / 2)


@gguf_fault("long-context")
def lengthen_context(file: GgufFile) -> None:
    """Takes 8,192 tokens."""
    file.set_count(f"{file.architecture}.context_length", 8192)


@gguf_fault("window-4096")
def widen_window(file: GgufFile) -> None:
    """Has a sliding window of 4,096 tokens, if its architecture has one."""
    file.set_count(f"{file.architecture}.attention.sliding_window", 4096)


@gguf_fault("window-8192")
def remove_window(file: GgufFile) -> None:
    """Has a sliding window that is wider than the long prompt."""
    file.set_count(f"{file.architecture}.attention.sliding_window", 8192)


@gguf_fault("plain-words", seeded=True)
def make_plain_words(file: GgufFile, random: np.random.Generator) -> None:
    """Becomes a wider Llama with random layers, which generates only ASCII words.

    Its heads are wide enough for a quantized KV cache, and its context is 1,024 tokens.
    """
    width, head, tokens = 128, 64, file.field("tokenizer.ggml.tokens")

    def store(name: str, rows: int, scale: float = 1) -> None:
        weights = random.normal(scale=scale / width**0.5, size=(rows, width))
        file.store(f"{name}.weight", weights.astype(np.float32), F32)

    store("token_embd", len(tokens), width**0.5)
    store("output", len(tokens), 1.5)
    is_word = [text.lstrip("Ġ").isascii() and text.lstrip("Ġ").isalpha() for text in tokens]
    file.store("output.weight", file.values("output.weight") * np.array(is_word)[:, None])
    norms = ["output_norm"]
    for block in (f"blk.{layer}" for layer in range(file.field("llama.block_count"))):
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
            store(f"{block}.{name}", width, 1.3)
    for name in norms:
        file.store(f"{name}.weight", np.ones(width, np.float32), F32)
    sizes = {
        "context_length": 1024,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": width // head,
        "attention.head_count_kv": width // head,
        "attention.key_length": head,
        "attention.value_length": head,
        "rope.dimension_count": head,
    }
    for key, size in sizes.items():
        file.set_count(f"llama.{key}", size)


@gguf_fault("mamba", seeded=True)
def make_recurrent(file: GgufFile, random: np.random.Generator) -> None:
    """Becomes a Mamba with random layers, which has a state and no KV cache."""
    width, kernel, state, rank = file.field("llama.embedding_length"), 4, 16, 4
    inner = 2 * width
    shapes = {
        "ssm_in.weight": (2 * inner, width),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_d": (inner,),
        "ssm_out.weight": (width, inner),
    }
    file.tensors = {k: it for k, it in file.tensors.items() if "blk." not in k or "attn_norm" in k}
    for layer in range(file.field("llama.block_count")):
        for name, shape in shapes.items():
            weights = random.normal(scale=0.25, size=shape).astype(np.float32)
            file.store(f"blk.{layer}.{name}", weights, F32)
        file.store(f"blk.{layer}.ssm_a", -random.random((inner, state), np.float32), F32)
    sizes = {
        "conv_kernel": kernel,
        "inner_size": inner,
        "state_size": state,
        "time_step_rank": rank,
    }
    for key, size in sizes.items():
        file.set_count(f"llama.ssm.{key}", size)
    for key in ["attention.head_count", "attention.head_count_kv", "feed_forward_length"]:
        file.set_count(f"llama.{key}", 0)
    rename(file, "mamba")
