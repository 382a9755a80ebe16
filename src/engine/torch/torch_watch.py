"""Hooks on a model's modules: where each one computed, and a sketch of what it gave."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from torch_device import name_of
from worker_protocol import Json

MOST_NAMES = 5
# As in `engine/trace.rs`.
BUCKETS, MASKED = 128, -9e3


def floats_in(output: object) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    parts = output.values() if isinstance(output, Mapping) else output
    is_nested = isinstance(output, Mapping | tuple | list)
    return [it for part in parts for it in floats_in(part)] if is_nested else []  # type: ignore[attr-defined]


@contextmanager
def watching(model: Module, see: Callable[[str, Module, list[Tensor]], None]) -> Iterator[None]:
    def hook(name: str, module: Module, _inputs: object, output: object) -> None:
        see(name or "the model", module, floats_in(output))

    hooks = [it.register_forward_hook(partial(hook, name)) for name, it in model.named_modules()]
    try:
        yield
    finally:
        for each in hooks:
            each.remove()


class Placement:
    def __init__(self, model: Module, expected: str) -> None:
        self.expected = expected
        self.names: dict[tuple[str, str, str], set[str]] = defaultdict(set)
        for name, weight in model.named_parameters():
            self.names[name_of(weight.device), "weights", "Parameter"].add(name)

    def see(self, name: str, module: Module, outputs: list[Tensor]) -> None:
        for output in outputs:
            self.names[name_of(output.device), "work", type(module).__name__].add(name)

    def json(self) -> Json:
        nodes = [
            {"device": device, "role": role, "op": op, "count": len(names)}
            | {"names": sorted(names)[:MOST_NAMES] if device != self.expected else []}
            for (device, role, op), names in sorted(self.names.items())
        ]
        return {"expected": self.expected, "nodes": nodes}


def sketch(tensor: Tensor) -> Json:
    """It is only ever compared with another from here, so its hash need not be the Rust one."""
    values = tensor.cpu().double().ravel()
    kept = torch.where(values.isfinite() & (values > MASKED), values, 0)
    places = torch.randint(2 * BUCKETS, values.shape, generator=torch.Generator().manual_seed(0))
    added, subtracted = kept.new_zeros(2 * BUCKETS).index_add(0, places, kept).split(BUCKETS)
    return {
        "buckets": (added - subtracted).tolist(),
        "squares": kept.square().sum().item(),
        "count": len(values),
        "not_finite": int((values.isnan() | values.isposinf()).sum()),
        "infinities": [int(values.isneginf().sum()), int(values.isposinf().sum())],
        "largest_float16": 0,
    }


class Trace:
    """A node is a module. Of one that runs several times, only the last output is kept."""

    def __init__(self) -> None:
        self.nodes: dict[str, list[Json]] = {}

    def see(self, name: str, module: Module, outputs: list[Tensor]) -> None:
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        node = {"key": name, "name": name, "op": type(module).__name__}
        weights = [it for it, _ in module.named_parameters(name, recurse=False)]
        for output in outputs[:1]:
            layer = numbers[0] if numbers else None
            self.nodes[name] = [node | {"layer": layer, "weights": weights}, sketch(output)]

    def json(self, wanted: Json) -> Json:
        nodes = list(self.nodes.values())
        _, of_model = nodes[-1]
        chosen = nodes[wanted["start"] : wanted["end"]]
        return {"nodes": chosen, "total": len(nodes), "outputs": [of_model]}
