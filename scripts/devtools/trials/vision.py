"""Hold real vision models to PyTorch and to their own processors, and show real drift."""

import argparse
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image

from devtools import graph_models, paths, vision_exports
from devtools.paths import ROOT, Word
from devtools.trials.baselines import Gate
from devtools.trials.graphs import BFLOAT16, Calibration, has_bfloat16, on_openvino
from devtools.trials.harness import Harness, Result, ratios

CHECKPOINTS = {
    "resnet": "microsoft/resnet-50",
    "timm": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "detr": "facebook/detr-resnet-50",
}
ADAPTER = ROOT / "scripts/adapters/transformers_adapter.py"
FIXTURES = ROOT / "fixtures/vision"
Processor = Callable[[Image.Image], Any]


def recorded_pixels(reference: Path) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    run, offsets, end = json.loads(reference.read_text()), {}, 0
    for sha256, length in run["arrays"].items():
        offsets[sha256], end = end, end + length
    data = np.fromfile(f"{reference}.arrays", np.uint8)
    for request in (result["request"] for result in run["results"]):
        shape, start = request["image"]["shape"], offsets[request["image"]["sha256"]]
        yield request["file"], data[start : start + np.prod(shape)].reshape(shape)


def own_processor(checkpoint: str) -> Processor:
    """To rows of RGB pixels, before they are normalized."""
    if checkpoint.startswith("timm/"):
        import timm

        config = timm.data.resolve_model_data_config(timm.create_model(f"hf-hub:{checkpoint}"))
        transform = timm.data.create_transform(**config, normalize=False)
        return lambda image: transform(image).permute(1, 2, 0)
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(checkpoint, use_fast=False)
    processor.do_rescale = processor.do_normalize = False
    return lambda image: processor(image).pixel_values[0].transpose(1, 2, 0)


def figures(run: Result) -> str:
    agreement = run.report["argmax_agreement"]
    paths = ", ".join(path["name"] for path in run.report["paths"] if path["cases"])
    flips = f"{agreement['total'] - agreement['agree']} of {agreement['total']} changed"
    return f"drift {run.drift:.1e}, {flips} ({paths})"


