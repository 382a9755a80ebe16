"""Runs a PyTorch checkpoint for driftgate. Only the standard library is imported at first."""

import resource
import shlex
import sys
import traceback
from importlib.util import find_spec

from worker_protocol import Channel, Failure, Json


def need(*packages: str) -> None:
    if missing := [it for it in packages if not find_spec(it.replace("-", "_"))]:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise Failure(
            "could_not_run",
            f"a checkpoint needs {' and '.join(missing)}, which {sys.executable} does not have",
            f"run `{install}`, or name another Python with --python",
        )


def peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def serve(channel: Channel) -> None:
    _, setup = channel.receive()
    need("torch", "transformers")
    from torch_device import Device
    from torch_loading import load_tokenizer
    from torch_runner import Runner, Tokenizer

    def progress(done: int, total: int) -> None:
        channel.send({"Progress": {"done": done, "total": total}})

    device = Device(setup)
    channel.send({"Started": device.describe()})
    while True:
        name, body = channel.receive()
        response: Json | str
        if name == "SelfTest":
            response = {"SelfTested": device.self_test()}
        elif name == "PeakMemory":
            response = {"PeakMemory": peak_memory()}
        elif name == "LoadVocabulary":
            tokenizer, response = Tokenizer(load_tokenizer(body, setup)), "Loaded"
        elif name == "Load":
            checkpoint = body["Checkpoint"]
            need(checkpoint["library"])
            if checkpoint["padding"]["max_tokens"]:
                tokenizer = Tokenizer(load_tokenizer(checkpoint["folder"], setup))
            runner = Runner(checkpoint, setup, device, progress)
            response = {"LoadedWith": runner.settings}
        elif name == "Tokenize":
            response = {"Encoded": tokenizer.encode(**body)}
        elif name == "Detokenize":
            response = {"Detokenized": tokenizer.pieces(body)}
        else:
            response = runner.answer(name, body)
        channel.send(response)


def failure_of(error: Exception) -> Json:
    unforeseen = Failure(
        "could_not_run", f"PyTorch failed with {type(error).__name__}", "see the details above"
    )
    failure, cause = (error, error.__cause__) if isinstance(error, Failure) else (unforeseen, error)
    detail = "".join(traceback.format_exception(cause, limit=-2))[-2000:].strip() if cause else None
    return failure.json | {"detail": detail}


if __name__ == "__main__":
    to_driftgate = Channel(scratch=sys.argv[1])
    try:
        serve(to_driftgate)
    except Exception as raised:
        to_driftgate.send({"Failed": failure_of(raised)})
