"""Run driftgate from Python. Each function runs the command of its name; see docs/python.md.

Keyword arguments are the keys of driftgate.toml, with underscores: `max_length=128`,
`invariance=True`, `threshold=[0.3, 0.5]`, `set={"dtype": "bf16"}`.
"""

from driftgate._command import Model, Option, Path, run
from driftgate._function import Refusal
from driftgate._result import Result

__all__ = ["Refusal", "Result", "check", "diff", "record"]


def check(model: Model | None = None, **options: Option) -> Result:
    """Replay a reference on a model or a function. With neither, check driftgate.toml's gates."""
    return run("check", [model], options)


def record(model: Model | None = None, **options: Option) -> Result:
    """Save the answers of a model or a function as the reference `output`."""
    return run("record", [model], options)


def diff(reference: Path, *runs: Path, **options: Option) -> Result:
    """Compare saved runs with a reference."""
    return run("diff", [reference, *runs], options)
