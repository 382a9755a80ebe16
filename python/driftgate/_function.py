"""Answers `--command` with a function, in the caller's own process and thread."""

import json
import os
import platform
import select
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from driftgate._relay import SOCKET_VARIABLE

Function = Callable[[Any], Any]
POLL_SECONDS = 0.05


class Refusal(Exception):
    """The function declines this request, and the reference expects it to go on doing so."""


def reply(function: Function, request: dict[str, Any]) -> Mapping[str, Any]:
    """Arrays are the only values that JSON does not carry as they are."""
    if request.keys() != {"inputs"} and "image" not in request:
        return function(request)
    from driftgate.array_codec import decode, encode

    if "image" in request:
        answer = function(request | {"image": decode(request["image"])})
        if "outputs" not in answer:
            return answer
        outputs = answer["outputs"]
    else:
        outputs = function({name: decode(it) for name, it in request["inputs"].items()})
    named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
    return {"outputs": {name: encode(it) for name, it in named.items()}}


def as_list(value: Any) -> Any:  # noqa: ANN401
    if not hasattr(value, "tolist"):
        raise TypeError(f"the function's answer holds a {type(value).__name__}, which is not JSON")
    return value.tolist()


class FunctionServer:
    """driftgate starts a relay for each of its runs, and each relay connects to this."""

    def __init__(self, function: Function, scratch: str) -> None:
        self.function, self.address = function, str(Path(scratch, "socket"))
        relay = Path(__file__).with_name("_relay.py")
        self.command = shlex.join([sys.executable, "-I", os.fspath(relay)])
        self.environment = {SOCKET_VARIABLE: self.address}
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self.address)
        self.listener.listen()

    def serve_until_exit(self, process: "subprocess.Popen[str]") -> None:
        with self.listener:
            while process.poll() is None:
                if select.select([self.listener], [], [], POLL_SECONDS)[0]:
                    self.serve(self.listener.accept()[0])

    def serve(self, connection: socket.socket) -> None:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        provenance = {"function": name, "Python": platform.python_version()}
        with connection, connection.makefile("rb") as requests:
            is_open = send(connection, {"provenance": provenance})
            while is_open and (line := receive(requests)):
                try:
                    answer = reply(self.function, json.loads(line))
                except Refusal as refusal:
                    answer = {"error": {"type": "request_refused", "message": str(refusal)}}
                is_open = send(connection, answer)


def receive(requests: BinaryIO) -> bytes:
    """Empty at the end, also if driftgate stopped the relay before it had read everything."""
    try:
        return requests.readline()
    except ConnectionError:
        return b""


def send(connection: socket.socket, message: object) -> bool:
    """False if driftgate has stopped waiting, for a reason that its result gives."""
    try:
        connection.sendall(json.dumps(message, default=as_list).encode() + b"\n")
    except ConnectionError:
        return False
    return True
