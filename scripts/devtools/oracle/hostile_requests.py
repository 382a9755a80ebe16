"""Seeded requests whose content is meant to split two implementations."""

import json
import random
import re

from devtools.oracle.configurations import KINDS, Configuration, Json

WORDS = ["the", "parcel", "refund", "late", "invoice", "yes", "no", "A", "B", "please", "null"]
SCRIPTS = [
    *["größe", "égaré", "e\u0301gare\u0301", "İstanbul", "заказ", "παραγγελία", "طلب", "הזמנה"],
    *["ऑर्डर", "คำสั่ง", "退款", "返品です", "환불", "\ufb01\uff21", "👩\u200d🔧", "\U00010400"],
]
PLACEHOLDERS = [
    *["{state}", "{instructions}", "{name}", "{description}", "{index}", "{type}", "{label}"],
    *["{text}", "{level}", "{legend}", "{system}", "{user}", "{{", "}", "$1", "\\1"],
]
AWKWARD = [
    *["\n", "\r\n", "\t", "   ", '"', "\\", "/", "<&>", "\x00", "\x08\x0c", "\x1f", "\x7f"],
    *["\x85", "\xa0", "\u2028", "\ufeff", "\uffff", "[MA", "SK]"],
]
LEVEL_PREFIXES = ["1: ", " -2 : ", "3) 4) ", "\u0663: ", "\x1f5:\x1c", "Level two - ", "x 6: "]
# Spelled as a client might send them. None overflows a double: driftgate rejects such a file.
NUMBERS = [
    *["0", "-0", "-0.0", "1.0", "1.10", "1E5", "1e15", "1e16", "0.0001", "0.00001", "1e-7"],
    *["5e-324", "1e-400", "1.7976931348623157e308", "0.1000000000000000055511"],
    *["9007199254740993", "18446744073709551616", "-123456789012345678901234567890"],
]
BAD_CRITERIA: dict[str, list[object]] = {
    "choice": [None, {}, ["a"], ["a", "b", "a"], ["a", ""], ["a", 1], {"": "a", "b": "c"}],
    "score": [None, ["a"], "ab", {"a": 1, "b": 2}],
    "noul": [[], "", False, {"yes": "a"}],
}
MALFORMED: list[object] = [
    *[None, "text", [], {}, {"type": "rank"}, {"type": "Noul"}, {"type": ["noul"]}],
    *[{"type": "noul", "instructions": value} for value in (0, False, ["a"], {"a": "b"})],
    *[
        {"type": kind, "instructions": "Which?", "criteria": criteria}
        for kind in KINDS
        for criteria in BAD_CRITERIA[kind]
    ],
]


class RequestMaker:
    def __init__(
        self, rng: random.Random, configuration: Configuration, reserved: list[str]
    ) -> None:
        self.rng, self.reserved = rng, reserved
        self.most_options = configuration.limits["max_options"]

    def request_text(self) -> str:
        rng = self.rng
        names = rng.sample(["q", "b", "10", "2", "", "質問"], rng.choice([1, 1, 1, 2, 3]))
        request: Json = {"questions": {name: self.question() for name in names}}
        if rng.random() < 0.01:
            request = rng.choice([{}, {"questions": {}}, {"questions": [self.question()]}])
        if rng.random() < 0.97:
            request["state"] = self.state()
        separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
        text = json.dumps(request, ensure_ascii=rng.random() < 0.3, separators=separators)
        # What json.dumps cannot write: numbers as spelled, and a key that comes twice.
        return re.sub(r'"@number:(.*?)"', r"\1", text).replace("@again", "")

    def text(self, most_pieces: int = 4) -> str:
        rng = self.rng
        pools = [WORDS, SCRIPTS, PLACEHOLDERS, AWKWARD, self.reserved]
        chosen = rng.choices(pools, [20, 6, 3, 4, 1], k=rng.randint(1, most_pieces))
        return "".join(rng.choice(["", " "]) + rng.choice(pool) for pool in chosen)

    def number(self) -> object:
        rng = self.rng
        if rng.random() < 0.6:
            return f"@number:{rng.choice(NUMBERS)}"
        return rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 22)

    def value(self, depth: int) -> object:
        rng = self.rng
        match rng.randrange(7 if depth else 3):
            case 0:
                return self.text(2)
            case 1:
                return self.number()
            case 2:
                return rng.choice([None, True, False, "", [], {}])
            case 3 | 4:
                return [self.value(depth - 1) for _ in range(rng.choice([1, 2, 3, 8]))]
        keys = ["z", "a", "a@again", "10", "2", "_index", "value", "", self.text(1)]
        return {key: self.value(depth - 1) for key in rng.sample(keys, rng.randint(1, 4))}

    def state(self) -> object:
        rng = self.rng
        match rng.randrange(10):
            case 0:
                return rng.choice([None, None, "", "", " ", [], {}, False, self.number()])
            case 1 | 2:
                turns = [
                    {"content": self.text(), "role": rng.choice(["user", "agent", ""])}
                    for _ in range(rng.randint(1, 4))
                ]
                flaws: list[Json] = [{}, {}, {"seen": True}, {"content": None}, {"role": 1}]
                return [*turns[:-1], turns[-1] | rng.choice(flaws)]
            case 3 | 4 | 5:
                return self.value(depth=2)
        return self.text(rng.choice([5, 20, 60, 400]))

    def description(self, prefix: str = "") -> object:
        rng = self.rng
        common = prefix + self.text(rng.choice([1, 2, 3]))
        rare = [rng.choice([None, ""]), self.value(depth=1), self.text(30)]
        return rng.choices([common, *rare], [40, 3, 4, 1])[0]

    def question(self) -> object:
        rng = self.rng
        if rng.random() < 0.05:
            return rng.choice(MALFORMED)
        kind = rng.choice(KINDS)
        question: Json = {"type": kind, "criteria": self.criteria(kind)}
        if kind == "noul" and rng.random() < 0.2:
            del question["criteria"]
        if rng.random() < 0.95:
            instructions = [self.text(6), self.text(60), rng.choice(["", None, " "])]
            question["instructions"] = rng.choices(instructions, [16, 2, 2])[0]
        return question

    def criteria(self, kind: str) -> object:
        rng = self.rng
        if kind == "noul":
            keys = rng.sample(["true", "false"], rng.randint(0, 2))
            return {key: self.description() for key in keys} or (None if rng.random() < 0.5 else {})
        counts = [rng.randint(2, 4), rng.randint(5, 12), self.most_options + rng.randint(0, 1)]
        count = rng.choices(counts, [15, 4, 1])[0]
        if kind == "score":
            return [self.description(rng.choice(["", *LEVEL_PREFIXES])) for _ in range(count)]
        names: Json = {}
        while len(names) < count:
            names[self.text(2)] = self.description()
        if rng.random() < 0.12:
            # Two options that read alike in the form "name: description".
            return {"a": "b", "a: b": None}
        return list(names) if rng.random() < 0.3 else names
