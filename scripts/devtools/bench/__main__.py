"""Time and peak memory at two threads: in turn with each task's rival, and at scale."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from polygraphy.json import save_json

from devtools import graph_models, vision_exports
from devtools.bench import workloads
from devtools.bench.costs import Cost, in_turn, measure
from devtools.paths import ROOT, Word
from devtools.servers import Servers

THREADS = ("--threads", "2")
# A failed verdict has still done all the work.
ANY_VERDICT = (0, 1)
RIVALS = (sys.executable, "-m", "devtools.bench.rivals")
# llama-perplexity scores the second half of each chunk, but for its last token: 4 x 255 positions.
CHUNKS, CHUNK_TOKENS = 4, 512
SCORED_TOKENS = CHUNK_TOKENS // 2 - 1


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:,.1f} MB"


@dataclass
class Bench:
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

    def race(self, name: str, ours: Sequence[Word], theirs: Sequence[Word]) -> dict[str, Any]:
        """Prints the row, and gives our report."""
        own, rival, last = in_turn(ours, theirs, ANY_VERDICT)
        run = json.loads(self.report.read_text())
        computing = run["latency_ms"]["compute"] / 1000 / last.seconds
        speed = f"{rival.seconds / own.seconds:.2f}x"
        row(name, own, rival, speed, f"{computing:.0%}", f"{run['questions']} answers")
        return run

    def against_noulxp(self, noulxp: str, package: Path) -> None:
        report = self.out / "noulxp.json"
        report.unlink(missing_ok=True)
        theirs: list[Word] = [noulxp, "check", package, *THREADS, "--report", report]
        run = self.race(f"check {package.name}", self.check(package), theirs)
        if run["questions"] != json.loads(report.read_text())["questions"]:
            raise SystemExit(f"the two did not answer the same questions of {package}")

    def on_builtin_requests(self, noulxp: str, package: Path) -> None:
        _, run = self.record(package, "builtin", "--requests", ROOT / "fixtures/requests.jsonl")
        copy = self.out / f"{package.name}-builtin"
        self.against_noulxp(noulxp, workloads.with_conformance(package, run, copy))

    def against_python(self, task: str, model: Path) -> None:
        texts = workloads.saved(workloads.texts(1000, median_words=25), self.out / "texts.json")
        _, reference = self.record(model, task, "--requests", texts)
        answers = self.out / "answers.npy"
        answers.unlink(missing_ok=True)
        theirs: list[Word] = [*RIVALS, task, model, texts, answers, *THREADS]
        run = self.race(f"{task} {model.name}", self.check(model, "--reference", reference), theirs)
        own = [answer for result in run["results"] for answer in result["answers"].values()]
        numbers = [it.get("embedding") or list(it["probabilities"].values()) for it in own]
        if not np.allclose(numbers, np.load(answers), rtol=0, atol=1e-4):
            raise SystemExit(f"the two did not give the same answers for {model}")

    def against_perplexity(self, perplexity: str) -> None:
        original, quantized = (workloads.smollm2(self.models, kind) for kind in ("f16", "q8_0"))
        texts, corpus = workloads.texts(2 * CHUNKS, 400, spread=0), self.out / "corpus.txt"
        corpus.write_text("\n".join(texts))
        requests = workloads.saved(texts[:CHUNKS], self.out / "texts.json")
        length = ["--max-length", str(SCORED_TOKENS)]
        _, reference = self.record(original, "next-token", "--requests", requests, *length)
        base = self.out / "base.kld"
        theirs: list[Word] = [perplexity, *THREADS, "--kl-divergence-base", base]
        theirs += ["--ctx-size", str(CHUNK_TOKENS), "--chunks", str(CHUNKS)]
        measure(*theirs, "--model", original, "--file", corpus)
        theirs += ["--model", quantized, "--kl-divergence"]
        measure(*theirs)
        self.race("next-token", self.check(quantized, "--reference", reference, *length), theirs)
        smaller = base.stat().st_size / reference.stat().st_size
        row("its reference", megabytes(reference), megabytes(base), f"{smaller:.0f}x")

    def against_polygraphy(self) -> None:
        """ResNet-50 on 64 saved inputs and outputs, and then on ten times as many."""
        graph = graph_models.export(graph_models.RESNET, self.models / "resnet-50.onnx")
        inputs, outputs = self.out / "inputs.json", self.out / "outputs.json"
        random = np.random.default_rng(17)
        pixels = random.standard_normal((640, 1, 3, 224, 224), dtype=np.float32)
        references = []
        for count in (64, 640):
            np.save(self.out / "pixels.npy", pixels[:count])
            requests: list[Word] = ["--requests", self.out / "pixels.npy", "--split"]
            references.append(self.record(graph, f"resnet-{count}", *requests)[1])
        save_json([{"pixel_values": it} for it in pixels[:64]], str(inputs))
        theirs: list[Word] = [
            Path(sys.executable).with_name("polygraphy"),
            "run",
            graph,
            "--onnxrt",
        ]
        theirs += ["--load-inputs", inputs]
        measure(*theirs, "--save-outputs", outputs)
        checks = [self.check(graph, "--reference", it) for it in references]
        self.race("ResNet-50, 64 inputs", checks[0], [*theirs, "--load-outputs", outputs])
        row("ResNet-50, 640 inputs", measure(*checks[1]))

    def photographs(self, wheels: Path) -> None:
        """ResNet-50 on 1,000 JPEGs of ImageNet's usual size, cut from scikit-image's pictures."""
        model = vision_exports.export_checkpoint(graph_models.RESNET, self.models / "resnet-50")
        folder, random = self.out / "photographs", np.random.default_rng(17)
        folder.mkdir(exist_ok=True)
        originals = [Image.open(it).convert("RGB") for it in graph_models.photograph_files(wheels)]
        for index in range(1000):
            original = originals[index % len(originals)]
            corners = np.tile(original.size, 2) * random.uniform([0, 0, 0.7, 0.7], [0.3, 0.3, 1, 1])
            original.resize((500, 375), box=tuple(corners)).save(
                folder / f"{index}.jpg", quality=90
            )
        recorded, reference = self.record(model, "photographs", "--requests", folder)
        checked = measure(*self.check(model, "--reference", reference))
        for name, cost, run in [("record", recorded, reference), ("check", checked, self.report)]:
            computing = json.loads(run.read_text())["latency_ms"]["compute"] / 1000 / cost.seconds
            row(f"{name} of 1,000 photographs", cost, "", "", f"{computing:.0%}")

    def added_by(self, name: str, more: Sequence[Word], fewer: Sequence[Word]) -> None:
        costs = in_turn(more, fewer, ANY_VERDICT)[:2]
        row(name, *costs, f"{costs[0].seconds / costs[1].seconds - 1:+.0%}")

    def paths(self) -> None:
        """What the execution paths add to a check of the built-in requests."""
        smollm2, minilm = workloads.smollm2(self.models, "f16"), workloads.minilm(self.models)
        _, long = self.record(smollm2, "long")
        _, short = self.record(smollm2, "short", "--skip-path", "long-context")
        _, embedded = self.record(minilm, "embedded")
        alone = ["--skip-path", "batch", "--skip-path", "decode"]
        for model, reference in [(smollm2, short), (minilm, embedded)]:
            check = self.check(model, "--reference", reference)
            self.added_by(f"{model.name}, batch and decode", check, [*check, *alone])
        checks = (self.check(smollm2, "--reference", it) for it in (long, short))
        self.added_by(f"{smollm2.name}, the long prompt", *checks)

    def on_server(self, servers: Servers, earlier: str) -> None:
        """About 500 positions on llama-server: generated, and by an earlier release one by one."""
        model, ours, theirs = (
            workloads.smollm2(self.models, "f16"),
            self.report,
            self.out / "theirs.json",
        )
        stories = [f"Tell a long story about {it}." for it in workloads.texts(8, 4, spread=0)]
        chats = [
            {"messages": [{"role": "user", "content": it}], "max_tokens": 64} for it in stories
        ]
        requests = workloads.saved(chats, self.out / "texts.json")
        _, generated = self.record(model, "generated", "--requests", requests)
        texts = workloads.saved(workloads.texts(8, 80, spread=0), self.out / "texts.json")
        prompts = self.out / "prompts.json"
        measure(
            earlier,
            "record",
            model,
            "--requests",
            texts,
            "--max-length",
            "64",
            "--force",
            "--output",
            prompts,
        )
        with servers.llama_server(model, ["--ctx-size", "8192", "--kv-unified"]) as url:
            check: list[Word] = ["check", *url, "--reference"]
            own = measure(
                self.driftgate,
                *check,
                generated,
                "--positions",
                "2",
                "--report",
                ours,
                codes=ANY_VERDICT,
            )
            rival = measure(earlier, *check, prompts, "--report", theirs, codes=ANY_VERDICT)
        paths = json.loads(ours.read_text())["paths"]
        counts = [sum(it["questions"] for it in paths), json.loads(theirs.read_text())["questions"]]
        speed = (counts[0] / own.seconds) / (counts[1] / rival.seconds)
        row(
            "on llama-server",
            own,
            rival,
            f"{speed:.2f}x",
            "",
            f"{counts[0]} and {counts[1]} answers",
        )

    def at_scale(self, model: Path, requests: Sequence[object]) -> Path:
        file, name = workloads.saved(requests, self.out / "traffic.json"), f"{len(requests):,}"
        record, reference = self.record(model, "at-scale", "--requests", file)
        check = measure(*self.check(model, "--reference", reference))
        row(f"{model.name}, {name} requests", record, check, megabytes(reference))
        return file

    def kept(self, model: Path, traffic: Path) -> None:
        record, reference = self.record(model, "kept", "--requests", traffic, "--keep", "200")
        check = measure(*self.check(model, "--reference", reference))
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
        cost = measure(self.driftgate, "diff", *words, codes=ANY_VERDICT)
        row("diff, 100 hosts x 1,000 cases", cost, f"a page of {megabytes(page)}")

    def large(self) -> None:
        """One text that fills llama.cpp's micro-batch, and one that keeps the other thread busy."""
        model, length = workloads.large_gguf(self.models), ["--max-length", "512"]
        texts = workloads.saved(workloads.texts(2, 400, spread=0), self.out / "texts.json")
        record, reference = self.record(model, "large", "--requests", texts, *length)
        check = measure(*self.check(model, "--reference", reference, *length), codes=ANY_VERDICT)
        row(f"{model.name}, of {megabytes(model)}", record, check, megabytes(reference))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("packages", nargs="*", type=Path, help="decision packages, against `noulxp check`")
    add("--builtin", type=Path, metavar="PACKAGE", help="the same, on the built-in requests")
    add("--noulxp", default="noulxp", help="its executable, with both runtimes")
    add("--perplexity", metavar="EXECUTABLE", help="SmolLM2, against this llama-perplexity")
    add("--embed", action="store_true", help="MiniLM, against sentence-transformers")
    add("--classify", action="store_true", help="DistilBERT, against ONNX Runtime from Python")
    add("--tensors", action="store_true", help="ResNet-50, against Polygraphy")
    add("--images", action="store_true", help="ResNet-50 on 1,000 photographs")
    add("--paths", action="store_true", help="the cost of each execution path")
    add(
        "--server",
        metavar="EXECUTABLE",
        help="SmolLM2 on llama-server, against this earlier driftgate",
    )
    add("--servers", type=Path, required=True, help="where they are installed")
    add("--scale", type=Path, metavar="PACKAGE", help="long runs of a decision package")
    add("--scale-embed", action="store_true", help="long runs of MiniLM")
    add("--requests", type=int, nargs="+", default=[10_000, 100_000], help="how long they are")
    add("--fleet", type=Path, metavar="PACKAGE", help="`diff` of 100 hosts")
    add("--large", action="store_true", help="a GGUF of 2 billion weights; it needs 10 GB of disk")
    add("--out", type=Path, required=True, help="for models, requests and runs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    bench = Bench(os.environ["DRIFTGATE"], arguments.out.absolute())
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    row("against a rival", "driftgate", "rival", "speed", "in compute calls", "")
    for package in arguments.packages:
        bench.against_noulxp(arguments.noulxp, package)
    if arguments.builtin:
        bench.on_builtin_requests(arguments.noulxp, arguments.builtin)
    if arguments.perplexity:
        bench.against_perplexity(arguments.perplexity)
    if arguments.embed:
        bench.against_python("embed", workloads.minilm(bench.models))
    if arguments.classify:
        bench.against_python("classify", workloads.distilbert(bench.models))
    if arguments.tensors:
        bench.against_polygraphy()
    if arguments.images:
        bench.photographs(arguments.servers / "wheels")
    if arguments.server:
        bench.on_server(Servers(arguments.servers), arguments.server)

    if arguments.paths:
        row("execution paths", "with them", "without", "added")
        bench.paths()

    row("at scale", "record", "check", "reference")
    if arguments.scale:
        for count in arguments.requests:
            traffic = bench.at_scale(arguments.scale, workloads.decision_requests(count))
        bench.kept(arguments.scale, traffic)
    if arguments.scale_embed:
        model = workloads.minilm(bench.models)
        for count in arguments.requests:
            traffic = bench.at_scale(model, workloads.texts(count, median_words=8, spread=0.5))
        bench.kept(model, traffic)
    if arguments.fleet:
        bench.fleet(arguments.fleet)
    if arguments.large:
        bench.large()


if __name__ == "__main__":
    main()
