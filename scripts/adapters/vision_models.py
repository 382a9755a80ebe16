"""The PyTorch adapter's answers for images, which come resized and are only normalized here."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from array_codec import decode, encode
from line_protocol import Json, torch_provenance
from transformers_adapter import json_file

if TYPE_CHECKING:
    from torch import Tensor


def distinct(labels: Iterable[str]) -> list[str]:
    """As driftgate names them: a repeated label gets its index too."""
    names: dict[str, None] = {}
    for index, label in enumerate(labels):
        names[f"{label} ({index})" if label in names else label] = None
    return list(names)


class TimmModel:
    def __init__(self, checkpoint: str, device: str) -> None:
        import timm

        source = "local-dir" if Path(checkpoint).is_dir() else "hf-hub"
        self.model = timm.create_model(f"{source}:{checkpoint}", pretrained=True)
        self.model.float().to(device).eval().requires_grad_(False)
        numbered = [f"LABEL_{index}" for index in range(self.model.num_classes)]
        self.labels = distinct(json_file(checkpoint, "config.json").get("label_names") or numbered)
        self.device, self.provenance = device, torch_provenance(self.model.parameters(), "timm")

    def answer(self, request: Json) -> Json:
        from torchvision.transforms.functional import normalize, to_tensor

        config = self.model.pretrained_cfg
        pixels = normalize(to_tensor(decode(request["image"])), config["mean"], config["std"])
        output = self.model(pixels[None].to(self.device))[0].double()
        if not self.labels:
            return {"embedding": output.tolist()}
        return {"probabilities": dict(zip(self.labels, output.softmax(-1).tolist(), strict=True))}


class TransformersModel:
    def __init__(self, checkpoint: str, task: str | None, device: str) -> None:
        import torch
        import transformers

        architecture = (json_file(checkpoint, "config.json").get("architectures") or [""])[0]
        kinds = {"ForImageClassification": "classify", "ForObjectDetection": "detect"}
        self.task = task or next((it for end, it in kinds.items() if end in architecture), "embed")
        loader = getattr(transformers, architecture)
        self.model = loader.from_pretrained(checkpoint, dtype=torch.float32)
        self.model.to(device).eval().requires_grad_(False)
        self.processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, use_fast=False)
        self.processor.do_resize = self.processor.do_center_crop = False
        self.labels = distinct(it for _, it in sorted(self.model.config.id2label.items()))
        self.provenance = torch_provenance(self.model.parameters())

    def answer(self, request: Json) -> Json:
        pixels = decode(request["image"])
        inputs = self.processor(pixels, input_data_format="channels_last", return_tensors="pt")
        outputs = self.model(inputs["pixel_values"].to(self.model.device))
        if self.task == "classify":
            return {"probabilities": self.labelled(outputs.logits[0].double())}
        if self.task == "detect":
            return {"detections": self.detections(outputs, pixels.shape[:2])}
        if self.task == "embed":
            return {
                "embedding": outputs.get("image_embeds", outputs.get("pooler_output"))
                .ravel()
                .tolist()
            }
        arrays = {name: it for name, it in outputs.items() if hasattr(it, "cpu")}
        return {"outputs": {name: encode(it.cpu()) for name, it in arrays.items()}}

    def labelled(self, logits: "Tensor") -> Json:
        each_alone = (
            self.model.config.problem_type == "multi_label_classification" or len(logits) == 1
        )
        probabilities = logits.sigmoid() if each_alone else logits.softmax(-1)
        return dict(zip(self.labels, probabilities.tolist(), strict=True))

    def detections(self, outputs: object, size: tuple[int, ...]) -> list[dict[str, Any]]:
        """driftgate applies the cut-off itself."""
        (found,) = self.processor.post_process_object_detection(outputs, 0, [size])
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        return [{"label": self.labels[at], "score": score, "box": box} for at, score, box in rows]


def load_vision(checkpoint: str, task: str | None, device: str) -> TimmModel | TransformersModel:
    if "pretrained_cfg" in json_file(checkpoint, "config.json"):
        return TimmModel(checkpoint, device)
    return TransformersModel(checkpoint, task, device)
