"""triage-encoder: a small encoder with the NoulXP standard's encoder-markers profile."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import normalizers
from torch import Tensor, nn

from devtools.train.export_onnx import export_onnx
from devtools.train.layers import Block, Projection, rope_frequencies, rope_tables
from devtools.train.model import MASKED_LOGIT, DecisionModel, TokenSequence, padded, present
from devtools.train.questions import TYPES, Json, Question, as_text, fill
from devtools.train.tickets import Example
from devtools.train.vocabulary import train_tokenizer

# The layout and strings are those that an OpenJevX server builds, so the same graph serves there.
TEMPLATE: Json = {
    "standard": "noulxp/0.1",
    "profile": "encoder-markers",
    "special_tokens": {"pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "marker": "[MASK]"},
    "question_type_ids": {kind: index for index, kind in enumerate(TYPES)},
    "layout": [
        {"token": "cls"},
        {"part": "head"},
        {"token": "sep"},
        {"part": "options"},
        {"token": "sep"},
        {"part": "state"},
        {"token": "sep"},
    ],
    "head": "{type} question: {instructions}",
    "options": {
        "prefix": " ",
        "choice": {"described": "{name}: {description}", "bare": "{name}"},
        "score": {"described": "level {index}: {description}", "bare": "level {index}: "},
        "noul": {
            "false": {
                "described": "false: {description}",
                "bare": "false: no, the statement does not hold",
            },
            "true": {"described": "true: {description}", "bare": "true: yes, the statement holds"},
        },
    },
    "budgets": {
        "total": 512,
        "head": 256,
        "option": 48,
        "reserve": 16,
        "option_floor": 4,
        "head_floor": 8,
    },
    "truncation": "truncate-state",
    "reserved_text": "replace",
}
SPECIAL_TOKENS = list(TEMPLATE["special_tokens"].values())
PAD, CLS, SEP, MARKER = range(len(SPECIAL_TOKENS))
BUDGETS: dict[str, int] = TEMPLATE["budgets"]
HEADS = 4


class Encoder(DecisionModel):
    name = "triage-encoder"
    width = 96
    max_tokens = BUDGETS["total"]
    training_steps = 1500
    profile_key = "template"
    profile = TEMPLATE

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__()
        corpus = (text for example in examples for text in texts(example.state, example.question))
        self.tokenizer = train_tokenizer(corpus, SPECIAL_TOKENS)
        self.tokenizer.normalizer = normalizers.NFC()

        self.token_embedding = nn.Embedding(self.tokenizer.get_vocab_size(), self.width)
        self.type_embedding = nn.Embedding(len(TYPES), self.width)
        self.state_embedding = nn.Parameter(torch.randn(self.width) * 0.2)
        nn.init.normal_(self.token_embedding.weight, std=0.3)
        nn.init.normal_(self.type_embedding.weight, std=0.1)
        self.register_buffer("frequencies", rope_frequencies(self.width // HEADS))
        self.blocks = nn.ModuleList(Block(self.width, HEADS, 128, nn.LayerNorm) for _ in range(2))
        self.final_norm = nn.LayerNorm(self.width)
        self.summary = Projection(self.width, self.width, gain=0.3)
        self.option = Projection(self.width, self.width, gain=0.3)

    def sequences(self, state: Json, question: Question) -> list[TokenSequence]:
        head, *option_ids, state_ids = map(self.encode, texts(state, question))
        options = [[MARKER, *ids[: BUDGETS["option"]]] for ids in option_ids]
        option_room = BUDGETS["head"] - BUDGETS["reserve"]
        if sum(map(len, options)) > option_room:
            share = max(BUDGETS["option_floor"], option_room // len(options))
            options = [option[:share] for option in options]
        head_room = max(BUDGETS["head_floor"], BUDGETS["head"] - sum(map(len, options)))

        ids, markers = [CLS, *head[:head_room], SEP], []
        for option in options:
            markers.append(len(ids))
            ids += option
        ids += [SEP, *state_ids[: self.max_tokens - len(ids) - 2], SEP]
        return [TokenSequence(question.type, ids, list(range(len(options))), markers, slot=0)]

    def run(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        ids, attention, markers, marker_mask, types = graph_inputs(sequences)
        hidden = self.hidden_states(ids, attention, types)
        return self.score(hidden, markers, marker_mask), hidden

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        marker_positions: Tensor,
        marker_mask: Tensor,
        question_type: Tensor,
    ) -> Tensor:
        hidden = self.hidden_states(input_ids, attention_mask, question_type)
        return self.score(hidden, marker_positions, marker_mask)

    def hidden_states(self, ids: Tensor, attention: Tensor, types: Tensor) -> Tensor:
        # The state follows the second separator.
        in_state = ((ids == SEP).float().cumsum(1) - 1).clamp(0, 1)
        x = self.token_embedding(ids) + self.type_embedding(types)[:, None]
        x = x + in_state[..., None] * self.state_embedding
        key_bias = (1 - attention.float())[:, None, None] * MASKED_LOGIT
        rope = rope_tables(ids.shape[1], self.get_buffer("frequencies"))
        for block in self.blocks:
            x = block(x, rope, key_bias)
        return self.final_norm(x)

    def score(self, hidden: Tensor, markers: Tensor, marker_mask: Tensor) -> Tensor:
        at_markers = hidden.gather(1, markers[..., None].expand(-1, -1, self.width))
        logits = (self.option(at_markers) * self.summary(hidden[:, :1])).sum(-1)
        return torch.where(marker_mask, logits, MASKED_LOGIT)

    def export(self, folder: Path) -> Json:
        sequence = TokenSequence(
            "choice", [CLS, SEP, MARKER, MARKER, MARKER, SEP, SEP], [0, 1, 2], [2, 3, 4], 0
        )
        return export_onnx(self, graph_inputs([sequence, sequence]), folder)


def texts(state: Json, question: Question) -> list[str]:
    """The head, each option and the state, cleared of the marker's text."""
    head = fill(TEMPLATE["head"], type=question.type, instructions=question.instructions)
    forms = TEMPLATE["options"]
    options = [forms["prefix"] + text for text in question.option_texts(forms)]
    return [text.replace(SPECIAL_TOKENS[MARKER], " ") for text in (head, *options, as_text(state))]


def graph_inputs(sequences: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
    ids, markers = (
        [sequence.ids for sequence in sequences],
        [sequence.anchors for sequence in sequences],
    )
    types = torch.tensor([TYPES.index(sequence.type) for sequence in sequences])
    return padded(ids, PAD), present(ids).long(), padded(markers), present(markers), types
