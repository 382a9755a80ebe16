"""Copy the licence of each crate in the binary.

Usage: python -m devtools.crate_licenses FEATURES FOLDER
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

NOTICES = ("LICENSE", "LICENCE", "COPYING", "NOTICE", "UNLICENSE")


def cargo(*arguments: str) -> str:
    return subprocess.run(
        ["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main(features: str, folder: Path) -> None:
    tree = cargo(
        "tree", "--features", features, "--edges", "normal,no-proc-macro", "--prefix", "none"
    )
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    index = []
    for crate in json.loads(cargo("metadata", "--format-version", "1", "--features", features))[
        "packages"
    ]:
        if (crate["name"], f"v{crate['version']}") not in linked or crate["source"] is None:
            continue
        name, source = f"{crate['name']}-{crate['version']}", Path(crate["manifest_path"]).parent
        index.append(f"{name}\t{crate['license']}\t{crate['repository']}\n")
        # Recursive, for the C libraries that crates carry: llama.cpp and Oniguruma.
        for notice in source.rglob("*"):
            if notice.is_file() and notice.name.upper().startswith(NOTICES):
                copy = folder / name / notice.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(notice, copy)
    (folder / "crates.tsv").write_text("".join(index))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
