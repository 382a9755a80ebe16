"""Check real servers, healthy and set up wrongly, and each of llama.cpp's chat templates."""

import argparse
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import Keys

from devtools.bench import workloads
from devtools.faults import sized
from devtools.faults.gguf_file import GgufFile
from devtools.faults.model import Model
from devtools.paths import ROOT, Word
from devtools.proxy import proxy
from devtools.servers import Servers
from devtools.trials.baselines import Gate, plant, plant_named
from devtools.trials.harness import Harness, Result, ratios

GENERATING = "smollm2-served"
APIS = [[], ["--api", "openai"]]
LONG = ["--timeout", "1800"]
SHORT = ["--skip-path", "long-context"]
HEALTHY = [[], ["-fa", "off"], ["-ub", "16"], ["--parallel", "1", "-ctk", "f32", "-ctv", "f32"]]
# Each wrong setting, and the kind of cause that `explain` must name.
FAULTY = [
    (["--chat-template", "chatml"], "template"),
    (["--ctx-size", "256"], "context"),
    (["--repeat-penalty", "1.3"], "sampler"),
    (["-ctk", "q4_0", "-ctv", "q4_0"], "cache"),
    (["--rope-freq-base", "10000"], "rope"),
]
QUANTIZED_CACHE = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q4_0"}
FAULTY_EMBEDDINGS = [["--pooling", "mean"], ["--embd-normalize", "-1"]]


def sharpen_later_tokens(reply: dict[str, Any]) -> None:
    """From the second generated token on, each runner-up is half as probable."""
    for choice in reply.get("choices", []):
        for step in (choice.get("logprobs") or {}).get("content", [])[1:]:
            for runner_up in step["top_logprobs"][1:]:
                runner_up["logprob"] -= math.log(2)


def reverse_lists(request: dict[str, Any]) -> None:
    if isinstance(texts := request.get("input"), list) and not isinstance(texts[0], int):
        texts.reverse()


