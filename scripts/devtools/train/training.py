"""The training loop."""

import sys
from collections.abc import Iterator, Sequence
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, rms_norm

from devtools.train.model import DecisionModel, TokenSequence, padded
from devtools.train.tickets import FACT_SIZES, TEAMS, Example

BATCH_SIZE = 24
BATCHES_PER_POOL = 4
PEAK_LEARNING_RATE = 3e-3
IGNORED = -100

Batch = list[tuple[Example, TokenSequence]]


class Probes(nn.Module):
    """Side tasks, dropped after training: name the ticket's facts, and each option's team.

    Answers alone give too little signal to learn the match between the two in a few minutes.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.facts = nn.Linear(width, sum(FACT_SIZES))
        self.team = nn.Linear(width, len(TEAMS))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden, each = rms_norm(hidden, hidden.shape[-1:]), torch.arange(len(batch))
        guesses = self.facts(hidden[each, [sequence.slot for _, sequence in batch]]).split(
            FACT_SIZES, 1
        )
        facts = torch.tensor([example.facts for example, _ in batch]).T
        fact_loss = torch.stack(list(map(cross_entropy, guesses, facts))).sum()

        at_options = hidden[each[:, None], padded([sequence.anchors for _, sequence in batch])]
        teams = padded([teams_shown(example, sequence) for example, sequence in batch], IGNORED)
        team_loss = cross_entropy(self.team(at_options).transpose(1, 2), teams, reduction="sum")
        return 0.5 * (fact_loss + team_loss / (teams != IGNORED).sum().clamp(min=1))


def teams_shown(example: Example, sequence: TokenSequence) -> list[int]:
    keys = list(example.question.descriptions)
    return [
        TEAMS.index(keys[index]) if sequence.type == "choice" else IGNORED
        for index in sequence.shown
    ]


def train(model: DecisionModel, examples: Sequence[Example], random: Random) -> None:
    probes = Probes(model.width)
    parameters = [*model.parameters(), *probes.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        PEAK_LEARNING_RATE,
        total_steps=model.training_steps,
        pct_start=0.05,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    steps, losses = range(1, model.training_steps + 1), []
    for step, batch in zip(steps, batches(model, examples, random), strict=False):
        sequences = [sequence for _, sequence in batch]
        logits, hidden = model.run(sequences)
        answers = torch.tensor(
            [sequence.shown.index(example.answer) for example, sequence in batch]
        )
        loss = cross_entropy(logits, answers)
        optimizer.zero_grad()
        (loss + probes(hidden, batch) + model.guidance_loss(hidden, sequences, answers)).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 100 == 0:
            print(
                f"{model.name}: step {step}, loss {sum(losses[-100:]) / 100:.3f}", file=sys.stderr
            )
    model.eval()


def batches(model: DecisionModel, examples: Sequence[Example], random: Random) -> Iterator[Batch]:
    """Sequences of like length go together, which saves on padding."""
    while True:
        pool = [
            (example, random.choice(model.sequences(example.state, example.question)))
            for example in random.sample(examples, BATCH_SIZE * BATCHES_PER_POOL)
        ]
        pool.sort(key=lambda pair: len(pair[1].ids))
        for start in random.sample(range(0, len(pool), BATCH_SIZE), BATCHES_PER_POOL):
            yield pool[start : start + BATCH_SIZE]
