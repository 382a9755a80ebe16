"""Changes to a GGUF's architecture, vocabulary and files."""

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, Keys, TokenType

from devtools.faults.catalog.gguf_weights import F32, store_matrices_as_f16
from devtools.faults.errors import FaultError
from devtools.faults.gguf_file import GgufFile
from devtools.faults.registry import gguf_fault

EMBEDDINGS = "token_embd.weight"
LARGE_VOCABULARY = 70_000


@gguf_fault("scaled-lookup")
def scale_lookup(file: GgufFile) -> None:
    """Makes a Llama a Granite with the same answers, whose lookup is scaled and padded."""
    layers = file.field("llama.block_count")
    file.architecture = "granite"
    file.fields = {key.replace("llama.", "granite.", 1): it for key, it in file.fields.items()}
    file.tensors.setdefault("output.weight", file.stored(EMBEDDINGS))
    file.store(EMBEDDINGS, file.values(EMBEDDINGS) / np.float32(2), F32)
    mapping = [1] + [-1] * (layers - 1)
    file.fields |= {
        "granite.embedding_scale": (2.0, GGUFValueType.FLOAT32, None),
        "granite.logit_scale": (1.0, GGUFValueType.FLOAT32, None),
        "granite.deepstack_mapping": (mapping, GGUFValueType.ARRAY, GGUFValueType.INT32),
    }


@gguf_fault("experts")
def split_into_experts(file: GgufFile) -> None:
    """Gives a Llama two equal experts, and so the same answers.

    Their gate is BF16, which llama-quantize leaves alone.
    """
    layers, width = file.field("llama.block_count"), file.field("llama.embedding_length")
    gate = np.random.default_rng(0).standard_normal((2, width), dtype=np.float32)
    for layer in range(layers):
        file.store(f"blk.{layer}.ffn_gate_inp.weight", gate, GGMLQuantizationType.BF16)
        for part in ("gate", "up", "down"):
            name = f"blk.{layer}.ffn_{part}"
            weight = file.values(f"{name}.weight")
            del file.tensors[f"{name}.weight"]
            file.store(f"{name}_exps.weight", np.stack([weight, weight]), F32)
    file.set_count("llama.expert_count", 2)
    file.set_count("llama.expert_used_count", 1)


@gguf_fault("quantized-experts")
def add_quantized_experts(file: GgufFile) -> None:
    """Gives a Llama five wide, random experts in Q8_0, of which each token takes two."""
    random, width = np.random.default_rng(0), file.field("llama.embedding_length")
    experts, hidden = 5, 2560
    shapes = {
        "gate_inp": (experts, width),
        "gate_exps": (experts, hidden, width),
        "up_exps": (experts, hidden, width),
        "down_exps": (experts, width, hidden),
    }
    for layer in range(file.field("llama.block_count")):
        for part in ("gate", "up", "down"):
            del file.tensors[f"blk.{layer}.ffn_{part}.weight"]
        for part, shape in shapes.items():
            weights = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
            file.store(f"blk.{layer}.ffn_{part}.weight", weights, GGMLQuantizationType.Q8_0)
    file.set_count("llama.feed_forward_length", hidden)
    file.set_count("llama.expert_count", experts)
    file.set_count("llama.expert_used_count", 2)


@gguf_fault("other-merges")
def drop_first_merge(file: GgufFile) -> None:
    """Drops the tokenizer's first BPE merge."""
    file.set_field(Keys.Tokenizer.MERGES, file.field(Keys.Tokenizer.MERGES)[1:])


@gguf_fault("large-vocabulary")
def enlarge_vocabulary(file: GgufFile) -> None:
    """Pads a Llama's vocabulary to 70,000 tokens, in F16, with a context of 1,024.

    That is room for a text of several micro-batches.
    """
    tokens, types = file.field(Keys.Tokenizer.LIST), file.field(Keys.Tokenizer.TOKEN_TYPE)
    unused = [f"[unused{number}]" for number in range(len(tokens), LARGE_VOCABULARY)]
    if not unused:
        raise FaultError(f"this model already has {len(tokens):,} tokens")
    file.set_field(Keys.Tokenizer.LIST, tokens + unused)
    file.set_field(Keys.Tokenizer.TOKEN_TYPE, types + [TokenType.UNUSED] * len(unused))
    file.set_field("llama.context_length", 1024)
    if "llama.vocab_size" in file.fields:
        file.set_field("llama.vocab_size", LARGE_VOCABULARY)
    for name in file.tensors.keys() & {EMBEDDINGS, "output.weight"}:
        file.store(name, np.pad(file.values(name), [(0, len(unused)), (0, 0)]))
    store_matrices_as_f16(file)


@gguf_fault("split")
def split_into_shards(file: GgufFile) -> None:
    """Splits the file into shards of eight tensors, in F16."""
    store_matrices_as_f16(file)
    file.tensors_per_shard = 8


@gguf_fault("rerank-template")
def add_rerank_template(file: GgufFile) -> None:
    """Gives a reranker a prompt for its pairs."""
    template = "[CLS] question {query} [SEP] passage {document} [SEP]"
    file.fields["tokenizer.chat_template.rerank"] = (template, GGUFValueType.STRING, None)


@gguf_fault("qwen3-reranker")
def make_qwen3_reranker(file: GgufFile) -> None:
    """Makes a Llama a Qwen3 reranker with one logit."""
    width, head = file.field("llama.embedding_length"), file.field("llama.rope.dimension_count")
    for layer in range(file.field("llama.block_count")):
        for name in ["attn_q_norm", "attn_k_norm"]:
            file.store(f"blk.{layer}.{name}.weight", np.ones(head, np.float32), F32)
    file.store("cls.output.weight", np.ones((1, width), np.float32), F32)
    file.architecture = "qwen3"
    file.fields = {key.replace("llama.", "qwen3.", 1): it for key, it in file.fields.items()}
    file.fields["qwen3.pooling_type"] = (4, GGUFValueType.UINT32, None)
