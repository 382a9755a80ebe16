"""What the two engines are compared on: the published models' settings, and generated ones."""

import itertools
import json
import random
import string
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
Value = TypeVar("Value")
STANDARD = "noulxp/0.2"
KINDS = ("choice", "score", "noul")
# noulxp refuses longer sequences whatever the package says; driftgate does not.
NOULXP_MAX_TOKENS = 8192
VARIANTS_OF_EACH_FAMILY = 11
LETTERS = list(string.ascii_uppercase)


@dataclass(frozen=True)
class Configuration:
    name: str
    # The content of template.json or prompt.json.
    settings: Json
    limits: Json
    calibration: Json

    @property
    def is_encoder(self) -> bool:
        return self.settings["profile"] == "encoder-markers"


def published(validation: Path) -> list[Configuration]:
    found = []
    for path in sorted([*validation.rglob("template.json"), *validation.rglob("prompt.json")]):
        manifest = next(path.parent.glob("*xp.json"))
        settings, limits, calibration = (
            json.loads(path.read_bytes()),
            json.loads(manifest.read_bytes())["limits"],
            json.loads(path.with_name("calibration.json").read_bytes()),
        )
        limits["max_tokens"] = min(limits["max_tokens"], NOULXP_MAX_TOKENS)
        limits.pop("max_questions", None)
        found.append(Configuration(path.parent.name, settings, limits, calibration))
    return found


def generated(rng: random.Random) -> list[Configuration]:
    found = []
    for family, make in (("encoder", encoder), ("plain", plain_prompt), ("typed", typed_prompt)):
        dealer = Dealer(rng)
        for number in range(VARIANTS_OF_EACH_FAMILY):
            settings = {"standard": STANDARD, **make(dealer), **wording(dealer)}
            if family == "encoder":
                settings["options"] |= dealer.optional("prefix", " ", "\n- ")
            limits = {
                "max_tokens": settings["budgets"]["total"]
                if family == "encoder"
                else dealer.deal("max_tokens", 300, 1000, NOULXP_MAX_TOKENS),
                "max_options": dealer.deal("max_options", 6, 12, 26),
                **dealer.optional("max_levels", 4, 10),
            }
            found.append(Configuration(f"{family}-{number}", settings, limits, calibration(dealer)))
    return found


