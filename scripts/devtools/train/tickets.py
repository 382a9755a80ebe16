"""Synthetic support tickets, each with one labelled question."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from random import Random

from devtools.train.questions import Json, Question, as_text

PHRASES = tomllib.loads(Path(__file__).with_name("phrases.toml").read_text(encoding="utf-8"))
TEAMS = list(PHRASES["teams"])
TRAITS = list(PHRASES["traits"])
TOPICS = ["team", "urgency", *TRAITS]
URGENCY_LEVELS = len(PHRASES["urgency"])
FACT_SIZES = (len(TOPICS), len(TEAMS), URGENCY_LEVELS, *(2 for _ in TRAITS))

# Noisy labels keep the trained probabilities away from 0 and 1, where drift would not show.
LABEL_NOISE = 0.08
ALTERNATIVES = re.compile(r"\(([^()]*)\)")


@dataclass(frozen=True)
class Example:
    state: Json
    question: Question
    answer: int
    facts: tuple[int, ...]
    """What the example was composed from, as classes of FACT_SIZES."""


def generate(count: int, random: Random) -> list[Example]:
    """No two examples share a state, so any split of them is disjoint."""
    by_state: dict[str, Example] = {}
    while len(by_state) < count:
        example = compose(random)
        by_state[as_text(example.state)] = example
    examples = list(by_state.values())
    random.shuffle(examples)
    return examples


def compose(random: Random) -> Example:
    team = random.choice(TEAMS)
    urgency = random.randrange(URGENCY_LEVELS)
    traits = {name: random.random() < 0.4 for name in TRAITS}

    topic = random.choices(TOPICS, weights=[6, 2, 1, 1, 1])[0]
    if topic == "team":
        question, answer = ask_team(team, random)
    elif topic == "urgency":
        question, answer = ask_urgency(urgency, random)
    else:
        question, answer = ask_trait(topic, random), int(traits[topic])
    if random.random() < LABEL_NOISE:
        answer = random.randrange(len(question.descriptions))

    facts = (TOPICS.index(topic), TEAMS.index(team), urgency, *map(int, traits.values()))
    return Example(write_state(team, urgency, traits, random), question, answer, facts)


def write_state(team: str, urgency: int, traits: dict[str, bool], random: Random) -> Json:
    patterns = random.sample(PHRASES["teams"][team], random.choice([1, 1, 2]))
    patterns += random.sample(PHRASES["filler"], random.choice([0, 0, 1, 2]))
    # A ticket that names no deadline is of middling urgency.
    if urgency != URGENCY_LEVELS // 2 or random.random() < 0.4:
        patterns.append(random.choice(PHRASES["urgency"][urgency]))
    for name, present in traits.items():
        if present or random.random() < 0.2:
            cues = PHRASES["traits"][name]["present" if present else "absent"]
            patterns.append(random.choice(cues))
    random.shuffle(patterns)

    text = roughen(" ".join(expand(pattern, random) for pattern in patterns), random)
    shapes = [text, {"channel": "email", "body": text}, [{"role": "user", "content": text}]]
    return random.choices(shapes, weights=[18, 1, 1])[0]


def roughen(text: str, random: Random) -> str:
    """Scramble a few words, so that the models learn to read past words they do not know."""
    return " ".join(
        "".join(random.sample(word, len(word))) if random.random() < 0.05 else word
        for word in text.split()
    )


def ask_team(team: str, random: Random) -> tuple[Question, int]:
    count = random.choice([2, 2, 3, 3, 4, 4, 5, 6, 8, random.randint(7, len(TEAMS))])
    names = [team, *random.sample([other for other in TEAMS if other != team], count - 1)]
    random.shuffle(names)
    described = random.random() < 0.3
    descriptions = {
        name: expand(PHRASES["descriptions"][name], random) if described else None for name in names
    }
    instructions = expand(PHRASES["team_question"]["instructions"], random)
    return Question("choice", instructions, descriptions), names.index(team)


def ask_urgency(urgency: int, random: Random) -> tuple[Question, int]:
    wording = PHRASES["urgency_question"]
    scale = random.choice(wording["scales"])
    levels = {str(index): level for index, level in enumerate(scale)}
    answer = round(urgency / (URGENCY_LEVELS - 1) * (len(scale) - 1) + random.uniform(-0.4, 0.4))
    return Question("score", expand(wording["instructions"], random), levels), answer


def ask_trait(name: str, random: Random) -> Question:
    wording = PHRASES["traits"][name]
    criteria = {
        key: text if random.random() < 0.3 else None for key, text in wording["criteria"].items()
    }
    return Question("noul", expand(wording["instructions"], random), criteria)


def expand(pattern: str, random: Random) -> str:
    while ALTERNATIVES.search(pattern):
        pattern = ALTERNATIVES.sub(lambda found: random.choice(found[1].split("|")), pattern)
    return pattern
