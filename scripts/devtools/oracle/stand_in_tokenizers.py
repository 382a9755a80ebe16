"""Small tokenizers that know a configuration's special tokens and labels."""

import json
import random
import re
import string

from tokenizers import (
    AddedToken,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from devtools.oracle.configurations import Configuration
from devtools.oracle.hostile_requests import RequestMaker

UNKNOWN = "<unk>"
VOCABULARY_SIZE = 1400


def reserved_tokens(configuration: Configuration) -> list[str]:
    settings = configuration.settings
    in_chat = re.findall(r"<[^<>\s]+>", settings.get("chat", {}).get("template", ""))
    return sorted({UNKNOWN, *settings.get("special_tokens", {}).values(), *in_chat})


def labels(configuration: Configuration) -> list[str]:
    settings = configuration.settings
    layouts = [layout for kind in settings.get("types", {}).values() for layout in kind["layouts"]]
    return sorted({label for each in (settings, *layouts) for label in each.get("labels", [])})


def train_tokenizer(rng: random.Random, configuration: Configuration) -> Tokenizer:
    """Merges cross word boundaries, so that text joined or split at the wrong place shows."""
    tokenizer = Tokenizer(models.BPE(unk_token=UNKNOWN))
    if rng.random() < 0.7:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        alphabet = list(string.printable)

    reserved = reserved_tokens(configuration)
    maker = RequestMaker(rng, configuration, reserved)
    wording = re.findall(r'"(?:[^"\\]|\\.)*"', json.dumps(configuration.settings))
    corpus = [maker.text() for _ in range(1000)] + [json.loads(text) for text in wording] * 5
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=[AddedToken(token, lstrip=rng.random() < 0.3) for token in reserved],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    # Repetition makes each label a single token.
    tokenizer.train_from_iterator(corpus + labels(configuration) * 100, trainer)

    # Real files carry these three, and an engine must ignore them.
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{UNKNOWN} $A", special_tokens=[(UNKNOWN, tokenizer.token_to_id(UNKNOWN))]
    )
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    return tokenizer
