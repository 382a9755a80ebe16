"""Write an encoder as ONNX, with the inputs and outputs of the NoulXP standard."""

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from devtools.train.manifest import file_entry
from devtools.train.questions import Json

OPSET = 18
INPUT_AXES = {
    "input_ids": ("batch", "tokens"),
    "attention_mask": ("batch", "tokens"),
    "marker_positions": ("batch", "options"),
    "marker_mask": ("batch", "options"),
    "question_type": ("batch",),
}


def export_onnx(model: nn.Module, sample: tuple[Tensor, ...], folder: Path) -> Json:
    program = torch.onnx.export(
        model,
        sample,
        input_names=list(INPUT_AXES),
        output_names=["option_logits"],
        dynamic_shapes={name: dict(enumerate(axes)) for name, axes in INPUT_AXES.items()},
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    # The exporter's notes hold stack traces, with the paths of the machine that ran it.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")

    path, data = folder / "model.onnx", folder / "model.onnx.data"
    data.unlink(missing_ok=True)  # onnx appends to an existing file.
    onnx.save(proto, path, save_as_external_data=True, location=data.name)
    return {**file_entry(path), "format": "onnx", "opset": OPSET, "data": [file_entry(data)]}
