"""A package folder: its manifest and the files that this names."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = Any

MANIFEST_NAMES = ("noulxp.json", "odxp.json")


class DeriveError(Exception):
    """The change cannot be made to this package."""


@dataclass(frozen=True)
class Package:
    folder: Path
    manifest: Json

    @classmethod
    def open(cls, folder: Path) -> "Package":
        for name in MANIFEST_NAMES:
            if (folder / name).is_file():
                return cls(folder, read_json(folder / name))
        raise DeriveError(f"{folder} has no {MANIFEST_NAMES[0]}")

    def path(self, key: str) -> Path:
        return self.folder / self.manifest[key]["path"]

    def file_entries(self) -> Iterator[Json]:
        for key in ("weights", "tokenizer", "template", "prompt", "calibration", "conformance"):
            if key in self.manifest:
                yield self.manifest[key]
        yield from self.manifest["weights"].get("data", [])

    def copy_to(self, folder: Path) -> "Package":
        """Contents alone are copied, so a hub cache's links become files that can be changed."""
        for entry in self.file_entries():
            target = folder / entry["path"]
            if not target.resolve().is_relative_to(folder.resolve()):
                raise DeriveError(f"{entry['path']} is outside the package")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / entry["path"], target)
        return Package(folder, json.loads(json.dumps(self.manifest)))

    def write_manifest(self) -> None:
        for entry in self.file_entries():
            entry["sha256"] = sha256(self.folder / entry["path"])
        was_opendxp = self.manifest["standard"].startswith("odxp/")
        write_json(self.folder / MANIFEST_NAMES[was_opendxp], self.manifest)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
