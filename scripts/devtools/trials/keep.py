"""What a gate of `--keep 200` catches, beside all 10,000 requests and 200 random ones."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from devtools.paths import CAUSAL, ENCODER, Word
from devtools.train import tickets
from devtools.trials.explain import TIGHT, Workshop, swap_tokens
from devtools.trials.harness import Harness

REQUESTS, KEPT, SAMPLES = 10_000, 200, 5
Faults = Iterator[tuple[str, Sequence[Word]]]


def request_line(example: tickets.Example) -> str:
    kind, described = example.question.type, example.question.descriptions
    criteria = list(described.values()) if kind == "score" else described
    question = {"type": kind, "instructions": example.question.instructions, "criteria": criteria}
    return json.dumps({"state": example.state, "questions": {"q": question}}) + "\n"


def shared_faults(shop: Workshop, package: Path, kinds: Sequence[str]) -> Faults:
    for kind in ("choice", "noul", "score"):
        yield f"another {kind} temperature", [shop.heat(package, kind)]
    for kind in (*kinds, "noisy-weights", "nan-weight"):
        yield kind, [shop.with_fault(kind, package)]


def encoder_faults(shop: Workshop) -> Faults:
    quantized = ("int8-weights", "int8-dequantized", "dynamic-int8", "int8-blocks")
    yield from shared_faults(shop, ENCODER, (*quantized, "int8-blocks-level-4", "ignores-mask"))
    reworded = shop.edit(ENCODER, "template", lambda it: it.update(head="{instructions}"))
    yield "a reworded template", [reworded]


def causal_faults(shop: Workshop) -> Faults:
    yield from shared_faults(shop, CAUSAL, ("f16", "bf16", "q8_0"))
    yield "another tokenizer", [shop.edit(CAUSAL, "tokenizer", swap_tokens)]
    yield "flash attention, at 1e-4", [shop.decode(CAUSAL, flash_attention="enabled"), *TIGHT]
    yield "a 16-bit cache, at 1e-4", [shop.decode(CAUSAL, kv_cache="f16"), *TIGHT]


def compare(shop: Workshop, package: Path, faults: Faults, lines: list[str]) -> None:
    def reference(chosen: list[str], *flags: Word) -> tuple[Word, Word]:
        (shop.folder / "requests.jsonl").write_text("".join(chosen))
        return shop.recorded(package, "--requests", shop.folder / "requests.jsonl", *flags)

    whole, kept = reference(lines), reference(lines, "--keep", str(KEPT))
    samples = [reference(Random(seed).sample(lines, KEPT)) for seed in range(SAMPLES)]

    def exit_codes(words: Sequence[Word]) -> list[int]:
        return [
            shop.harness.run("check", "check", *words, *against, "--fail-fast").code
            for against in (whole, kept, *samples)
        ]

    shop.harness.expect(not any(exit_codes([package])), f"{package.name} passes with no fault")
    caught = 0
    for name, words in faults:
        all_code, kept_code, *random_codes = exit_codes(words)
        caught += all_code == 1
        shop.harness.expect(
            kept_code == all_code and all_code in (0, 1),
            f"{package.name}, {name}: exit {all_code} on all requests, {kept_code} on those kept; "
            f"{random_codes.count(1)} of {SAMPLES} random samples fail",
        )
    shop.harness.expect(caught > 0, f"{package.name}: all requests together catch {caught} faults")


def main() -> None:
    lines = [request_line(example) for example in tickets.generate(REQUESTS, Random(1))]
    with TemporaryDirectory() as folder:
        shop = Workshop(Harness(Path(os.environ["DRIFTGATE"]), Path(folder)), Path(folder))
        compare(shop, ENCODER, encoder_faults(shop), lines)
        compare(shop, CAUSAL, causal_faults(shop), lines)
        shop.harness.finish()


if __name__ == "__main__":
    main()
