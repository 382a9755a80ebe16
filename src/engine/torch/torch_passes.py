"""The forward passes of a text model, made as transformers' pipelines and `generate` make them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worker_protocol import Failure, Json

TOP_K = 32
# Each position of a language model has a probability for every token, here in float64.
POSITIONS_AT_ONCE = 64
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda vectors: vectors.double().mean(0),
    "cls": lambda vectors: vectors[0],
    "last": lambda vectors: vectors[-1],
    "max": lambda vectors: vectors.amax(0),
}


def top_k(logits: Tensor) -> Tensor:
    """For each position, alternating ids and probabilities. Of equal ones the lower id is first."""
    rows = []
    for part in logits.split(POSITIONS_AT_ONCE):
        probabilities = part.cpu().double().softmax(-1)
        ids = probabilities.topk(min(TOP_K, part.shape[-1])).indices.sort().values
        values, order = probabilities.gather(-1, ids).sort(descending=True, stable=True)
        rows.append(torch.stack([ids.gather(-1, order).double(), values], -1))
    return torch.cat(rows)


def top_read(sequence: Json) -> Json:
    """Empty unless the sequence is a language model's."""
    return sequence["read"].get("Top", {}) if isinstance(sequence["read"], dict) else {}


class TextPasses:
    def __init__(self, model: torch.nn.Module, padding: Json, device: torch.device) -> None:
        self.model, self.padding, self.device = model, padding, device
        self.parameters = inspect.signature(model.forward).parameters

    def padded_length(self, batch: list[Json], extra_padding: bool) -> int:
        longest = max(len(sequence["ids"]) for sequence in batch)
        return max(longest, min(2 * longest, self.padding["max_tokens"]) * extra_padding)

    def run(self, batch: list[Json], extra_padding: bool) -> list[Tensor]:
        """What each sequence's `read` selects."""
        if top_read(batch[0]).get("stepwise"):
            return [self.decode(it["ids"], top_read(it)["first"]) for it in batch]
        length, on_left = self.padded_length(batch, extra_padding), self.padding["is_on_the_left"]

        def padded(rows: list[list[int]], value: int) -> Tensor:
            fills = [[value] * (length - len(row)) for row in rows]
            pairs = zip(rows, fills, strict=True)
            full = [fill + row if on_left else row + fill for row, fill in pairs]
            return torch.tensor(full, device=self.device)

        ids = [sequence["ids"] for sequence in batch]
        mask = padded([[1] * len(row) for row in ids], 0)
        inputs = {"input_ids": padded(ids, self.padding["id"] or 0), "attention_mask": mask}
        if batch[0]["type_ids"]:
            inputs["token_type_ids"] = padded([sequence["type_ids"] for sequence in batch], 0)
        if top_read(batch[0]):
            scored = [len(it["ids"]) - top_read(it)["first"] for it in batch]
            logits = self.call_decoder(inputs, max(scored), use_cache=False)["logits"]
            return [top_k(own[-count:]) for own, count in zip(logits, scored, strict=True)]
        outputs = self.model(**inputs)
        output = outputs["logits" if "logits" in outputs else "last_hidden_state"].cpu()
        return [pick(*row) for row in zip(batch, output, mask.cpu().bool(), strict=True)]

    def call_decoder(self, inputs: Json, scored: int, use_cache: bool) -> Any:  # noqa: ANN401
        new = inputs["input_ids"].shape[1]
        positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)[:, -new:]
        optional = {"position_ids": positions, "logits_to_keep": scored}
        taken = {name: value for name, value in optional.items() if name in self.parameters}
        return self.model(**inputs, **taken, use_cache=use_cache)

    def step(self, ids: list[int], cached: int, cache: object) -> tuple[Tensor, object]:
        """The top-k after `ids`, which follow the tokens in the KV cache, and the new cache."""
        mask = torch.ones(1, cached + len(ids), dtype=torch.long, device=self.device)
        inputs = {"input_ids": torch.tensor([ids], device=self.device), "attention_mask": mask}
        outputs = self.call_decoder(
            inputs | ({"past_key_values": cache} if cached else {}), 1, True
        )
        if outputs.get("past_key_values") is None:
            message = "the model returns no past_key_values, so it cannot be decoded here"
            raise Failure("could_not_run", message, "pass --skip-path decode")
        return top_k(outputs["logits"][0, -1:]), outputs["past_key_values"]

    def decode(self, ids: list[int], first: int) -> Tensor:
        tops, (_, cache) = [], self.step(ids[:first], 0, None)
        for position in range(first, len(ids)):
            top, cache = self.step([ids[position]], position, cache)
            tops.append(top)
        return torch.cat(tops)

    def draft(self, ids: list[int], count: int) -> list[int]:
        tokens, cached, cache = list(ids), 0, None
        for _ in range(count):
            top, cache = self.step(tokens[cached:], cached, cache)
            cached = len(tokens)
            tokens.append(int(top[0, 0, 0]))
        return tokens[len(ids) :]


def pick(sequence: Json, output: Tensor, is_token: Tensor) -> Tensor:
    if (read := sequence["read"]) == "Whole":
        return output
    return output[is_token] if read == "EachToken" else POOLINGS[read["Pooled"]](output[is_token])
