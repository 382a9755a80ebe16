"""Fails if the files of src/, or its folders, import each other in a cycle.

A name counts for the file that defines it, whichever `pub use` it was reached through.
The crate's root is lib.rs, or main.rs where there is no library.
"""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
QUALIFIED = re.compile(r"(?<![\w:])(?:[a-z_0-9]+::)+\w+")


def expand(tree: str) -> list[str]:
    """`a::{b, c::{d}}` gives `a::b` and `a::c::d`."""
    while innermost := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = (innermost[1] + leaf.strip() for leaf in innermost[2].split(",") if leaf.strip())
        tree = tree.replace(innermost[0], ",".join(paths), 1)
    return [path.removesuffix("::self") for path in tree.split(",")]


class Crate:
    def __init__(self, root: Path) -> None:
        self.code: dict[Module, str] = {}
        has_library = (root / "lib.rs").is_file()
        for file in root.rglob("*.rs"):
            if has_library and file == root / "main.rs":
                continue  # A crate of its own, which the library cannot import.
            parts = file.relative_to(root).with_suffix("").parts
            code = re.sub(
                r"^\s*//.*", "", file.read_text().split("#[cfg(test)]")[0], flags=re.MULTILINE
            )
            names_its_folder = parts[-1] == "mod" or parts in (("lib",), ("main",))
            self.code[parts[:-1] if names_its_folder else parts] = code

    def imported(self, module: Module) -> dict[str, str]:
        paths = [path for _, tree in USE.findall(self.code[module]) for path in expand(tree)]
        return {re.split("::| as ", path)[-1]: path.split(" as ")[0] for path in paths}

    def owner(self, module: Module, path: str) -> Module | None:
        """The file that defines `path`, as `module` writes it. `None` for another crate's."""
        first, _, rest = path.partition("::")
        if first in ("crate", "super"):
            return self.owner(() if first == "crate" else module[:-1], rest) or (
                () if first == "crate" else None
            )
        if (*module, first) in self.code:
            return self.owner((*module, first), rest) if rest else None
        if source := self.imported(module).get(first):
            return (
                self.owner(module, f"{source}::{rest}".removesuffix("::"))
                if source.split("::")[0] != first
                else None
            )
        return (
            module
            if re.search(rf"\b{first}\b", self.code[module]) and not rest[:1].islower()
            else None
        )

    def needs(self, module: Module) -> set[Module]:
        body = USE.sub("", self.code[module])
        named = [
            name
            for name in self.imported(module)
            if re.search(rf"(?<![\w:.]){re.escape(name)}\b", body)
        ]
        owners = {self.owner(module, path) for path in named + QUALIFIED.findall(body)}
        return {owner for owner in owners if owner and owner != module}


def find_cycle(root: Path) -> list[str]:
    crate = Crate(root)
    needs = {module: crate.needs(module) for module in crate.code}
    for depth in range(max(map(len, needs)), 0, -1):
        graph: TopologicalSorter[Module] = TopologicalSorter()
        for module, others in needs.items():
            graph.add(module[:depth], *{other[:depth] for other in others} - {module[:depth]})
        try:
            graph.prepare()
        except CycleError as error:
            return ["::".join(module) for module in reversed(error.args[1])]
    return []


if __name__ == "__main__":
    if cycle := find_cycle(Path(sys.argv[1])):
        sys.exit(
            f"import cycle: {' → '.join(cycle)}. Move what both sides need into a file of its own."
        )