class Dealer:
    """Deals each setting from a shuffled deck, so that every value is used before one repeats."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.decks: dict[str, list[Any]] = defaultdict(list)

    def deal(self, setting: str, *values: Value) -> Value:
        deck = self.decks[setting]
        if not deck:
            deck += self.rng.sample(values, len(values))
        return deck.pop()

    def optional(self, key: str, *values: object, deck: str = "") -> Json:
        """`{key: value}`, or nothing, which tests the default."""
        return self.deal(deck + key, {}, *({key: value} for value in values))


def wording(dealer: Dealer) -> Json:
    described = {"described": "{index}/{name} = {description} {unknown}"}
    bare = {"bare": "<{name}#{index}>{description}"}
    choice, score, false, true = (
        dealer.deal(f"{slot} forms", described, bare, *[described | bare] * 9)
        for slot in ("choice", "score", "false", "true")
    )
    fallback = {"choice": "Pick one {type}.", "noul": "Is it so?"}
    return {
        "options": {"choice": choice, "score": score, "noul": {"false": false, "true": true}},
        **dealer.optional(
            "instructions",
            {"required": True},
            {"fallback": fallback},
            {"fallback": fallback, "required": True},
        ),
    }


def calibration(dealer: Dealer) -> Json:
    overlapping = [
        {"type": "choice", "min": 3, "max": 4, "temperature": 0.6},
        {"type": "choice", "min": 4, "max": None, "temperature": 2.5},
        {"type": "score", "min": 2, "max": 2, "temperature": 3},
        {"type": "score", "min": 4, "temperature": 0.7},
        {"type": "noul", "min": 3, "temperature": 9},
    ]
    by_type = dealer.deal("temperature", {}, {"noul": 0.5}, dict.fromkeys(KINDS, 1.7))
    return {
        "standard": STANDARD,
        "temperature": by_type,
        **dealer.optional("by_option_count", overlapping, overlapping[::-1]),
    }


def encoder(dealer: Dealer) -> Json:
    rng = dealer.rng
    layout: list[Json] = [
        {"part": part}
        for part in dealer.deal("order", *itertools.permutations(("head", "options", "state")))
    ]
    for role in rng.choices(["open", "close", "pad"], k=rng.randrange(5)):
        layout.insert(rng.randint(0, len(layout)), {"token": role})
    truncation, total, head, option = dealer.deal(
        "budgets",
        ("strict", 160, 110, 30),
        ("strict", 120, 140, 40),
        ("strict", 400, 200, 24),
        ("truncate-state", 24, 40, 6),
        ("truncate-state", 48, 12, 3),
        ("truncate-state", 96, 64, 20),
    )
    marker = dealer.deal("marker", "[MASK]", "<mask>", "«m»")
    return {
        "profile": "encoder-markers",
        "special_tokens": {"marker": marker, "pad": "<pad>", "open": "[CLS]", "close": "[SEP]"},
        "question_type_ids": dict(zip(KINDS, rng.sample(range(3), 3), strict=True)),
        "layout": layout,
        "head": dealer.deal("head", "{instructions}", "{{type}} {instructions}? {state}", "{type}"),
        "budgets": {
            "total": total,
            "head": head,
            "option": option,
            **dealer.optional("reserve", 0, 5, 50),
            **dealer.optional("option_floor", 1, 9),
            **dealer.optional("head_floor", 0, 20),
        },
        "truncation": truncation,
        **dealer.optional("reserved_text", "replace", "reject"),
    }


def causal(dealer: Dealer) -> Json:
    template = dealer.deal("context", "{state}", "Read {name}:\n{state}\n", "{state} | {state} ")
    return {
        "profile": "causal-letters",
        "context": {"template": template},
        "state": {
            **dealer.optional("index_arrays_from", 1, 3),
            **dealer.optional("json", "compact", "indent-2"),
            **dealer.optional("messages", "role-content"),
            **dealer.optional("empty", "", "(nothing {state})"),
        },
    }


def plain_prompt(dealer: Dealer) -> Json:
    settings = causal(dealer)
    settings["context"] |= dealer.optional("max_tokens", 1, 40, deck="context")
    layouts = dealer.deal(
        "layouts",
        [(26, "joined")],
        [(8, "split-at-label")],
        [(3, "joined"), (20, "split-at-label")],
        [(2, "split-at-label"), (9, "joined")],
    )
    score: Json = {"mode": dealer.deal("mode", "list", "isolated", "isolated")}
    if score["mode"] == "isolated":
        verdicts = dealer.deal("verdicts", ["wrong", "right"], ["{label}", "so-so", "good"])
        score |= {
            "question": "{instructions} Is it {level}? {index}",
            "options": verdicts,
            "read": dealer.rng.randrange(len(verdicts)),
            **dealer.optional("level_strip", r"^\s*\d+[.:)]\s*", r"(?i)^level\s+\w+\W*", r"^\S+$"),
        }
    return settings | {
        "question": {
            "head": dealer.deal("head", "{instructions}", "\nAsk {type}: {instructions} "),
            "option": dealer.deal("option", "{label}{text}", " [{label}] {text} {name};"),
            "tail": dealer.deal("tail", "", "\nPick {instructions} ["),
        },
        "labels": dealer.rng.sample(LETTERS, len(LETTERS)),
        "layouts": [{"max_options": most, "encoding": encoding} for most, encoding in layouts],
        **({"score": score} if len(score) > 1 else dealer.optional("score", score)),
    }


def typed_prompt(dealer: Dealer) -> Json:
    priors = [
        {"kind": "none"},
        {"kind": "content-free", "probes": ["", "n/a {state}"], "strength": 1},
        {"kind": "content-free", "probes": ["?"], "strength": 0.4},
    ]
    rotations = dealer.optional("combine", "mean", "logmean") | dealer.optional("prior", *priors)
    return {
        **causal(dealer),
        "types": {kind: typed_layouts(dealer, kind) for kind in KINDS},
        **dealer.optional(
            "chat",
            {"template": "<|turn|>{system}<|stop|>{user}<|turn|>", "system": "Decide. {user}"},
            {"template": "{user}\n{system}>"},
        ),
        **({"rotations": rotations} if rotations else {}),
    }


def typed_layouts(dealer: Dealer, kind: str) -> Json:
    sizes = [2] if kind == "noul" else dealer.deal("sizes", [7], [3, 14], [2, 4, 26])
    by_key = [["true", "false"], ["false", "true"]] if kind == "noul" else []
    layouts = [
        {
            "max_options": most,
            "labels": dealer.rng.sample(LETTERS, most),
            "head": dealer.deal("head", "{instructions}\n", "{legend} / {instructions} "),
            "option": dealer.deal("option", "{label}) {text}", "{text}->{label}", "{label}"),
            "separator": dealer.deal("separator", "\n", "", " {label} "),
            "tail": dealer.deal("tail", "", "\nSay {text}:"),
        }
        for most in sizes
    ]
    return {
        "layouts": layouts,
        **dealer.optional("labels", "positional", "attached", deck=kind),
        **dealer.optional("rotate", "none", "cyclic", "cyclic", deck=kind),
        **dealer.optional("listing", "request", "canonical", *by_key, deck=kind),
    }
