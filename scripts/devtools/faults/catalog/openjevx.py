"""An encoder-markers package as the folder that an OpenJevX server loads."""

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from devtools.faults.catalog.onnx_weights import store_as_int8
from devtools.faults.model import Model
from devtools.faults.onnx_file import OnnxFile
from devtools.faults.package import read_json, sha256, write_json
from devtools.faults.registry import fault

TENSOR_NAMES = {
    "marker_positions": "marker_pos",
    "question_type": "qtype",
    "option_logits": "logits",
}
DIMENSION_NAMES = {"batch": "batch_size", "tokens": "seq_len", "options": "num_markers"}
TOKEN_ROLES = {"cls": "cls", "sep": "sep", "pad": "pad", "mask": "marker"}


@fault("openjevx", "onnx", for_packages=True)
def convert_to_openjevx(model: Model) -> None:
    """Converts it to an OpenJevX server's folder, with int8 weights."""
    package, file = model.package, OnnxFile.read(model)
    assert package is not None
    store_as_int8(file)
    rename(file.graph)
    add_act_logits(file.graph)

    tokenizer_bytes = package.path("tokenizer").read_bytes()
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
    }

    package.remove()
    model.package, model.weights = None, model.folder / "openjevx.w8.onnx"
    onnx.save(file.proto, model.weights)
    (model.folder / "tokenizer.json").write_bytes(tokenizer_bytes)
    write_json(model.folder / "config.json", config | {"sha256": sha256(model.weights)})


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
    """The server asks for this output. A package has no action head, so it is all zeros."""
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
