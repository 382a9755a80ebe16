"""What a command returned. It is true only for exit code 0."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, repr=False)
class Result:
    exit_code: int
    stdout: str
    stderr: str
    _report_files: tuple[bytes, ...]

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @cached_property
    def reports(self) -> list[dict[str, Any]]:
        """The JSON of `--report`: one for each model, gate or GPU."""
        return [json.loads(text) for text in self._report_files]

    @property
    def report(self) -> dict[str, Any]:
        if len(self.reports) != 1:
            count = len(self.reports)
            raise ValueError(
                f"there are {count} reports: use `reports`, or for gates pass `report=`"
            )
        return self.reports[0]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.stderr + self.stdout

    def __repr__(self) -> str:
        """The verdict and its reason, since pytest shows only 240 characters under `assert`."""
        errors = [it["error"]["message"] for it in self.reports if it.get("error")]
        lines = [" ".join(line.split()) for line in (self.stdout or self.stderr).splitlines()]
        return f"<{'. '.join(lines[:1] + (errors or lines[1:])[:1])}>"
