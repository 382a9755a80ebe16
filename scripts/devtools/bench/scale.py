"""Many requests, many hosts and many weights."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools.bench import seeded_gguf, workloads
from devtools.bench.costs import in_turn, measure, median
from devtools.bench.harness import ANY_VERDICT, THREADS, Harness, megabytes, row
from devtools.paths import ROOT, Word
from devtools.servers import Servers

TEXT_TOKENS = ("--max-length", "64")


class Scale(Harness):
    def at_scale(self, model: Path, requests: Sequence[object]) -> Path:
        file, name = workloads.saved(requests, self.out / "traffic.json"), f"{len(requests):,}"
        command, reference = self.recording(model, "at-scale", "--requests", file)
        record, check = self.timed(command), self.timed(self.check(model, "--reference", reference))
        row(f"{model.name}, {name} requests", record, check, megabytes(reference))
        return file

    def kept(self, model: Path, traffic: Path) -> None:
        command, reference = self.recording(model, "kept", "--requests", traffic, "--keep", "200")
        record, check = self.timed(command), self.timed(self.check(model, "--reference", reference))
        row(f"{model.name}, --keep 200 of those", record, check, megabytes(reference))

    def fleet(self, package: Path) -> None:
        """100 copies of one run, judged at a tolerance that most of its questions fail."""
        self.at_scale(package, workloads.decision_requests(1000))
        runs, page, run = self.out / "fleet", self.out / "fleet.html", self.report.read_text()
        runs.mkdir(exist_ok=True)
        for host in range(100):
            copy = {**json.loads(run), "label": f"host-{host}"}
            (runs / f"{host}.json").write_text(json.dumps(copy, indent=2))
        words: list[Word] = [self.out / "at-scale.json", runs, "--tolerance", "0", "--html", page]
        cost = self.timed([self.driftgate, "diff", *words], ANY_VERDICT)
        row("diff, 100 hosts x 1,000 cases", cost, f"a page of {megabytes(page)}")

    def full_texts(self, count: int) -> list[Word]:
        """Each is truncated to 64 tokens."""
        texts = workloads.saved(workloads.texts(count, 70, spread=0), self.out / "texts.json")
        return ["--requests", texts, *TEXT_TOKENS]

    def positions(self, count: int) -> None:
        """The model is tiny, so that the answers take the memory."""
        model = ROOT / "fixtures/models/next-token.gguf"
        record, reference = self.record(model, "positions", *self.full_texts(count))
        check = self.check(model, "--reference", reference, *TEXT_TOKENS)
        row(f"{count:,} texts of 64 tokens", record, measure(*check), megabytes(reference))
        failing: list[Word] = [*check, "--tolerance", "0", "--html", self.out / "run.html"]
        row("the same, with every position failing", "", measure(*failing, codes=[1]))

    def fleets_of_positions(self, sizes: Sequence[int]) -> None:
        """Links to one run of SmolLM2 Q8_0, which fails the strict rule."""
        model, runs = workloads.smollm2(self.models, "q8_0"), self.out / "fleet"
        _, reference = self.record(model, "fleet", *self.full_texts(200))
        measure(*self.check(model, "--reference", reference, *TEXT_TOKENS), codes=[1])
        for hosts in sizes:
            shutil.rmtree(runs, ignore_errors=True)
            runs.mkdir()
            for host in range(hosts):
                os.link(self.report, runs / f"{host}.json")
            words: list[Word] = [reference, runs, "--html", self.out / "fleet.html"]
            cost = measure(self.driftgate, "diff", *words, codes=[1])
            row(f"diff, {hosts} hosts x 200 texts", "", cost, megabytes(self.report))

    def large(self) -> None:
        """The limit on a file's size rules out a temporary copy of the weights."""
        model, reference = seeded_gguf.large(self.models), self.out / "large.json"
        texts = workloads.saved(workloads.texts(4, 12, spread=0), self.out / "texts.json")
        words: list[Word] = [model, *THREADS, "--requests", texts, "--force", "--output", reference]
        record = measure("prlimit", f"--fsize={1 << 24}", self.driftgate, "record", *words)
        check = measure(*self.check(model, "--reference", reference), codes=ANY_VERDICT)
        row(f"{model.name}, of {megabytes(model)}", record, check, megabytes(reference))

    def references(self, servers: Servers, earlier: str) -> None:
        """The built-in passages, in turn with an earlier driftgate."""
        models = [workloads.smollm2(self.models, kind) for kind in ("q8_0", "bf16")]
        for model in [*models, workloads.quantized_smollm2(self.models, "q4_k_m", servers)]:
            ours, theirs = self.out / "ours.json", self.out / "theirs.json"
            requests = ROOT / "fixtures/requests/passages.jsonl"
            words: list[Word] = ["record", model, *THREADS, "--requests", requests, "--force", "-o"]
            commands: list[list[Word]] = [[self.driftgate, *words, ours], [earlier, *words, theirs]]
            own, rival = map(median, in_turn(commands))
            flags: list[Word] = ["--tolerance", "1e-4", "--report", self.report]
            measure(self.driftgate, "diff", theirs, ours, *flags)
            drift = json.loads(self.report.read_text())["hosts"][0]["max_abs_dp"]
            row(f"record {model.name}", own, rival, f"max drift {drift:.1e}")
