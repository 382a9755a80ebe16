"""A runnable package for a configuration."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np

from devtools.oracle.configurations import Configuration, Json
from devtools.oracle.random_weights import OPSET, write_gguf, write_onnx
from devtools.oracle.stand_in_tokenizers import train_tokenizer

# Two builds of llama.cpp agree closely only in float32, and `record` always computes so.
FLOAT32_DECODE = {"flash_attention": "disabled", "kv_cache": "f32"}


def write_package(folder: Path, configuration: Configuration, rng: random.Random) -> None:
    def entry(name: str, content: Json | None = None) -> Json:
        if content is not None:
            (folder / name).write_text(json.dumps(content, indent=2))
        return {"path": name, "sha256": hashlib.sha256((folder / name).read_bytes()).hexdigest()}

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(rng, configuration)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings, limits = configuration.settings, configuration.limits
    vocabulary, weights_rng = tokenizer.get_vocab_size(), np.random.default_rng(rng.getrandbits(64))
    if configuration.is_encoder:
        write_onnx(folder / "model.onnx", vocabulary, weights_rng)
        files = {
            "weights": entry("model.onnx") | {"format": "onnx", "opset": OPSET},
            "template": entry("template.json", settings),
        }
    else:
        write_gguf(folder / "model.gguf", vocabulary, limits["max_tokens"], weights_rng)
        files = {
            "weights": entry("model.gguf") | {"format": "gguf"},
            "prompt": entry("prompt.json", settings | {"decode": FLOAT32_DECODE}),
        }
    manifest = {
        "standard": settings["standard"],
        "name": configuration.name,
        "profile": settings["profile"],
        **files,
        "tokenizer": entry("tokenizer.json"),
        "calibration": entry("calibration.json", configuration.calibration),
        "limits": limits,
    }
    (folder / "noulxp.json").write_text(json.dumps(manifest, indent=2))
