"""Write a causal model as an F32 GGUF of the `llama` architecture."""

import json
from pathlib import Path

from gguf import GGUFWriter, LlamaFileType, TokenType
from tokenizers import Tokenizer
from torch import Tensor

from devtools.train.layers import NORM_EPSILON, ROPE_BASE
from devtools.train.manifest import file_entry
from devtools.train.model import DecisionModel
from devtools.train.questions import Json


def export_gguf(model: DecisionModel, heads: int, folder: Path) -> Json:
    path, weights = folder / "model.gguf", model.state_dict()
    writer = GGUFWriter(path, "llama")
    writer.add_name(model.name)
    writer.add_file_type(LlamaFileType.ALL_F32)
    writer.add_context_length(model.max_tokens)
    writer.add_embedding_length(model.width)
    writer.add_block_count(sum(name.endswith("attn_q.weight") for name in weights))
    writer.add_feed_forward_length(weights["blk.0.ffn_up.weight"].shape[1])
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_rope_dimension_count(model.width // heads)
    writer.add_rope_freq_base(ROPE_BASE)
    add_vocabulary(writer, model.tokenizer)
    for name, weight in weights.items():
        writer.add_tensor(name, in_llama_order(name, weight, heads).contiguous().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {**file_entry(path), "format": "gguf"}


def in_llama_order(name: str, weight: Tensor, heads: int) -> Tensor:
    if name.endswith(("attn_q.weight", "attn_k.weight")):
        # llama.cpp rotates neighbouring channels, where `layers.rotate` pairs a head's halves.
        weight = weight.unflatten(1, (heads, 2, -1)).transpose(2, 3).flatten(1)
    return weight.T if name.startswith("blk.") and weight.ndim == 2 else weight


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    ids, special = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    vocabulary = tokenizer.get_vocab()
    writer.add_token_list(sorted(vocabulary, key=vocabulary.__getitem__))
    writer.add_token_types(
        [TokenType.CONTROL if token in special else TokenType.NORMAL for token in ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    end = vocabulary["<|end|>"]
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)
