"""A stand-in for APUS-Reflex's runtime: its request rules and response keys, with no model.

The checkpoint's weights.json plants faults. Each request is appended to its asked.jsonl.
"""

import json
import math
import random
from pathlib import Path
from types import SimpleNamespace
from typing import Any

print("a banner at import")

Json = dict[str, Any]
TEXT_FIELDS = ("id", "group_id", "state", "instructions")
BINARY = [
    {"id": "yes", "description": "The stated proposition is true."},
    {"id": "no", "description": "The stated proposition is false."},
]
EFFORTS = {"high": (40, "full_head"), "low": (20, "candidate_rows")}
MOST_TOKENS = 8192


def enforce_contract(request: Json) -> None:
    if request.keys() != {*TEXT_FIELDS, "primitive", "criteria"}:
        raise ValueError("wrong fields")
    candidates = request["criteria"]
    if not all(isinstance(candidate, dict) for candidate in candidates):
        raise TypeError("a candidate is not an object")
    texts = [request[field] for field in TEXT_FIELDS]
    texts += [candidate.get(field) for candidate in candidates for field in ("id", "description")]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError("a blank text")
    if not 2 <= len({candidate["id"] for candidate in candidates}) == len(candidates) <= 16:
        raise ValueError("not 2 to 16 distinct candidates")
    if request["primitive"] not in ("choice", "noul", "score_level"):
        raise ValueError("an unknown primitive")
    if request["primitive"] != "choice" and candidates != BINARY:
        raise ValueError("not the canonical yes and no")


class OpenJet:
    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        self.log = folder / "asked.jsonl"
        self.faults = json.loads((folder / "weights.json").read_text())
        weight = SimpleNamespace(
            dtype=f"torch.{self.faults.get('dtype', dtype)}",
            device=self.faults.get("device", device),
        )
        self.model = SimpleNamespace(parameters=lambda: iter([weight]))

    @classmethod
    def from_pretrained(cls, folder: Path, *, device: str, dtype: str) -> "OpenJet":
        return cls(Path(folder), device, dtype)

    def decide(self, request: Json, *, effort: str) -> Json:
        enforce_contract(request)
        tokens = len(request["state"].split())
        if tokens > MOST_TOKENS:
            raise ValueError(f"input exceeds runtime limit of {MOST_TOKENS}")
        if "error" in self.faults:
            raise ValueError(self.faults["error"])

        layers, projection = EFFORTS[effort]
        ids = [candidate["id"] for candidate in request["criteria"]]
        generator = random.Random(json.dumps([request, effort]))
        logits = [generator.gauss(0, 1) for _ in ids]
        logits[0] += self.faults.get("logit_shift", 0)
        total = sum(map(math.exp, logits))
        probabilities = {key: math.exp(z) / total for key, z in zip(ids, logits, strict=True)}
        response = {
            "type": request["primitive"],
            "probabilities": probabilities,
            "effort": effort,
            "logits": logits,
            "executed_layers": layers,
            "prompt_tokens": tokens,
            "calibrated": False,
            "projection": projection,
        }
        if request["primitive"] == "choice":
            response["choice"] = ids[logits.index(max(logits))]
        else:
            response["yes_probability"] = probabilities["yes"]
        with self.log.open("a") as log:
            print(json.dumps({"request": request, "response": response}), file=log)
        return response
