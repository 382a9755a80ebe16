"""Converting a PyTorch checkpoint with users' own tools: optimum, and llama.cpp's script."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from devtools.paths import ROOT, Word

ADAPTER = [sys.executable, str(ROOT / "scripts/adapters/transformers_adapter.py")]
# The converter knows a pre-tokenizer by a hash of its vocabulary, so a new one must be named.
WITH_PRE_TOKENIZER = """
import runpy, sys
_, name, *sys.argv = sys.argv
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: name
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def quietly(*words: Word) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{words} failed:\n{done.stdout}{done.stderr}")


def optimum(arguments: Sequence[Word]) -> None:
    quietly(sys.executable, "-m", "optimum.commands.optimum_cli", *arguments)


def to_gguf(checkpoint: Path, file: Path, kind: str, pre_tokenizer: str | None = None) -> None:
    script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    patch = ["-c", WITH_PRE_TOKENIZER, pre_tokenizer] if pre_tokenizer else []
    quietly(sys.executable, *patch, script, checkpoint, "--outtype", kind, "--outfile", file)
