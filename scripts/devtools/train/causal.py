"""triage-causal: a small Llama with the NoulXP standard's causal-letters profile."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from string import ascii_uppercase, digits
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from devtools.train.export_gguf import export_gguf
from devtools.train.layers import NORM_EPSILON, Block, rope_frequencies, rope_tables
from devtools.train.model import MASKED_LOGIT, DecisionModel, TokenSequence, padded, present
from devtools.train.questions import MAX_LEVELS, MAX_OPTIONS, Json, Question, as_text, fill
from devtools.train.tickets import Example
from devtools.train.vocabulary import train_tokenizer

SPECIAL_TOKENS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
HEADS = 2


def layouts(labels: Sequence[str], head: str, option: str, separator: str) -> Json:
    forms = {"head": head, "option": option, "separator": separator, "tail": ""}
    return [{"max_options": len(labels), "labels": list(labels), **forms}]


# A label follows its option's name, which a causal model has then already read.
PROMPT: Json = {
    "standard": "noulxp/0.2",
    "profile": "causal-letters",
    "chat": {
        "template": "<|system|>{system}<|end|><|user|>{user}<|end|><|assistant|>",
        "system": "Triage tickets.",
    },
    "context": {"template": "{state}\n###\n"},
    "state": {"json": "indent-2", "messages": "role-content", "empty": "(blank ticket)"},
    "options": {
        "choice": {"described": "{description} / {name}", "bare": "{name}"},
        "score": {"described": "{description}", "bare": "step {index}"},
        "noul": {
            "false": {"described": " Not if: {description}.", "bare": ""},
            "true": {"described": " Only if: {description}.", "bare": ""},
        },
    },
    "types": {
        "choice": {
            "layouts": layouts(
                ascii_uppercase[:MAX_OPTIONS], "{instructions}\n", " {text}={label}", ""
            ),
            "labels": "positional",
            "rotate": "cyclic",
            "listing": "request",
        },
        "score": {
            "layouts": layouts(digits[:MAX_LEVELS], "{instructions}\n", " {text}={label}", ""),
            "labels": "positional",
            "rotate": "none",
            "listing": "request",
        },
        "noul": {
            "layouts": layouts(["No", "Yes"], "{instructions}{legend}\n", "{label}", "/"),
            "labels": "attached",
            "rotate": "cyclic",
            "listing": ["true", "false"],
        },
    },
    "rotations": {"combine": "logmean", "prior": {"kind": "none"}},
    "slot": "last",
    "decode": {"flash_attention": "disabled", "kv_cache": "f32", "ubatch": 2048},
}


class Causal(DecisionModel):
    name = "triage-causal"
    width = 128
    max_tokens = 8192
    training_steps = 1200
    profile_key = "prompt"
    profile = PROMPT

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__()
        corpus = (next(prompts(example.state, example.question))[0] for example in examples)
        self.tokenizer = train_tokenizer(corpus, SPECIAL_TOKENS)

        # The names are GGUF's. The output projection is tied to the embedding.
        self.token_embd = nn.Embedding(self.tokenizer.get_vocab_size(), self.width)
        nn.init.normal_(self.token_embd.weight, std=0.2)
        self.blk = nn.ModuleList(Block(self.width, HEADS, 128, nn.RMSNorm) for _ in range(3))
        self.output_norm = nn.RMSNorm(self.width, eps=NORM_EPSILON)
        nn.init.constant_(self.output_norm.weight, 0.4)

    def sequences(self, state: Json, question: Question) -> list[TokenSequence]:
        sequences = []
        for text, shown, label_offsets in prompts(state, question):
            encoding = self.tokenizer.encode(text, add_special_tokens=False)
            anchors = [cast(int, encoding.char_to_token(offset)) for offset in label_offsets]
            sequences.append(
                TokenSequence(question.type, encoding.ids, shown, anchors, len(encoding) - 1)
            )
        return sequences

    def run(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        ids = padded([sequence.ids for sequence in sequences])
        rope = rope_tables(ids.shape[1], rope_frequencies(self.width // HEADS))
        x = self.token_embd(ids)
        for block in self.blk:
            # The last block matches ticket and options, so its input is what training probes.
            probed, x = x, block(x, rope, None)
        at_slot = self.output_norm(
            x[torch.arange(len(sequences)), [sequence.slot for sequence in sequences]]
        )
        label_ids = [
            [self.tokenizer.encode(label).ids[0] for label in labels(sequence.type, sequence.shown)]
            for sequence in sequences
        ]
        logits = (self.token_embd(padded(label_ids)) * at_slot[:, None]).sum(-1)
        return torch.where(present(label_ids), logits, MASKED_LOGIT), probed

    def guidance_loss(
        self, hidden: Tensor, sequences: Sequence[TokenSequence], answers: Tensor
    ) -> Tensor:
        """Point the last block's first head at the right label, which it then only has to copy."""
        block, each = self.blk[-1], torch.arange(len(sequences))
        rope = rope_tables(hidden.shape[1], rope_frequencies(block.head_size))
        query, key = block.query_and_key(block.attn_norm(hidden), rope)
        slots = torch.tensor([sequence.slot for sequence in sequences])
        scores = (key[:, 0] * query[each, 0, slots][:, None]).sum(-1) * block.head_size**-0.5
        scores = torch.where(
            present([sequence.ids for sequence in sequences]), scores, MASKED_LOGIT
        )
        return cross_entropy(
            scores, padded([sequence.anchors for sequence in sequences])[each, answers]
        )

    def export(self, folder: Path) -> Json:
        return export_gguf(self, HEADS, folder)


def labels(kind: str, shown: list[int]) -> list[str]:
    rules = PROMPT["types"][kind]
    indices = shown if rules["labels"] == "attached" else range(len(shown))
    return [rules["layouts"][0]["labels"][index] for index in indices]


def prompts(state: Json, question: Question) -> Iterator[tuple[str, list[int], list[int]]]:
    """For each rotation: its text, the options as shown, and where their labels end."""
    rules = PROMPT["types"][question.type]
    layout = rules["layouts"][0]
    keys, texts = list(question.descriptions), question.option_texts(PROMPT["options"])
    listed = keys if rules["listing"] == "request" else rules["listing"]
    listing = [keys.index(key) for key in listed]

    before_user, after_user = PROMPT["chat"]["template"].split("{user}")
    legend = "".join(texts[index] for index in listing)
    opening = (
        fill(before_user, system=PROMPT["chat"]["system"])
        + fill(PROMPT["context"]["template"], state=render_state(state))
        + fill(layout["head"], instructions=question.instructions, legend=legend)
    )
    for shift in range(len(listing) if rules["rotate"] == "cyclic" else 1):
        shown = listing[shift:] + listing[:shift]
        text, label_offsets = opening, list[int]()
        for index, label in zip(shown, labels(question.type, shown), strict=True):
            text += layout["separator"] if label_offsets else ""
            text += fill(layout["option"], label=label, text=texts[index])
            label_offsets.append(len(text) - 1)
        yield text + layout["tail"] + after_user, shown, label_offsets


def render_state(state: Json) -> str:
    if state in (None, ""):
        return PROMPT["state"]["empty"]
    if isinstance(state, list) and state and all(map(is_turn, state)):
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in state)
    return as_text(state, indent=2)


def is_turn(item: Json) -> bool:
    return isinstance(item, dict) and all(
        isinstance(item.get(key), str) for key in ("role", "content")
    )
