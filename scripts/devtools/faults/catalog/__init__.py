"""The faults. Every module here is loaded, so a new one needs no mention elsewhere."""

from importlib import import_module
from pkgutil import iter_modules


def load() -> None:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
