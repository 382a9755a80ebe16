"""Changes to the weights of a causal-letters package."""

from collections.abc import Callable
from functools import partial
from zlib import crc32

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValueType,
    Keys,
    LlamaFileType,
    quantize,
)

from devtools.faults.gguf_file import GgufFile, widened
from devtools.faults.noise import with_noise
from devtools.faults.package import DeriveError, Package

F32, BF16 = GGMLQuantizationType.F32, GGMLQuantizationType.BF16
FINAL_NORM = "output_norm.weight"
EMBEDDINGS = "token_embd.weight"


def convert(kind: GGMLQuantizationType, file_type: LlamaFileType, file: GgufFile) -> None:
    """As llama.cpp's converter: vectors stay F32, and rows that fit no block become F16."""
    block_size, _ = GGML_QUANT_SIZES[kind]
    for name, tensor in file.tensors.items():
        weight, stored = widened(tensor), kind
        if weight.ndim != 2:
            stored = F32
        elif weight.shape[1] % block_size:
            stored = GGMLQuantizationType.F16
        file.tensors[name] = quantize(weight, stored), stored
    file.set_count(Keys.General.FILE_TYPE, file_type)
    file.set_count(Keys.General.QUANTIZATION_VERSION, GGML_QUANT_VERSION)


def plant_nan(file: GgufFile) -> None:
    weight = widened(file.tensors[FINAL_NORM])
    weight[0] = np.nan
    file.tensors[FINAL_NORM] = weight, F32


def add_noise(file: GgufFile) -> None:
    for name, (data, kind) in file.tensors.items():
        weight = widened((data, kind))
        if weight.ndim != 2:
            continue
        try:
            file.tensors[name] = quantize(with_noise(weight, crc32(name.encode())), kind), kind
        except NotImplementedError as error:
            raise DeriveError(f"the gguf library cannot write {kind.name}") from error


def scale_lookup(file: GgufFile) -> None:
    """The same answers as a Granite model, whose embedding lookup is scaled and padded."""
    file.architecture = "granite"
    file.fields = {key.replace("llama.", "granite.", 1): it for key, it in file.fields.items()}
    file.tensors.setdefault("output.weight", file.tensors[EMBEDDINGS])
    file.tensors[EMBEDDINGS] = widened(file.tensors[EMBEDDINGS]) / 2, F32
    layers, _, _ = file.fields["granite.block_count"]
    mapping = [1] + [-1] * (layers - 1)
    file.fields |= {
        "granite.embedding_scale": (2.0, GGUFValueType.FLOAT32, None),
        "granite.logit_scale": (1.0, GGUFValueType.FLOAT32, None),
        "granite.deepstack_mapping": (mapping, GGUFValueType.ARRAY, GGUFValueType.INT32),
    }


def split_into_experts(file: GgufFile) -> None:
    """The same answers from two equal experts. llama-quantize leaves their BF16 gate alone."""
    (layers, _, _), (width, _, _) = (
        file.fields[f"llama.{key}"] for key in ("block_count", "embedding_length")
    )
    gate = np.random.default_rng(0).standard_normal((2, width), dtype=np.float32)
    for layer in range(layers):
        file.tensors[f"blk.{layer}.ffn_gate_inp.weight"] = quantize(gate, BF16), BF16
        for part in ("gate", "up", "down"):
            weight = widened(file.tensors.pop(f"blk.{layer}.ffn_{part}.weight"))
            file.tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = np.stack([weight, weight]), F32
    file.set_count("llama.expert_count", 2)
    file.set_count("llama.expert_used_count", 1)


def rewrite(change: Callable[[GgufFile], None], package: Package) -> None:
    file = GgufFile.read(package)
    change(file)
    file.write(package)


def conversion(kind: GGMLQuantizationType, file_type: LlamaFileType) -> Callable[[Package], None]:
    return partial(rewrite, partial(convert, kind, file_type))


CHANGES: dict[str, Callable[[Package], None]] = {
    "f32": conversion(F32, LlamaFileType.ALL_F32),
    "f16": conversion(GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": conversion(BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": conversion(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "nan-weight": partial(rewrite, plant_nan),
    "noisy-weights": partial(rewrite, add_noise),
    "scaled-lookup": partial(rewrite, scale_lookup),
    "experts": partial(rewrite, split_into_experts),
}
