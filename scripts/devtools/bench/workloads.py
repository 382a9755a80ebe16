"""The benchmarks' seeded requests, and the models that they download or make."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path
from random import Random

from huggingface_hub import snapshot_download

from devtools.converting import optimum, quietly, to_gguf
from devtools.paths import ROOT
from devtools.servers import Servers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTORCH_FILES = ["*.json", "*.txt", "model.safetensors"]


def english_words() -> list[str]:
    cases = map(json.loads, (ROOT / "fixtures/requests/texts.jsonl").read_text().splitlines())
    return [w for c in cases if "lang:en" in c["tags"] for w in c["request"]["text"].split()]


def texts(count: int, median_words: int, spread: float = 1.0) -> list[str]:
    """Of log-normal length. They are distinct, so that none is spared as a repeat."""
    random, words, made = Random(17), english_words(), dict[str, None]()
    while len(made) < count:
        length = min(round(median_words * random.lognormvariate(0, spread)) + 1, 400)
        made[" ".join(random.choices(words, k=length))] = None
    return list(made)


def saved(value: object, path: Path) -> Path:
    path.write_text(json.dumps(value))
    return path


def decision_requests(count: int) -> list[object]:
    cases = map(json.loads, (ROOT / "fixtures/requests.jsonl").read_text().splitlines())
    requests = [case["request"] for case in cases if isinstance(case["request"]["state"], str)]
    numbered = zip(range(count), itertools.cycle(requests))
    return [{**request, "state": f"#{number} {request['state']}"} for number, request in numbered]


def with_conformance(package: Path, run: Path, copy: Path) -> Path:
    """A copy of a package that holds a run's cases, since `noulxp check` takes no others."""
    answered = [it for it in json.loads(run.read_text())["results"] if "answers" in it]
    lines = (
        {"id": it["id"], "request": it["request"], "expected": it["answers"]} for it in answered
    )
    text = "".join(json.dumps(line) + "\n" for line in lines).encode()
    shutil.copytree(package, copy, dirs_exist_ok=True)
    manifest = json.loads((copy / "noulxp.json").read_text())
    (copy / manifest["conformance"]["path"]).write_bytes(text)
    manifest["conformance"] |= {
        "sha256": hashlib.sha256(text).hexdigest(),
        "cases": len(answered),
        "questions": sum(len(it["answers"]) for it in answered),
        "errors": 0,
    }
    saved(manifest, copy / "noulxp.json")
    return copy


def download(repository: str, folder: Path) -> Path:
    snapshot_download(
        repository, allow_patterns=PYTORCH_FILES, ignore_patterns="onnx/*", local_dir=folder
    )
    return folder


def minilm(models: Path) -> Path:
    """sentence-transformers' own folder, with the graph from Xenova's."""
    folder = models / "minilm"
    if not (folder / "onnx/model.onnx").exists():
        download("sentence-transformers/all-MiniLM-L6-v2", folder)
        graph = "onnx/model.onnx"
        snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=graph, local_dir=folder)
    return folder


def exported(repository: str, task: str, folder: Path) -> Path:
    if not (folder / "onnx/model.onnx").exists():
        download(repository, folder)
        optimum(["export", "onnx", "--model", folder, "--task", task, folder / "onnx"])
        shutil.copy(folder / "onnx/tokenizer.json", folder)
    return folder


def distilbert(models: Path) -> Path:
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return exported(repository, "text-classification", models / "distilbert")


def reranker(models: Path) -> Path:
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    return exported(repository, "text-classification", models / "reranker")


def smollm2_graph(models: Path) -> Path:
    return exported(SMOLLM2, "text-generation-with-past", models / "smollm2-onnx")


def smollm2(models: Path, kind: str) -> Path:
    file = models / f"smollm2-{kind}.gguf"
    if not file.exists():
        to_gguf(download(SMOLLM2, models / "smollm2"), file, kind)
    return file


def quantized_smollm2(models: Path, kind: str, servers: Servers) -> Path:
    file = models / f"smollm2-{kind}.gguf"
    if not file.exists():
        quietly(servers.program("llama-quantize"), smollm2(models, "f16"), file, kind)
    return file
