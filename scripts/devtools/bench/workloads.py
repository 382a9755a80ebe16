"""The benchmarks' seeded requests, and the models that they download or make."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path
from random import Random

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from devtools.converting import optimum, quietly, to_gguf
from devtools.paths import ROOT
from devtools.servers import Servers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTORCH_FILES = ["*.json", "*.txt", "model.safetensors"]
# Qwen2.5-1.5B's shape with an output matrix of its own, and 32 layers: 1.96 billion weights.
LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 32, 1536, 8960, 12, 2, 151_936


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


def distilbert(models: Path) -> Path:
    folder = models / "distilbert"
    if not (folder / "onnx/model.onnx").exists():
        download("distilbert/distilbert-base-uncased-finetuned-sst-2-english", folder)
        task = ["--task", "text-classification"]
        optimum(["export", "onnx", "--model", folder, *task, folder / "onnx"])
        shutil.copy(folder / "onnx/tokenizer.json", folder)
    return folder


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


def large_gguf(models: Path) -> Path:
    """Seeded Q8_0 weights, behind SmolLM2's vocabulary filled up with unused tokens."""
    file, draft = models / "seeded-2b-q8_0.gguf", models / "draft.gguf"
    if file.exists():
        return file
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, gguf.GGUFReader(smollm2(models, "q8_0")))
    add_weights(writer, np.random.default_rng(17))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.rename(file)


def add_vocabulary(writer: gguf.GGUFWriter, donor: gguf.GGUFReader) -> None:
    tokens, types, merges = (
        donor.fields[f"tokenizer.ggml.{key}"].contents()
        for key in ("tokens", "token_type", "merges")
    )
    unused = [f"[unused{number}]" for number in range(len(tokens), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + unused)
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(unused))
    writer.add_token_merges(merges)


def add_weights(writer: gguf.GGUFWriter, random: np.random.Generator) -> None:
    def add_matrix(name: str, rows: int, columns: int) -> None:
        # A block is a float16 scale and 32 bytes, whose standard deviation is 74.
        blocks = random.integers(0, 256, (rows, columns // 32, 34), dtype=np.uint8)
        blocks[..., :2] = np.array([1 / 74 / columns**0.5], np.float16).view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    ones, kv_width = np.ones(WIDTH, np.float32), WIDTH // HEADS * KV_HEADS
    add_matrix("token_embd", VOCABULARY, WIDTH)
    add_matrix("output", VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", ones)
    heights = {"attn_q": WIDTH, "attn_k": kv_width, "attn_v": kv_width, "attn_output": WIDTH}
    for layer in range(LAYERS):
        for name, rows in (heights | {"ffn_gate": HIDDEN, "ffn_up": HIDDEN}).items():
            add_matrix(f"blk.{layer}.{name}", rows, WIDTH)
        add_matrix(f"blk.{layer}.ffn_down", WIDTH, HIDDEN)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
