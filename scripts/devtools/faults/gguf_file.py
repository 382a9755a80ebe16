"""A GGUF file in memory, to be changed and written back."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gguf import (
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    Keys,
    dequantize,
    quantize,
)
from numpy.typing import NDArray

from devtools.faults.errors import FaultError
from devtools.faults.model import Model

Stored = tuple[NDArray[Any], GGMLQuantizationType]
# A value, its type, and for an array its items' type.
Field = tuple[Any, GGUFValueType, GGUFValueType | None]


@dataclass
class GgufFile:
    architecture: str
    alignment: int
    fields: dict[str, Field]
    tensors: dict[str, Stored]
    # Above 0, it is written as shards of this many tensors.
    tensors_per_shard: int = 0

    @classmethod
    def read(cls, model: Model) -> "GgufFile":
        reader, fields = GGUFReader(model.weights), {}
        for key, field in reader.fields.items():
            # The reader lists the file's header as fields named GGUF.*.
            if not key.startswith("GGUF."):
                item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
                fields[key] = (field.contents(), field.types[0], item_type)
        if Keys.General.ARCHITECTURE not in fields:
            raise FaultError(f"{model.weights.name} names no architecture: is it a later shard?")
        architecture, _, _ = fields.pop(Keys.General.ARCHITECTURE)
        tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        return cls(architecture, int(reader.alignment), fields, tensors)

    def field(self, key: str) -> Any:  # noqa: ANN401
        if key not in self.fields:
            raise FaultError(f"this model has no metadata key {key}")
        return self.fields[key][0]

    def set_field(self, key: str, value: object) -> None:
        """Changes a field that the file has, and keeps its type."""
        self.field(key)
        self.fields[key] = (value, *self.fields[key][1:])

    def set_count(self, key: str, value: int) -> None:
        self.fields[key] = (value, GGUFValueType.UINT32, None)

    def stored(self, name: str) -> Stored:
        if name not in self.tensors:
            raise FaultError(f"this model has no tensor named {name}")
        return self.tensors[name]

    def values(self, name: str) -> NDArray[np.float32]:
        """A dequantized copy of a tensor."""
        return np.array(dequantize(*self.stored(name)), dtype=np.float32)

    def store(
        self, name: str, values: NDArray[np.float32], kind: GGMLQuantizationType | None = None
    ) -> None:
        """With no `kind`, the tensor keeps its type."""
        if kind is None:
            _, kind = self.stored(name)
        try:
            self.tensors[name] = quantize(values, kind), kind
        except NotImplementedError as error:
            raise FaultError(f"the gguf library cannot write {kind.name}") from error

    def write(self, model: Model) -> None:
        """The file is replaced, never written through: in the hub's cache it is a link."""
        if self.tensors_per_shard and model.package:
            raise FaultError("a package's manifest cannot name shards")
        path = model.weights
        with TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            writer = GGUFWriter(draft, self.architecture, split_max_tensors=self.tensors_per_shard)
            writer.data_alignment = self.alignment
            for key, field in self.fields.items():
                writer.add_key_value(key, *field)
            for name, (data, kind) in self.tensors.items():
                writer.add_tensor(name, data, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            path.unlink()
            for new in list(Path(scratch).iterdir()):
                new.replace(path.with_name(new.name))
