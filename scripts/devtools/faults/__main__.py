"""Copy a package with changed weights, keeping the original's conformance file."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.faults import gguf_changes, onnx_changes
from devtools.faults.openjevx import write_openjevx
from devtools.faults.package import DeriveError, Package

CHANGES = {"onnx": onnx_changes.CHANGES, "gguf": gguf_changes.CHANGES}
KINDS = {"onnx": [*onnx_changes.CHANGES, "openjevx"], "gguf": [*gguf_changes.CHANGES]}


def derive(kind: str, source: Package, folder: Path) -> None:
    weights_format = source.manifest["weights"]["format"]
    if kind not in KINDS[weights_format]:
        kinds = ", ".join(KINDS[weights_format])
        raise DeriveError(f"{kind} is not a kind for {weights_format} weights: use one of {kinds}")
    if kind == "openjevx":
        write_openjevx(source, folder)
        return
    package = source.copy_to(folder)
    CHANGES[weights_format][kind](package)
    package.manifest["name"] += f":{kind}"
    package.manifest["source"] = {"change": kind, "original": source.manifest.get("source", {})}
    package.write_manifest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = "; ".join(f"for {name}: {', '.join(kinds)}" for name, kinds in KINDS.items())
    parser.add_argument("kind", help=kinds)
    parser.add_argument("source", type=Path, help="a package folder")
    parser.add_argument("dest", type=Path, help="a new or empty folder")
    arguments = parser.parse_args()
    dest: Path = arguments.dest
    try:
        if dest.exists() and any(dest.iterdir()):
            raise DeriveError(f"{dest} is not empty")
        dest.parent.mkdir(parents=True, exist_ok=True)
        # Built aside, so that a failure leaves no half-made package.
        with TemporaryDirectory(dir=dest.parent) as scratch:
            draft = Path(scratch, "package")
            draft.mkdir()
            derive(arguments.kind, Package.open(arguments.source), draft)
            draft.replace(dest)
    except (DeriveError, OSError) as error:
        sys.exit(f"derive: {error}")


if __name__ == "__main__":
    main()
