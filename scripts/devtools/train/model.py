"""What training and recording need from a model of either profile."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from devtools.train.questions import Json, Question

MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class TokenSequence:
    """One forward pass. `shown` holds option indices, and `anchors` their markers or labels."""

    type: str
    ids: list[int]
    shown: list[int]
    anchors: list[int]
    slot: int
    """The position that stands for the whole sequence."""


class DecisionModel(nn.Module, ABC):
    name: str
    width: int
    max_tokens: int
    training_steps: int
    profile_key: str
    """The manifest's name for the profile file."""
    profile: Json
    tokenizer: Tokenizer

    @abstractmethod
    def sequences(self, state: Json, question: Question) -> list[TokenSequence]: ...

    @abstractmethod
    def run(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        """The logits of the options as shown, and the hidden states that training probes."""

    @abstractmethod
    def export(self, folder: Path) -> Json:
        """Write the weights, and return their entry in the manifest."""

    def guidance_loss(
        self, hidden: Tensor, sequences: Sequence[TokenSequence], answers: Tensor
    ) -> Tensor:
        """A further training loss, for a model that the answers alone teach too slowly."""
        return torch.zeros(())

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    @torch.no_grad()
    def option_logits(self, state: Json, question: Question) -> Tensor:
        """The mean over a question's sequences, whose softmax is the standard's `logmean`."""
        per_sequence = [
            self.run([sequence])[0][0].double()[torch.tensor(sequence.shown).argsort()]
            for sequence in self.sequences(state, question)
        ]
        return torch.stack(per_sequence).mean(0)


def padded(lists: Sequence[Sequence[int]], padding: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(items) for items in lists], True, padding)


def present(lists: Sequence[Sequence[int]]) -> Tensor:
    """True where `padded` holds an item."""
    return padded([[1] * len(items) for items in lists]).bool()
