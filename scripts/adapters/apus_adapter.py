"""Answer `driftgate --command` with APUS-Reflex's OpenJet.decide, mapped as APUS itself maps it.

Tested against the published contract, not against the real weights.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

from line_protocol import Json, Refusal, serve, torch_provenance
from system_one import Question, read_questions

MOST_CANDIDATES = 16
TOO_LONG = "input exceeds runtime limit"
# The contract fixes these texts, so a noul's own criteria are dropped.
NOUL_CANDIDATES = {
    "yes": "The stated proposition is true.",
    "no": "The stated proposition is false.",
}
NOUL_INSTRUCTIONS = "Judge whether the proposition in the shared state is true."
CHOICE_INSTRUCTIONS = "Choose the best candidate."


class Apus:
    def __init__(self, checkpoint: Path, effort: str, device: str, dtype: str) -> None:
        # The runtime ships in the checkpoint's folder, and has no version but its source.
        sys.path.insert(0, str(checkpoint))
        import openjet_runtime

        sources = sorted(Path(openjet_runtime.__file__).parent.glob("*.py"))
        digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
        self.effort = effort
        self.runtime = openjet_runtime.OpenJet.from_pretrained(
            checkpoint, device=device, dtype=dtype
        )
        self.provenance = {
            "openjet_runtime": f"sha256:{digest.hexdigest()[:16]}",
            **torch_provenance(self.runtime.model.parameters()),
            "effort": effort,
        }

    def answer(self, request: Json) -> Json:
        state = request.get("state", "")
        if not isinstance(state, str):
            state = json.dumps(state, ensure_ascii=False, sort_keys=True)
        questions = read_questions(request)
        return {name: self.decide(state, name, question) for name, question in questions.items()}

    def decide(self, state: str, name: str, question: Question) -> Json:
        try:
            response = self.runtime.decide(translate(state, name, question), effort=self.effort)
        except ValueError as error:
            if TOO_LONG in str(error):
                raise Refusal(f"question {name!r}: {error}") from error
            raise
        if question.kind == "noul":
            return {"type": "noul", "noul": response["yes_probability"]}
        return question.answer(response["probabilities"][key] for key in question.options)


def translate(state: str, name: str, question: Question) -> Json:
    if question.kind == "noul":
        primitive, fallback, candidates = "noul", NOUL_INSTRUCTIONS, NOUL_CANDIDATES
    else:
        primitive, fallback, candidates = "choice", CHOICE_INSTRUCTIONS, question.options
    instructions = question.instructions or fallback

    # The runtime raises a plain ValueError for these, which could not be told from a crash.
    if len(candidates) > MOST_CANDIDATES:
        raise Refusal(f"question {name!r} has over {MOST_CANDIDATES} options")
    texts = {
        "the state": [state],
        "the instruction text": [instructions],
        "an option's name": list(candidates),
        "an option's description": list(candidates.values()),
    }
    for what, values in texts.items():
        if not all(value.strip() for value in values):
            raise Refusal(f"question {name!r}: {what} is blank, which OpenJet does not take")

    return {
        "id": "question",
        "group_id": "driftgate",
        "state": state,
        "instructions": instructions,
        "primitive": primitive,
        "criteria": [{"id": key, "description": text} for key, text in candidates.items()],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the model's folder, with openjet_runtime/")
    parser.add_argument("--effort", choices=["high", "low"], default="high", help="default: high")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--dtype", default="float32", help="a torch dtype (default: float32)")
    arguments = parser.parse_args()
    serve(lambda: Apus(**vars(arguments)))
