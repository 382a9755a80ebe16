"""A folder of fixtures/models, computed by ONNX Runtime for a mock server."""

import json

import jinja2
import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class RequestError(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body


class Served:
    def __init__(self, folder, limit):
        self.folder, self.limit = folder, limit
        self.session = onnxruntime.InferenceSession(next(folder.rglob("model.onnx")))
        self.config = json.loads((folder / "config.json").read_text())
        self.labels = list(self.config.get("id2label", {}).values())

    def encode(self, first, second=None, special=True, most=None):
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(most) if most else tokenizer.no_truncation()
        return tokenizer.encode(first, second, add_special_tokens=special)

    def decode(self, ids):
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return tokenizer.decode(ids, skip_special_tokens=False)

    def chat(self, messages):
        def raise_exception(message):
            raise RequestError(400, {"error": {"message": message}})

        names = json.loads((self.folder / "tokenizer_config.json").read_text())
        source = (self.folder / "chat_template.jinja").read_text()
        return jinja2.Template(source, trim_blocks=True, lstrip_blocks=True).render(
            names, messages=messages, add_generation_prompt=True, raise_exception=raise_exception
        )

    def run(self, ids, types=None):
        rows = {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "token_type_ids": types or [0] * len(ids),
            "position_ids": range(len(ids)),
        }
        feed = {
            it.name: np.array([rows[it.name]], np.int64)
            if it.name in rows
            else np.zeros([1, it.shape[1], 0, it.shape[3]], np.float32)
            for it in self.session.get_inputs()
        }
        return self.session.run(None, feed)[0][0].astype(np.float64)

    def embed(self, ids, normalize):
        vector = self.run(ids).mean(axis=0)
        return (vector / np.linalg.norm(vector) if normalize else vector).tolist()


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def activate(logits, is_multi_label=False):
    if is_multi_label or logits.shape[-1] == 1:
        return 1 / (1 + np.exp(-logits))
    return np.exp(log_softmax(logits))
