"""The largest request that a reranker takes, and the trace of a long text."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from devtools.bench import workloads
from devtools.bench.costs import measure
from devtools.bench.harness import ANY_VERDICT, THREADS, Harness, megabytes, row
from devtools.paths import Word

DOCUMENTS = 1024
TRACED_TOKENS = ("--max-length", "4000")


class Limits(Harness):
    def with_fault(self, fault: str, model: Path) -> tuple[Path, Any]:
        """A changed copy, and what the fault says of itself."""
        copy = self.out / fault
        shutil.rmtree(copy, ignore_errors=True)
        words: list[Word] = [sys.executable, "-m", "devtools.faults", fault, model, copy]
        printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
        return copy, json.loads(printed or "null")

    def reranking(self) -> None:
        """The query fills what the documents leave of 16 MiB."""
        documents = [" ".join([it] * 3) for it in workloads.texts(DOCUMENTS, 400, spread=0)]
        room = (16 << 20) - len(json.dumps(documents)) - 1000
        words = " ".join(it for it in workloads.english_words() if it.isalpha() and it.isascii())
        request = {"query": (words * (room // len(words) + 1))[:room], "documents": documents}
        file, model = self.out / "search.json", workloads.reranker(self.models)
        workloads.saved([request], file)
        record, reference = self.record(model, "reranked", "--requests", file)
        check = measure(*self.check(model, "--reference", reference))
        row(f"{DOCUMENTS:,} documents in {megabytes(file)}", record, check)
        quantized, _ = self.with_fault("dynamic-int8", model)
        check = measure(*self.check(quantized, "--reference", reference), codes=ANY_VERDICT)
        row("the same, with dynamic int8", "", check)

    def long_traces(self) -> None:
        text = " ".join(workloads.texts(12, 400, spread=0))
        requests = workloads.saved([text], self.out / "texts.json")
        for model in (workloads.smollm2(self.models, "f32"), workloads.smollm2_graph(self.models)):
            record, reference = self.record(model, "long", "--requests", requests, *TRACED_TOKENS)
            changed, tensor = self.with_fault("one-noisy-tensor", model)
            words: list[Word] = [changed, *THREADS, *TRACED_TOKENS, "--reference", reference]
            words += ["--layers", "--against", model, "--report", self.report]
            explain = measure(self.driftgate, "explain", *words, codes=[1])
            first = json.loads(self.report.read_text())["layers"]["first"]
            if not first or tensor["name"] not in first["weights"]:
                raise SystemExit(f"explain named {first} in place of {tensor}")
            row(f"explain --layers, {model.name} on 4,000 tokens", record, explain, first["name"])
