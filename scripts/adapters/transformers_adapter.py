"""Answer `driftgate --command` with a Hugging Face checkpoint's own PyTorch code, in float32."""

import argparse
import json
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from line_protocol import Adapter, Json, Refusal, serve, torch_provenance

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

TASKS = ["classify", "tag", "rerank", "embed", "next-token", "detect", "tensors"]
POOLINGS = {"mean": "mean", "cls": "cls", "last": "lasttoken", "max": "max"}
TOP_TOKENS = 32
CHAT_TOKENS = 16
# The date that driftgate gives a chat template, so that a reference does not grow stale.
TODAY = "2024-07-26"


def task_of(checkpoint: str) -> str:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint)
    architecture = (config.architectures or [""])[0]
    if "Pooling" in module_kinds(checkpoint):
        return "embed"
    if architecture.endswith("ForSequenceClassification"):
        return "rerank" if config.num_labels == 1 else "classify"
    if architecture.endswith("ForTokenClassification"):
        return "tag"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "next-token"
    raise SystemExit(f"{checkpoint} does not say its task: give --task")


def json_file(checkpoint: str, name: str) -> Any:  # noqa: ANN401
    """Empty if the checkpoint has no such file."""
    from transformers.utils import cached_file

    path = cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}


def takes_images(checkpoint: str) -> bool:
    config = json_file(checkpoint, "config.json")
    has_text = "vocab_size" in config or "text_config" in config
    has_processor = not has_text and "size" in json_file(checkpoint, "preprocessor_config.json")
    return has_processor or "pretrained_cfg" in config


def module_kinds(checkpoint: str) -> list[str]:
    return [it["type"].rpartition(".")[2] for it in json_file(checkpoint, "modules.json")]


class Embedder:
    """Through sentence-transformers, which is what pools and normalizes for such a checkpoint."""

    def __init__(self, options: argparse.Namespace) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        if not options.pooling and "Pooling" not in module_kinds(options.checkpoint):
            raise SystemExit(f"{options.checkpoint} does not say how it pools: give --pooling")
        self.model = SentenceTransformer(options.checkpoint, device=options.device)
        self.model.to(torch.float32)
        if options.pooling:
            from sentence_transformers.models import Pooling

            width = self.model[0].auto_model.config.hidden_size
            self.model[1] = Pooling(width, pooling_mode=POOLINGS[options.pooling])
        if options.max_length:
            self.model.max_seq_length = options.max_length
        self.normalize = options.normalize
        self.provenance = torch_provenance(self.model.parameters(), "sentence-transformers") | {
            "max length": self.model.max_seq_length
        }

    def answer(self, request: Json) -> Json:
        from torch.nn.functional import normalize

        features = self.model.encode(request["text"], output_value=None)
        vector, tokens = features["sentence_embedding"], features["token_embeddings"]
        return {
            "embedding": (normalize(vector, dim=0) if self.normalize else vector).tolist(),
            "outputs": {"token_embeddings": tokens.mean(0).tolist()},
        }


