"""The worker's side of `engine/protocol.rs` and `engine/frames.rs`."""

import json
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]


class Failure(Exception):
    """A foreseen one. The exception that caused it becomes its detail."""

    def __init__(self, outcome: str, message: str, advice: str, kind: str | None = None) -> None:
        super().__init__(message)
        kind = kind or ("invalid_input" if outcome == "invalid" else outcome)
        self.json: Json = {"outcome": outcome, "kind": kind, "message": message, "next": advice}


def arrays_in(name: str, body: Json) -> Iterable[Json]:
    """Those whose bytes follow the message, in order."""
    if name == "RunArrays":
        return [array for each in body["passes"] for array in each["inputs"].values()]
    return (body["pass"]["arrays"] or {}).values() if name == "Trace" else []


class Channel:
    """Takes over stdin and stdout, since libraries print to one and may prompt on the other."""

    def __init__(self, scratch: str) -> None:
        self.input, self.output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.frames: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self.read_until_closed, args=[scratch], daemon=True).start()

    def read_until_closed(self, scratch: str) -> None:
        """Ends the process even in the middle of a forward pass, if driftgate has been killed."""
        while length := self.input.read(8):
            self.frames.put(self.input.read(int.from_bytes(length, "little")))
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    def receive(self) -> tuple[str, Any]:
        request = json.loads(self.frames.get())
        name, body = (request, {}) if isinstance(request, str) else request.popitem()
        for array in arrays_in(name, body):
            array["bytes"] = self.frames.get()
        return name, body

    def send(self, response: Json | str) -> None:
        outputs = (
            response.get("RanArrays", {}).get("outputs", []) if isinstance(response, dict) else []
        )
        arrays = [array.pop("bytes") for each in outputs for array in each.values()]
        for frame in [json.dumps(response).encode(), *arrays]:
            self.output.writelines([len(frame).to_bytes(8, "little"), frame])
        self.output.flush()
