"""Approve quantized models, then count the false alarms and the faults that are caught."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from devtools.bench import workloads
from devtools.converting import optimum, quietly
from devtools.faults import sized
from devtools.faults.gguf_file import GgufFile
from devtools.faults.model import Model
from devtools.faults.onnx_file import OnnxFile
from devtools.paths import ROOT, Word
from devtools.servers import Servers
from devtools.trials.harness import Harness, Result, ratios, with_fault

# Each fault, with its sizes from the largest down. The first must be caught.
Faults = dict[str, tuple[Callable[[Any, float], None], Sequence[float]]]
GGUF_FAULTS: Faults = {
    "RoPE base": (sized.scale_field("rope.freq_base"), [0.5, 0.8, 0.9]),
    "norm epsilon": (sized.scale_field("attention.layer_norm_rms_epsilon"), [100, 30]),
    "share of a head lost": (sized.lose_head, [1, 0.25, 0.06]),
    "one norm": (sized.scale_norm, [0.9, 0.95]),
    "logits": (sized.scale_logits, [1.1, 1.05, 1.03]),
    "share of Cyrillic tokens": (sized.confuse_cyrillic, [0.25, 0.05]),
}
ENCODER_FAULTS: Faults = {"one norm": (sized.scale_onnx_norm, [0.9, 0.97])}
CLASSIFIER_FAULTS: Faults = ENCODER_FAULTS | {"logits": (sized.scale_onnx_logits, [1.1, 1.03])}
ALONE = ["--skip-path", "batch", "--skip-path", "decode"]
GGUF_SETTINGS = [
    ["--set", "ubatch=32"],
    ["--precision", "exact"],
    ["--set", "ubatch=7", *ALONE],
    ["--set", "flash_attention=disabled", "--set", "ubatch=64", *ALONE],
    ["--batch-rows", "8", "--batch-cache", "per-row", *ALONE],
    ["--threads", "1", "--set", "kv_cache=f32", *ALONE],
    *(["--cpu-variant", name, *ALONE] for name in ["sse42", "haswell", "skylakex"]),
]
ONNX_SETTINGS = [
    ["--optimization", "basic"],
    ["--set", "batch=mixed"],
    ["--threads", "1", "--invariance"],
    ["--precision", "exact"],
]
ONNX_RUNTIMES = ["1.23.2", "1.26.0"]
SERVER_SETTINGS = [["-fa", "on"], ["-fa", "off", "-ub", "16"]]
VULKAN = ["--device", "vulkan", "--allow-software-device"]


def plant(change: Callable[[Any, float], None], size: float, weights: Path) -> None:
    model = Model.open(weights)
    file = GgufFile.read(model) if weights.suffix == ".gguf" else OnnxFile.read(model)
    change(file, size)
    file.write(model)


def plant_named(kind: str, model: Path) -> None:
    quietly(sys.executable, "-m", "devtools.faults", "--in-place", kind, model)


def extremes(run: Result) -> tuple[float, float]:
    """What --tolerance and --max-flip-rate would have to allow."""
    agreement = run.report["argmax_agreement"]
    drift = max(path["max_abs_dp"] for path in run.report["paths"])
    return drift, 1 - agreement["agree"] / agreement["total"]


@dataclass
class Gate:
    """One approved model. A run that was saved earlier is only judged again."""

    harness: Harness
    name: str
    model: Path
    # For a model whose files do not say how to open it.
    model_flags: Sequence[str] = ()
    healthy_extremes: list[tuple[float, float]] = field(default_factory=list)

    def approve(self, recorded_from: Path, *flags: Word) -> None:
        folder = self.harness.out / self.name
        config, binary = folder / "driftgate.toml", self.harness.binary
        if not config.exists() or "baseline" not in tomllib.loads(config.read_text())["gate"]["it"]:
            words: list[Word] = ["record", recorded_from, *self.model_flags, *flags]
            self.harness.run(f"{self.name}/reference", *words)
            keys = f"model = {json.dumps(str(self.model))}\nreference = 'reference.json'"
            for flag, value in zip(self.model_flags[::2], self.model_flags[1::2], strict=True):
                keys += f"\n{flag.removeprefix('--')} = '{value}'"
            config.write_text(f"[gate.it]\n{keys}\n")
            subprocess.run([binary, "approve", "--config", config], check=True)
        keys_now = tomllib.loads(config.read_text())["gate"]["it"]
        self.reference = folder / keys_now["reference"]
        self.baseline = [w for it in keys_now["baseline"] for w in ("--baseline", folder / it)]

    def saved(self, name: str) -> Path:
        return self.harness.out / self.name / f"{name.replace('/', '-')}.json"

    def judge(self, name: str, *words: Word) -> Result | None:
        """`None` if this binary or host cannot run it."""
        saved = self.saved(name)
        if not saved.exists():
            against = ["--reference", self.reference, *self.baseline]
            made = self.harness.run(f"{self.name}/{saved.stem}", "check", *words, *against)
            if made.code > 1:
                print(f"not run {self.name}, {name}: {made.report['error']['message']}")
                saved.unlink()
                return None
        run = self.harness.run("verdict", "diff", self.reference, saved, *self.baseline)
        return Result(run.code, run.text, run.report["hosts"][0], run.seconds)

    def healthy(self, flags: Sequence[Word], name: str = "") -> None:
        name = name or " ".join(map(str, flags)).removesuffix(" ".join(ALONE)).strip()
        if run := self.judge(name, self.model, *flags):
            self.healthy_extremes.append(extremes(run))
            self.harness.expect(run.code == 0, f"{self.name}, healthy, {name}: {ratios(run)}")

    def faulty(self, name: str, *words: Word, must_be_caught: bool = True) -> None:
        if run := self.judge(name, *words):
            limits = map(max, zip(*self.healthy_extremes, strict=True))
            by_hand = any(own > limit for own, limit in zip(extremes(run), limits, strict=True))
            verdicts = ["caught" if it else "missed" for it in (run.code == 1, by_hand)]
            claim = f"{self.name}, {name}: {verdicts[0]}, {ratios(run)}; by hand {verdicts[1]}"
            if must_be_caught:
                self.harness.expect(run.code == 1, claim)
            else:
                print(f"       {claim}")

    @contextmanager
    def copy(self, name: str, change: Callable[[Path], None]) -> Iterator[Path]:
        """A changed copy of the model, if its run is yet to be made."""
        scratch = self.harness.out / "faulty"
        copy = scratch / self.model.name
        if not self.saved(name).exists():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            (shutil.copytree if self.model.is_dir() else shutil.copy)(self.model, copy)
            change(copy / "model.onnx" if copy.is_dir() else copy)
        yield copy

    def sized_faults(self, faults: Faults, *flags: Word, elusive: str = "") -> None:
        """The `elusive` kind is known to pass, and is only reported."""
        for kind, (change, sizes) in faults.items():
            for size in sizes:
                name = f"{kind} x{size}"
                with self.copy(name, partial(plant, change, size)) as copy:
                    self.faulty(
                        name, copy, *flags, must_be_caught=size == sizes[0] and kind != elusive
                    )

    def with_quantization_bypassed(self, faults: Faults) -> None:
        """The strict rule, at each fault's largest size."""
        bypassed: list[Word] = ["--reference", self.reference, "--set", "activations=f32"]
        run = self.harness.run("bypassed", "check", self.model, *bypassed)
        self.harness.expect(run.code == 0, f"{self.name}, bypassed, healthy: {run.drift:.1e}")
        for kind, (change, sizes) in faults.items():
            with self.copy("bypassed", partial(plant, change, sizes[0])) as copy:
                run = self.harness.run("bypassed", "check", copy, *bypassed)
            self.harness.expect(run.code == 1, f"{self.name}, bypassed, {kind}: {run.drift:.1e}")


