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

# A quick pair is repeated until it has had this long, and the medians are taken.
SECONDS_A_PAIR = 30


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


def in_turn(
    ours: Sequence[Word], theirs: Sequence[Word], codes: Sequence[int] = (0,)
) -> tuple[Cost, Cost, Cost]:
    """Our median, the rival's, and our last run, whose report is the one that is left."""
    own, rival = list[Cost](), list[Cost]()
    while sum(cost.seconds for cost in own + rival) < SECONDS_A_PAIR:
        rival.append(measure(*theirs, codes=codes))
        own.append(measure(*ours, codes=codes))
    return median(own), median(rival), own[-1]


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))
