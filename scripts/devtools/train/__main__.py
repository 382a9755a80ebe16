"""Train the example models and write them as packages."""

import argparse
import json
from pathlib import Path
from random import Random

import torch

from devtools.paths import ROOT
from devtools.train import tickets
from devtools.train.causal import Causal
from devtools.train.conformance import record
from devtools.train.encoder import Encoder
from devtools.train.evaluation import accuracy, calibrate
from devtools.train.manifest import write_json
from devtools.train.questions import MAX_LEVELS, MAX_OPTIONS, TYPES
from devtools.train.training import train

MODELS: dict[str, type[Encoder | Causal]] = {Encoder.name: Encoder, Causal.name: Causal}
SEED = 7
TRAINING_TICKETS = 40_000
TOKENIZER_TICKETS = 5_000
HELD_OUT_TICKETS = 1_500


def make_package(name: str, folder: Path) -> None:
    random = Random(SEED)
    torch.manual_seed(SEED)
    examples = tickets.generate(TRAINING_TICKETS + 2 * HELD_OUT_TICKETS, random)
    training, held_out = examples[:TRAINING_TICKETS], examples[TRAINING_TICKETS:]

    model = MODELS[name](training[:TOKENIZER_TICKETS])
    train(model, training, random)
    calibration = calibrate(model, held_out[:HELD_OUT_TICKETS])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = json.loads(model.tokenizer.to_str())
    manifest = {
        "standard": model.profile["standard"],
        "name": f"driftgate/{name}",
        "profile": model.profile["profile"],
        "weights": model.export(folder),
        "tokenizer": write_json(folder / "tokenizer.json", tokenizer, indent=None),
        model.profile_key: write_json(folder / f"{model.profile_key}.json", model.profile),
        "calibration": write_json(folder / "calibration.json", calibration),
        "answers": {"confidence": dict.fromkeys(TYPES, "max-probability")},
        "limits": {
            "max_tokens": model.max_tokens,
            "max_options": MAX_OPTIONS,
            "max_levels": MAX_LEVELS,
        },
        "conformance": record(model, calibration, ROOT / "fixtures/requests.jsonl", folder),
        "source": {
            "license": "Apache-2.0",
            "made_by": "scripts/make-example-packages",
            "data": "synthetic support tickets, composed from model-written phrases",
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "seed": SEED,
            "training_steps": model.training_steps,
            "held_out": accuracy(model, held_out[HELD_OUT_TICKETS:]),
        },
    }
    write_json(folder / "noulxp.json", manifest)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/make-example-packages", description=__doc__)
    parser.add_argument("--only", choices=MODELS, help="make this package alone")
    parser.add_argument("--output", type=Path, default=ROOT / "packages")
    arguments = parser.parse_args()
    # The order of sums, and so the weights, would otherwise depend on the core count.
    torch.set_num_threads(1)
    for name in [arguments.only] if arguments.only else MODELS:
        make_package(name, arguments.output / name)


if __name__ == "__main__":
    main()
