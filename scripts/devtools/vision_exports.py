"""Exports vision models: real ones, a seeded YOLO, and the tiny ones in fixtures/vision.

Run as a module, this is the `--command` that gives Ultralytics' own reading of a YOLO graph.
"""

import shutil
import sys
from contextlib import chdir
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

YOLO_SIZE = 320


def export(model: "torch.nn.Module", folder: Path, outputs: list[str], size: int) -> None:
    """A detector's images differ in size."""
    import torch

    axes = {0: "batch", 2: "height", 3: "width"} if "pred_boxes" in outputs else {0: "batch"}
    names: dict[str, Any] = {"input_names": ["pixel_values"], "output_names": outputs}
    names["dynamic_axes"] = {"pixel_values": axes} | {name: {0: "batch"} for name in outputs}

    class Chosen(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixels: "torch.Tensor") -> object:
            result = self.model(pixels)
            return result if torch.is_tensor(result) else [result[name] for name in outputs]

    example = (torch.rand(2, 3, size, size),)
    torch.onnx.export(Chosen().eval(), example, folder / "model.onnx", dynamo=False, **names)


def export_checkpoint(checkpoint: str, folder: Path, size: int = 224) -> Path:
    """The graph, beside the checkpoint's own JSON files."""
    from transformers.utils import cached_file

    from vision_models import load_vision

    if not (folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("config.json", "preprocessor_config.json"):
            if file := cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(file, folder / name)
        loaded = load_vision(checkpoint, None, "cpu")
        by_task = {"detect": ["logits", "pred_boxes"], "embed": ["last_hidden_state"]}
        export(loaded.model, folder, by_task.get(getattr(loaded, "task", ""), ["logits"]), size)
    return folder


def tiny_checkpoints() -> dict[str, tuple[Any, Any]]:
    """A seeded model and its processor for each task, with weights large enough to matter."""
    import torch
    import transformers as it

    torch.manual_seed(0)
    labels = {"id2label": dict(enumerate(["cat", "dog", "crane", "crane"]))}
    blocks = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    blocks |= {"image_size": 32, "patch_size": 8}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    layers = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    backbone = {"backbone_config": it.ResNetConfig(**stages), "backbone": None}
    backbone |= {"use_timm_backbone": False, "use_pretrained_backbone": False}
    detr = it.DetrConfig(d_model=16, num_queries=6, init_std=0.4, **backbone, **layers, **labels)
    return {
        "classify": (
            it.ResNetForImageClassification(it.ResNetConfig(**stages, **labels)),
            it.ConvNextImageProcessor(size=32, resample=3),
        ),
        "embed": (
            it.Dinov2Model(it.Dinov2Config(initializer_range=0.2, **blocks)),
            it.BitImageProcessor(size=36, crop_size=32),
        ),
        "detect": (
            it.DetrForObjectDetection(detr),
            it.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 48}),
        ),
    }


def seeded_yolo(folder: Path, photographs: list[Path]) -> dict[str, Path]:
    """YOLO11n from Ultralytics' exporter, without and with NMS in the graph."""
    import torch
    from PIL import Image
    from ultralytics import YOLO

    graphs = {name: folder / f"{name}.onnx" for name in ("yolo", "yolo-nms")}
    if all(graph.exists() for graph in graphs.values()):
        return graphs
    torch.manual_seed(0)
    yolo, size = YOLO("yolo11n.yaml"), (YOLO_SIZE, YOLO_SIZE)
    pixels = np.array([Image.open(it).convert("RGB").resize(size) for it in photographs])
    # Untrained, it finds nothing. Batch statistics and a louder head make it find objects.
    for module in yolo.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
        for branch in yolo.model.model[-1].cv3:
            branch[-1].weight *= 2
            branch[-1].bias.fill_(-6)
    for name, graph in graphs.items():
        nms = {"nms": True} if name == "yolo-nms" else {}
        with chdir(folder):
            shutil.move(yolo.export(format="onnx", imgsz=YOLO_SIZE, simplify=False, **nms), graph)
    return graphs


class UltralyticsReading:
    def __init__(self, graph: str) -> None:
        from ultralytics import YOLO

        self.model = YOLO(graph, task="detect")
        self.provenance = {"ultralytics": metadata.version("ultralytics"), "device": "cpu"}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        from array_codec import decode

        bgr = decode(request["image"])[..., ::-1].copy()
        (result,) = self.model.predict(bgr, conf=request["min_score"], device="cpu", verbose=False)
        found = [
            {"label": result.names[int(label)], "score": score, "box": box}
            for *box, score, label in result.boxes.data.tolist()
        ]
        return {"detections": found}


if __name__ == "__main__":
    from line_protocol import serve

    serve(lambda: UltralyticsReading(sys.argv[1]), decisions=False)
