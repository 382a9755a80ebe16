"""Plant a named fault in a model, or give it a form that real models have.

A package keeps its conformance file, and its manifest gets the new hashes.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError

from devtools.faults import catalog
from devtools.faults.errors import FaultError
from devtools.faults.model import FORMATS, Model
from devtools.faults.registry import FAULTS, Details, Fault, find


def plant(fault: Fault, model: Model, seed: int) -> Details:
    random = [np.random.default_rng(seed)] if fault.seeded else []
    details = fault.change(model, *random)
    if model.package:
        model.package.record_change(fault.name)
    return details


def plant_in_copy(fault: Fault, model: Model, seed: int, folder: Path) -> Details:
    if folder.suffix.removeprefix(".") in FORMATS:
        raise FaultError(f"COPY is a folder, and {folder} looks like a file")
    if folder.exists() and any(folder.iterdir()):
        raise FaultError(f"{folder} is not empty")
    is_hub_folder = not (model.package or model.is_single_file)
    if is_hub_folder and folder.resolve().is_relative_to(model.folder.resolve()):
        raise FaultError(f"{folder} is inside the folder that it would be a copy of")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Built aside, so that a failure leaves no half-made model.
    with TemporaryDirectory(dir=folder.parent.absolute()) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        details = plant(fault, model.copy_to(draft), seed)
        draft.replace(folder)
    return details


def list_faults() -> None:
    width = max(len(fault.name) for fault in FAULTS.values())
    for _, fault in sorted(FAULTS.items()):
        note = "In a package: " if fault.for_packages else ""
        print(f"{fault.format}  {fault.name:{width}}  {note}{fault.description}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/plant-fault", description=__doc__)
    add = parser.add_argument
    add("fault", nargs="?", metavar="FAULT", help="a name from --list")
    models = "a package folder, a hub folder, or an .onnx or .gguf file"
    add("model", nargs="?", type=Path, metavar="MODEL", help=models)
    add("copy", nargs="?", type=Path, metavar="COPY", help="a new or empty folder, for the result")
    add("--in-place", action="store_true", help="change MODEL itself, and make no copy")
    add("--weights", metavar="NAME", help="which weights file of a hub folder to change")
    add("--seed", type=int, help="for a fault that makes a random choice (default: 0)")
    add("--list", action="store_true", help="describe every fault")
    arguments = parser.parse_intermixed_args()
    if not arguments.list:
        if not arguments.model:
            parser.error("give FAULT and MODEL, or --list")
        if bool(arguments.copy) == arguments.in_place:
            parser.error("give either COPY or --in-place")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    catalog.load()
    if arguments.list:
        list_faults()
        return
    try:
        model = Model.open(arguments.model, arguments.weights)
        fault, seed = find(arguments.fault, model), arguments.seed or 0
        if arguments.seed is not None and not fault.seeded:
            raise FaultError(f"{fault.name} takes no --seed")
        if arguments.in_place:
            details = plant(fault, model, seed)
        else:
            details = plant_in_copy(fault, model, seed, arguments.copy)
    except (FaultError, OSError, DecodeError, ValidationError) as error:
        sys.exit(f"plant-fault: {error}")
    if details is not None:
        print(json.dumps(details))


if __name__ == "__main__":
    main()
