"""Changes to a GGUF's tensors: other types, and wrong values."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, Keys, LlamaFileType

from devtools.faults.gguf_file import GgufFile
from devtools.faults.registry import gguf_fault

F32, F16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16


def convert(file: GgufFile, kind: GGMLQuantizationType, file_type: LlamaFileType) -> None:
    """As llama.cpp's converter: vectors stay F32, and rows that fit no block become F16."""
    block_size, _ = GGML_QUANT_SIZES[kind]
    for name in file.tensors:
        weight, stored = file.values(name), kind
        if weight.ndim != 2:
            stored = F32
        elif weight.shape[1] % block_size:
            stored = F16
        file.store(name, weight, stored)
    file.set_count(Keys.General.FILE_TYPE, file_type)
    file.set_count(Keys.General.QUANTIZATION_VERSION, GGML_QUANT_VERSION)


@gguf_fault("f32")
def convert_to_f32(file: GgufFile) -> None:
    """Dequantizes every tensor to F32."""
    convert(file, F32, LlamaFileType.ALL_F32)


@gguf_fault("f16", for_packages=True)
def convert_to_f16(file: GgufFile) -> None:
    """Converts the matrices to F16, and sets general.file_type."""
    convert(file, F16, LlamaFileType.MOSTLY_F16)


@gguf_fault("f16")
def store_matrices_as_f16(file: GgufFile) -> None:
    """Converts the matrices to F16, and leaves the metadata as it was."""
    for name, (data, _) in file.tensors.items():
        if data.ndim == 2:
            file.store(name, file.values(name), F16)


@gguf_fault("bf16")
def convert_to_bf16(file: GgufFile) -> None:
    """Converts the matrices to BF16."""
    convert(file, GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16)


@gguf_fault("q8_0")
def convert_to_q8_0(file: GgufFile) -> None:
    """Quantizes the matrices to Q8_0."""
    convert(file, GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0)


@gguf_fault("nan-weight")
def plant_nan(file: GgufFile) -> None:
    """Puts one NaN in the final norm's weight."""
    weight = file.values("output_norm.weight")
    weight[0] = np.nan
    file.store("output_norm.weight", weight, F32)


@gguf_fault("changed-tensor")
def change_tensor(file: GgufFile) -> None:
    """Multiplies blk.1.ffn_up.weight by -2."""
    file.store("blk.1.ffn_up.weight", file.values("blk.1.ffn_up.weight") * -2)
