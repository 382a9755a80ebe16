"""Write fixtures/models: a seeded model of each task, converted as users convert theirs, with
the answers of its own PyTorch code. None of it passes through driftgate."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from tokenizers.processors import RobertaProcessing
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from devtools.converting import ADAPTER, optimum, to_gguf
from devtools.paths import CHECKPOINTS, MODELS, ROOT

REQUESTS = {
    "classify": ["texts", "pairs"],
    "multi-label": ["texts", "pairs"],
    "tag": ["texts"],
    "rerank": ["searches"],
    "embed": ["texts"],
    "next-token": ["passages", "prompts", "chats"],
}
# Wide enough that answers differ from text to text, as a trained model's do.
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.25}
BERT = SIZES | {"num_attention_heads": 2, "intermediate_size": 32, "max_position_embeddings": 64}
CHAT_TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'system' %}{{ raise_exception('it has no system role') }}{% endif %}
{{ message.role | upper }}: {{ message.content.strip() }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}"""
KEPT = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def cases(*names: str) -> list[Any]:
    texts = ((ROOT / f"fixtures/requests/{name}.jsonl").read_text() for name in names)
    return [json.loads(line) for text in texts for line in text.splitlines()]


def corpus() -> list[str]:
    return [case["request"]["text"][:400] for case in cases("texts", "passages")]


def word_pieces(work: Path) -> PreTrainedTokenizerFast:
    trained = BertWordPieceTokenizer(lowercase=True)
    trained.train_from_iterator(corpus(), vocab_size=500, limit_alphabet=120, show_progress=False)
    return transformers.BertTokenizerFast(trained.save_model(str(work))[0], model_max_length=64)


def byte_pairs(roberta: bool) -> PreTrainedTokenizerFast:
    trained, special = ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>"]
    trained.train_from_iterator(corpus(), 500, special_tokens=special, show_progress=False)
    if roberta:
        trained.post_processor = RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        **dict(zip(["bos_token", "pad_token", "eos_token"], special, strict=True)),
        model_input_names=["input_ids", "attention_mask"],
        chat_template=None if roberta else CHAT_TEMPLATE,
    )


def checkpoints(work: Path) -> dict[str, tuple[Any, Any, str]]:
    """Each model with its tokenizer, and optimum's name for its task."""
    bert, size = word_pieces(work), {"vocab_size": 500}

    def labelled(*labels: str) -> dict[str, Any]:
        return BERT | size | {"id2label": dict(enumerate(labels))}

    classify = transformers.BertConfig(**labelled("negative", "neutral", "positive"))
    multi_label = transformers.RobertaConfig(
        **labelled("billing", "delivery", "urgent", "spam"),
        problem_type="multi_label_classification",
        type_vocab_size=1,
    )
    tag = transformers.BertConfig(**labelled("O", "PERSON", "PLACE"))
    rerank = transformers.BertConfig(**labelled("LABEL_0"))
    llama = transformers.LlamaConfig(
        **BERT, **size, num_key_value_heads=1, bos_token_id=0, tie_word_embeddings=True
    )
    sequences = "text-classification"
    return {
        "classify": (transformers.BertForSequenceClassification(classify), bert, sequences),
        "multi-label": (
            transformers.RobertaForSequenceClassification(multi_label),
            byte_pairs(roberta=True),
            sequences,
        ),
        "tag": (transformers.BertForTokenClassification(tag), bert, "token-classification"),
        "rerank": (transformers.BertForSequenceClassification(rerank), bert, sequences),
        "embed": (
            transformers.BertModel(transformers.BertConfig(**BERT, **size)),
            bert,
            "feature-extraction",
        ),
        "next-token": (
            transformers.LlamaForCausalLM(llama),
            byte_pairs(roberta=False),
            "text-generation-with-past",
        ),
    }


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")


def add_modules(folder: Path) -> None:
    """As most embedders on the hub have them."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    switches = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, **switches})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48})


def reference(checkpoint: Path, selected: list[Any]) -> bytes:
    """In the form that anyone can write, with only the keys that an answer needs."""
    requests = "".join(json.dumps(case["request"]) + "\n" for case in selected)
    output = subprocess.check_output([*ADAPTER, checkpoint], input=requests, text=True)
    lines = []
    for case, line in zip(selected, output.splitlines()[1:], strict=True):
        reply = json.loads(line, parse_float=lambda text: float(f"{float(text):.7g}"))
        if "top" not in reply:
            reply.pop("tokens", None)
        lines.append(json.dumps(case | (reply if "error" in reply else {"expected": reply})))
    return gzip.compress("\n".join([*lines, ""]).encode(), mtime=0)


def write(
    name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, task: str, work: Path
) -> None:
    checkpoint, exported, folder = work / name, work / f"{name}-onnx", MODELS / name
    model.save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    shutil.copy(checkpoint / "model.safetensors", CHECKPOINTS / f"{name}.safetensors")
    library = ["--library-name", "transformers"]
    optimum(["export", "onnx", "--model", checkpoint, "--task", task, *library, exported])
    graph = folder / ("onnx/model.onnx" if name == "embed" else "model.onnx")
    graph.parent.mkdir(parents=True)
    shutil.copy(exported / "model.onnx", graph)
    for file in checkpoint.iterdir():
        if file.name in KEPT:
            shutil.copy(file, folder)
    if name == "embed":
        add_modules(checkpoint)
        add_modules(folder)
    if name in ("embed", "rerank", "next-token"):
        to_gguf(checkpoint, MODELS / f"{name}.gguf", "f32", "gpt-2")
    (MODELS / f"{name}.jsonl.gz").write_bytes(reference(checkpoint, cases(*REQUESTS[name])))


def main() -> None:
    torch.manual_seed(13)
    shutil.rmtree(MODELS, ignore_errors=True)
    with TemporaryDirectory() as work:
        for name, parts in checkpoints(Path(work)).items():
            write(name, *parts, Path(work))


if __name__ == "__main__":
    main()
