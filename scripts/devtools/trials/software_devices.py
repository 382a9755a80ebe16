"""Run the checks of devices with no GPU: on a software device, a stand-in for CUDA, or the CPU."""

import argparse
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import onnx

from devtools.paths import CAUSAL, ENCODER, ROOT, Word
from devtools.trials import dry_cuda
from devtools.trials.cuda import CudaChecks, on_cuda
from devtools.trials.devices import (
    FEW,
    DeviceChecks,
    Subject,
    first_on_loader_path,
    on_vulkan,
    on_webgpu,
    unloadable,
)
from devtools.trials.harness import Harness


class SoftwareChecks:
    def __init__(self, harness: Harness, work: Path, wheels: Path) -> None:
        self.harness, self.work, self.wheels = harness, work, wheels

    def library(self, wheel: str, pattern: str) -> Path:
        return next(self.wheels.glob(f"{wheel}==*/{pattern}"))

    def runtime(self, wheel: str) -> tuple[Word, Word]:
        return "--ort-lib", self.library(wheel, "onnxruntime/capi")

    def plugin(self, wheel: str) -> tuple[Word, Word]:
        return "--provider-lib", self.library(wheel, "*/libonnxruntime_providers_*.so")

    def checks(self, subject: Subject) -> DeviceChecks:
        return DeviceChecks(self.harness, self.work, subject)

    def vulkan(self) -> None:
        checks = self.checks(on_vulkan("software", self.work, FEW))
        checks.all()
        checks.weight_types()
        checks.refused(checks.run("second", "--device", "vulkan:1"), "a second GPU", "vulkan:1")
        reduced = checks.run("self-test", "--precision", "exact", "--set", "half_precision=auto")
        checks.refused(reduced, "exact with 16-bit kernels allowed", "self-test")
        why = checks.run("explain", "--tolerance", "2e-5", command="explain")
        fixed = bool(why.fix) and checks.run("fix", "--tolerance", "2e-5", *why.fix or []).code == 0
        checks.expect(why.causes == ["arithmetic"] and fixed, f"explain fixes it: {why.fix}", why)

        doctor = json.loads((self.harness.out / "vulkan/doctor.json").read_text())
        rows = doctor["examined"][0]["tables"][0]["rows"]
        measured = {row[3]: float(row[4]) for row in rows if row[2] == "exact"}
        seen = measured["F32"] < 2e-5 < measured["F32 cache"]
        checks.expect(seen, f"doctor measures what exact does not reach: {measured}", why)

        without_loader = unloadable(self.work, "libvulkan.so.1")
        bare = self.harness.run("vulkan/no-loader", "check", CAUSAL, *FEW, env=without_loader)
        checks.expect(bare.code == 0, "with no Vulkan loader, the CPU still runs", bare)

    def webgpu(self) -> None:
        flags = self.runtime("onnxruntime-webgpu")
        built_in = replace(on_webgpu("software", self.work, FEW), flags=flags)
        plugin = replace(built_in, name="webgpu-plugin", flags=self.plugin("onnxruntime-ep-webgpu"))
        for subject in (built_in, plugin):
            checks = self.checks(subject)
            checks.all()
            forced = checks.run("matmul", "--provider-option", "forceCpuNodeNames=node_matmul_3")
            checks.refused(forced, "one MatMul forced onto the CPU", "MatMul (node_matmul_3)")
            said = "provider options forceCpuNodeNames=node_matmul_3"
            runtime = forced.report["runtime"]
            kept = said in runtime["server_settings"] and bool(runtime["provider_options"])
            checks.expect(kept, "a provider option is recorded, and under 'serve with'", forced)
        words = ["check", ENCODER, "--device", "webgpu", *plugin.flags]
        checks.refused(self.harness.run("plugin", *words), "with no GPU", "offers no device")

    def arrays_on_webgpu(self) -> None:
        """In a graph of arrays, a node on the CPU is work even where no weights reach it."""
        graph = self.work / "arrays.onnx"
        text = """<ir_version: 10, opset_import: ["": 21]>
            graph (float[batch, 8] x) => (float[batch, 8] y) { wave = Sin(x)  y = Tanh(wave) }"""
        model = onnx.parser.parse_model(text)
        model.graph.node[0].name = "first"
        onnx.save(model, graph)
        words: list[Word] = ["check", graph, "--against-float32", "--device", "webgpu"]
        words += ["--allow-software-device", *self.runtime("onnxruntime-webgpu")]
        run = self.harness.run("webgpu/arrays", *words)
        self.harness.expect(run.code == 0, f"a graph of arrays passes: {run.drift:.1e}", run)
        words += ["--provider-option", "forceCpuNodeNames=first"]
        forced = self.harness.run("webgpu/arrays", *words)
        self.harness.refused(forced, "its first node forced onto the CPU", "Sin (first)")

    def images_on_webgpu(self) -> None:
        model = ROOT / "fixtures/vision/classify"
        words: list[Word] = ["check", model, "--reference", model.with_suffix(".json")]
        words += ["--device", "webgpu", "--allow-software-device", "--tolerance", "1e-4"]
        run = self.harness.run("webgpu/images", *words, *self.runtime("onnxruntime-webgpu"))
        self.harness.expect(run.code == 0, f"a ResNet matches PyTorch: {run.drift:.1e}", run)

    def openvino(self) -> None:
        flags = self.runtime("onnxruntime-openvino")
        checks = self.checks(Subject("openvino", ENCODER, "openvino", "OpenVINO", "cpu", flags))
        checks.all()
        run = checks.run("named")
        checks.expect("(the CPU: " in run.text, "says that it ran on the CPU", run)
        for device_type in ("GPU", "AUTO:GPU,CPU"):
            run = checks.run("gpu", "--provider-option", f"device_type={device_type}")
            checks.refused(run, f"asked for {device_type}", "finds no GPU")
        words = ["check", ENCODER, "--device", "openvino", *self.plugin("onnxruntime-ep-openvino")]
        run = self.harness.run("openvino/plugin", *words, "--provider-option", "device_type=GPU")
        checks.refused(run, "its plugin, asked for a GPU", "offers no device")

    def cuda_provider(self) -> None:
        """ONNX Runtime's real provider, on libraries that run no kernels."""
        runtime = self.library("onnxruntime-gpu", "onnxruntime/capi")
        stand_in = dry_cuda.build(self.work / "cuda", self.wheels, [runtime / dry_cuda.PROVIDER])
        variables = first_on_loader_path(stand_in) | {"ORT_DYLIB_PATH": str(runtime)}
        with patch.dict(os.environ, variables), patch.object(self.harness, "computes", False):
            encoder, cuda = self.checks(on_cuda(self.work)[0]), CudaChecks(self.harness, self.work)
            encoder.all()
            cuda.tf32("encoder")
            cuda.convolutions()
            run = encoder.run("no-kernels")
            encoder.judge(run.code == 1, "answers that no kernel computed fail", run)

    def choosing(self) -> None:
        """`gpu` and `auto`, first with the software device alone, then with a GPU beside it."""
        both = {"VK_DRIVER_FILES": f"{os.environ['VK_DRIVER_FILES']}:{self.pretend_gpu()}"}
        both["GGML_VK_DISABLE_COOPMAT"] = (
            "1"  # It is still Mesa's, whose cooperative matrices fail.
        )
        encoder = (ENCODER, *self.runtime("onnxruntime-webgpu"))
        for name, package in (("vulkan:0", (CAUSAL,)), ("webgpu", encoder)):
            words = ["check", *package, *FEW, "--device"]
            alone = self.harness.run("gpu", *words, "gpu")
            self.harness.refused(alone, f"gpu does not settle for {name} in software", "software")
            auto = self.harness.run("auto", *words, "auto")
            self.harness.expect("auto chose cpu" in auto.text, "auto then takes the CPU", auto)
            run = self.harness.run("gpu", *words, "gpu", env=both)
            ran = [run.report["runtime"][key] for key in ("device", "hardware", "device_name")]
            chosen = run.code == 0 and ran == [name, "gpu", "Pretend GPU"]
            self.harness.expect(chosen, f"beside a software device, gpu takes {ran}", run)
        hidden = "export VK_LOADER_DRIVERS_DISABLE=" in run.text
        self.harness.expect(hidden, "a WebGPU server is told to hide the software device", run)
        forced = both | {"GGML_VK_VISIBLE_DEVICES": "0,1"}
        runs = [
            self.harness.run("each-gpu", "check", CAUSAL, *FEW, "--device", device, env=forced)
            for device in ("vulkan:0", "vulkan:1")
        ]
        codes = sorted(run.code for run in runs)
        self.harness.expect(codes == [0, 3], f"of the two shown to llama.cpp, one passes: {codes}")

    def pretend_gpu(self) -> Path:
        """The manifest of tests/tools/pretend_gpu.c."""
        manifest = json.loads(Path(os.environ["VK_DRIVER_FILES"]).read_text())
        library, path = self.work / "libpretend.so", self.work / "pretend_icd.json"
        options = [
            f"-I{os.environ['VULKAN_SDK']}/include",
            f'-DDRIVER="{manifest["ICD"]["library_path"]}"',
        ]
        source = ROOT / "tests/tools/pretend_gpu.c"
        subprocess.run(["cc", "-shared", "-fPIC", *options, source, "-o", library], check=True)
        manifest["ICD"]["library_path"] = str(library)
        path.write_text(json.dumps(manifest))
        return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-devices", description=__doc__)
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the runs")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out, arguments.verbose)
    with TemporaryDirectory() as work:
        checks = SoftwareChecks(harness, Path(work), arguments.wheels)
        checks.vulkan()
        checks.webgpu()
        checks.arrays_on_webgpu()
        checks.images_on_webgpu()
        checks.openvino()
        checks.cuda_provider()
        checks.choosing()
    harness.finish()


if __name__ == "__main__":
    main()
