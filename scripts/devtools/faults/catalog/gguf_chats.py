"""Changes to a GGUF's chat template and special tokens, and to how it pools."""

from gguf import GGUFValueType, Keys

from devtools.faults.gguf_file import GgufFile
from devtools.faults.registry import gguf_fault

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@gguf_fault("template-without-bos")
def leave_bos_to_tokenizer(file: GgufFile) -> None:
    """Has a tokenizer that adds a BOS token, and a chat template that does not."""
    file.fields[Keys.Tokenizer.ADD_BOS] = (True, GGUFValueType.BOOL, None)
    file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, TURNS)


@gguf_fault("template-with-date")
def write_date(file: GgufFile) -> None:
    """Has a chat template that writes today's date."""
    file.set_field(
        Keys.Tokenizer.CHAT_TEMPLATE, "Today is {{ strftime_now('%d %b %Y') }}.\n" + TURNS
    )


@gguf_fault("template-with-date-string")
def take_date(file: GgufFile) -> None:
    """Has a chat template that takes a date, as Llama 3.1's does."""
    date = "Today is {{ date_string | default('26 Jul 2024') }}.\n"
    file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, date + TURNS)


@gguf_fault("template-with-thinking")
def think_on_request(file: GgufFile) -> None:
    """Has a chat template that thinks only if it is told to, as Gemma 4's does."""
    thinking = "{% if enable_thinking is defined and enable_thinking %}<think>{% endif %}"
    file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, TURNS + thinking)


@gguf_fault("template-with-deliberation")
def think_without_tags(file: GgufFile) -> None:
    """Has a chat template that turns thinking on in words, as Apertus's does."""
    thinking = "Deliberate: {{ 'yes' if enable_thinking else 'no' }}.\n"
    file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, thinking + TURNS)


@gguf_fault("template-with-recipient")
def expect_recipient(file: GgufFile) -> None:
    """Has a chat template that llama-server takes for Functionary's, whose replies it parses."""
    file.set_field(Keys.Tokenizer.CHAT_TEMPLATE, "{# >>>all >>>${recipient} #}" + TURNS + ">>>")


@gguf_fault("early-end")
def end_early(file: GgufFile) -> None:
    """Takes a word for its end token, and says it often. Plant `plain-words` first."""
    weights = file.values("output.weight").copy()
    word = int(weights.any(axis=1).argmax())
    weights[word] *= 3
    file.store("output.weight", weights)
    file.set_count(Keys.Tokenizer.EOS_ID, word)


@gguf_fault("cls-pooling")
def pool_first_token(file: GgufFile) -> None:
    """Pools the first token."""
    file.set_count(f"{file.architecture}.pooling_type", 2)


@gguf_fault("last-pooling")
def pool_last_token(file: GgufFile) -> None:
    """Pools the last token, which makes a decoder an embedding model."""
    file.set_count(f"{file.architecture}.pooling_type", 3)
