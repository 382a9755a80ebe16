"""Changes to an ONNX model's weights: quantization, reduced precision, and wrong values."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from devtools.faults.errors import FaultError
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


def store_in_blocks(file: OnnxFile, accuracy_level: int) -> None:
    graph = file.graph
    for tensor in linear_weights(graph):
        name, (inner, columns) = tensor.name, tensor.dims
        if inner % BLOCK:
            raise FaultError(f"{name} has {inner} rows, which is not a multiple of {BLOCK}")
        blocks = numpy_helper.to_array(tensor).T.reshape(columns, inner // BLOCK, BLOCK)
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
        integers = (np.rint(blocks / scales) + 128).astype(np.uint8)
        sizes = {"K": inner, "N": columns, "bits": 8, "block_size": BLOCK}
        assign(tensor, integers)
        graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}.scales"))
        for node in graph.node:
            if node.op_type == "MatMul" and node.input[1] == name:
                node.op_type, node.domain = "MatMulNBits", "com.microsoft"
                node.input.append(f"{name}.scales")
                for key, value in (sizes | {"accuracy_level": accuracy_level}).items():
                    node.attribute.append(helper.make_attribute(key, value))
    if all(opset.domain != "com.microsoft" for opset in file.proto.opset_import):
        file.proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))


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
