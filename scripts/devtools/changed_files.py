"""Write fixtures/models/changes.jsonl.gz: what transformers and sentence-transformers answer after
one change to a folder's files. They run the folder's own graph, so no checkpoint is needed."""

import gzip
import json
import random
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from optimum.onnxruntime import ORTModelForSequenceClassification
from sentence_transformers import CrossEncoder, SentenceTransformer

from devtools.paths import MODELS

# A file, the path to a key in it, and its new value. No value removes the key, or the file.
Edit = dict[str, Any]
Answers = list[list[float]]

TEXTS = [
    "The Parcel is LATE again",
    "Café crème, 東京 and a [SEP] or a </s> inside",
    "The start matters. " + "Then the text goes on and on, " * 12 + "until it ends otherwise.",
]
CHAT = [{"role": "user", "content": "Hello there"}]
OWN, TOKENIZER = "config_sentence_transformers.json", "tokenizer_config.json"
TRANSFORMER = "sentence_bert_config.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
NEW_TOKEN = {"content": "the", "normalized": False, "special": False, "lstrip": True}
# Keys that the libraries read, and that the small models do not have.
ABSENT: dict[str, list[tuple[str, Any]]] = {
    TOKENIZER: [
        ("add_bos_token", True),
        ("add_eos_token", True),
        ("add_prefix_space", True),
        ("additional_special_tokens", ["a"]),
        ("added_tokens_decoder", {"499": NEW_TOKEN}),
        ("cls_token", "[MASK]"),
        ("model_input_names", ["input_ids", "attention_mask"]),
        ("split_special_tokens", True),
        ("strip_accents", False),
        ("tokenizer_class", "LlamaTokenizerFast"),
        ("truncation_side", "left"),
    ],
    "tokenizer.json": [
        (
            "truncation",
            {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0},
        )
    ],
    "config.json": [
        ("problem_type", "multi_label_classification"),
        ("problem_type", "regression"),
        ("sbert_ce_default_activation_function", "torch.nn.modules.linear.Identity"),
    ],
    TRANSFORMER: [
        ("do_lower_case", True),
        ("modality_config", {"text": FORWARD, "message": FORWARD}),
        ("processing_kwargs", {"text": {"max_length": 8}}),
        ("tokenizer_args", {"do_lower_case": False}),
    ],
    OWN: [("truncate_dim", 8), ("model_type", "SparseEncoder"), ("similarity_fn_name", "dot")],
    "1_Pooling/config.json": [("pooling_mode", "max"), ("include_prompt", False)],
}


def edit(file: str, *path: str | int, **value: Any) -> Edit:  # noqa: ANN401
    return {"file": file, "path": path, **value}


def apply(folder: Path, change: Edit) -> None:
    file = folder / change["file"]
    if not change["path"]:
        file.unlink()
        return
    part = whole = json.loads(file.read_text()) if file.exists() else {}
    *parents, key = change["path"]
    for parent in parents:
        part = part[parent]
    if "value" in change:
        part[key] = change["value"]
    else:
        del part[key]
    file.write_text(json.dumps(whole))


def changes(folder: Path, generator: random.Random) -> Iterator[Edit]:
    for file in sorted([*folder.rglob("*.json"), *folder.glob("*.jinja")]):
        name = file.relative_to(folder).as_posix()
        yield edit(name)
        whole = json.loads(file.read_text()) if file.suffix == ".json" else {}
        absent = [(key, it) for key, it in ABSENT.get(name, []) if whole.get(key) != it]
        yield from (edit(name, key, value=value) for key, value in absent)
        if name == "tokenizer.json":
            for part in ["normalizer", "pre_tokenizer"]:
                flags = {k: it for k, it in (whole[part] or {}).items() if isinstance(it, bool)}
                yield from (edit(name, part, key, value=not it) for key, it in flags.items())
        elif name == "modules.json":
            yield from (edit(name, place) for place in (1, 2))
        else:
            yield from changes_of_keys(name, whole, generator)


def changes_of_keys(name: str, keys: dict[str, Any], generator: random.Random) -> Iterator[Edit]:
    # Other keys describe the network and its sizes, which the graph has fixed.
    outside_the_graph = ["id2label", "pad_token_id", "problem_type"]
    for key, value in keys.items():
        if (name == "config.json" and key not in outside_the_graph) or "dimension" in key:
            continue
        yield edit(name, key)
        if isinstance(value, bool):
            yield edit(name, key, value=not value)
        elif "length" in key:
            yield edit(name, key, value=generator.randrange(8, 40))


def embed(folder: Path) -> Answers:
    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs={"export": False})
    return [model.encode(text).tolist() for text in TEXTS]


def rerank(folder: Path) -> Answers:
    model = CrossEncoder(str(folder), backend="onnx", model_kwargs={"export": False})
    return [[model.predict((TEXTS[0], text)).item() for text in TEXTS]]


def classify(folder: Path) -> Answers:
    model = ORTModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    positions = model.config.max_position_embeddings - 2 * (model.config.model_type == "roberta")
    limit = min(tokenizer.model_max_length, positions)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    results = (pipeline(text, truncation=True, max_length=limit)[0] for text in TEXTS)
    return [[it["score"] for it in sorted(each, key=lambda it: it["label"])] for each in results]


def tokenize(folder: Path) -> Answers:
    """A language model's files decide nothing but its input."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    positions = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    cut = {"truncation": True, "max_length": min(tokenizer.model_max_length, positions)}
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **cut)
    return [*(tokenizer(text, **cut)["input_ids"] for text in TEXTS), chat]


PLAIN = [{"text": text} for text in TEXTS]
PROMPTED = [
    edit(OWN, "prompts", value={"query": "Query: "}),
    edit(OWN, "default_prompt_name", value="query"),
]
LLAMA = [
    edit(TOKENIZER, "tokenizer_class", value="LlamaTokenizerFast"),
    edit(TOKENIZER, "add_bos_token", value=False),
]
# A model, the edits that come before its reference, its requests, and its library.
SUBJECTS: list[tuple[str, list[Edit], list[Any], Callable[[Path], Answers]]] = [
    ("embed", PROMPTED, PLAIN, embed),
    ("rerank", [], [{"query": TEXTS[0], "documents": TEXTS}], rerank),
    ("classify", [], PLAIN, classify),
    ("multi-label", [], PLAIN, classify),
    ("next-token", LLAMA, [*PLAIN, {"messages": CHAT}], tokenize),
]


def outcome(folder: Path, change: Edit, library: Callable[[Path], Answers]) -> Edit:
    """The answers are null if the library cannot use the changed folder."""
    with TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "model"))
        apply(copy, change)
        try:
            answers = [[round(number, 6) for number in each] for each in library(copy)]
        except Exception:
            return change | {"answers": None}
    return change | {"answers": answers}


def main() -> None:
    transformers.logging.set_verbosity_error()
    generator, lines = random.Random(24), []
    for name, edits, requests, library in SUBJECTS:
        with TemporaryDirectory() as scratch:
            folder = shutil.copytree(MODELS / name, Path(scratch, name))
            for each in edits:
                apply(folder, each)
            # The library must work on the unchanged folder, or every null would be our own mistake.
            library(folder)
            outcomes = [outcome(folder, it, library) for it in changes(folder, generator)]
        subject = {"model": name, "edits": edits, "requests": requests, "changes": outcomes}
        lines.append(json.dumps(subject) + "\n")
    (MODELS / "changes.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


if __name__ == "__main__":
    main()
