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


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        digits = 2 if self.seconds < 10 else 1
        return f"{self.seconds:.{digits}f} s, {self.megabytes:,.0f} MB"


def peaks_of(process: int) -> list[int]:
    """The high-water mark of a process, and then those of its live descendants, in bytes."""
    peaks = []
    with contextlib.suppress(OSError, StopIteration):
        status = Path(f"/proc/{process}/status").read_text().splitlines()
        kibibytes = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        peaks.append(1024 * kibibytes)
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            peaks += peaks_of(int(child))
    return peaks


def measure(*command: Word, codes: Sequence[int] = (0,)) -> Cost:
    """Memory is the process's peak, plus the largest sum for workers that ran together."""
    own = workers = 0
    with TemporaryFile("w+") as log:
        ended, began = threading.Event(), time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)

        def watch() -> None:
            nonlocal own, workers
            while not ended.wait(0.02):
                peaks = peaks_of(process.pid)
                own, workers = max([own, *peaks[:1]]), max(workers, sum(peaks[1:]))

        threading.Thread(target=watch).start()
        code = process.wait()
        seconds = time.perf_counter() - began
        ended.set()
        if code not in codes:
            log.seek(0)
            raise SystemExit(f"{command} exited with {code}:\n{log.read()[-4000:]}")
    return Cost(seconds, (own + workers) / 1e6)


def in_turn(
    commands: Sequence[Sequence[Word]], codes: Sequence[int] = (0,), seconds_each: float = 10
) -> list[list[Cost]]:
    """Each command's costs. The order flips each round, so that it favours none of them.

    The rounds go on for `seconds_each`, on average. The first command runs last, so its
    report is the one that is left.
    """
    costs: list[list[Cost]] = [[] for _ in commands]
    order = list(zip(commands, costs, strict=True))
    while True:
        order.reverse()
        for command, own in order:
            own.append(measure(*command, codes=codes))
        spent = sum(cost.seconds for own in costs for cost in own)
        if len(costs[0]) % 2 and spent >= seconds_each * len(commands):
            return costs


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))
