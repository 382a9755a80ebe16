"""An adapter for the task `tensors`, from a function of NumPy arrays. See docs/tensors.md."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from line_protocol import Json, serve

Model = Callable[[dict[str, NDArray[Any]]], Mapping[str, ArrayLike]]


def decode(saved: Json) -> NDArray[Any]:
    if saved["dtype"] == "string":
        return np.array(saved["data"], dtype=object).reshape(saved["shape"])
    data = bytearray(base64.b64decode(saved["base64"]))
    return np.frombuffer(data, dtype=saved["dtype"]).reshape(saved["shape"])


def encode(values: ArrayLike) -> Json:
    array = np.asarray(values)
    if array.dtype.kind in "OU":
        return {"dtype": "string", "shape": array.shape, "data": array.ravel().tolist()}
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    text = base64.b64encode(data).decode()
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": text}


@dataclass
class ArrayAdapter:
    model: Model
    provenance: Json

    def answer(self, request: Json) -> Json:
        outputs = self.model({name: decode(it) for name, it in request["inputs"].items()})
        return {"outputs": {name: encode(it) for name, it in outputs.items()}}


def serve_arrays(load: Callable[[], tuple[Model, Json]]) -> None:
    """`load` returns the model, from inputs to outputs by name, and its provenance."""
    serve(lambda: ArrayAdapter(*load()), decisions=False)
