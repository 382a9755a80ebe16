"""Running driftgate as a user does, and keeping count of what was expected of it."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devtools.paths import Word


@dataclass(frozen=True)
class Result:
    code: int
    text: str
    report: Any
    seconds: float

    @property
    def drift(self) -> float:
        """Infinite where nothing was measured, so that no bound holds by default."""
        measured = self.report.get("questions")
        return float(self.report["max_abs_dp"]) if measured else float("inf")

    @property
    def nodes(self) -> list[Any]:
        return list((self.report.get("placement") or {}).get("nodes", []))

    @property
    def causes(self) -> list[str]:
        return [cause["kind"] for cause in self.report.get("causes", [])]

    @property
    def fix(self) -> list[str] | None:
        fix = self.report.get("cure")
        return fix["args"] if fix else None


@dataclass
class Harness:
    binary: Path
    out: Path
    verbose: bool = False
    # Set for every command.
    variables: dict[str, str] = field(default_factory=dict)
    passed: int = 0
    failed: int = 0

    def run(
        self,
        name: str,
        *words: Word,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[Word] = (),
    ) -> Result:
        """Keeps the report as NAME.json."""
        report = self.out / f"{name}.json"
        report.parent.mkdir(parents=True, exist_ok=True)
        output = ["--force", "--output"] if words[0] == "record" else ["--report"]
        command = [str(word) for word in (*wrapper, self.binary, *words, *output, report)]
        began = time.perf_counter()
        env = {**os.environ, **self.variables, **(env or {})}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        seconds, text = time.perf_counter() - began, done.stderr + done.stdout
        if self.verbose:
            print(f"\n$ driftgate {shlex.join(map(str, words))}  # {seconds:.1f} s\n{text}")
        saved = json.loads(report.read_text()) if report.is_file() else {}
        return Result(done.returncode, text, saved, seconds)

    def expect(self, holds: bool, claim: str, result: Result | None = None) -> None:
        """A failure shows what `result` printed."""
        self.passed += holds
        self.failed += not holds
        print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)
        if result and not holds and not self.verbose:
            print(result.text, flush=True)

    def refused(self, result: Result, claim: str, *words: str) -> None:
        named = all(word in result.text for word in words)
        self.expect(
            result.code == 3 and named, f"{claim}: exit 3, naming {', '.join(words)}", result
        )

    def finish(self) -> None:
        print(f"{self.passed} passed, {self.failed} failed")
        sys.exit(1 if self.failed or not self.passed else 0)


def with_fault(fault: str, source: Path, folder: Path) -> Path:
    """A copy of a package with a planted fault, in a new folder under `folder`."""
    dest = folder / f"{source.name}-{fault}"
    if not dest.exists():
        subprocess.run([sys.executable, "-m", "devtools.faults", fault, source, dest], check=True)
    return dest
