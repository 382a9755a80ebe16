"""Running driftgate as a user does, and keeping count of what was expected of it."""

import json
import os
import shlex
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devtools.paths import Word

DECODER_PATHS = ["single", "batch", "decode", "long-context"]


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
    def partly_exact(self) -> str | None:
        reasons: str | None = self.report["runtime"]["partly_exact"]
        return reasons

    @property
    def causes(self) -> list[str]:
        return [cause["kind"] for cause in self.report.get("causes", [])]

    @property
    def first_layer(self) -> dict[str, Any]:
        """Where `explain --layers` saw the error start."""
        return (self.report.get("layers") or {}).get("first") or {}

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
    # False on a stand-in that runs no kernels, where the answers are bound to differ.
    computes: bool = True
    passed: int = 0
    failed: int = 0
    unjudged: int = 0

    def run(
        self,
        name: str,
        *words: Word,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[Word] = (),
    ) -> Result:
        """Keeps the report as NAME.json, and what was printed as NAME.txt."""
        report = self.out / f"{name}.json"
        report.parent.mkdir(parents=True, exist_ok=True)
        output = ["--force", "--output"] if words[0] == "record" else ["--report"]
        command = [str(word) for word in (*wrapper, self.binary, *words, *output, report)]
        began = time.perf_counter()
        env = {**os.environ, **self.variables, **(env or {})}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        seconds, text = time.perf_counter() - began, done.stderr + done.stdout
        transcript = f"$ driftgate {shlex.join(map(str, words))}  # {seconds:.1f} s\n{text}"
        (self.out / f"{name}.txt").write_text(transcript)
        if self.verbose:
            print(f"\n{transcript}")
        saved = json.loads(report.read_text()) if report.is_file() else {}
        return Result(done.returncode, text, saved, seconds)

    def own_reference(self, model: Path) -> list[Word]:
        """The flags that hold a changed copy to float32 on its own weights, recorded once."""
        reference = model.with_name(f"{model.name}.json")
        if not reference.exists():
            self.run(str(reference.with_suffix("")), "record", model)
        return ["--reference", reference]

    def expect(self, holds: bool, claim: str, result: Result | None = None) -> None:
        """A failure shows what `result` printed."""
        if not holds and not self.computes and result and result.code == 1:
            self.unjudged += 1
            self.say(f"?      {claim}")
        else:
            self.judge(holds, claim, result)

    def judge(self, holds: bool, claim: str, result: Result | None = None) -> None:
        """As `expect`, for a claim that does not depend on the answers."""
        self.passed += holds
        self.failed += not holds
        self.say(f"{'ok    ' if holds else 'FAILED'} {claim}")
        if result and not holds and not self.verbose:
            print(result.text, flush=True)

    def refused(self, result: Result, claim: str, *words: str) -> None:
        named = all(word in result.text for word in words)
        self.judge(
            result.code == 3 and named, f"{claim}: exit 3, naming {', '.join(words)}", result
        )

    def attempt(self, *steps: Callable[[], None]) -> None:
        """A step that raises is one failure, and the others still run."""
        for step in steps:
            try:
                step()
            except Exception:
                self.judge(False, f"a step stopped early\n{traceback.format_exc()}")

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.out.mkdir(parents=True, exist_ok=True)
        with (self.out / "summary.txt").open("a") as summary:
            print(line, file=summary)

    def conclude(self) -> bool:
        """Whether something was checked, and nothing failed."""
        unjudged = f", {self.unjudged} (marked ?) need real answers" if self.unjudged else ""
        self.say(f"{self.passed} passed, {self.failed} failed{unjudged}")
        return self.passed > 0 and not self.failed

    def finish(self) -> None:
        sys.exit(0 if self.conclude() else 1)


def by_path(run: Result) -> str:
    return ", ".join(f"{path['name']} {path['max_abs_dp']:.1e}" for path in run.report["paths"])


def ratios(run: Result) -> str:
    nearest = max(run.report["baseline"]["ratios"], key=lambda it: it["ratio"] / it["limit"])
    place = nearest.get("part", nearest["path"])
    single = run.report["baseline"]["ratios"][0]["ratio"]
    return f"{single:.2f}x; {place} {nearest['ratio']:.2f} of {nearest['limit']:.2f}"


def with_fault(fault: str, source: Path, folder: Path) -> Path:
    """A copy of a package with a planted fault, in a new folder under `folder`."""
    dest = folder / f"{source.name}-{fault}"
    if not dest.exists():
        subprocess.run([sys.executable, "-m", "devtools.faults", fault, source, dest], check=True)
    return dest
