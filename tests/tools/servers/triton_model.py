"""A model for Triton's Python backend, which runs the graph beside it in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("graph.onnx"))

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        for name, array in inputs.items():
            if array.dtype == object:
                inputs[name] = np.vectorize(bytes.decode, otypes=[object])(array)
        outputs = zip(self.session.get_outputs(), self.session.run(None, inputs), strict=True)
        return triton.InferenceResponse([triton.Tensor(port.name, it) for port, it in outputs])