class VisionChecks:
    def __init__(self, harness: Harness, wheels: Path) -> None:
        self.harness, self.wheels, self.photos = harness, wheels, harness.out / "photos"
        self.photos.mkdir(parents=True, exist_ok=True)
        for file in graph_models.photograph_files(wheels):
            shutil.copyfile(file, self.photos / file.name)

    def reference(self, name: str) -> Path:
        return self.harness.out / name.partition("/")[0] / "framework.json"

    def check(self, name: str, model: Path, *flags: Word) -> Result:
        page: list[Word] = ["--html", self.harness.out / f"{name}.html"]
        return self.harness.run(
            name, "check", model, "--reference", self.reference(name), *flags, *page
        )

    def matches(self, name: str, model: Path, processor: Processor, *framework: Word) -> None:
        command = shlex.join(map(str, [sys.executable, *framework]))
        words: list[Word] = ["record", model, "--requests", self.photos, "--command", command]
        recorded = self.harness.run(f"{name}/framework", *words)
        self.harness.expect(recorded.code == 0, f"{name}: recorded from its framework", recorded)
        if recorded.code:
            return
        run = self.check(f"{name}/float32", model, "--tolerance", "1e-4")
        self.harness.expect(run.code == 0, f"{name} is within 1e-4: {figures(run)}", run)
        levels = {".png": 0, ".jpg": 0}
        for file, ours in recorded_pixels(self.reference(name)):
            theirs = np.asarray(processor(Image.open(self.photos / file).convert("RGB")), int)
            apart = int(np.abs(theirs - ours).max()) if theirs.shape == ours.shape else 255
            levels[Path(file).suffix] = max(levels[Path(file).suffix], apart)
        self.harness.expect(levels[".png"] <= 2, f"{name}: levels from its own processor: {levels}")

    def exported(self, name: str) -> Path:
        return vision_exports.export_checkpoint(
            CHECKPOINTS[name], self.harness.out / "models" / name
        )

    def checkpoint(self, name: str) -> None:
        checkpoint = CHECKPOINTS[name]
        self.matches(name, self.exported(name), own_processor(checkpoint), ADAPTER, checkpoint)

    def yolo(self) -> None:
        from ultralytics.data.augment import LetterBox

        folder = self.harness.out / "models"
        folder.mkdir(exist_ok=True)
        letterbox = LetterBox((vision_exports.YOLO_SIZE,) * 2)
        for name, graph in vision_exports.seeded_yolo(
            folder, sorted(self.photos.iterdir())
        ).items():
            reading: list[Word] = ["-m", vision_exports.__name__, graph]
            self.matches(name, graph, lambda it: letterbox(image=np.asarray(it)), *reading)

    def drifts(self, name: str, model: Path, *flags: Word) -> None:
        run = self.check(name, model, *flags)
        self.harness.expect(run.code == 1, f"{name} fails: {figures(run)}", run)

    def drift(self) -> None:
        """It uses the reference of `resnet`."""
        graph = self.exported("resnet") / "model.onnx"
        int8, half = (graph.with_stem(kind) for kind in ("int8", "float16"))
        if not half.exists():
            requests = [
                {"pixel_values": it} for it in graph_models.photographs(self.wheels).values()
            ]
            quantize_static(graph, int8, Calibration(requests), per_channel=True)
            onnx.save(convert_float_to_float16(onnx.load(graph)), half)
        self.drifts("resnet/int8", int8)
        if has_bfloat16():
            self.drifts("resnet/openvino-bf16", graph, *on_openvino(self.wheels), *BFLOAT16)
        self.drifts("resnet/float16", half)
        gate = Gate(self.harness, "resnet/approved", half)
        gate.approve(graph, "--requests", self.photos)
        words: list[Word] = ["check", half, "--reference", gate.reference, *gate.baseline]
        run = self.harness.run("resnet/approved/run", *words)
        self.harness.expect(run.code == 0, f"float16 passes once approved: {ratios(run)}", run)
        run = self.harness.run("resnet/approved/int8", "check", int8, *words[2:])
        self.harness.expect(run.code == 1, f"int8 still fails: {ratios(run)}", run)
        self.drifts("resnet/swapped-channels", graph, "--image", "channels=bgr")

    def fixtures(self) -> None:
        """Writes fixtures/vision again."""
        shutil.rmtree(FIXTURES, ignore_errors=True)
        for task, parts in vision_exports.tiny_checkpoints().items():
            with TemporaryDirectory() as checkpoint:
                for part in parts:
                    part.save_pretrained(checkpoint)
                weights = paths.CHECKPOINTS / f"vision-{task}.safetensors"
                shutil.copy(Path(checkpoint, "model.safetensors"), weights)
                model = vision_exports.export_checkpoint(checkpoint, FIXTURES / task, size=32)
                command = shlex.join([sys.executable, str(ADAPTER), checkpoint])
                words: list[Word] = ["record", model, "--command", command, "--label", "pytorch"]
                run = Harness(self.harness.binary, FIXTURES).run(task, *words)
                self.harness.expect(run.code == 0, f"{task} is recorded", run)
            run.report["runtime"] |= {"address": ADAPTER.name, "log": None}
            (FIXTURES / f"{task}.json").write_text(json.dumps(run.report, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-vision", description=__doc__)
    steps = [*CHECKPOINTS, "yolo", "drift"]
    parser.add_argument(
        "steps", nargs="*", help=f"{', '.join(steps)}, or fixtures to write fixtures/vision"
    )
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the models and the reports")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out.absolute(), arguments.verbose)
    os.environ |= {
        "ORT_DISABLE_TELEMETRY": "1",
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
    }
    os.environ["YOLO_CONFIG_DIR"] = str(harness.out)
    checks = VisionChecks(harness, arguments.wheels)
    for step in arguments.steps or steps:
        checks.checkpoint(step) if step in CHECKPOINTS else getattr(checks, step)()
    harness.finish()


if __name__ == "__main__":
    main()
