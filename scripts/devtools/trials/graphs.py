"""Hold real graphs of arrays to their own frameworks, and show real drift."""

import argparse
import os
import pickle
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from devtools import graph_models
from devtools.graph_models import RESNET, SAMPLE_RATE, WAV2VEC2
from devtools.paths import Word
from devtools.trials.baselines import Gate
from devtools.trials.harness import Harness, Result, ratios

VAD_CONTEXT, VAD_CHUNK = 64, 512
BFLOAT16 = ["--provider-option", 'load_config={"CPU":{"INFERENCE_PRECISION_HINT":"bf16"}}']


class Calibration(CalibrationDataReader):
    def __init__(self, requests: list[dict[str, Any]]) -> None:
        self.requests = iter(requests)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.requests, None)


def on_openvino(wheels: Path) -> list[Word]:
    library = next(wheels.glob("onnxruntime-openvino==*/onnxruntime/capi"))
    return ["--device", "openvino", "--ort-lib", library]


def has_bfloat16() -> bool:
    if not (found := "avx512" in Path("/proc/cpuinfo").read_text()):
        print("skip   bfloat16: on a CPU without AVX-512, OpenVINO computes in float32")
    return found


def by_output(run: Result) -> str:
    figures = [
        f"{it['name']} {it['max_drift']:.1e}"
        if it["tolerance"]
        else f"{it['changed']} labels differ"
        for it in run.report.get("outputs", [])
        if "tolerance" in it
    ]
    paths = [f"{it['name']} {it['max_abs_dp']:.1e}" for it in run.report["paths"] if it["cases"]]
    return f"{run.report['cases']} cases: {', '.join(figures)}; by path {', '.join(paths)}"


class GraphChecks:
    def __init__(self, harness: Harness, wheels: Path) -> None:
        self.harness, self.wheels, self.models = harness, wheels, harness.out / "models"
        self.models.mkdir(parents=True, exist_ok=True)

    def saved(self, name: str, requests: dict[str, dict[str, Any]]) -> Path:
        folder = self.harness.out / name / "requests"
        folder.mkdir(parents=True, exist_ok=True)
        for case, arrays in requests.items():
            np.savez(folder / f"{case}.npz", **arrays)
        return folder

    def check(self, name: str, graph: Path, *flags: Word) -> Result:
        reference = self.harness.out / name.partition("/")[0] / "framework.json"
        page = self.harness.out / f"{name}.html"
        return self.harness.run(
            name, "check", graph, "--reference", reference, *flags, "--html", page
        )

    def is_float32(self, name: str, graph: Path, requests: Path, *framework: Word) -> None:
        command = shlex.join(map(str, [sys.executable, "-m", graph_models.__name__, *framework]))
        words: list[Word] = ["record", graph, "--requests", requests, "--command", command]
        recorded = self.harness.run(f"{name}/framework", *words)
        self.harness.expect(recorded.code == 0, f"{name}: recorded from its framework", recorded)
        run = self.check(f"{name}/float32", graph)
        ran = [path["name"] for path in run.report["paths"] if path["passed"]]
        passes = run.code == 0 and ran == ["single", "batch", "repeat"]
        self.harness.expect(passes, f"{name} passes: {by_output(run)}", run)

    def drifts(self, name: str, graph: Path, *flags: Word) -> Result:
        run = self.check(name, graph, *flags)
        self.harness.expect(run.code == 1, f"{name} fails: {by_output(run)}", run)
        return run

    def resnet(self) -> None:
        graph = graph_models.export(RESNET, self.models / "resnet-50.onnx")
        pixels = graph_models.photographs(self.wheels)
        requests = {name: {"pixel_values": it} for name, it in pixels.items()}
        self.is_float32("resnet", graph, self.saved("resnet", requests), "transformers", RESNET)
        int8, half = (self.models / f"resnet-50-{kind}.onnx" for kind in ("int8", "float16"))
        if not half.exists():
            quantize_static(graph, int8, Calibration(list(requests.values())), per_channel=True)
            onnx.save(convert_float_to_float16(onnx.load(graph)), half)
        self.drifts("resnet/int8", int8)
        openvino = on_openvino(self.wheels)
        run = self.check("resnet/openvino", graph, *openvino, "--precision", "exact")
        self.harness.expect(run.code == 0, f"resnet/openvino passes: {by_output(run)}", run)
        if has_bfloat16():
            self.drifts("resnet/openvino-bf16", graph, *openvino, *BFLOAT16)
        run = self.drifts("resnet/float16", half)
        self.harness.expect(run.report["overflow"]["node"] is None, "that is not overflow", run)
        gate = Gate(self.harness, "resnet/approved", half)
        gate.approve(graph, "--requests", self.harness.out / "resnet/requests")
        words: list[Word] = ["check", half, "--reference", gate.reference, *gate.baseline]
        run = self.harness.run("resnet/approved/run", *words, "--optimization", "disable")
        self.harness.expect(run.code == 0, f"float16 passes once approved: {ratios(run)}", run)

    def wav2vec2(self) -> None:
        graph = graph_models.export(WAV2VEC2, self.models / "wav2vec2.onnx")
        sounds = [graph_models.vowels(seed, 1 + seed // 2) for seed in range(8)]
        requests = {
            f"sound-{seed}": {"input_values": ((it - it.mean()) / it.std())[None]}
            for seed, it in enumerate(sounds)
        }
        folder = self.saved("wav2vec2", requests)
        self.is_float32("wav2vec2", graph, folder, "transformers", WAV2VEC2)

    def silero(self) -> None:
        """Each request is one chunk of a stream, with the state that the chunks before it left."""
        data = next(self.wheels.glob("silero-vad==*/silero_vad/data"))
        graph, sound = data / "silero_vad.onnx", graph_models.vowels(0, 3)
        session, requests = onnxruntime.InferenceSession(graph), {}
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, sound.size - VAD_CONTEXT - VAD_CHUNK, VAD_CHUNK):
            chunk = sound[None, start : start + VAD_CONTEXT + VAD_CHUNK]
            requests[f"at-{start:05}"] = {
                "input": chunk,
                "state": state,
                "sr": np.array(SAMPLE_RATE),
            }
            _, state = session.run(None, requests[f"at-{start:05}"])
        folder = self.saved("silero", requests)
        self.is_float32("silero", graph, folder, "silero", data / "silero_vad.jit")

    def sklearn(self) -> None:
        for name, model, data in [
            (
                "logistic",
                make_pipeline(StandardScaler(), LogisticRegression()),
                load_breast_cancer(),
            ),
            ("forest", RandomForestClassifier(random_state=0), load_wine()),
        ]:
            graph, table = self.models / f"{name}.onnx", self.models / f"{name}.csv"
            model.fit(data.data[::2], data.target_names[data.target[::2]])
            onnx.save(to_onnx(model, data.data[:1].astype(np.float32)), graph)
            graph.with_suffix(".pickle").write_bytes(pickle.dumps(model))
            header = ",".join(data.feature_names)
            np.savetxt(table, data.data, fmt="%g", delimiter=",", header=header, comments="")
            self.is_float32(name, graph, table, "sklearn", graph.with_suffix(".pickle"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-graphs", description=__doc__)
    parser.add_argument("models", nargs="*", help="resnet, wav2vec2, silero or sklearn")
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the models and the reports")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out.absolute(), arguments.verbose)
    checks = GraphChecks(harness, arguments.wheels)
    for name in arguments.models or ["resnet", "wav2vec2", "silero", "sklearn"]:
        getattr(checks, name)()
    harness.finish()


if __name__ == "__main__":
    main()
