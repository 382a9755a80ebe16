"""Questions and answers in /v1/systemone form. What the standard calls malformed is refused."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from line_protocol import Json, Refusal


@dataclass(frozen=True)
class Question:
    kind: str
    instructions: str
    # Each option's description by its key, in order; "" where there is none.
    options: dict[str, str]

    def answer(self, in_option_order: Iterable[float]) -> Json:
        probabilities = dict(zip(self.options, map(float, in_option_order), strict=True))
        if self.kind == "noul":
            return {"type": "noul", "noul": probabilities["true"]}
        decision = (
            max(probabilities, key=probabilities.__getitem__)
            if self.kind == "choice"
            else sum(level * p for level, p in enumerate(probabilities.values()))
        )
        return {"type": self.kind, self.kind: decision, "probabilities": probabilities}


def read_questions(request: Json) -> dict[str, Question]:
    questions = request.get("questions")
    if not questions or not isinstance(questions, dict):
        raise Refusal("the request has no questions")
    return {name: read_question(name, question) for name, question in questions.items()}


def read_question(name: str, question: object) -> Question:
    if not isinstance(question, dict):
        raise Refusal(f"question {name!r} must be an object")
    instructions = question.get("instructions")
    if not isinstance(instructions, str | None):
        raise Refusal(f"question {name!r} has instructions that are not a string")
    criteria = question.get("criteria")
    options = read_options(question.get("type"), criteria)
    if options is None:
        raise Refusal(f"question {name!r} has an unknown type, or criteria that do not suit it")
    if len(options) < 2 or "" in options:
        raise Refusal(f"question {name!r} must have two or more options, each with a name")
    if isinstance(criteria, list) and len(criteria) != len(options):
        raise Refusal(f"question {name!r} repeats an option")
    descriptions = {key: describe(value) for key, value in options.items()}
    return Question(question["type"], instructions or "", descriptions)


def read_options(kind: object, criteria: object) -> Json | None:
    match criteria:
        case dict() if kind == "choice":
            return criteria
        case list() if kind == "choice" and all(isinstance(name, str) for name in criteria):
            return dict.fromkeys(criteria)
        case list() if kind == "score":
            return {str(level): description for level, description in enumerate(criteria)}
        case None if kind == "noul":
            return {"false": None, "true": None}
        case dict() if kind == "noul" and criteria.keys() <= {"false", "true"}:
            return {"false": None, "true": None} | criteria
    return None


def describe(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
