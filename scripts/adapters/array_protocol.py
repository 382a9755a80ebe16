"""An adapter for the task `tensors`, from a function of NumPy arrays. See docs/tensors.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, NDArray

from array_codec import decode, encode
from line_protocol import Json, serve

Model = Callable[[dict[str, NDArray[Any]]], Mapping[str, ArrayLike]]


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
