"""Requests as the NoulXP standard defines them."""

import json
import re
from dataclasses import dataclass
from typing import Any

Json = Any

TYPES = ("choice", "score", "noul")
MAX_OPTIONS = 16
MAX_LEVELS = 10


class RefusalError(ValueError):
    """The request is malformed, or over a package's limits."""


class OverLimitError(RefusalError):
    """The request is well formed, but too large for these packages."""


@dataclass(frozen=True)
class Question:
    type: str
    instructions: str
    descriptions: dict[str, Json]
    """By option key, in option order."""

    @classmethod
    def parse(cls, source: Json) -> "Question":
        kind, criteria = source["type"], source.get("criteria")
        if kind == "choice":
            descriptions = criteria if isinstance(criteria, dict) else dict.fromkeys(criteria)
            if len(descriptions) != len(criteria):
                raise RefusalError("two options have the same name")
        elif kind == "score":
            descriptions = {str(index): level for index, level in enumerate(criteria)}
        elif kind == "noul":
            descriptions = {key: (criteria or {}).get(key) for key in ("false", "true")}
        else:
            raise RefusalError(f"unknown question type {kind}")

        count, limit = len(descriptions), MAX_LEVELS if kind == "score" else MAX_OPTIONS
        if count < 2:
            raise RefusalError("a question needs two options or more")
        if count > limit:
            raise OverLimitError(f"a {kind} question has {count} options; the limit is {limit}")
        return cls(kind, source.get("instructions", ""), descriptions)

    def option_texts(self, forms_by_type: Json) -> list[str]:
        texts = []
        for index, (name, description) in enumerate(self.descriptions.items()):
            forms = forms_by_type["noul"][name] if self.type == "noul" else forms_by_type[self.type]
            form = forms["bare" if description in (None, "") else "described"]
            texts.append(fill(form, name=name, index=str(index), description=as_text(description)))
        return texts


def as_text(value: Json, indent: int | None = None) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def fill(template: str, **values: str) -> str:
    """One pass, so that braces in a request are never expanded."""
    return re.sub(r"\{([a-z]+)\}", lambda found: values.get(found[1], found[0]), template)