class Transformer:
    def __init__(self, options: argparse.Namespace, task: str) -> None:
        import torch
        import transformers

        loader = {
            "tag": transformers.AutoModelForTokenClassification,
            "next-token": transformers.AutoModelForCausalLM,
        }.get(task, transformers.AutoModelForSequenceClassification)
        model, loading = loader.from_pretrained(
            options.checkpoint, dtype=torch.float32, output_loading_info=True
        )
        if loading["missing_keys"]:
            raise SystemExit(f"{options.checkpoint} has no trained head for the task {task}")
        self.task, self.model = task, model.to(options.device).eval().requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
        self.max_length = options.max_length or min(self.tokenizer.model_max_length, self.positions)
        self.provenance = torch_provenance(model.parameters()) | {"max length": self.max_length}

    @property
    def positions(self) -> int:
        """RoBERTa and its kin keep their first positions for padding."""
        table = getattr(
            getattr(self.model.base_model, "embeddings", None), "position_embeddings", None
        )
        padding = getattr(table, "padding_idx", None)
        stated = getattr(
            self.model.config, "max_position_embeddings", self.tokenizer.model_max_length
        )
        return int(stated) - (0 if padding is None else padding + 1)

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> Json:
        inputs = self.tokenizer(
            [text],
            None if pair is None else [pair],
            add_special_tokens=special,
            truncation=True,
            max_length=self.max_length,
            return_tensors="pt",
        ).to(self.model.device)
        if not inputs["input_ids"].numel():
            raise Refusal("the text has no tokens")
        return dict(inputs)

    def logits(self, text: str, pair: str | None = None) -> tuple[Any, Any]:
        """The token ids, and the model's logits for them."""
        inputs = self.encode(text, pair)
        return inputs["input_ids"][0].tolist(), self.model(**inputs).logits[0].double()

    def labelled(self, probabilities: "Tensor") -> Json:
        return {self.model.config.id2label[at]: p for at, p in enumerate(probabilities.tolist())}

    def answer(self, request: Json) -> Json:
        return getattr(self, self.task.replace("-", "_"))(request)

    def classify(self, request: Json) -> Json:
        tokens, logits = self.logits(request["text"], request.get("text_pair") or None)
        config = self.model.config
        if config.problem_type == "regression":
            return {"scores": self.labelled(logits), "tokens": tokens}
        each_alone = config.problem_type == "multi_label_classification" or config.num_labels == 1
        probabilities = logits.sigmoid() if each_alone else logits.softmax(-1)
        return {"probabilities": self.labelled(probabilities), "tokens": tokens}

    def tag(self, request: Json) -> Json:
        tokens, logits = self.logits(request["text"])
        return {
            "probabilities": [self.labelled(row) for row in logits.softmax(-1)],
            "tokens": tokens,
        }

    def rerank(self, request: Json) -> Json:
        pairs = (self.logits(request["query"], document) for document in request["documents"])
        return {"scores": [logits.item() for _, logits in pairs]}

    def next_token(self, request: Json) -> Json:
        chat = request.get("messages")
        text = chat_prompt(self.tokenizer, chat) if chat else request["text"]
        prompt = self.encode(text, special=not chat)["input_ids"][0].tolist()
        wanted = request.get("max_tokens")
        wanted = (CHAT_TOKENS if chat else 0) if wanted is None else wanted
        tokens = prompt + self.continuation(prompt, min(wanted, self.max_length - len(prompt)))
        first = max(0, len(prompt) - (request.get("score_last") or len(prompt)))
        logits = self.model(self.batch_of(tokens), use_cache=False).logits[0, first:].double()
        top = logits.softmax(-1).topk(min(TOP_TOKENS, logits.shape[-1]))
        pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        lists = [dict(zip(ids, ps, strict=True)) for ids, ps in pairs]
        return {"tokens": tokens, "top": lists, "generated": len(tokens) - len(prompt)}

    def batch_of(self, tokens: list[int]) -> "Tensor":
        import torch

        return torch.tensor([tokens], device=self.model.device)

    def continuation(self, prompt: list[int], count: int) -> list[int]:
        """Greedy, with none of the checkpoint's generation settings."""
        stated = self.model.config.eos_token_id
        ends = {self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])}
        tokens, cache = list(prompt), None
        for _ in range(count):
            new = self.batch_of(tokens if cache is None else tokens[-1:])
            output = self.model(new, use_cache=True, past_key_values=cache)
            cache, token = output.get("past_key_values"), int(output.logits[0, -1].argmax())
            if token in ends:
                break
            tokens.append(token)
        return tokens[len(prompt) :]


class PinnedClock(datetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> "PinnedClock":
        return cls.fromisoformat(TODAY)


def chat_prompt(tokenizer: "PreTrainedTokenizerBase", messages: list[Json]) -> str:
    from jinja2 import TemplateError

    try:
        # transformers 5 takes no function as a template's variable, so this sets its clock instead.
        with patch("transformers.utils.chat_template_utils.datetime", PinnedClock):
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
    except TemplateError as error:
        # Its subclasses are faults of the template, not what it raises by itself.
        if type(error) is TemplateError:
            raise Refusal(error) from error
        raise
    return str(prompt)


def load(options: argparse.Namespace) -> Adapter:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if takes_images(options.checkpoint):
        from vision_models import load_vision

        return load_vision(options.checkpoint, options.task, options.device)
    task = options.task or task_of(options.checkpoint)
    return Embedder(options) if task == "embed" else Transformer(options, task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the checkpoint's folder, or its name on the hub")
    parser.add_argument("--task", choices=TASKS, help="default: as its files say")
    parser.add_argument("--pooling", choices=POOLINGS, help="embed; default: as its files say")
    parser.add_argument("--normalize", action="store_true", help="embed: even if its files do not")
    parser.add_argument("--max-length", type=int, help="in tokens; default: as its files say")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    arguments = parser.parse_args()
    serve(lambda: load(arguments), decisions=False)
