"""Whole-process time and peak memory, ours and `noulxp check`'s in turn, and ours at scale."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import ROOT, Word

THREADS = ("--threads", "2")
# A quick run is repeated until it has had this long, and its median is taken.
SECONDS_EACH = 10


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def note_peaks(process: int, peaks: dict[int, int]) -> None:
    """The high-water mark of a process and of its children, in kB."""
    with contextlib.suppress(OSError, StopIteration):
        status = Path(f"/proc/{process}/status").read_text().splitlines()
        peaks[process] = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            note_peaks(int(child), peaks)


def measure(*command: Word) -> Cost:
    """Memory is the sum of every process's peak, so the worker counts too."""
    peaks: dict[int, int] = {}
    ended, began = threading.Event(), time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def watch() -> None:
        while not ended.wait(0.05):
            note_peaks(process.pid, peaks)

    threading.Thread(target=watch).start()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    ended.set()
    # A failed verdict has still done all the work.
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"this did not run: {command}")
    return Cost(seconds, max(sum(peaks.values()), usage.ru_maxrss) / 1000)


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs))


def row(*cells: object) -> None:
    show = (
        f"{c.seconds:.2f} s, {c.megabytes:.0f} MB" if isinstance(c, Cost) else str(c) for c in cells
    )
    print(f"| {' | '.join(show)} |", flush=True)


def against_noulxp(driftgate: str, noulxp: str, package: Path, work: Path, record: bool) -> None:
    report, ours, theirs = work / "report.json", list[Cost](), list[Cost]()
    while sum(cost.seconds for cost in theirs) < SECONDS_EACH:
        theirs.append(measure(noulxp, "check", package, *THREADS, "--report", work / "noulxp.json"))
        ours.append(measure(driftgate, "check", package, *THREADS, "--report", report))
    run, rival = json.loads(report.read_text()), json.loads((work / "noulxp.json").read_text())
    if run["questions"] != rival["questions"]:
        raise SystemExit(f"the two did not answer the same questions of {package}")
    inside = run["latency_ms"]["compute"] / 1000 / ours[-1].seconds
    ratio = median(theirs).seconds / median(ours).seconds
    dp = f"{run['max_abs_dp']:.1e} ({rival['max_abs_dp']:.1e})"
    row(f"check {package.name}", median(ours), median(theirs), f"{ratio:.2f}x", f"{inside:.0%}", dp)
    if record:
        cost = measure(driftgate, "record", package, *THREADS, "--force", "--output", report)
        diff = subprocess.run(
            [driftgate, "diff", package, report, "--report", "-"], capture_output=True, check=False
        )
        off = json.loads(diff.stdout)["hosts"][0]["max_abs_dp"]
        row(
            f"record {package.name}",
            cost,
            "",
            f"{median(theirs).seconds / cost.seconds:.2f}x",
            "",
            f"{off:.1e}",
        )


def traffic(count: int, path: Path) -> Path:
    """Distinct requests, so that none is spared as a repeat."""
    cases = map(json.loads, (ROOT / "fixtures/requests.jsonl").read_text().splitlines())
    requests = [case["request"] for case in cases if isinstance(case["request"]["state"], str)]
    with path.open("w") as file:
        for number, request in zip(range(count), itertools.cycle(requests)):
            print(json.dumps({**request, "state": f"#{number} {request['state']}"}), file=file)
    return path


def at_scale(driftgate: str, package: Path, count: int, work: Path) -> None:
    requests, reference = traffic(count, work / "traffic.jsonl"), work / f"{count}.json"
    record = measure(
        driftgate, "record", package, *THREADS, "--requests", requests, "--output", reference
    )
    check = measure(
        driftgate,
        "check",
        package,
        *THREADS,
        "--reference",
        reference,
        "--report",
        work / "run.json",
    )
    row(f"{count} requests, {package.name}", "record", record, "check", check)


def fleet(driftgate: str, package: Path, work: Path) -> None:
    """100 copies of one run, judged at a tolerance that most of its questions fail."""
    at_scale(driftgate, package, 1000, work)
    (work / "fleet").mkdir()
    run = json.loads((work / "run.json").read_text())
    for host in range(100):
        (work / f"fleet/{host}.json").write_text(
            json.dumps({**run, "label": f"host-{host}"}, indent=2)
        )
    page = work / "fleet.html"
    cost = measure(
        driftgate, "diff", work / "1000.json", work / "fleet", "--tolerance", "0", "--html", page
    )
    row("diff, 100 hosts x 1,000 cases", cost, f"page {page.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("packages", nargs="*", type=Path, help="to time against noulxp")
    parser.add_argument("--noulxp", default="noulxp", help="its executable, with both runtimes")
    parser.add_argument("--record", action="store_true", help="time `record` on them too")
    parser.add_argument("--scale", type=Path, metavar="PACKAGE", help="time long runs and `diff`")
    parser.add_argument("--requests", type=int, nargs="*", default=[10_000, 100_000])
    arguments, driftgate = parser.parse_args(), os.environ["DRIFTGATE"]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with TemporaryDirectory() as work:
        row("", "driftgate", "noulxp check", "speed", "in compute calls", "max dp (noulxp's)")
        for package in arguments.packages:
            against_noulxp(driftgate, arguments.noulxp, package, Path(work), arguments.record)
        if arguments.scale:
            fleet(driftgate, arguments.scale, Path(work))
            for count in arguments.requests:
                at_scale(driftgate, arguments.scale, count, Path(work))


if __name__ == "__main__":
    main()
