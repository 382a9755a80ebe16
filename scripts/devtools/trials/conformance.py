"""Check ONNX's conformance cases, and compare each verdict with ONNX Runtime's Python API."""

import argparse
import base64
import csv
import json
import os
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from devtools.paths import Word
from devtools.trials.harness import Harness

SUITES = ["node", "pytorch-converted", "pytorch-operator"]
VERDICTS = {0: "pass", 1: "differ", 3: "on the CPU", 4: "unsupported", 5: "cannot run"}
# Within the first share of an output's peak it agrees, and past the second it really differs.
AGREES, DIFFERS = 1e-3, 0.05


def arrays(data_set: Path, side: str) -> list[NDArray[Any]]:
    files = sorted(data_set.glob(f"{side}_*.pb"), key=lambda it: int(it.stem.rpartition("_")[2]))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(str(file))) for file in files]


def error(expected: NDArray[Any], observed: NDArray[Any]) -> float:
    if expected.shape != observed.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(expected, observed) else np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], observed[~finite]):
        return np.inf
    was, now = (it[finite].astype(np.float64) for it in (expected, observed))
    largest = np.abs(was - now).max(initial=0) / max(np.abs(was).max(initial=0), 1e-30)
    return float(np.nan_to_num(largest, nan=np.inf))


def oracle(case: Path) -> str:
    """What ONNX Runtime's own Python API makes of a case."""
    graph = onnx.load(case / "model.onnx").graph
    if not all(it.type.HasField("tensor_type") for it in [*graph.input, *graph.output]):
        return "other types"
    options, largest = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(case / "model.onnx", options)
        for data_set in case.glob("test_data_set_*"):
            inputs, outputs = arrays(data_set, "input"), arrays(data_set, "output")
            if any(it.dtype.type.__module__ == "ml_dtypes" for it in inputs + outputs):
                return "other types"
            if any(it.dtype.kind == "f" and np.isnan(it).any() for it in outputs):
                return "expects NaN"
            names = [it.name for it in session.get_inputs()]
            observed = session.run(None, dict(zip(names, inputs, strict=True)))
            largest = max([largest, *map(error, outputs, observed)])
    except Exception:
        return "cannot run"
    return "agrees" if largest <= AGREES else "differs" if largest > DIFFERS else "unclear"


class Conformance:
    def __init__(self, harness: Harness, wheels: Path, sample: int | None) -> None:
        self.harness, self.wheels, self.folder = harness, wheels, harness.out / "cases"
        data = wheels / "onnx==1.17.0/onnx/backend/test/data"
        cases = sorted(case for suite in SUITES for case in (data / suite).iterdir())
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        for case in Random(17).sample(cases, sample) if sample else cases:
            (self.folder / f"{case.parent.name}.{case.name}").symlink_to(case.absolute())

    def check(self, name: str, *flags: Word) -> dict[str, Any]:
        """One command for all the cases. Gives each one's report."""
        reports = self.harness.out / name
        shutil.rmtree(reports, ignore_errors=True)
        words = [self.harness.binary, "check", self.folder, *flags, "--report", reports]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        found = {file.stem: json.loads(file.read_text()) for file in sorted(reports.iterdir())}
        finished = [it for it in found.values() if "did not finish" not in str(it["error"])]
        is_whole = len(finished) == len(list(self.folder.iterdir())) and "panic" not in done.stderr
        self.harness.expect(is_whole, f"{name}: each of {len(found)} cases has a verdict")
        return found

    def on_cpu(self) -> None:
        reports, by_oracle = self.check("cpu"), defaultdict[str, Counter[str]](Counter)
        for name, report in reports.items():
            theirs, ours = oracle(self.folder / name), VERDICTS[report["exit_code"]]
            by_oracle[theirs][ours] += 1
            wanted = {"agrees": ["pass"], "differs": ["differ"], "other types": VERDICTS.values()}
            if ours not in wanted.get(theirs, ["differ", "unsupported", "cannot run"]):
                self.harness.expect(False, f"{name}: {theirs} in Python, but here: {ours}")
            elif theirs == "differs" or (theirs, ours) == ("other types", "differ"):
                print(f"       {name} differs")
            if theirs == "other types" and ours == "pass":
                self.harness.expect(
                    holds_its_values(self.folder / name, report), f"{name} is equal"
                )
        for theirs, counts in sorted(by_oracle.items()):
            print(f"       {theirs} in Python: {dict(counts)}")
        crashed = [name for name, it in reports.items() if "'crash'" in str(it["problems"])]
        self.harness.expect(not crashed, f"the runtime crashes on none: {crashed}")

    def on_device(self, device: str, *flags: Word) -> None:
        library = next(self.wheels.glob(f"onnxruntime-{device}==*/onnxruntime/capi"))
        reports = self.check(device, "--device", device, "--ort-lib", library, *flags)
        by_operator = defaultdict[str, Counter[str]](Counter)
        for name, report in reports.items():
            nodes = onnx.load(self.folder / name / "model.onnx").graph.node
            operators = {node.op_type for node in nodes} - {"Constant"} or {"Constant"}
            operator = operators.pop() if len(operators) == 1 else "(several)"
            by_operator[operator][VERDICTS[report["exit_code"]]] += 1
        print(f"       {device}: {dict(sum(by_operator.values(), Counter[str]()))}")
        write_table(self.harness.out / f"{device}.csv", by_operator, list(VERDICTS.values()))


def holds_its_values(case: Path, report: dict[str, Any]) -> bool:
    """The Python API cannot give float8 or int4, so this decodes our outputs with ml_dtypes."""
    for result in report["results"]:
        expected = arrays(case / result["id"], "output")
        for wanted, answer in zip(expected, result["answers"].values(), strict=True):
            saved = answer["tensor"]
            if "data" in saved:
                observed = np.array(saved["data"], dtype=np.float64).reshape(saved["shape"])
            else:
                tensor = onnx.numpy_helper.from_array(wanted)
                tensor.raw_data = base64.b64decode(saved["base64"])
                observed = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            if error(wanted.astype(np.float64), observed) > AGREES:
                return False
    return True


def write_table(path: Path, by_operator: dict[str, Counter[str]], columns: Sequence[str]) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["operator", *columns])
        for name, counts in sorted(by_operator.items()):
            table.writerow([name, *(counts[it] for it in columns)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/test-conformance", description=__doc__)
    parser.add_argument("devices", nargs="*", help="cpu, webgpu or openvino [default: cpu]")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, chosen with a seed")
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the reports and the tables")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    harness = Harness(Path(os.environ["DRIFTGATE"]), arguments.out.absolute())
    conformance = Conformance(harness, arguments.wheels, arguments.sample)
    for device in arguments.devices or ["cpu"]:
        if device == "cpu":
            conformance.on_cpu()
        else:
            software = ["--allow-software-device"] if device == "webgpu" else []
            conformance.on_device(device, "--precision", "exact", *software)
    harness.finish()


if __name__ == "__main__":
    main()
