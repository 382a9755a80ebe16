"""Hold models from huggingface.co to their own PyTorch code, and show real drift."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from devtools.converting import ADAPTER, optimum, to_gguf
from devtools.paths import Word
from devtools.trials.harness import DECODER_PATHS, Harness, Result, by_path

FLOAT32 = "1e-4"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# With optimum's name for each one's task.
TO_EXPORT = {
    DISTILBERT: "text-classification",
    "dslim/bert-base-NER": "token-classification",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "text-classification",
    "intfloat/e5-small-v2": "feature-extraction",
    "distilbert/distilgpt2": "text-generation-with-past",
    SMOLLM2: "text-generation-with-past",
}
PYTORCH_FILES = ["*.json", "*.txt", "model.safetensors"]


def download(repository: str) -> Path:
    return Path(
        snapshot_download(repository, allow_patterns=PYTORCH_FILES, ignore_patterns="onnx/*")
    )


def export(repository: str, models: Path) -> Path:
    """A copy of the checkpoint's folder, with the graph in `onnx`."""
    folder = models / repository.partition("/")[2]
    if not (folder / "onnx/model.onnx").exists():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(download(repository), folder, copy_function=link)
        task = ["--task", TO_EXPORT[repository], "--library-name", "transformers"]
        optimum(["export", "onnx", "--model", folder, *task, folder / "onnx"])
    return folder


class HubChecks:
    def __init__(self, harness: Harness) -> None:
        self.harness, self.out = harness, harness.out

    def record(self, name: str, model: Path, checkpoint: str, *flags: Word) -> list[Word]:
        """PyTorch's answers to the built-in requests, as the flags that check against them."""
        command = shlex.join([*ADAPTER, checkpoint])
        words = ["record", model, "--command", command, "--label", "pytorch", *flags]
        recorded = self.harness.run(f"{name}/pytorch", *words)
        self.harness.expect(recorded.code == 0, f"{name}: recorded from PyTorch", recorded)
        return ["--reference", self.out / f"{name}/pytorch.json", *flags]

    def check(self, name: str, model: Path, *flags: Word) -> Result:
        page, label = self.out / f"{name}.html", Path(name).name
        return self.harness.run(name, "check", model, *flags, "--label", label, "--html", page)

    def is_float32(self, name: str, model: Path, *flags: Word) -> None:
        run = self.check(name, model, *flags, "--tolerance", FLOAT32)
        claim = f"{name}: {by_path(run)} on {run.report['questions']} answers"
        ran = [path["name"] for path in run.report["paths"] if path["passed"]]
        wanted = DECODER_PATHS if run.report["task"] == "next-token" else DECODER_PATHS[:2]
        self.harness.expect(run.code == 0 and ran == wanted, claim, run)

    def exported(self, repository: str) -> None:
        name, folder = repository.partition("/")[2], export(repository, self.out / "models")
        self.is_float32(f"{name}/onnx", folder, *self.record(name, folder, repository))

    def minilm(self) -> None:
        """As it lies in the hub's cache. Its folder does not say that it is an embedder."""
        graphs = ["onnx/model.onnx", "onnx/model_quantized.onnx"]
        folder = Path(
            snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", *graphs])
        )
        flags = ["--task", "embed", "--pooling", "mean", "--max-length", "256"]
        against = self.record("minilm", folder, MINILM, *flags)
        self.is_float32("minilm/onnx", folder, *against)
        run = self.check("minilm/quantized", folder / graphs[1], *against)
        drift = run.report["drift"]
        shown = run.code == 1 and "Nearest neighbours that changed" in run.text
        figures = (
            f"{run.drift:.1e}, cosine {drift['least_cosine']:.4f}, {drift['flips']} neighbours"
        )
        self.harness.expect(shown, f"minilm/quantized fails: {figures}", run)

    def minilm_with_its_modules(self) -> None:
        """optimum's sentence-transformers export, which also pools and normalizes in the graph."""
        folder = self.out / "models/minilm-with-modules"
        if not (folder / "model.onnx").exists():
            library = ["--library-name", "sentence_transformers"]
            optimum(["export", "onnx", "--model", MINILM, *library, folder])
        # The export leaves out the file that has the max length.
        against = self.record("minilm-with-modules", folder, MINILM, "--max-length", "256")
        run = self.check("minilm-with-modules/onnx", folder, *against, "--tolerance", FLOAT32)
        drifts = [it["max_drift"] for it in run.report.get("outputs", [])]
        claim = f"minilm-with-modules: {run.drift:.1e}, and {drifts} in its other output"
        self.harness.expect(run.code == 0 and len(drifts) == 1 and None not in drifts, claim, run)

    def smollm2(self) -> None:
        files = {kind: self.out / f"models/smollm2-{kind}.gguf" for kind in ("bf16", "f16", "q8_0")}
        for kind, file in files.items():
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                to_gguf(download(SMOLLM2), file, kind)
        against = self.record("smollm2", files["bf16"], SMOLLM2)
        float32 = [*against, "--precision", "float32"]
        self.is_float32("smollm2/float32", files["bf16"], *float32)
        run = self.check("smollm2/f16", files["f16"], *against)
        self.harness.expect(run.code == 0, f"smollm2/f16 passes: {by_path(run)}", run)
        run = self.check("smollm2/q8_0", files["q8_0"], *against, "--skip-path", "long-context")
        ours, theirs = run.report["drift"]["mean_kl_divergence"], mean_kl(run.report["results"])
        agrees = run.code == 1 and abs(ours / theirs - 1) < 0.1
        claim = (
            f"smollm2/q8_0 fails: {run.drift:.1e}, mean KL {ours:.2e}, and {theirs:.2e} in PyTorch"
        )
        self.harness.expect(agrees, claim, run)


def link(source: str, copy: str) -> None:
    Path(copy).symlink_to(Path(source).resolve())


def mean_kl(results: list[Any]) -> float:
    """From PyTorch's whole distribution to the run's, over the run's top-k and the rest as one."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    divergences = []
    short = (it for it in results if "answers" in it and "long-context" not in it["tags"])
    for answers in (list(result["answers"].values()) for result in short):
        tokens = torch.tensor([[answer["token"] for answer in answers]])
        top_k = [answer["probabilities"] for answer in answers]
        ids = torch.tensor([[int(token) for token in top] for top in top_k])
        listed = [
            model(tokens).logits[0].double().softmax(-1).gather(1, ids),
            torch.tensor([list(top.values()) for top in top_k], dtype=torch.float64),
        ]
        p, q = (torch.cat([it, (1 - it.sum(1, keepdim=True)).clamp(min=1e-9)], 1) for it in listed)
        divergences.append(torch.nn.functional.kl_div(q.log(), p, reduction="none").sum(1))
    return float(torch.cat(divergences).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-hub-models", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="for the models and the reports")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    checks = HubChecks(Harness(Path(os.environ["DRIFTGATE"]), arguments.out, arguments.verbose))
    checks.minilm()
    checks.minilm_with_its_modules()
    checks.smollm2()
    for repository in TO_EXPORT:
        checks.exported(repository)
    checks.harness.finish()


if __name__ == "__main__":
    main()
