"""Truncate and alter packages, and see that nothing panics, hangs or passes falsely."""

import hashlib
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.paths import CAUSAL, ENCODER
from devtools.trials.harness import Harness

PACKAGES = 200
CAPS = ("timeout", "60", "prlimit", f"--data={2 << 30}")


def damaged(data: bytes, chance: random.Random) -> bytes:
    if chance.random() < 0.3:
        return data[: chance.randrange(len(data))]
    altered = bytearray(data)
    # Mostly near the start, where the headers are.
    reach = len(data) if chance.random() < 0.3 else min(len(data), chance.choice([300, 40_000]))
    for place in chance.sample(range(reach), chance.choice([1, 1, 4, 30])):
        altered[place] ^= chance.randrange(1, 256)
    return bytes(altered)


def distance_from_reference(report: dict, package: Path) -> float:
    """Worked out again here, so that a pass is not taken on driftgate's word."""
    answers = {result["id"]: result.get("answers", {}) for result in report["results"]}
    cases = map(json.loads, (package / "conformance.jsonl").read_text().splitlines())
    return max(
        abs(answers[case["id"]][question]["probabilities"][option] - p)
        for case in cases
        for question, expected in case.get("expected", {}).items()
        for option, p in expected["probabilities"].items()
    )


def main() -> None:
    chance, codes = random.Random(1), Counter[int]()
    with TemporaryDirectory() as folder:
        harness = Harness(Path(os.environ["DRIFTGATE"]), Path(folder))
        for number in range(PACKAGES):
            source = chance.choice([ENCODER, CAUSAL])
            package = Path(shutil.copytree(source, Path(folder, str(number))))
            file, manifest = chance.choice(sorted(package.iterdir())), package / "noulxp.json"
            before = file.read_bytes()
            file.write_bytes(damaged(before, chance))
            caught = (
                file == manifest or harness.run("as-is", "check", package, wrapper=CAPS).code == 4
            )
            # With its hash put right, the damage reaches the parsers and the runtimes.
            old, new = (
                hashlib.sha256(data).hexdigest().encode() for data in (before, file.read_bytes())
            )
            manifest.write_bytes(manifest.read_bytes().replace(old, new))
            run = harness.run("rehashed", "check", package, "--timeout", "30", wrapper=CAPS)
            clean = run.code in (0, 1, 4, 5) and not any(
                word in run.text for word in ("panicked", "timed out")
            )
            true = run.code != 0 or distance_from_reference(run.report, package) <= 0.01
            harness.expect(
                caught and clean and true, f"{number}: {source.name}/{file.name}, exit {run.code}"
            )
            codes[run.code] += 1
            shutil.rmtree(package)
        print(f"exit codes once rehashed: {dict(sorted(codes.items()))}")
        harness.finish()


if __name__ == "__main__":
    main()