@dataclass
class Benchmark:
    harness: Harness
    servers: Servers

    def __post_init__(self) -> None:
        self.models = self.harness.out / "models"
        self.models.mkdir(parents=True, exist_ok=True)

    def gguf(self, kind: str) -> Path:
        return workloads.quantized_smollm2(self.models, kind, self.servers)

    @contextmanager
    def server(self, model: Path, flags: Sequence[str]) -> Iterator[list[Word]]:
        with self.servers.llama_server(model, flags) as url:
            yield [*url, "--positions", "4"]

    def smollm2(self, kind: str, other: str) -> None:
        gate = Gate(self.harness, f"smollm2-{kind}", self.gguf(kind))
        gate.approve(gate.model, "--skip-path", "long-context")
        for flags in GGUF_SETTINGS:
            gate.healthy(flags)
        for flags in SERVER_SETTINGS:
            with self.server(gate.model, flags) as url:
                gate.healthy(url, f"llama-server {' '.join(flags)}")
        gate.sized_faults(GGUF_FAULTS, *ALONE)
        gate.faulty(f"the {other} file", self.gguf(other), *ALONE)
        with self.server(gate.model, ["-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"]) as url:
            gate.faulty("a q4_0 KV cache", gate.model, *url)

    def converted(self, original: Path, kind: str) -> Path:
        folder = self.models / f"{original.name}-{kind}"
        if not folder.exists():
            shutil.copytree(original, folder, ignore=shutil.ignore_patterns("onnx", "*.safet*"))
            if (original.name, kind) == ("minilm", "dynamic-int8"):
                shipped = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
                shutil.copyfile(shipped, folder / "model.onnx")
            else:
                shutil.copy(original / "onnx/model.onnx", folder)
                plant_named(kind, folder / "model.onnx")
        return folder

    def other_runtimes(self, gate: Gate) -> None:
        for version in ONNX_RUNTIMES:
            data = os.environ | {"XDG_DATA_HOME": str(self.models / version)}
            install: list[Word] = [self.harness.binary, "runtime", "install", "--version", version]
            found = list((self.models / version).rglob("libonnxruntime.so*"))
            library = found[0] if found else subprocess.check_output(install, env=data, text=True)
            gate.healthy(["--ort-lib", str(library).strip()], f"onnxruntime {version}")

    def encoder(self, original: Path, kind: str, faults: Faults, texts: int = 0) -> None:
        """With no `texts`, it has the built-in requests."""
        name = f"{original.name}-{kind}" + (f"-{texts}" if texts else "")
        gate = Gate(self.harness, name, self.converted(original, kind))
        requests = [{"text": text} for text in workloads.texts(texts, 12)]
        file = workloads.saved(requests, self.models / "texts.json")
        own: list[Word] = ["--requests", file] if texts else []
        gate.approve(gate.model, *own)
        for flags in ONNX_SETTINGS:
            gate.healthy(flags)
        self.other_runtimes(gate)
        # There, that fault moves the answers no further from float32 than the quantization does.
        is_noisiest = (original.name, kind) == ("distilbert", "dynamic-int8")
        gate.sized_faults(faults, elusive="one norm" if is_noisiest else "")
        if kind == "dynamic-int8" and not texts:
            gate.with_quantization_bypassed(faults)

    def decoder(self) -> None:
        """Only a graph can be given a fault that shows in decoding alone."""
        original = self.models / "smollm2"
        if not (original / "onnx/model.onnx").exists():
            workloads.download(workloads.SMOLLM2, original)
            task = ["--task", "text-generation-with-past"]
            optimum(["export", "onnx", "--model", original, *task, original / "onnx"])
        gate = Gate(self.harness, "smollm2-onnx", self.converted(original, "int8-blocks-level-4"))
        gate.approve(gate.model, "--skip-path", "long-context")
        gate.healthy(["--set", "batch=mixed"])
        name = "one layer's cached values lost"
        with gate.copy(name, partial(plant_named, "lost-cache-layer")) as copy:
            gate.faulty(name, copy)

    def package(self, name: str, kind: str, settings: Sequence[Sequence[str]]) -> None:
        original = ROOT / "packages" / name
        gate = Gate(self.harness, f"{name}-{kind}", with_fault(kind, original, self.models))
        gate.approve(gate.model)
        for flags in settings:
            gate.healthy(flags)
        noisy = with_fault(kind, with_fault("noisy-weights", original, self.models), self.models)
        gate.faulty("10% noise in its weights", noisy)

    def subjects(self) -> dict[str, Callable[[], None]]:
        def encoders(
            get: Callable[[Path], Path], kind: str, faults: Faults, texts: int = 0
        ) -> Callable[[], None]:
            return lambda: self.encoder(get(self.models), kind, faults, texts)

        causal = [[word for word in it if word not in ALONE] for it in GGUF_SETTINGS]
        return {
            "q8_0": partial(self.smollm2, "q8_0", "q4_k_m"),
            "q4_k_m": partial(self.smollm2, "q4_k_m", "q8_0"),
            "q4_0": partial(self.smollm2, "q4_0", "q4_k_m"),
            **{
                f"{get.__name__}-{kind}": encoders(get, kind, faults)
                for get, faults in [
                    (workloads.minilm, ENCODER_FAULTS),
                    (workloads.distilbert, CLASSIFIER_FAULTS),
                ]
                for kind in ["dynamic-int8", "int8-blocks-level-4", "float16"]
            },
            "distilbert-dynamic-int8-1000": encoders(
                workloads.distilbert, "dynamic-int8", CLASSIFIER_FAULTS, 1000
            ),
            "decoder": self.decoder,
            "triage-causal": partial(self.package, "triage-causal", "q8_0", [*causal, VULKAN]),
            "triage-encoder": partial(
                self.package, "triage-encoder", "int8-weights", ONNX_SETTINGS
            ),
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/baseline-check", description=__doc__)
    parser.add_argument("subjects", nargs="*", help="such as q4_k_m [default: all]")
    parser.add_argument("--out", type=Path, required=True, help="runs that are here are reused")
    parser.add_argument("--servers", type=Path, required=True, help="where they are installed")
    arguments = parser.parse_args()
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out.absolute())
    subjects = Benchmark(harness, Servers(arguments.servers)).subjects()
    for name in arguments.subjects or subjects:
        subjects[name]()
    harness.finish()


if __name__ == "__main__":
    main()
