"""What every benchmark does: record, check, and print a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devtools.bench.costs import Cost, in_turn, measure, median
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
    # An earlier release, which takes a turn at each command that it has.
    earlier: str | None

    def __post_init__(self) -> None:
        self.models, self.report = self.out / "models", self.out / "run.json"
        self.models.mkdir(parents=True, exist_ok=True)

    def by_earlier(self, command: Sequence[Word]) -> list[list[Word]]:
        """Empty if there is none. It has no execution paths to skip."""
        words = [it for it in command[1:] if not str(it).startswith("--skip-path=")]
        return [[self.earlier, *words]] if self.earlier else []

    def timed(self, command: Sequence[Word], codes: Sequence[int] = (0,)) -> str:
        own, *earlier = map(median, in_turn([command, *self.by_earlier(command)], codes))
        return f"{own} (earlier: {earlier[0]})" if earlier else str(own)

    def recording(self, model: Path, name: str, *flags: Word) -> tuple[list[Word], Path]:
        reference = self.out / f"{name}.json"
        output: list[Word] = ["--force", "--output", reference]
        return [self.driftgate, "record", model, *THREADS, *flags, *output], reference

    def record(self, model: Path, name: str, *flags: Word) -> tuple[Cost, Path]:
        command, reference = self.recording(model, name, *flags)
        return measure(*command), reference

    def check(self, model: Path, *flags: Word) -> list[Word]:
        self.report.unlink(missing_ok=True)
        return [self.driftgate, "check", model, *THREADS, *flags, "--report", self.report]
