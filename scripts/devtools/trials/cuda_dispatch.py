"""On the stand-in for CUDA, hold what driftgate reports to the kernels that llama.cpp launches."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from devtools.paths import CAUSAL, Word
from devtools.trials.cuda import AGAINST_PYTORCH, DECODER, KERNEL_SETTINGS, CudaChecks
from devtools.trials.devices import FEW
from devtools.trials.harness import Result

# Tensor cores, sums in 16 bits, quantized activations, and flash attention.
REDUCED_KERNEL = r"mul_mat_f(?:_ids)?<|mul_mat_vec_f<__half, __half|mul_mat_(?:vec_)?q<|flash_attn"


@dataclass
class DispatchChecks:
    cuda: CudaChecks

    def all(self) -> None:
        steps = [self.kernels, self.logit_rows, self.graphs, self.streamed_weights]
        self.cuda.harness.attempt(*steps)

    def launches(
        self, name: str, model: Path, precision: str, *more: Word, env: Mapping[str, str] = {}
    ) -> tuple[Result, str]:
        """The run, and the names of what it launched."""
        log = self.cuda.work / "launches.log"
        log.write_text("")
        env = {**env, "DRY_CUDA_LOG": str(log)}
        run = self.cuda.on_gpu(f"dispatch/{name}", model, precision, *more, env=env)
        return run, subprocess.check_output(["c++filt"], input=log.read_text(), text=True)

    def expect(self, holds: bool, claim: str, run: Result) -> None:
        """Answers that nothing computed must never pass."""
        self.cuda.harness.judge(holds and run.code == 1, claim, run)

    def kernels(self) -> None:
        for kind in self.cuda.weight_types():
            package, against = self.cuda.with_weights(kind)
            for setting in KERNEL_SETTINGS:
                name = f"{kind}-{setting.replace('=', '-')}"
                run, launched = self.launches(name, package, "exact", *against, "--set", setting)
                reduced = sorted({it.rstrip("<") for it in re.findall(REDUCED_KERNEL, launched)})
                said = "partly exact" if run.partly_exact else "exact"
                claim = f"{kind} with {setting} is {said}, and launches {reduced or 'float32'}"
                self.expect(bool(run.partly_exact) or not reduced, claim, run)

    def logit_rows(self) -> None:
        package, against = self.cuda.with_weights("f16")
        run, launched = self.launches("f16", package, "exact", *against)
        advised = "__half, __half" in launched and "logit_rows=32" in (run.partly_exact or "")
        self.expect(advised, "F16 sums its last layer in 16 bits, and logit_rows is advised", run)
        run, launched = self.launches(
            "f16-rows", package, "exact", *against, "--set", "logit_rows=32"
        )
        fixed = run.partly_exact is None and "mul_mat" not in launched
        self.expect(fixed, "logit_rows=32 leaves every matmul to cuBLAS", run)

    def graphs(self) -> None:
        inherited = {"GGML_CUDA_DISABLE_GRAPHS": "1"}
        cases: list[tuple[str, list[str], dict[str, str], bool]] = [
            ("fast", [], {}, True),
            ("fast", ["--set", "cuda_graphs=off"], {}, False),
            ("fast", [], inherited, False),
            ("fast", ["--set", "cuda_graphs=on"], inherited, True),
            ("exact", [], {}, False),
            ("exact", ["--set", "cuda_graphs=on"], {}, True),
        ]
        for precision, flags, env, uses in cases:
            run, launched = self.launches(
                "graphs", DECODER, precision, *AGAINST_PYTORCH, *flags, env=env
            )
            claim = f"{precision} {flags} under {env} launches {'a' if uses else 'no'} CUDA graph"
            self.expect(("cudaGraphLaunch" in launched) == uses, claim, run)
        run, _ = self.launches(
            "crash", DECODER, "fast", *AGAINST_PYTORCH, env={"DRY_CUDA_BREAK_GRAPHS": "1"}
        )
        named = all(it in run.text for it in ("illegal instruction", "--set cuda_graphs=off"))
        self.cuda.harness.judge(
            run.code == 5 and named, "a crash in a graph is exit 5, and names them", run
        )

    def streamed_weights(self) -> None:
        """In a large batch, a layer left on the CPU computes on the GPU, from copies."""
        run, _ = self.launches("streamed", CAUSAL, "fast", *FEW, "--set", "gpu_layers=3")
        matmuls = {(it["role"], it["device"]) for it in run.nodes if it["op"] == "MUL_MAT"}
        found = run.code == 3 and ("weights", "CPU") in matmuls and ("work", "CPU") not in matmuls
        self.cuda.harness.judge(found, "streamed weights fail, with every matmul on the GPU", run)
