"""The adapter's side of `driftgate --command`: provenance first, then a reply for each request."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any, Protocol

Json = dict[str, Any]


class Refusal(Exception):
    """The model declines this request. Any other exception ends the process, and so the run."""


class Adapter(Protocol):
    provenance: Json

    def answer(self, request: Json) -> Json:
        """For a decision model, each question's answer by its id. Else the task's one answer."""


def serve(load: Callable[[], Adapter], decisions: bool = True) -> None:
    """`load` must do the libraries' imports too, since some print as they are imported."""
    # Descriptors, not sys.stdout: native code and child processes write to them directly.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        # A library that prompts for input would swallow a request.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        adapter = load()
        print(json.dumps({"provenance": adapter.provenance}), file=replies)
        for line in requests:
            print(json.dumps(reply(adapter, json.loads(line), decisions)), file=replies)


def reply(adapter: Adapter, request: Json, decisions: bool) -> Json:
    try:
        answer = adapter.answer(request)
        return {"answers": answer} if decisions else answer
    except Refusal as refusal:
        return {"error": {"type": "request_refused", "message": str(refusal)}}


def torch_provenance(parameters: Iterable[Any], *libraries: str) -> Json:
    """Read from the weights, because a library may ignore the dtype or device it was asked for."""
    weights = list(parameters)
    names = (*libraries, "torch", "transformers", "tokenizers")
    return {
        **{name: metadata.version(name) for name in names},
        "dtype": torch_names(weight.dtype for weight in weights),
        "device": torch_names(weight.device for weight in weights),
    }


def torch_names(values: Iterable[object]) -> str:
    return "+".join(sorted({str(value).removeprefix("torch.") for value in values}))
