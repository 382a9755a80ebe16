"""Changes to the weights of a causal-letters package."""

from collections.abc import Callable
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    Keys,
    LlamaFileType,
    ReaderTensor,
    dequantize,
    quantize,
)
from numpy.typing import NDArray

from noise import with_noise
from package import DeriveError, Package

Stored = tuple[NDArray[Any], GGMLQuantizationType]

FINAL_NORM = "output_norm.weight"


def widened(tensor: ReaderTensor) -> NDArray[np.float32]:
    return np.array(dequantize(tensor.data, tensor.tensor_type), dtype=np.float32)


def converted(kind: GGMLQuantizationType, tensor: ReaderTensor) -> Stored:
    """As llama.cpp's converter: vectors stay F32, and rows that fit no block become F16."""
    weight = widened(tensor)
    block_size, _ = GGML_QUANT_SIZES[kind]
    if weight.ndim != 2:
        kind = GGMLQuantizationType.F32
    elif weight.shape[1] % block_size:
        kind = GGMLQuantizationType.F16
    return quantize(weight, kind), kind


def poisoned(tensor: ReaderTensor) -> Stored:
    if tensor.name != FINAL_NORM:
        return tensor.data, tensor.tensor_type
    weight = widened(tensor)
    weight[0] = np.nan
    return weight, GGMLQuantizationType.F32


def noisy(tensor: ReaderTensor) -> Stored:
    if len(tensor.shape) != 2:
        return tensor.data, tensor.tensor_type
    weight = with_noise(widened(tensor), seed=crc32(tensor.name.encode()))
    try:
        return quantize(weight, tensor.tensor_type), tensor.tensor_type
    except NotImplementedError as error:
        raise DeriveError(f"the gguf library cannot write {tensor.tensor_type.name}") from error


def rewrite(
    change: Callable[[ReaderTensor], Stored], file_type: LlamaFileType | None, package: Package
) -> None:
    path = package.path("weights")
    reader, draft = GGUFReader(path), path.with_suffix(".new")
    writer = GGUFWriter(draft, reader.fields[Keys.General.ARCHITECTURE].contents())
    writer.data_alignment = int(reader.alignment)
    written_anew = {Keys.General.ARCHITECTURE}
    if file_type is not None:
        writer.add_file_type(file_type)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        written_anew |= {Keys.General.FILE_TYPE, Keys.General.QUANTIZATION_VERSION}
    for key, field in reader.fields.items():
        # The reader lists the file's header as fields named GGUF.*.
        if key not in written_anew and not key.startswith("GGUF."):
            item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(key, field.contents(), field.types[0], item_type)
    for tensor in reader.tensors:
        data, kind = change(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


def conversion(kind: GGMLQuantizationType, file_type: LlamaFileType) -> Callable[[Package], None]:
    return partial(rewrite, partial(converted, kind), file_type)


CHANGES: dict[str, Callable[[Package], None]] = {
    "f32": conversion(GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "f16": conversion(GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": conversion(GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": conversion(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "nan-weight": partial(rewrite, poisoned, None),
    "noisy-weights": partial(rewrite, noisy, None),
}
