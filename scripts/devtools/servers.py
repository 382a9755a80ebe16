"""Starts the real llama-server and Ollama on loopback."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from devtools.paths import Word


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def listening(words: Sequence[Word], port: int, env: Mapping[str, str]) -> Iterator[list[Word]]:
    """Gives the flags that send a check to the server, which may still be loading."""
    log = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=log, stderr=log, env=env, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield ["--url", f"http://127.0.0.1:{port}"]
        finally:
            # Ollama's runners are its children.
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


@dataclass
class Servers:
    """`folder` has the environments that `need_servers` installs."""

    folder: Path
    threads: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))

    def program(self, name: str, environment: str = "llama-server") -> Path:
        return self.folder / environment / "bin" / name

    @contextmanager
    def llama_server(
        self, model: Path, flags: Sequence[Word], wait: int = 60
    ) -> Iterator[list[Word]]:
        port = free_port()
        words: list[Word] = [self.program("llama-server"), "--model", model, *flags]
        words += ["--host", "127.0.0.1", "--port", str(port), "--threads", str(self.threads)]
        with listening(words, port, os.environ) as url:
            yield [*url, "--wait", str(wait)]

    @contextmanager
    def ollama(self, modelfile: str, variables: Mapping[str, str]) -> Iterator[list[Word]]:
        port, program = free_port(), self.program("ollama", "ollama")
        with TemporaryDirectory() as home:
            own = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
            env, file = {**os.environ, **own, **variables}, Path(home, "Modelfile")
            file.write_text(f"{modelfile}\nPARAMETER num_thread {self.threads}\n")
            with listening([program, "serve"], port, env) as url:
                create: list[Word] = [program, "create", "it", "--file", file]
                subprocess.run(create, env=env, capture_output=True, check=True)
                yield url
