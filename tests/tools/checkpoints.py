"""Changes a small checkpoint in place: `checkpoints.py KIND FOLDER`."""

import json
import sys
from pathlib import Path

# The model's own code, with a fault in it on request.
OWN_CODE = """
import os, pathlib, torch, transformers
pathlib.Path(os.environ["MARK"]).touch()

class Faulty(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.aside = torch.nn.Identity()

    def forward(self, input_ids, attention_mask, position_ids, past_key_values=None, **others):
        fault = os.environ["FAULT"]
        if fault == "decode" and past_key_values is not None:
            position_ids = position_ids + 1
        if fault == "batch":
            attention_mask = torch.ones_like(attention_mask)
        if fault == "device" and past_key_values is not None:
            self.aside(torch.zeros(1, device="meta"))
        return super().forward(input_ids, attention_mask, position_ids, past_key_values, **others)
"""


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def own_code(folder):
    (folder / "faulty.py").write_text(OWN_CODE)
    own = {"auto_map": {"AutoModelForCausalLM": "faulty.Faulty"}}
    edit(folder / "config.json", lambda config: config | own)


def older_layout(folder):
    """Two pickled shards, and a vocabulary with no tokenizer.json."""
    import torch
    from safetensors.torch import load_file

    weights = load_file(folder / "model.safetensors")
    shards = {name: f"pytorch_model-{place % 2}.bin" for place, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save(
            {name: it for name, it in weights.items() if shards[name] == shard}, folder / shard
        )
    index = {"metadata": {}, "weight_map": shards}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in sorted(ids, key=ids.get)))
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()


def hostile_pickle(folder):
    import torch

    class Touch:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, folder / "pytorch_model.bin")


def dense(folder):
    """A module with weights of its own, between the pooling and the normalizing."""
    import numpy as np
    from safetensors.numpy import save_file

    (inner := folder / "2_Dense").mkdir()
    config = {"in_features": 32, "out_features": 8, "bias": False}
    (inner / "config.json").write_text(json.dumps(config))
    weights = np.random.default_rng(0).normal(0, 0.2, (8, 32)).astype(np.float32)
    save_file({"linear.weight": weights}, inner / "model.safetensors")
    kind = "sentence_transformers.models.Dense"
    module = {"idx": 2, "name": "dense", "path": inner.name, "type": kind}
    edit(folder / "modules.json", lambda modules: [*modules[:2], module, *modules[2:]])


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](Path(sys.argv[2]))
