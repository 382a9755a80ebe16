"""Answer `driftgate --command` with Laya's own code."""

import argparse

from line_protocol import Json, Refusal, serve, torch_names, torch_provenance
from system_one import read_questions

OPTIONS_DO_NOT_FIT = "options exceed head_max_len"


class Laya:
    def __init__(self, checkpoint: str, subfolder: str | None, device: str) -> None:
        import laya.agent

        # Laya has no switch for its four decimals, so hide the builtin from that one module.
        vars(laya.agent)["round"] = lambda value, _digits: value
        self.agent = laya.load(checkpoint, device=device, subfolder=subfolder)
        self.device = self.agent.device
        self.provenance = torch_provenance(self.agent.model.parameters(), "laya")
        if self.device.type == "cuda":
            # There it computes under autocast, whatever the weights' type.
            self.provenance["dtype"] = torch_names([self.agent.dtype])

    def answer(self, request: Json) -> Json:
        questions = {
            name: request["questions"][name] | {"instructions": question.instructions}
            for name, question in read_questions(request).items()
        }
        try:
            response = self.agent.system_one(request.get("state", ""), questions)
        except ValueError as error:
            if OPTIONS_DO_NOT_FIT in str(error):
                raise Refusal(error) from error
            raise
        if self.agent.device != self.device:
            raise RuntimeError(f"Laya fell back from {self.device} to {self.agent.device}")
        return response["answers"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the checkpoint's folder, or its name on the hub")
    parser.add_argument("--subfolder", help="one checkpoint of several, such as multilingual")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    arguments = parser.parse_args()
    serve(lambda: Laya(**vars(arguments)))
