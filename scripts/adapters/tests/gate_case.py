"""Drives the binary that DRIFTGATE names, in a folder of its own for each test."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

Json = dict[str, Any]
ADAPTERS = Path(__file__).resolve().parents[1]
STAND_IN = ADAPTERS / "tests" / "stand_in"


def python_command(*arguments: str | Path) -> str:
    return shlex.join([sys.executable, *map(str, arguments)])


class GateCase(unittest.TestCase):
    def setUp(self) -> None:
        self.binary = Path(os.environ["DRIFTGATE"]).resolve()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = os.environ | {"PYTHONPATH": str(ADAPTERS)}

    def driftgate(self, *arguments: str, exits: int = 0) -> str:
        done = subprocess.run(
            [self.binary, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            encoding="utf-8",
            timeout=60,
        )
        self.assertEqual(done.returncode, exits, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def record(self, command: str, requests: list[Json], output: str = "reference.json") -> Json:
        cases = ({"id": str(number), "request": each} for number, each in enumerate(requests))
        lines = "".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases)
        (self.folder / "requests.jsonl").write_text(lines, encoding="utf-8")
        self.driftgate("record", "--command", command, "--requests", "requests.jsonl", "-o", output)
        return json.loads((self.folder / output).read_bytes())

    def check(self, command: str, *arguments: str, exits: int = 0) -> str:
        return self.driftgate(
            "check", "--command", command, "--reference", "reference.json", *arguments, exits=exits
        )
