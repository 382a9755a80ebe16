"""Time and peak memory at two threads: in turn with each task's rival, and at scale."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from polygraphy.json import save_json

from devtools import graph_models, vision_exports
from devtools.bench import workloads
from devtools.bench.costs import in_turn, measure, median
from devtools.bench.harness import ANY_VERDICT, THREADS, Harness, megabytes, row
from devtools.bench.limits import Limits
from devtools.bench.scale import Scale
from devtools.paths import ROOT, Word
from devtools.servers import Servers

RIVALS = (sys.executable, "-m", "devtools.bench.rivals")
# llama-perplexity scores the second half of each chunk, but for its last token: 4 x 255 positions.
CHUNKS, CHUNK_TOKENS = 4, 512
SCORED_TOKENS = CHUNK_TOKENS // 2 - 1
# For each command. On a shared host, the median of a few rounds can be 20% off.
RACE_SECONDS = 25
SINGLE_PATH = ("--skip-path=batch", "--skip-path=decode")


class Bench(Harness):
    def race(self, name: str, ours: Sequence[Word], theirs: Sequence[Word]) -> dict[str, Any]:
        """Prints the row, and gives our report."""
        turns = in_turn([ours, theirs, *self.by_earlier(ours)], ANY_VERDICT, RACE_SECONDS)
        own, rival, *earlier = map(median, turns)
        run = json.loads(self.report.read_text())
        computing = run["latency_ms"]["compute"] / 1000 / turns[0][-1].seconds
        speed = f"{rival.seconds / own.seconds:.2f}x"
        row(name, own, rival, speed, f"{computing:.0%}", f"{run['questions']} answers", *earlier)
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
        ours = self.check(quantized, "--reference", reference, *length, *SINGLE_PATH)
        self.race("next-token", ours, theirs)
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
        costs = [median(it) for it in in_turn([more, fewer], ANY_VERDICT)]
        row(name, *costs, f"{costs[0].seconds / costs[1].seconds - 1:+.0%}")

    def paths(self) -> None:
        """What the execution paths add to a check of the built-in requests."""
        smollm2, minilm = workloads.smollm2(self.models, "f16"), workloads.minilm(self.models)
        _, long = self.record(smollm2, "long")
        _, short = self.record(smollm2, "short", "--skip-path", "long-context")
        _, embedded = self.record(minilm, "embedded")
        for model, reference in [(smollm2, short), (minilm, embedded)]:
            check = self.check(model, "--reference", reference)
            self.added_by(f"{model.name}, batch and decode", check, [*check, *SINGLE_PATH])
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
    add("--positions", type=int, nargs="+", default=[], help="this many texts of 64 tokens")
    add("--hosts", type=int, nargs="+", help="`diff` of this many runs of 200 such texts")
    add("--large", action="store_true", help="a GGUF of 8 billion weights; it needs 5 GB of disk")
    add(
        "--float32",
        metavar="EXECUTABLE",
        help="SmolLM2's references, against this earlier driftgate",
    )
    add("--limits", action="store_true", help="a reranker at its limits, and a long text's trace")
    add("--earlier", metavar="EXECUTABLE", help="an earlier release, to take turns too")
    add("--out", type=Path, required=True, help="for models, requests and runs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    bench = Bench(os.environ["DRIFTGATE"], arguments.out.absolute(), arguments.earlier)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    row("against a rival", "driftgate", "rival", "speed", "in compute calls", "", "earlier")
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

    at_scale(Scale(bench.driftgate, bench.out, bench.earlier), arguments)
    if arguments.limits:
        limits = Limits(bench.driftgate, bench.out, None)
        limits.reranking()
        limits.long_traces()


def at_scale(bench: Scale, arguments: argparse.Namespace) -> None:
    if arguments.float32:
        row("float32 references", "driftgate", "the earlier one", "")
        bench.references(Servers(arguments.servers), arguments.float32)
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
    for count in arguments.positions:
        bench.positions(count)
    if arguments.hosts:
        bench.fleets_of_positions(arguments.hosts)
    if arguments.large:
        bench.large()


if __name__ == "__main__":
    main()
