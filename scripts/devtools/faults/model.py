"""A model on disk: a package folder, a hub folder, or a single .onnx or .gguf file."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from devtools.faults.errors import FaultError
from devtools.faults.package import Package, copy_files, inside

Format = Literal["onnx", "gguf"]
FORMATS: tuple[Format, ...] = ("onnx", "gguf")
# The same, in the same order, as driftgate takes from a folder.
USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


@dataclass
class Model:
    # For a single file, the folder that it is in.
    folder: Path
    weights: Path
    format: Format
    package: Package | None = None
    is_single_file: bool = False

    @classmethod
    def open(cls, path: Path, weights_name: str | None = None) -> "Model":
        if not path.exists():
            raise FaultError(f"{path} does not exist")
        package = Package.open(path) if path.is_dir() else None
        if weights_name and (package or not path.is_dir()):
            raise FaultError(f"--weights is for a hub folder, and {path} is not one")
        if package:
            weights_format = package.manifest["weights"]["format"]
            return cls(path, package.path("weights"), weights_format, package)
        if not path.is_dir():
            return cls(path.parent, path, format_of(path), is_single_file=True)
        weights = inside(path, weights_name) if weights_name else find_weights(path)
        return cls(path, weights, format_of(weights))

    def data_files(self) -> list[str]:
        """An ONNX graph's external data, relative to the graph's own folder."""
        if self.format != "onnx":
            return []
        tensors = onnx.load(self.weights, load_external_data=False).graph.initializer
        return sorted({ExternalDataInfo(it).location for it in tensors if uses_external_data(it)})

    def copy_to(self, folder: Path) -> "Model":
        """Contents alone are copied, so a hub cache's links become files that can be changed."""
        package = None
        if self.package:
            package = self.package.copy_to(folder)
        elif self.is_single_file:
            copy_files([self.weights.name, *self.data_files()], self.folder, folder)
        else:
            hidden = shutil.ignore_patterns(".git", ".cache")
            shutil.copytree(
                self.folder,
                folder,
                ignore=hidden,
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
        weights = folder / self.weights.relative_to(self.folder)
        return Model(folder, weights, self.format, package, self.is_single_file)


def format_of(file: Path) -> Format:
    for name in FORMATS:
        if file.suffix == f".{name}":
            return name
    raise FaultError(f"{file} is neither an .onnx nor a .gguf file")


def find_weights(folder: Path) -> Path:
    for name in USUAL_GRAPHS:
        if (folder / name).is_file():
            return folder / name
    found = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")] or list(folder.glob("*.gguf"))
    if not found:
        raise FaultError(f"{folder} has no noulxp.json, and no .onnx or .gguf file")
    if len(found) > 1:
        names = ", ".join(sorted(str(file.relative_to(folder)) for file in found))
        raise FaultError(f"{folder} has several weights files: choose with --weights from {names}")
    return found[0]
