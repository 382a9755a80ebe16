"""Record a model's own float32 answers, as the NoulXP standard's conformance file."""

import json
import platform
from importlib.metadata import version
from pathlib import Path

from devtools.train.evaluation import temperature
from devtools.train.manifest import file_entry
from devtools.train.model import DecisionModel
from devtools.train.questions import (
    MAX_LEVELS,
    MAX_OPTIONS,
    Json,
    OverLimitError,
    Question,
    RefusalError,
)


def over_limit_case(kind: str, count: int) -> Json:
    question = {
        "type": kind,
        "instructions": "Which floor is the lift stuck on?",
        "criteria": [f"floor {number}" for number in range(count)],
    }
    request = {
        "state": "The lift has stopped on the ninth floor.",
        "questions": {"floor": question},
    }
    return {"id": f"refuse-{kind}-of-{count}", "tags": ["lang:en", "refusal"], "request": request}


def record(model: DecisionModel, calibration: Json, requests: Path, folder: Path) -> Json:
    """Write conformance.jsonl, and return its entry in the manifest."""
    with requests.open(encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines]
    cases += [over_limit_case("choice", MAX_OPTIONS + 1), over_limit_case("score", MAX_LEVELS + 1)]

    recorded = []
    for case in cases:
        try:
            recorded.append({**case, "expected": answer(model, calibration, case["request"])})
        except OverLimitError as error:
            recorded.append({**case, "error": {"type": "request_refused", "message": str(error)}})
        except RefusalError:
            # noulxp 0.5.0 cannot check a file that holds a malformed request.
            continue

    path = folder / "conformance.jsonl"
    text = "".join(json.dumps(case, ensure_ascii=False) + "\n" for case in recorded)
    path.write_text(text, encoding="utf-8", newline="\n")
    return {
        **file_entry(path),
        "cases": len(recorded),
        "questions": sum(len(case.get("expected", ())) for case in recorded),
        "errors": sum("error" in case for case in recorded),
        "generated_by": {
            "runtime": "driftgate scripts/make-example-packages",
            "python": platform.python_version(),
            "libraries": {name: version(name) for name in ("torch", "tokenizers")},
            "dtype": "float32",
            "device": "cpu",
            "machine": platform.machine(),
        },
    }


def answer(model: DecisionModel, calibration: Json, request: Json) -> Json:
    answers = {}
    for name, source in request["questions"].items():
        question = Question.parse(source)
        logits = model.option_logits(request["state"], question)
        rounded = (logits / temperature(calibration, question)).softmax(0).round(decimals=8)
        probabilities = dict(zip(question.descriptions, rounded.tolist(), strict=True))
        answers[name] = {"type": question.type, "probabilities": probabilities}
    return answers
