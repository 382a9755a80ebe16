"""The one failure that the tool foresees."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


class FaultError(Exception):
    """The fault cannot be planted in this model."""


def first(items: Iterable[Item], what: str) -> Item:
    """The part of a model that a fault needs. With none, it would silently change nothing."""
    for item in items:
        return item
    raise FaultError(f"this model has no {what}")
