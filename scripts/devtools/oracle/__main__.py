"""Check that driftgate and noulxp agree on token ids, refusals and probabilities.

Exits 1 on any mismatch.
"""

import argparse
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.oracle.configurations import Configuration, Json, generated, published
from devtools.oracle.engines import ask_driftgate, ask_noulxp
from devtools.oracle.hostile_requests import RequestMaker
from devtools.oracle.stand_in_package import write_package
from devtools.oracle.stand_in_tokenizers import reserved_tokens

TOLERANCE = 1e-4
# With fewer, a strict configuration may refuse them all, and `record` then writes no run.
FEWEST_REQUESTS_EACH = 25
COLUMNS = "{:<24}{:>10}{:>10}{:>12}{:>10}"


@dataclass
class Tally:
    answered: int = 0
    refused: int = 0
    mismatches: int = 0
    max_dp: float = 0.0

    def add(self, other: "Tally") -> None:
        self.answered += other.answered
        self.refused += other.refused
        self.mismatches += other.mismatches
        self.max_dp = max(self.max_dp, other.max_dp)

    def show(self, name: str) -> None:
        counts = (self.answered, self.refused, self.mismatches)
        print(COLUMNS.format(name, *counts, f"{self.max_dp:.1e}"), flush=True)


def difference(ours: Json, theirs: Json) -> tuple[str | None, float]:
    """What differs between driftgate's result and noulxp's, and the largest |dp|."""
    if "refusal" in ours and "refusal" in theirs:
        return None, 0.0
    if "refusal" in ours:
        return f"only driftgate refused: {ours['refusal']}", 0.0
    if "refusal" in theirs:
        return f"only noulxp refused: {theirs['refusal']}", 0.0
    if list(ours.get("answers", {})) != list(theirs["answers"]):
        return "other questions were answered", 0.0
    gaps = []
    for name, expected in theirs["answers"].items():
        answer = ours["answers"][name]
        if answer["token_hashes"] != expected["token_hashes"]:
            return f"question {name!r} has other token ids", 0.0
        if list(answer["probabilities"]) != list(expected["probabilities"]):
            return f"question {name!r} has other options", 0.0
        gaps += [abs(answer["probabilities"][k] - p) for k, p in expected["probabilities"].items()]
    # Written so that a NaN fails.
    close = all(gap <= TOLERANCE for gap in gaps)
    return None if close else f"a probability is {max(gaps):.1e} away", max(gaps)


def compare(
    binary: Path, configuration: Configuration, count: int, rng: random.Random, folder: Path
) -> Tally:
    write_package(folder, configuration, rng)
    maker = RequestMaker(rng, configuration, reserved_tokens(configuration))
    cases = [f'{{"id": "{n}", "request": {maker.request_text()}}}' for n in range(count)]
    requests = folder / "requests.jsonl"
    requests.write_text("\n".join(cases) + "\n", encoding="utf-8")

    tally = Tally()
    results = ask_driftgate(binary, folder, requests), ask_noulxp(folder, requests)
    for case, ours, theirs in zip(cases, *results, strict=True):
        problem, dp = difference(ours, theirs)
        if problem:
            print(f"{configuration.name}: {problem}\n  {case}", file=sys.stderr)
        refused = "refusal" in theirs
        tally.add(Tally(not refused, refused, problem is not None, dp))
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test-against-noulxp", description=__doc__)
    parser.add_argument("--driftgate", type=Path, required=True, help="the binary")
    parser.add_argument("--validation", type=Path, required=True, help="noulxp's validation/")
    parser.add_argument("--requests", type=int, default=2000, help="in all (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="keep the packages and requests in this folder")
    arguments = parser.parse_args()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")

    rng = random.Random(arguments.seed)
    configurations = published(arguments.validation)
    if not configurations:
        parser.error(f"no template.json or prompt.json under {arguments.validation}")
    configurations += generated(rng)
    share, extra = divmod(arguments.requests, len(configurations))
    if share < FEWEST_REQUESTS_EACH:
        parser.error(f"--requests must be {FEWEST_REQUESTS_EACH * len(configurations)} or more")

    print(COLUMNS.format("configuration", "answered", "refused", "mismatches", "max |dp|"))
    total = Tally()
    with TemporaryDirectory() as scratch:
        for number, configuration in enumerate(configurations):
            folder = (arguments.keep or Path(scratch)) / configuration.name
            count = share + (number < extra)
            tally = compare(arguments.driftgate.resolve(), configuration, count, rng, folder)
            tally.show(configuration.name)
            total.add(tally)
    total.show("total")
    return 1 if total.mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
