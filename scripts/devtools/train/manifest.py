"""A package's files, as its manifest names them."""

import hashlib
import json
from pathlib import Path

from devtools.train.questions import Json


def file_entry(path: Path) -> dict[str, str]:
    return {"path": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def write_json(path: Path, value: Json, indent: int | None = 2) -> dict[str, str]:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", newline="\n")
    return file_entry(path)
