"""An ONNX model in memory, to be changed and written back, and edits that faults share."""

from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from devtools.faults.errors import FaultError, first
from devtools.faults.model import Model
from devtools.faults.package import inside


@dataclass
class OnnxFile:
    name: str
    proto: ModelProto
    # The file of external data to write. With none, the tensors go into the graph's own file.
    data_name: str | None

    @classmethod
    def read(cls, model: Model) -> "OnnxFile":
        name = model.weights.name
        if model.package:
            data_name: str | None = f"{name}.data"
        else:
            data_name = next((Path(data).name for data in model.data_files()), None)
        return cls(name, onnx.load(model.weights), data_name)

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    def write(self, model: Model) -> None:
        """Files are replaced, never written through: in the hub's cache they are links."""
        folder = model.weights.parent.absolute()
        old_data = [inside(folder, name) for name in model.data_files()]
        # onnx refuses a name for the data that the current folder already has.
        with TemporaryDirectory(dir=folder) as scratch, chdir(scratch):
            external, draft = self.data_name is not None, Path(scratch, self.name)
            onnx.save(self.proto, draft, save_as_external_data=external, location=self.data_name)
            for old in old_data:
                old.unlink()
            for new in list(Path(scratch).iterdir()):
                new.replace(folder / new.name)
        if model.package:
            entry = model.package.manifest["weights"]
            beside = Path(entry["path"]).parent
            entry["data"] = [{"path": (beside / name).as_posix()} for name in model.data_files()]


def linear_weights(graph: GraphProto) -> list[TensorProto]:
    """The float32 matrices that MatMul nodes multiply by, in the order of first use."""
    matrices = {
        tensor.name: tensor
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT
    }
    operands = dict.fromkeys(node.input[1] for node in graph.node if node.op_type == "MatMul")
    weights = [matrices[name] for name in operands if name in matrices]
    if not weights:
        raise FaultError("no MatMul of this graph takes a float32 initializer")
    return weights


def assign(tensor: TensorProto, values: NDArray[Any]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def add_constant(graph: GraphProto, name: str, value: ArrayLike, dtype: type = np.int64) -> None:
    graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))


def graph_input(graph: GraphProto, name: str) -> ValueInfoProto:
    return first((it for it in graph.input if it.name == name), f"input named {name}")


def rename_uses(graph: GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]


def divert_output(graph: GraphProto, new_name: str, place: int = 0) -> str:
    """Renames what the graph computes as an output. New nodes must make the old name."""
    name = graph.output[place].name
    last: NodeProto = first((it for it in graph.node if name in it.output), f"node for {name}")
    last.output[list(last.output).index(name)] = new_name
    return name
