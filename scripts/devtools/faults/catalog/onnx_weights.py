"""Changes to an ONNX model's weights: quantization, reduced precision, and wrong values."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from devtools.faults.onnx_file import OnnxFile, assign, linear_weights, rename_uses
from devtools.faults.registry import onnx_fault

BLOCK = 32


def round_to_int8(tensor: TensorProto) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Symmetric, with one scale per column."""
    weight = numpy_helper.to_array(tensor)
    peaks = np.abs(weight).max(axis=0)
    scales = np.where(peaks > 0, peaks / 127, 1).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


@onnx_fault("int8-weights")
def store_as_int8(file: OnnxFile) -> None:
    """Stores the MatMul weights as int8, behind DequantizeLinear nodes."""
    for tensor in linear_weights(file.graph):
        name = tensor.name
        integers, scales = round_to_int8(tensor)
        inputs = [f"{name}.int8", f"{name}.scale"]
        tensor.CopyFrom(numpy_helper.from_array(integers, inputs[0]))
        file.graph.initializer.append(numpy_helper.from_array(scales, inputs[1]))
        node = helper.make_node("DequantizeLinear", inputs, [name], f"{name}.dequantize", axis=1)
        file.graph.node.insert(0, node)


@onnx_fault("int8-dequantized")
def store_rounded(file: OnnxFile) -> None:
    """Rounds the MatMul weights to int8, and stores them as float32 again."""
    for tensor in linear_weights(file.graph):
        integers, scales = round_to_int8(tensor)
        assign(tensor, integers.astype(np.float32) * scales)


def pack_nibbles(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Two values in each byte along the last axis, the first in the low bits."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)]
    even = np.pad(values, padding).astype(np.uint8)
    return (even[..., ::2] | even[..., 1::2] << 4).astype(np.uint8)


def store_in_blocks(
    file: OnnxFile, accuracy_level: int, bits: int = 8, size: int = BLOCK, symmetric: bool = True
) -> None:
    """Only 4 bits can be asymmetric, with a zero point for each block."""
    graph = file.graph
    for tensor in linear_weights(graph):
        name, (inner, columns) = tensor.name, tensor.dims
        rows = np.pad(numpy_helper.to_array(tensor).T, [(0, 0), (0, -inner % size)])
        blocks = rows.reshape(columns, -1, size)
        if symmetric:
            middle = 2 ** (bits - 1)
            scales = np.abs(blocks).max(axis=2, keepdims=True) / (middle - 1)
            levels = np.rint(blocks / scales) + middle
            assign(tensor, levels.astype(np.uint8) if bits == 8 else pack_nibbles(levels))
            extras = {"scales": scales}
        else:
            scales = np.ptp(blocks, axis=2, keepdims=True) / 15
            zeros = np.rint(-blocks.min(axis=2, keepdims=True) / scales).clip(0, 15)
            assign(tensor, pack_nibbles((np.rint(blocks / scales) + zeros).clip(0, 15)))
            extras = {"scales": scales, "zero_points": pack_nibbles(zeros[..., 0])}
        for part, values in extras.items():
            graph.initializer.append(numpy_helper.from_array(values.ravel(), f"{name}.{part}"))
        sizes = {"K": inner, "N": columns, "bits": bits, "block_size": size}
        for node in graph.node:
            if node.op_type == "MatMul" and node.input[1] == name:
                node.op_type, node.domain = "MatMulNBits", "com.microsoft"
                node.input.extend(f"{name}.{part}" for part in extras)
                for key, value in (sizes | {"accuracy_level": accuracy_level}).items():
                    node.attribute.append(helper.make_attribute(key, value))
    if all(opset.domain != "com.microsoft" for opset in file.proto.opset_import):
        file.proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))


@onnx_fault("int4-blocks")
def store_in_4_bits(file: OnnxFile) -> None:
    """Turns each MatMul into a 4-bit MatMulNBits with zero points and blocks of 16."""
    store_in_blocks(file, accuracy_level=1, bits=4, size=16, symmetric=False)


@onnx_fault("int4-blocks-of-512")
def store_in_large_blocks(file: OnnxFile) -> None:
    """The same with blocks of 512, for which ONNX Runtime 1.26.0 gives zeros."""
    store_in_blocks(file, accuracy_level=1, bits=4, size=512, symmetric=False)


@onnx_fault("int4-blocks-level-4")
def store_for_kleidiai(file: OnnxFile) -> None:
    """A symmetric 4-bit MatMulNBits that asks for int8 activations, as KleidiAI's kernels need."""
    store_in_blocks(file, accuracy_level=4, bits=4, size=32)


@onnx_fault("int8-blocks")
def store_in_blocks_at_level_1(file: OnnxFile) -> None:
    """Turns each MatMul into an 8-bit MatMulNBits with float32 activations."""
    store_in_blocks(file, accuracy_level=1)


@onnx_fault("int8-blocks-level-4")
def store_in_blocks_at_level_4(file: OnnxFile) -> None:
    """Turns each MatMul into an 8-bit MatMulNBits that asks for int8 activations."""
    store_in_blocks(file, accuracy_level=4)


@onnx_fault("dynamic-int8")
def quantize_activations(file: OnnxFile) -> None:
    """Applies ONNX Runtime's dynamic int8 quantization to each MatMul."""
    # Imported here, so that other faults do not wait for it.
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with TemporaryDirectory() as scratch:
        quantized = Path(scratch, file.name)
        # The full range is what saturates on x86 processors without VNNI.
        quantize_dynamic(
            file.proto,
            quantized,
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            reduce_range=False,
        )
        file.proto = onnx.load(quantized)


@onnx_fault("float16")
def convert_to_float16(file: OnnxFile) -> None:
    """Converts the graph to float16 with ONNX Runtime's converter, but for inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # The converter leaves a Cast to float as it is, and the graph then has two types.
    for cast in [it for it in file.graph.node if it.op_type == "Cast" and "norm/" in it.name]:
        file.graph.node.remove(cast)
        rename_uses(file.graph, cast.output[0], cast.input[0])
    file.proto = convert_float_to_float16(file.proto, keep_io_types=True)


@onnx_fault("nan-weight")
def plant_nan(file: OnnxFile) -> None:
    """Puts one NaN in the last MatMul weight, past any softmax kernel that might clamp it away."""
    tensor = linear_weights(file.graph)[-1]
    weight = numpy_helper.to_array(tensor).copy()
    weight[0, 0] = np.nan
    assign(tensor, weight)


def scale_first_matrix(file: OnnxFile, factor: float) -> None:
    tensor = linear_weights(file.graph)[0]
    assign(tensor, numpy_helper.to_array(tensor) * np.float32(factor))


@onnx_fault("changed-tensor")
def change_tensor(file: OnnxFile) -> None:
    """Multiplies the first MatMul weight by -2."""
    scale_first_matrix(file, -2)


@onnx_fault("nan")
def fill_with_nan(file: OnnxFile) -> None:
    """Fills the first MatMul weight with NaN."""
    scale_first_matrix(file, np.nan)


@onnx_fault("external-data")
def store_externally(file: OnnxFile) -> None:
    """Moves the weights to a file of external data, named as optimum names it."""
    file.data_name = f"{file.name}_data"
