"""Turns a call into a command line, and runs the binary."""

import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from tempfile import TemporaryDirectory
from typing import IO

from driftgate._function import Function, FunctionServer
from driftgate._result import Result

Path = str | os.PathLike[str]
Model = Path | Function
Value = Path | float | bool
Option = Value | Sequence[Value] | Mapping[str, Value] | Function | None

# Every other key is its flag's name, and every other flag for a bool takes no value.
RENAMED = {"server_model": "model"}
TAKES_A_BOOL = "normalize"


def find_binary() -> str:
    """That of this wheel, even if its environment is not active."""
    files = (file for it in metadata.distributions(name="driftgate") for file in it.files or [])
    own = (str(file.locate()) for file in files if file.parts[-2:] == ("bin", "driftgate"))
    if found := next(own, None) or shutil.which("driftgate"):
        return found
    raise FileNotFoundError("the driftgate binary is missing: install the wheel again")


def text_of(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def flags(key: str, value: Option) -> Iterator[str]:
    flag = "--" + RENAMED.get(key, key).replace("_", "-")
    if isinstance(value, bool) and key != TAKES_A_BOOL:
        yield from [flag] * value
    elif isinstance(value, Mapping):
        yield from (f"{flag}={name}={text_of(it)}" for name, it in value.items())
    elif isinstance(value, Sequence) and not isinstance(value, str):
        yield from (f"{flag}={text_of(it)}" for it in value)
    elif value is not None:
        yield f"{flag}={text_of(value)}"


def echo(source: IO[str] | None, sink: IO[str]) -> str:
    """pytest shows what was printed when a test fails."""
    lines = []
    for line in source or []:
        lines.append(line)
        sink.write(line)
    return "".join(lines)


def read_reports(path: pathlib.Path, since: Mapping[pathlib.Path, int]) -> tuple[bytes, ...]:
    return tuple(it.read_bytes() for it, time in modified(path).items() if since.get(it) != time)


def modified(path: pathlib.Path) -> dict[pathlib.Path, int]:
    files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    return {file: file.stat().st_mtime_ns for file in files if file.is_file()}


def run(command: str, models: Sequence[Model | None], given: Mapping[str, Option]) -> Result:
    options = {key: value for key, value in given.items() if value is not None}
    paths = [os.fspath(it) for it in models if it is not None and not callable(it)]
    if callable(models[0]) and options.setdefault("command", models[0]) is not models[0]:
        raise TypeError("give a function as the model or as `command`, but not both")
    with TemporaryDirectory(prefix="driftgate-") as scratch:
        # A gate's own `report` key must still be written, or an older pass would stay in that file.
        may_be_gates = "config" in options or not (paths or "reference" in options)
        if command == "diff" or (command == "check" and not may_be_gates):
            options.setdefault("report", pathlib.Path(scratch, "report"))
        report = pathlib.Path(str(options.get("report", scratch)))
        function, before = options.get("command"), modified(report)
        server = FunctionServer(function, scratch) if callable(function) else None
        if server:
            options["command"] = server.command
        words = [word for key, value in options.items() for word in flags(key, value)]
        exit_code, stdout, stderr = communicate([command, *words, "--", *paths], server)
        return Result(exit_code, stdout, stderr, read_reports(report, before))


def communicate(words: list[str], server: FunctionServer | None) -> tuple[int, str, str]:
    with (
        subprocess.Popen(
            [find_binary(), *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | (server.environment if server else {}),
        ) as process,
        ThreadPoolExecutor() as threads,
    ):
        stdout = threads.submit(echo, process.stdout, sys.stdout)
        stderr = threads.submit(echo, process.stderr, sys.stderr)
        try:
            if server:
                server.serve_until_exit(process)
            return process.wait(), stdout.result(), stderr.result()
        finally:
            process.terminate()
