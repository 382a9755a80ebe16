"""Answers the requests that need a loaded checkpoint or its tokenizer."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_device import Device
from torch_loading import load_model, loaded_settings, main_dtype, reduced_precision
from torch_passes import TextPasses, top_read
from torch_watch import Placement, Trace, watching
from worker_protocol import Json


class Tokenizer:
    def __init__(self, own: Any) -> None:  # noqa: ANN401
        self.own = own

    def encode(self, text: Json, max_length: int) -> Json:
        ((kind, texts),) = text.items()
        # As lists, since transformers takes an empty second text for none.
        sides = [[it] for it in (texts if kind == "Pair" else [texts])]
        special = kind in ("Single", "Pair")
        rows = self.own(*sides, add_special_tokens=special, truncation=True, max_length=max_length)
        return {"ids": rows["input_ids"][0], "type_ids": rows.get("token_type_ids", [[]])[0]}

    def pieces(self, ids: list[int]) -> list[str]:
        """Detokenizing drops the space before a first token, so each is decoded after another."""
        before, size = self.own.encode("a", add_special_tokens=False), len(self.own)
        rows = [before, *(before + [it] * (it < size) for it in ids)]
        start, *texts = self.own.batch_decode(rows, clean_up_tokenization_spaces=False)
        return [text.removeprefix(start) for text in texts]


def to_bits(values: Tensor) -> list[int]:
    return values.float().contiguous().numpy().view("uint32").ravel().tolist()


def to_array(tensor: Tensor) -> Json:
    array = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
    return {"dtype": array.dtype.name, "shape": array.shape, "labels": [], "bytes": array.tobytes()}


class Runner:
    def __init__(
        self, checkpoint: Json, setup: Json, device: Device, progress: Callable[[int, int], None]
    ) -> None:
        self.model = load_model(checkpoint, setup, device.torch)
        self.settings = loaded_settings(self.model, setup["settings"])
        self.device, self.dtype, self.progress = device, main_dtype(self.model), progress
        self.passes = TextPasses(self.model, checkpoint["padding"], device.torch)
        # Of every pass so far, except those on a path.
        self.placement = Placement(self.model, device.name)
        self.execution = {"largest_batch": 0, "padded": False, "cached_steps": 0}

    def answer(self, name: str, body: Json) -> Json:
        if name == "Draft":
            # A reference must not depend on the KV cache, not even on its working at all.
            with contextlib.suppress(Exception):
                return {"Tokenized": self.passes.draft(**body)}
            return {"Tokenized": []}
        if name == "Trace":
            return {"Traced": self.trace(body["pass"], body["nodes"])}
        is_path = name == "RunPath" or body.get("is_path", False)
        placement = Placement(self.model, self.device.name) if is_path else self.placement
        began = time.perf_counter()
        with watching(self.model, placement.see):
            if name == "RunArrays":
                ran: Json = {"outputs": self.run_arrays(body["passes"])}
            else:
                ran = self.run_batches(body["batches"], body["extra_padding"], is_path)
        ran["compute_ms"] = 1000 * (time.perf_counter() - began)
        evidence = {
            "placement": placement.json(),
            "reduced_precision": reduced_precision(self.model),
        }
        if name == "RunArrays":
            return {"RanArrays": ran | {"evidence": evidence}}
        return {"Forwarded": [ran, evidence]}

    def run_batches(self, batches: list[list[Json]], extra_padding: bool, is_path: bool) -> Json:
        bits: list[list[int]] = []
        execution = dict.fromkeys(self.execution, 0) if is_path else self.execution
        for done, batch in enumerate(batches, 1):
            bits += map(to_bits, self.passes.run(batch, extra_padding))
            length = self.passes.padded_length(batch, extra_padding)
            execution["largest_batch"] = max(execution["largest_batch"], len(batch))
            execution["padded"] = bool(execution["padded"]) or any(
                len(it["ids"]) < length for it in batch
            )
            stepwise = (it for it in batch if top_read(it).get("stepwise"))
            execution["cached_steps"] += sum(
                len(it["ids"]) - top_read(it)["first"] for it in stepwise
            )
            self.progress(done, len(batches))
        return {"bits": bits, "others": [], "execution": execution}

    def run_image(self, inputs: Json) -> Json:
        (pixels,) = inputs.values()
        flat = torch.frombuffer(bytearray(pixels["bytes"]), dtype=torch.float32)
        outputs = self.model(flat.view(pixels["shape"]).to(self.device.torch, self.dtype))
        return {name: to_array(it) for name, it in outputs.items() if isinstance(it, Tensor)}

    def run_arrays(self, passes: list[Json]) -> list[Json]:
        outputs = []
        for done, each in enumerate(passes, 1):
            outputs.append(self.run_image(each["inputs"]))
            self.progress(done, len(passes))
        return outputs

    def trace(self, traced: Json, nodes: Json) -> Json:
        trace = Trace()
        with watching(self.model, trace.see):
            if traced["arrays"]:
                self.run_image(traced["arrays"])
            else:
                self.passes.run(traced["sequences"], traced["extra_padding"])
        return trace.json(nodes)
