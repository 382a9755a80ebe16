"""Loads a checkpoint with its own library, and reads back how it was really loaded."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from worker_protocol import Failure, Json

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# Before 4.56, transformers ignores `dtype`.
VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
DTYPE_KEY = "dtype" if VERSION >= (4, 56) else "torch_dtype"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except (Failure, MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except ImportError as error:
        message = f"{what} needs a package that this Python does not have"
        raise Failure("could_not_run", message, "install it; it is named above") from error
    except Exception as error:
        advice = (
            "check that its files are whole, and that this version of transformers knows the "
            "model; if it needs code of its own, read that code and pass --trust-remote-code"
        )
        raise Failure("invalid", f"cannot load {what}", advice) from error


def load_tokenizer(folder: str, setup: Json) -> Any:  # noqa: ANN401
    with loading("the checkpoint's tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=setup["trusts_code"]
        )
    # With no vocabulary file, transformers 5 builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        message = "the checkpoint has no tokenizer.json or other vocabulary"
        raise Failure("invalid", message, "finish copying the model's folder")
    return tokenizer


def model_options(settings: Json) -> Json:
    options: Json = {}
    if settings["dtype"] != "auto":
        options[DTYPE_KEY] = DTYPES[settings["dtype"]]
    if settings["attention"] != "auto":
        options["attn_implementation"] = settings["attention"]
    return options


def load_transformer(checkpoint: Json, setup: Json) -> torch.nn.Module:
    folder, trust = checkpoint["folder"], {"trust_remote_code": setup["trusts_code"]}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    # The checkpoint has its backbone's weights, which DETR would first download from timm.
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    name = checkpoint["class"]
    if name == "AutoModel" and config.is_encoder_decoder:
        name = "AutoModelForTextEncoding"
    if name is None:
        own = [it for it in getattr(config, "auto_map", {}) if it.startswith("AutoModel")]
        name = max(own, key=len) if own and setup["trusts_code"] else config.architectures[0]
    options = model_options(setup["settings"]) | (trust if name.startswith("Auto") else {})
    model, report = getattr(transformers, name).from_pretrained(
        folder, config=config, output_loading_info=True, **options
    )
    # transformers fills in missing weights at random. No text task reads a base model's pooler.
    is_unread = "pooler." if checkpoint["class"] else ()
    if missing := sorted(it for it in report["missing_keys"] if not it.startswith(is_unread)):
        raise Failure(
            "invalid",
            f"the checkpoint lacks weights that {type(model).__name__} needs: "
            + ", ".join(missing[:4]),
            "pass the --task that it was trained for, or finish copying it",
        )
    return model


class SentenceModel(torch.nn.Module):
    """Every module of a sentence-transformers model, called as a transformer is."""

    def __init__(self, checkpoint: Json, setup: Json) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__()
        # For a local folder, sentence-transformers imports whatever this file names.
        modules = json.loads(Path(checkpoint["folder"], "modules.json").read_bytes())
        own = [it["type"] for it in modules if not it["type"].startswith("sentence_transformers.")]
        if own and not setup["trusts_code"]:
            message = f"the module {own[0]} is the model's own code"
            raise Failure("invalid", message, "read that code, and pass --trust-remote-code")
        # This checks for missing weights, which sentence-transformers does not.
        load_transformer(checkpoint, setup)
        self.model = SentenceTransformer(
            checkpoint["folder"],
            device="cpu",
            trust_remote_code=setup["trusts_code"],
            model_kwargs=model_options(setup["settings"]),
        )
        self.model.to(self.model[0].auto_model.dtype)
        self.config = self.model[0].auto_model.config

    def forward(self, **inputs: torch.Tensor) -> Json:
        return {"logits": self.model(inputs)["sentence_embedding"]}


class TimmModel(torch.nn.Module):
    def __init__(self, checkpoint: Json, setup: Json) -> None:
        import timm

        super().__init__()
        if setup["settings"]["attention"] != "auto":
            raise Failure("usage", "a timm model has no --set attention", "remove that setting")
        self.model = timm.create_model(f"local-dir:{checkpoint['folder']}", pretrained=True)
        self.model.to(DTYPES.get(setup["settings"]["dtype"], torch.float32))

    def forward(self, pixel_values: torch.Tensor) -> Json:
        return {"logits": self.model(pixel_values)}


def load_model(checkpoint: Json, setup: Json, device: torch.device) -> torch.nn.Module:
    loaders: Json = {"sentence-transformers": SentenceModel, "timm": TimmModel}
    with loading("the checkpoint"):
        model = loaders.get(checkpoint["library"], load_transformer)(checkpoint, setup)
    return model.to(device).eval()


def main_dtype(model: torch.nn.Module) -> torch.dtype:
    """That of most of its floats. A model in 16 bits may keep a few in 32."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel() if weight.dtype in DTYPES.values() else 0
    return sizes.most_common(1)[0][0]


def loaded_settings(model: torch.nn.Module, asked: Json) -> Json:
    """A library may ignore what it was asked for."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    found = {"dtype": names.get(main_dtype(model), "auto"), "attention": attention or "auto"}
    for key, value in found.items():
        if asked[key] not in ("auto", value):
            message = f"{key}={asked[key]} was requested, but the model was loaded with {value}"
            raise Failure("not_as_asked", message, "remove that setting", kind="wrong_precision")
    return found


def reduced_precision(model: torch.nn.Module) -> list[Json]:
    types = {str(it.dtype) for it in model.parameters() if it.dim() > 1 and it.element_size() < 4}
    is_quantized = any(getattr(it, "is_quantized", False) for it in model.modules())
    names = sorted(it.removeprefix("torch.") for it in types) + ["quantized"] * is_quantized
    return [{"Weights": name} for name in names]