@dataclass
class Trial:
    harness: Harness
    servers: Servers

    def __post_init__(self) -> None:
        self.models = self.harness.out / "models"
        self.models.mkdir(parents=True, exist_ok=True)

    def run_once(self, name: str, *words: Word) -> Result:
        """A verdict that was saved earlier is reused."""
        saved = self.harness.out / f"{name}.json"
        report = json.loads(saved.read_text()) if saved.exists() else {}
        if report.get("exit_code") in (0, 1):
            return Result(report["exit_code"], "", report, 0)
        return self.harness.run(name, *words)

    def ask(self, gate: Gate, name: str, url: Sequence[Word], cause: str | None) -> None:
        """With no `cause`, the server is healthy. Only its own API is explained, which is slow."""
        for api in APIS:
            is_explained = cause is not None and not api
            words: list[Word] = ["explain" if is_explained else "check", gate.model, *url, *api]
            words += [*gate.model_flags, "--reference", gate.reference, *gate.baseline]
            if gate.name == GENERATING:
                # On one core the long prompt can take ten minutes, and most faults fail without it.
                words += ["--positions", "4", *(LONG if cause in (None, "context") else SHORT)]
            run = self.run_once(f"{gate.name}/{name} {' '.join(api)}".strip(), *words)
            figures = ratios(run) if run.report.get("baseline", {}).get("ratios") else ""
            causes = [f"{it['kind']} ({it['certainty']})" for it in run.report.get("causes", [])]
            claim = f"{name} {' '.join(api)}: exit {run.code}, {figures} {', '.join(causes)}"
            # With quantized weights, a quantized cache may only be listed as a suspect.
            is_listed = cause == "cache" and "none can rule out the cache" in str(run.report)
            is_named = not is_explained or run.causes == [cause] or is_listed
            self.harness.expect(run.code == (1 if cause else 0) and is_named, claim, run)

    def approved(self) -> Gate:
        model = workloads.quantized_smollm2(self.models, "q4_k_m", self.servers)
        gate = Gate(self.harness, GENERATING, model)
        gate.approve(model)
        return gate

    def llama_server(self) -> None:
        gate, serve_with = self.approved(), ["--ctx-size", "8192", "--kv-unified"]
        for flags, cause in [*((it, None) for it in HEALTHY), *FAULTY]:
            with self.servers.llama_server(gate.model, [*serve_with, *flags]) as url:
                name = f"llama-server {' '.join(flags)}".strip()
                self.ask(gate, name, url, cause)
        with (
            self.servers.llama_server(gate.model, serve_with) as url,
            proxy(url, reply=sharpen_later_tokens) as faulty,
        ):
            self.ask(gate, "llama-server, wrong from the second token", faulty, "path")

    def embeddings(self) -> None:
        """The same file as an embedding model, for the faults that only embeddings have."""
        model = workloads.quantized_smollm2(self.models, "q4_k_m", self.servers)
        as_embedder = ["--task", "embed", "--pooling", "last"]
        gate = Gate(self.harness, "smollm2-embeddings", model, as_embedder)
        # No client truncates here, so the texts must fit the server's batch.
        lines = (ROOT / "fixtures/requests/texts.jsonl").read_text().splitlines(keepends=True)
        texts = self.harness.out / "short-texts.jsonl"
        texts.write_text("".join(line for line in lines if len(line) < 400))
        gate.approve(model, "--requests", texts)
        serve_with = ["--embeddings", "--pooling", "last"]
        with self.servers.llama_server(model, serve_with) as url:
            self.ask(gate, "llama-server", url, None)
            with proxy(url, request=reverse_lists) as faulty:
                self.ask(gate, "llama-server, a list in reverse", faulty, "path")
        for flags in FAULTY_EMBEDDINGS:
            with self.servers.llama_server(model, [*serve_with, *flags]) as url:
                self.ask(gate, f"llama-server {' '.join(flags)}", url, "pooling")

    def ollama(self) -> None:
        gate = self.approved()
        model = gate.model
        # A check of any Ollama prints the Modelfile that it should have.
        with self.servers.ollama(f"FROM {model}", {}) as url:
            words: list[Word] = ["--reference", gate.reference, "--case", "one-word", *url]
            lines = self.harness.run("modelfile", "check", *words).report["runtime"][
                "server_settings"
            ]
        other = Path(shutil.copy(model, self.models / "other-base.gguf"))
        plant(sized.scale_field("rope.freq_base"), 0.1, other)

        def modelfile(without: str = "\0", file: Path = model) -> str:
            return "\n".join(it for it in lines if without not in it).replace(
                "MODEL.gguf", str(file)
            )

        setups = [
            ("as it should be", modelfile(), {}, None),
            ("no TEMPLATE", modelfile("TEMPLATE"), {}, "template"),
            ("no num_ctx", modelfile("num_ctx"), {}, "context"),
            ("no repeat_penalty", modelfile("repeat_penalty"), {}, "sampler"),
            ("a q4_0 cache", modelfile(), QUANTIZED_CACHE, "cache"),
            ("another RoPE base", modelfile(file=other), {}, "rope"),
        ]
        for name, text, variables, cause in setups:
            with self.servers.ollama(text, variables) as url:
                self.ask(gate, f"Ollama, {name}", url, cause)

    def template(self, source: Path, tiny: Path) -> str:
        model = Path(shutil.copy(tiny, self.models / "templated.gguf"))
        file = GgufFile.read(Model.open(model))
        file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, source.read_text())
        file.write(Model.open(model))
        chats: list[Word] = ["--requests", ROOT / "fixtures/requests/chats.jsonl"]
        recorded = self.harness.run("templates/reference", "record", model, *chats)
        if recorded.code:
            print(f"       {source.name}: {' '.join(recorded.text.split())[:200]}")
            return "takes no plain chat"
        line = next(it for it in recorded.text.splitlines() if "llama-server --model" in it)
        serve_with = line.split("MODEL.gguf")[1].split()
        reference = self.harness.out / "templates/reference.json"

        def check(*flags: str) -> Result:
            with self.servers.llama_server(model, [*serve_with, *flags], wait=5) as url:
                words: list[Word] = ["check", "--reference", reference, *url, "--positions", "2"]
                return self.harness.run(f"templates/{source.stem}", *words)

        run = check()
        if "was not ready" in run.text:
            print(f"       {source.name}: the server does not start with it")
            return "the server cannot load it"
        # The tiny model does not reply in a template's own format, which the server may require.
        if "--skip-chat-parsing" in run.text:
            run = check("--skip-chat-parsing")
            self.harness.expect(run.code == 0, f"{source.name}: with --skip-chat-parsing", run)
            return "fails" if run.code else "passes with --skip-chat-parsing"
        notable = ["dated_template", "skipped_path"]
        caveats = [it["message"] for it in run.report["caveats"] if it["kind"] in notable]
        caveats = [it for it in caveats if "long-context" not in it and "decode" not in it]
        positions = sum(it["questions"] for it in run.report["paths"] if it["name"] == "chat")
        claim = f"{source.name}: {positions} positions. {'; '.join(caveats)}"
        self.harness.expect(run.code == 0, claim, run)
        return "fails" if run.code else "passes with a caveat" if caveats else "passes"

    def templates(self) -> None:
        tiny = Path(shutil.copy(ROOT / "fixtures/models/next-token.gguf", self.models))
        for kind in ["plain-words", "long-context"]:
            plant_named(kind, tiny)
        sources = sorted(Path(os.environ["LLAMA_CPP"], "models/templates").glob("*.jinja"))
        print(dict(Counter(self.template(source, tiny) for source in sources)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/server-check", description=__doc__)
    parser.add_argument(
        "subjects", nargs="*", help="llama-server, embeddings, ollama or templates [default: all]"
    )
    parser.add_argument("--out", type=Path, required=True, help="runs that are here are reused")
    parser.add_argument("--servers", type=Path, required=True, help="where they are installed")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out.absolute())
    trial = Trial(harness, Servers(arguments.servers))
    subjects = {
        "llama-server": trial.llama_server,
        "embeddings": trial.embeddings,
        "ollama": trial.ollama,
        "templates": trial.templates,
    }
    for name in arguments.subjects or subjects:
        subjects[name]()
    harness.finish()


if __name__ == "__main__":
    main()
