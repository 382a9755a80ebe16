"""The named faults, and the decorators that add one.

    @onnx_fault("zeroed-matrix")
    def zero_a_matrix(file: OnnxFile) -> None:
        '''The first line of the docstring is what `--list` prints.'''

`onnx_fault` and `gguf_fault` read the weights before the function, and write them after it.
`fault` gives it the `Model`, for a change to any other file. What it returns is printed as JSON.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import getdoc
from typing import Any, TypeVar

from devtools.faults.errors import FaultError
from devtools.faults.gguf_file import GgufFile
from devtools.faults.model import FORMATS, Format, Model
from devtools.faults.onnx_file import OnnxFile

Details = dict[str, Any] | None
Change = TypeVar("Change", bound=Callable[..., Details])


@dataclass(frozen=True)
class Fault:
    name: str
    format: Format
    description: str
    change: Callable[..., Details]
    # For packages alone, where it takes the place of any other fault of its name.
    for_packages: bool
    # `change` takes a second argument: a NumPy generator, from `--seed`.
    seeded: bool


FAULTS: dict[tuple[Format, str, bool], Fault] = {}


def fault(
    name: str, *formats: Format, for_packages: bool = False, seeded: bool = False
) -> Callable[[Change], Change]:
    """Registers a function of a `Model`, for these formats or for both."""

    def register(change: Change) -> Change:
        description = (getdoc(change) or "").partition("\n")[0]
        if not description:
            raise ValueError(f"the fault {name} needs a docstring, for --list")
        for each in formats or FORMATS:
            key = (each, name, for_packages)
            if key in FAULTS:
                raise ValueError(f"two {each} faults are named {name}")
            FAULTS[key] = Fault(name, each, description, change, for_packages, seeded)
        return change

    return register


def onnx_fault(
    name: str, *, for_packages: bool = False, seeded: bool = False
) -> Callable[[Change], Change]:
    """Registers a function that changes an `OnnxFile`."""
    return weights_fault(OnnxFile, fault(name, "onnx", for_packages=for_packages, seeded=seeded))


def gguf_fault(
    name: str, *, for_packages: bool = False, seeded: bool = False
) -> Callable[[Change], Change]:
    """Registers a function that changes a `GgufFile`."""
    return weights_fault(GgufFile, fault(name, "gguf", for_packages=for_packages, seeded=seeded))


def weights_fault(
    file_type: type[OnnxFile | GgufFile], register: Callable[[Any], object]
) -> Callable[[Change], Change]:
    def decorate(change: Change) -> Change:
        @wraps(change)
        def rewrite(model: Model, *arguments: object) -> Details:
            file = file_type.read(model)
            details = change(file, *arguments)
            file.write(model)
            return details

        register(rewrite)
        return change

    return decorate


def find(name: str, model: Model) -> Fault:
    for_packages = FAULTS.get((model.format, name, True))
    if for_packages and model.package:
        return for_packages
    if general := FAULTS.get((model.format, name, False)):
        return general
    if for_packages:
        raise FaultError(f"{name} needs a package folder")
    raise FaultError(f"no {model.format} fault is named {name}: see --list")
