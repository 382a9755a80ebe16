"""Answer `driftgate --command` with AnyJev's own code at L0, as the standard's Appendix A asks."""

import argparse

from line_protocol import Json, Refusal, serve, torch_provenance
from system_one import Question, read_questions


class AnyJev:
    def __init__(self, checkpoint: str, device: str, dtype: str, **settings: str | bool) -> None:
        from anyjev import Decider
        from anyjev.backends.hf import HFBackend

        # Every shift is read, each in a pass of its own, so that no answer depends on another.
        backend = HFBackend(checkpoint, device=device, dtype=dtype, batch_size=1)
        self.decider = Decider(
            backend, level="L0", shared_prefix=False, adaptive_shifts=False, **settings
        )
        self.provenance = torch_provenance(backend.model.parameters(), "anyjev") | settings

    def answer(self, request: Json) -> Json:
        questions = read_questions(request)
        native = [translate(name, question) for name, question in questions.items()]
        decisions = self.decider.decide(request.get("state"), native)
        return {
            # AnyJev lists a noul as Yes, No.
            name: question.answer(decision.probs[:: -1 if question.kind == "noul" else 1])
            for (name, question), decision in zip(questions.items(), decisions, strict=True)
        }


def translate(name: str, question: Question) -> object:
    from anyjev.question import Question as Native
    from anyjev.question import QuestionError

    instructions, options = question.instructions, question.options
    if not instructions:
        raise Refusal(f"question {name!r} has no instructions")
    if question.kind == "score" and not all(options.values()):
        raise Refusal(f"question {name!r} has a level with no description")
    try:
        if question.kind == "choice":
            lines = [f"{key}: {text}" if text else key for key, text in options.items()]
            return Native.choice(instructions, lines)
        if question.kind == "score":
            return Native.score(instructions, levels=list(options.values()))
        meanings = {"Yes": options["true"], "No": options["false"]}
        lines = [f"{label}: {text}" for label, text in meanings.items() if text]
        return Native.noul("\n".join([instructions, *lines]))
    except QuestionError as error:
        raise Refusal(f"question {name!r}: {error}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the language model's folder, or its name on the hub")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--dtype", default="float32", help="a torch dtype (default: float32)")
    parser.add_argument(
        "--prior",
        choices=["none", "content_free"],
        default="none",
        help="as rotations.prior in the package's prompt (default: none)",
    )
    parser.add_argument(
        "--canonical-order", action="store_true", help="for a prompt whose listing is canonical"
    )
    parser.add_argument(
        "--system", default=argparse.SUPPRESS, help="the system text (default: AnyJev's own)"
    )
    arguments = parser.parse_args()
    serve(lambda: AnyJev(**vars(arguments)))
