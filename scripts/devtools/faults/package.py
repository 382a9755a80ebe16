"""A package folder: its manifest and the files that this names."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from devtools.faults.errors import FaultError

Json = Any

MANIFEST_NAMES = ("noulxp.json", "odxp.json")


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Json

    @classmethod
    def open(cls, folder: Path) -> "Package | None":
        for name in MANIFEST_NAMES:
            if (folder / name).is_file():
                return cls(folder, read_json(folder / name))
        return None

    def path(self, key: str) -> Path:
        return inside(self.folder, self.manifest[key]["path"])

    def file_entries(self) -> Iterator[Json]:
        for key in ("weights", "tokenizer", "template", "prompt", "calibration", "conformance"):
            if key in self.manifest:
                yield self.manifest[key]
        yield from self.manifest["weights"].get("data", [])

    def copy_to(self, folder: Path) -> "Package":
        copy_files((entry["path"] for entry in self.file_entries()), self.folder, folder)
        return Package(folder, json.loads(json.dumps(self.manifest)))

    def remove(self) -> None:
        for name in (*(entry["path"] for entry in self.file_entries()), *MANIFEST_NAMES):
            inside(self.folder, name).unlink(missing_ok=True)

    def record_change(self, change: str) -> None:
        """Writes the manifest, with the change in its name and source, and each file's hash."""
        self.manifest["name"] += f":{change}"
        self.manifest["source"] = {"change": change, "original": self.manifest.get("source", {})}
        for entry in self.file_entries():
            entry["sha256"] = sha256(self.folder / entry["path"])
        was_opendxp = self.manifest["standard"].startswith("odxp/")
        write_json(self.folder / MANIFEST_NAMES[was_opendxp], self.manifest)


def inside(folder: Path, name: str) -> Path:
    """A file that a model names. It may be a link, as every file in the hub's cache is."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        raise FaultError(f"{name} is outside the model's folder")
    return path


def copy_files(names: Iterable[str], source: Path, folder: Path) -> None:
    for name in names:
        target = inside(folder, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Json) -> None:
    path.unlink(missing_ok=True)  # A link is replaced, and not written through.
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
