"""A package's GGUF in memory, to be changed and written back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import (
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    Keys,
    dequantize,
)
from numpy.typing import NDArray

from devtools.faults.package import Package

Stored = tuple[NDArray[Any], GGMLQuantizationType]
# A value, its type, and for an array its items' type.
Field = tuple[Any, GGUFValueType, GGUFValueType | None]


def widened(tensor: Stored) -> NDArray[np.float32]:
    return np.array(dequantize(*tensor), dtype=np.float32)


@dataclass
class GgufFile:
    architecture: str
    alignment: int
    fields: dict[str, Field]
    tensors: dict[str, Stored]

    @classmethod
    def read(cls, package: Package) -> "GgufFile":
        reader, fields = GGUFReader(package.path("weights")), {}
        for key, field in reader.fields.items():
            # The reader lists the file's header as fields named GGUF.*.
            if not key.startswith("GGUF."):
                item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
                fields[key] = (field.contents(), field.types[0], item_type)
        architecture, _, _ = fields.pop(Keys.General.ARCHITECTURE)
        tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        return cls(architecture, int(reader.alignment), fields, tensors)

    def set_count(self, key: str, value: int) -> None:
        self.fields[key] = (value, GGUFValueType.UINT32, None)

    def write(self, package: Package) -> None:
        path = package.path("weights")
        draft = path.with_suffix(".new")
        writer = GGUFWriter(draft, self.architecture)
        writer.data_alignment = self.alignment
        for key, field in self.fields.items():
            writer.add_key_value(key, *field)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        draft.replace(path)
