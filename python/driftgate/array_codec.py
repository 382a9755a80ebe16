"""NumPy arrays as the JSON of `--command`."""

import base64
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Json = dict[str, Any]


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
