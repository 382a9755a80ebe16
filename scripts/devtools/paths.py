"""Where the repository keeps its models."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENCODER = ROOT / "packages/triage-encoder"
CAUSAL = ROOT / "packages/triage-causal"
MODELS = ROOT / "fixtures/models"
CHECKPOINTS = ROOT / "fixtures/checkpoints"

# One word of a command line.
Word = str | Path
