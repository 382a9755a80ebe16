"""What every benchmark does: record, check, and print a row."""

from dataclasses import dataclass
from pathlib import Path

from devtools.bench.costs import Cost, measure
from devtools.paths import Word

THREADS = ("--threads", "2")
# A failed verdict has still done all the work.
ANY_VERDICT = (0, 1)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:,.1f} MB"


@dataclass
class Harness:
    driftgate: str
    out: Path

    def __post_init__(self) -> None:
        self.models, self.report = self.out / "models", self.out / "run.json"
        self.models.mkdir(parents=True, exist_ok=True)

    def record(self, model: Path, name: str, *flags: Word) -> tuple[Cost, Path]:
        reference = self.out / f"{name}.json"
        output: list[Word] = ["--force", "--output", reference]
        return measure(self.driftgate, "record", model, *THREADS, *flags, *output), reference

    def check(self, model: Path, *flags: Word) -> list[Word]:
        self.report.unlink(missing_ok=True)
        return [self.driftgate, "check", model, *THREADS, *flags, "--report", self.report]
