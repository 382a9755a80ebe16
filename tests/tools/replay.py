"""A --command that answers from a conformance file, or with a fault: replay.py FILE MODE."""

import json
import math
import random
import sys
import time
from pathlib import Path

cases = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
known = {json.dumps(case["request"]): case for case in cases}
mode = sys.argv[2]


def say(reply):
    print(json.dumps(reply), flush=True)


def jitter(answer):
    weights = {key: p * random.uniform(0.7, 1.3) for key, p in answer["probabilities"].items()}
    total = sum(weights.values())
    return {**answer, "probabilities": {key: weight / total for key, weight in weights.items()}}


def bfloat16(value):
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 256) / 256, exponent)


def answer(case):
    if "error" in case:
        kind = "internal_error" if mode == "crash-for-refusal" else "request_refused"
        return {"error": {"type": kind, "message": f"cannot answer {case['request']['state']}"}}
    answers = dict(case["expected"])
    if mode == "noisy":
        answers = {name: jitter(each) for name, each in answers.items()}
    if mode == "nan":
        for each in answers.values():
            each["probabilities"] = dict.fromkeys(each["probabilities"], float("nan"))
    if mode == "omits" and len(answers) > 1:
        answers.popitem()
    for each in answers.values():
        options = each["probabilities"]
        if mode == "worst-choice" and each["type"] == "choice":
            each["choice"] = min(options, key=options.get)
        if mode == "score-out-of-range" and each["type"] == "score":
            each["score"] = len(options)
        if mode == "rounded-noul" and each["type"] == "noul":
            each["noul"] = round(options["true"], 2)
        if mode == "bfloat16":
            each["probabilities"] = {key: bfloat16(p) for key, p in options.items()}
    if mode == "error-too":
        return {"answers": answers, "error": {"type": "request_refused"}}
    return {"answers": answers}


if mode != "anonymous":
    version = "4.0" if mode == "older" else "5.0"
    say(
        {
            "provenance": {
                "libraries": {"transformers": version},
                "dtype": "float32",
                "device": "cpu",
            }
        }
    )
for number, line in enumerate(sys.stdin):
    if number == 5:
        if mode == "dies":
            sys.exit("out of memory")
        if mode == "hangs":
            time.sleep(600)
        if mode == "garbage":
            print("Loading checkpoint shards", flush=True)
        while mode in ("floods", "blank-lines"):
            sys.stdout.write("x" * 65536 if mode == "floods" else "\n" * 4096)
    say(answer(known[json.dumps(json.loads(line))]))
if mode == "extra":
    say({"answers": {}})
if mode == "warns":
    print("Some weights were newly initialized", file=sys.stderr)
if mode == "fails-at-the-end":
    sys.exit("CUDA error at exit")
