"""Starts the real Triton, from NVIDIA's wheel, with a model for each ONNX graph in a folder.

Arguments: the wheel's folder, the port, the graphs' folder, and more lines for each model's config.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import onnx

wheel, port, graphs, more_config = sys.argv[1:]
server, repository = Path(wheel, "pytriton/tritonserver"), Path(os.environ["HOME"], "models")
TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64"}


def port_config(side, value, skipped_axes):
    tensor = value.type.tensor_type
    name = onnx.TensorProto.DataType.Name(tensor.elem_type)
    dims = [it.dim_value or -1 for it in tensor.shape.dim][skipped_axes:]
    return f'{side} {{ name: "{value.name}" data_type: TYPE_{TYPES.get(name, name)} dims: {dims} }}'


for file in Path(graphs).glob("*.onnx"):
    graph, folder = onnx.load(file).graph, repository / file.stem
    (folder / "1").mkdir(parents=True)
    shutil.copy(file, folder / "1/graph.onnx")
    model = Path(__file__).with_name("triton_model.py").read_text()
    (folder / "1/model.py").write_text(f"import sys\nsys.path += {[wheel, *sys.path[1:]]}\n{model}")
    skipped_axes = int("max_batch_size" in more_config)
    lines = [port_config("input", it, skipped_axes) for it in graph.input]
    lines += [port_config("output", it, skipped_axes) for it in graph.output]
    (folder / "config.pbtxt").write_text("\n".join(['backend: "python"', *lines, more_config]))

# The Python backend embeds an interpreter, which must be this one's version and find its libraries.
backend = repository.with_name("backends") / "python"
backend.mkdir(parents=True)
stubs = server / f"python_backend_stubs/{sysconfig.get_python_version()}"
for file in [*(server / "backends/python").iterdir(), *stubs.iterdir()]:
    (backend / file.name).symlink_to(file)
os.environ["LD_LIBRARY_PATH"] = f"{sysconfig.get_config_var('LIBDIR')}:{wheel}/nvidia_pytriton.libs"
os.environ["PYTHONHOME"] = sys.base_prefix
flags = ["--model-repository", repository, "--backend-directory", backend.parent]
flags += ["--http-address", "127.0.0.1", "--http-port", port]
flags += ["--allow-grpc", "false", "--allow-metrics", "false"]
os.execv(server / "bin/tritonserver", ["tritonserver", *flags])
