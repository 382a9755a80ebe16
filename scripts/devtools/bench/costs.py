"""Whole-process time and peak memory of a command, alone or in turn with a rival."""

import contextlib
import statistics
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from devtools.paths import Word

# Quick commands are repeated until they have had this long each, on average.
SECONDS_EACH = 15


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        digits = 2 if self.seconds < 10 else 1
        return f"{self.seconds:.{digits}f} s, {self.megabytes:,.0f} MB"


def note_peaks(process: int, peaks: dict[int, int]) -> None:
    """The high-water mark of a process and of its children, in bytes."""
    with contextlib.suppress(OSError, StopIteration):
        status = Path(f"/proc/{process}/status").read_text().splitlines()
        kibibytes = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        peaks[process] = 1024 * kibibytes
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            note_peaks(int(child), peaks)


def measure(*command: Word, codes: Sequence[int] = (0,)) -> Cost:
    """Memory is the sum of every process's peak, so the worker counts too."""
    peaks: dict[int, int] = {}
    with TemporaryFile("w+") as log:
        ended, began = threading.Event(), time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)

        def watch() -> None:
            while not ended.wait(0.02):
                note_peaks(process.pid, peaks)

        threading.Thread(target=watch).start()
        code = process.wait()
        seconds = time.perf_counter() - began
        ended.set()
        if code not in codes:
            log.seek(0)
            raise SystemExit(f"{command} exited with {code}:\n{log.read()[-4000:]}")
    return Cost(seconds, sum(peaks.values()) / 1e6)


def in_turn(commands: Sequence[Sequence[Word]], codes: Sequence[int] = (0,)) -> list[list[Cost]]:
    """Each command's costs. The first runs last in each round, so its report is the one left."""
    rounds = list[list[Cost]]()
    while sum(cost.seconds for costs in rounds for cost in costs) < SECONDS_EACH * len(commands):
        rounds.append([measure(*command, codes=codes) for command in reversed(commands)][::-1])
    return [list(costs) for costs in zip(*rounds, strict=True)]


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))
