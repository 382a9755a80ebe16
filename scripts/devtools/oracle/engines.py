"""Each engine's results for a file of requests, in the form of a driftgate run's results."""

import hashlib
import json
import struct
import subprocess
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

from noulxp.errors import RequestError
from noulxp.profiles.causal_letters import CausalLettersRuntime
from noulxp.profiles.encoder_markers import EncoderMarkersRuntime
from noulxp.request import Question
from noulxp.runtime import load

from devtools.oracle.configurations import Json

Runtime: TypeAlias = EncoderMarkersRuntime | CausalLettersRuntime


def ask_driftgate(binary: Path, package: Path, requests: Path) -> list[Json]:
    done = subprocess.run(
        [binary, "record", package, "--requests", requests, "--output", "-", "--threads", "1"],
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        raise SystemExit(f"driftgate exited {done.returncode} on {package.name}:\n{done.stderr}")
    return json.loads(done.stdout)["results"]


def ask_noulxp(package: Path, requests: Path) -> list[Json]:
    with closing(load(package, device="cpu", threads=1)) as runtime, requests.open("rb") as lines:
        return [noulxp_result(runtime, json.loads(line)["request"]) for line in lines]


def noulxp_result(runtime: Runtime, request: Json) -> Json:
    state = request.get("state", "")
    try:
        distributions, _usage = runtime.distributions(state, request.get("questions"))
    except RequestError as refusal:
        return {"refusal": str(refusal)}
    answers = {
        question.id: {
            "probabilities": dict(zip(question.keys, probabilities, strict=True)),
            "token_hashes": [token_hash(ids) for ids in noulxp_sequences(runtime, state, question)],
        }
        for question, probabilities in distributions
    }
    return {"answers": answers}


def noulxp_sequences(runtime: Runtime, state: object, question: Question) -> list[list[int]]:
    if isinstance(runtime, EncoderMarkersRuntime):
        return [row.ids for row in runtime.encode(state, [question])]
    builder = runtime.builder
    if runtime.prompt.typed is None:
        _mode, rows = builder.rows(question)
        return [builder.context(state) + builder.question_piece(*row) for row in rows]
    states = [builder.state(each) for each in (state, *runtime.prompt.typed.probes)]
    return [builder.row(each, shift) for shift in builder.ask(question).texts for each in states]


def token_hash(ids: list[int]) -> str:
    return hashlib.sha256(struct.pack(f"<{len(ids)}I", *ids)).hexdigest()[:16]
