"""Plant faults in real packages, and see that `explain` names each and that its fix passes."""

import hashlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from devtools.paths import CAUSAL, ENCODER, ROOT, Word
from devtools.trials.harness import Harness, with_fault

# The example models are small, so 16-bit arithmetic moves them less than it moves real ones.
TIGHT = ("--tolerance", "1e-4")


@dataclass(frozen=True)
class Fault:
    name: str
    words: Sequence[Word]
    causes: Sequence[str]
    fixable: bool
    evidence: str = ""


class Workshop:
    def __init__(self, harness: Harness, folder: Path) -> None:
        self.harness, self.folder = harness, folder

    def with_fault(self, fault: str, source: Path) -> Path:
        return with_fault(fault, source, self.folder)

    def edit(self, source: Path, role: str, change: Callable[[Any], object]) -> Path:
        """A copy with one JSON file changed and hashed again, as a careless release would be."""
        package = Path(shutil.copytree(source, Path(mkdtemp(dir=self.folder), source.name)))
        manifest = json.loads((package / "noulxp.json").read_text())
        path = package / manifest[role]["path"]
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))
        manifest[role]["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
        (package / "noulxp.json").write_text(json.dumps(manifest))
        return package

    def heat(self, source: Path, kind: str) -> Path:
        return self.edit(source, "calibration", lambda c: scale(c["temperature"], kind))

    def decode(self, source: Path, **settings: str) -> Path:
        return self.edit(source, "prompt", lambda prompt: prompt["decode"].update(settings))

    def recorded(self, package: Path, *words: Word) -> tuple[Word, Word]:
        name = Path(mkdtemp(dir=self.harness.out)).name
        self.harness.run(name, "record", package, *words)
        return "--reference", self.harness.out / f"{name}.json"


def scale(members: dict[str, float], key: str) -> None:
    members[key] *= 1.4


def swap_tokens(tokenizer: dict[str, Any]) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]


def single_faults(shop: Workshop) -> Iterator[Fault]:
    yield Fault("another choice temperature", [shop.heat(ENCODER, "choice")], ["calibration"], True)
    yield Fault(
        "another noul temperature, GGUF", [shop.heat(CAUSAL, "noul")], ["calibration"], True
    )
    bucket = shop.edit(
        ENCODER, "calibration", lambda c: scale(c["by_option_count"][0], "temperature")
    )
    yield Fault(
        "another temperature for choices with many options", [bucket], ["calibration"], True
    )

    int8, q8, bf16 = (
        shop.with_fault("int8-weights", ENCODER),
        shop.with_fault("q8_0", CAUSAL),
        shop.with_fault("bf16", CAUSAL),
    )
    yield Fault("int8 activations", [int8, *shop.recorded(int8)], ["arithmetic"], True, "int8")
    yield Fault("Q8_0 kernels", [q8, *shop.recorded(q8), *TIGHT], ["arithmetic"], True, "Q8_0")
    yield Fault("BF16 kernels", [bf16, *shop.recorded(bf16), *TIGHT], ["arithmetic"], True, "BF16")
    flash = shop.decode(CAUSAL, flash_attention="enabled")
    yield Fault("flash attention on", [flash, *TIGHT], ["arithmetic"], True, "flash attention")
    cache = shop.decode(CAUSAL, kv_cache="f16")
    yield Fault("a 16-bit cache", [cache, *TIGHT], ["arithmetic"], True, "cache")

    healthy = shop.recorded(ENCODER)
    reworded = shop.edit(ENCODER, "template", lambda t: t.update(head="{instructions}"))
    yield Fault("a reworded template", [reworded, *healthy], ["tokens"], False, "template")
    yield Fault(
        "another model's tokenizer",
        [shop.edit(CAUSAL, "tokenizer", swap_tokens)],
        ["tokens"],
        False,
        "GGUF",
    )
    composed = shop.edit(CAUSAL, "tokenizer", lambda t: t.update(normalizer={"type": "NFC"}))
    yield Fault(
        "a tokenizer that composes accents", [composed, *TIGHT], ["tokens"], False, "tokenizes"
    )

    noisy = shop.with_fault("noisy-weights", ENCODER)
    yield Fault("other weights", [noisy, *healthy], ["weights"], False, "hash")
    yield Fault("other weights, no hashes to tell by", [noisy], ["unknown"], False)
    yield Fault(
        "a NaN weight", [shop.with_fault("nan-weight", CAUSAL)], ["weights"], False, "non-finite"
    )

    elsewhere = shop.recorded(q8, "--precision", "fast", "--set", "flash_attention=enabled")
    yield Fault(
        "a reference from a quantized runtime", [q8, *elsewhere, *TIGHT], ["reference"], True
    )
    replay = [
        sys.executable,
        ROOT / "tests/tools/replay.py",
        ENCODER / "conformance.jsonl",
        "noisy",
    ]
    yield Fault(
        "a model that samples",
        [ENCODER, "--command", shlex.join(map(str, replay))],
        ["noise"],
        False,
    )


def double_faults(shop: Workshop) -> Iterator[Fault]:
    int8, q8 = shop.with_fault("int8-weights", ENCODER), shop.with_fault("q8_0", CAUSAL)
    both = ["calibration", "arithmetic"]
    yield Fault(
        "a temperature and int8 activations",
        [shop.heat(int8, "noul"), *shop.recorded(int8)],
        both,
        True,
    )
    flash = shop.heat(shop.decode(CAUSAL, flash_attention="enabled"), "score")
    yield Fault("a temperature and flash attention", [flash, *TIGHT], both, True)
    two = shop.decode(CAUSAL, flash_attention="enabled", kv_cache="f16")
    yield Fault("flash attention and a 16-bit cache", [two, *TIGHT], ["arithmetic"], True)
    yield Fault(
        "Q8_0 weights and their kernels",
        [q8, "--tolerance", "2e-3"],
        ["weights", "arithmetic"],
        False,
    )


def main() -> None:
    with TemporaryDirectory() as folder:
        harness = Harness(Path(os.environ["DRIFTGATE"]), Path(folder), verbose="-v" in sys.argv)
        shop = Workshop(harness, Path(folder))
        for fault in [*single_faults(shop), *double_faults(shop)]:
            why = harness.run("explain", "explain", *fault.words)
            named = why.causes[: len(fault.causes)] == list(fault.causes)
            shown = named and fault.evidence in why.report["causes"][0]["evidence"]
            fixed = why.fix and harness.run("fix", "check", *fault.words, *why.fix).code == 0
            correct = (
                why.code == 1 and shown and (bool(fixed) if fault.fixable else why.fix is None)
            )
            fix = " ".join(why.fix or ["none"])
            harness.expect(
                correct,
                f"| {fault.name} | {why.drift:.1e} | {', '.join(why.causes)} | {fix} |",
                why,
            )
        for package in (ENCODER, CAUSAL):
            why = harness.run("explain", "explain", package)
            harness.expect(
                why.code == 0 and not why.causes, f"{package.name} is blamed for nothing"
            )
        harness.finish()


if __name__ == "__main__":
    main()
