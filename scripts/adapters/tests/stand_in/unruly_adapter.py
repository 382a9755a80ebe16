"""An adapter whose library prints everywhere and reads stdin. The state tells it to fail."""

import os
import subprocess
import sys

from line_protocol import Json, Refusal, serve
from system_one import read_questions


def make_noise() -> None:
    print("noise from print")
    print("noise from a saved stream", file=sys.__stdout__)
    os.write(1, b"noise from native code\n")
    subprocess.run(["echo", "noise from a child"], check=True)
    sys.stdin.read()


class Unruly:
    def __init__(self) -> None:
        make_noise()
        self.provenance = {"unruly": "1.0", "dtype": "float32", "device": "cpu"}

    def answer(self, request: Json) -> Json:
        make_noise()
        if request["state"] == os.environ.get("CRASH_ON"):
            raise ValueError("shapes do not match")
        if request["state"] == "refuse":
            raise Refusal("not this one")
        questions = read_questions(request)
        return {name: question.answer([1 / 3, 2 / 3]) for name, question in questions.items()}


if __name__ == "__main__":
    serve(Unruly)
