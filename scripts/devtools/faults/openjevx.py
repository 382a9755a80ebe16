"""Write an encoder-markers package as the folder that an OpenJevX server loads."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from devtools.faults.onnx_changes import store_as_int8
from devtools.faults.package import Package, read_json, sha256, write_json

TENSOR_NAMES = {
    "marker_positions": "marker_pos",
    "question_type": "qtype",
    "option_logits": "logits",
}
DIMENSION_NAMES = {"batch": "batch_size", "tokens": "seq_len", "options": "num_markers"}
TOKEN_ROLES = {"cls": "cls", "sep": "sep", "pad": "pad", "mask": "marker"}


def write_openjevx(package: Package, folder: Path) -> None:
    model = onnx.load(package.path("weights"))
    store_as_int8(model.graph)
    rename(model.graph)
    add_act_logits(model.graph)
    graph_path = folder / "openjevx.w8.onnx"
    onnx.save(model, graph_path)
    shutil.copyfile(package.path("tokenizer"), folder / "tokenizer.json")

    template, tokenizer = read_json(package.path("template")), read_json(package.path("tokenizer"))
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    # OpenJevX has no temperatures by option count.
    temperatures = read_json(package.path("calibration"))["temperature"]
    config = {
        "name": package.manifest["name"],
        "temperature": {kind: temperatures.get(kind, 1.0) for kind in ("choice", "score", "noul")},
        "max_len": template["budgets"]["total"],
        "head_max": template["budgets"]["head"],
        "special_ids": {
            name: added[template["special_tokens"][role]] for name, role in TOKEN_ROLES.items()
        },
        "sha256": sha256(graph_path),
    }
    write_json(folder / "config.json", config)


def rename(graph: GraphProto) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [TENSOR_NAMES.get(name, name) for name in names]
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = TENSOR_NAMES.get(value.name, value.name)
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in DIMENSION_NAMES:
                dimension.dim_param = DIMENSION_NAMES[dimension.dim_param]


def add_act_logits(graph: GraphProto) -> None:
    """The server asks for this output. A package has no action head, so it is two zeros a row."""
    graph.initializer.extend(
        [
            numpy_helper.from_array(np.zeros(2, np.int64), "act.columns"),
            numpy_helper.from_array(np.zeros(2, np.float32), "act.zeros"),
        ]
    )
    graph.node.extend(
        [
            helper.make_node("Gather", ["logits", "act.columns"], ["act.pair"], "act.pair", axis=1),
            helper.make_node("Mul", ["act.pair", "act.zeros"], ["act_logits"], "act.logits"),
        ]
    )
    shape: list[str | int] = [DIMENSION_NAMES["batch"], 2]
    graph.output.append(helper.make_tensor_value_info("act_logits", TensorProto.FLOAT, shape))
