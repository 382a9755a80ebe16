"""From the wheel, hold real exports to their checkpoints on the hub, and use the Python layer."""

import argparse
import os
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.datasets import load_wine

from devtools.converting import quietly, to_gguf
from devtools.paths import ROOT, Word
from devtools.trials.harness import Harness, by_path
from devtools.trials.hub_models import DISTILBERT, MINILM, SMOLLM2, download, export
from devtools.trials.vision import CHECKPOINTS
from devtools.vision_exports import export_checkpoint


def exports(models: Path) -> dict[str, list[Word]]:
    """Each export, with the flags that it needs, by its checkpoint."""
    gguf = models / "smollm2-bf16.gguf"
    models.mkdir(parents=True, exist_ok=True)
    if not gguf.exists():
        to_gguf(download(SMOLLM2), gguf, "bf16")
    vision = {it: export_checkpoint(it, models / name) for name, it in CHECKPOINTS.items()}
    minilm = ["hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "--task", "embed", "--pooling", "mean"]
    return {
        DISTILBERT: [export(DISTILBERT, models) / "onnx"],
        SMOLLM2: [gguf, "--precision", "float32"],
        MINILM: [*minilm, "--normalize", "true", "--max-length", "256"],
        **{checkpoint: [folder] for checkpoint, folder in vision.items()},
    }


def install_what_it_asks_for(harness: Harness, checkpoint: str) -> None:
    run = harness.run("no-library", "check", f"hf:{checkpoint}", "--against-float32")
    harness.expect(run.code == 5, f"{run.report['error']['message']}: exit 5", run)
    quietly(*shlex.split(run.report["error"]["next"].split("`")[1]))


def check_models(harness: Harness, exported: dict[str, list[Word]]) -> None:
    for checkpoint in (DISTILBERT, CHECKPOINTS["timm"]):
        install_what_it_asks_for(harness, checkpoint)
    for checkpoint, words in exported.items():
        against = ["--reference", f"hf:{checkpoint}", "--tolerance", "1e-4"]
        run = harness.run(checkpoint, "check", *words, *against)
        harness.expect(run.code == 0, f"{checkpoint}: {by_path(run)}, in {run.seconds:.0f} s", run)
    smollm2, short = f"hf:{SMOLLM2}", ["--skip-path", "long-context"]
    run = harness.run("float32", "record", smollm2)
    harness.expect("@" in run.report["package"]["hub"], "a reference keeps the commit", run)
    against = ["--reference", str(harness.out / "float32.json")]
    run = harness.run("exact", "check", smollm2, *against, "--precision", "exact")
    harness.expect(run.code == 0, f"the checkpoint passes at float32: {by_path(run)}", run)
    run = harness.run("bfloat16", "check", smollm2, *against, *short, "--set", "dtype=bf16")
    harness.expect(run.code == 1, f"and drifts at bfloat16: {by_path(run)}", run)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    run = harness.run("no-gpu", "check", smollm2, *against, "--device", "cuda", env=hidden)
    harness.refused(run, "with no GPU", "cannot run on cuda:0")


def check_python_layer(harness: Harness, python: Path) -> None:
    """The example in the manual."""
    example = (ROOT / "docs/python.md").read_text().split("title=test_gates.py\n")[1]
    Path("test_gates.py").write_text(example.partition("```")[0])
    Path("packages").symlink_to(ROOT / "packages")
    np.savetxt("rows.csv", load_wine().data, delimiter=",")
    quietly(python, "-m", "pip", "install", "mypy", "pytest", "scikit-learn")
    untyped_sklearn = ["--disable-error-code", "import-untyped"]
    for words in (["pytest"], ["mypy", *untyped_sklearn], ["driftgate", "check"]):
        quietly(python, "-m", *words, "packages" if "check" in words else "test_gates.py")
        harness.expect(True, f"python -m {words[0]} passes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-checkpoints", description=__doc__)
    parser.add_argument("--wheel", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the models and the reports")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    out, wheel = arguments.out.absolute(), arguments.wheel.absolute()
    exported = exports(out / "models")
    with TemporaryDirectory() as folder, chdir(folder):
        for name in ("PYTHONPATH", "VIRTUAL_ENV", "ORT_DYLIB_PATH"):
            os.environ.pop(name, None)
        os.environ["HF_HOME"] = str(Path(folder, "cache"))
        python = Path(folder, "venv/bin/python")
        quietly(sys.executable, "-m", "venv", "venv")
        quietly(python, "-m", "pip", "install", f"{wheel}[cpu]")
        harness = Harness(python.with_name("driftgate"), out, arguments.verbose)
        check_python_layer(harness, python)
        check_models(harness, exported)
    harness.finish()


if __name__ == "__main__":
    main()
