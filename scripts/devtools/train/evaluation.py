"""Fit temperatures and measure accuracy, on examples that training did not see."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import torch

from devtools.train.model import DecisionModel
from devtools.train.questions import TYPES, Json, Question
from devtools.train.tickets import Example

MANY_OPTIONS = 8


def calibrate(model: DecisionModel, examples: Sequence[Example]) -> Json:
    def fit(kind: str, many: bool) -> float:
        group = [e for e in examples if (e.question.type, is_many(e.question)) == (kind, many)]
        return best_temperature(model, group)

    return {
        "standard": model.profile["standard"],
        "temperature": {kind: fit(kind, many=False) for kind in TYPES},
        "by_option_count": [
            {
                "type": "choice",
                "min": MANY_OPTIONS,
                "max": None,
                "temperature": fit("choice", many=True),
            }
        ],
        "source": {"method": "least log loss on held-out tickets", "questions": len(examples)},
    }


def is_many(question: Question) -> bool:
    return question.type == "choice" and len(question.descriptions) >= MANY_OPTIONS


def temperature(calibration: Json, question: Question) -> float:
    if is_many(question):
        return calibration["by_option_count"][0]["temperature"]
    return calibration["temperature"][question.type]


def best_temperature(model: DecisionModel, examples: Sequence[Example]) -> float:
    candidates = torch.logspace(-0.5, 0.7, 200, dtype=torch.float64)
    likelihood = torch.zeros_like(candidates)
    for example in examples:
        scaled = model.option_logits(example.state, example.question) / candidates[:, None]
        likelihood += scaled.log_softmax(1)[:, example.answer]
    return round(candidates[likelihood.argmax()].item(), 3)


def accuracy(model: DecisionModel, examples: Sequence[Example]) -> Json:
    report = {}
    for kind in TYPES:
        group = [example for example in examples if example.question.type == kind]
        hits = [int(model.option_logits(e.state, e.question).argmax()) == e.answer for e in group]
        commonest = max(Counter(example.answer for example in group).values())
        report[kind] = {
            "questions": len(group),
            "accuracy": round(fmean(hits), 3),
            "chance": round(fmean(1 / len(e.question.descriptions) for e in group), 3),
            "best_fixed_answer": round(commonest / len(group), 3),
        }
    return report
