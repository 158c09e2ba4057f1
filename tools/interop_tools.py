"""Runs tightfit, llama.cpp and Ollama for the checks. The servers listen only on the loopback address."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

REPOSITORY = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require_close(what: str, ours: Any, theirs: Any, tolerance: float) -> None:
    difference = (torch.as_tensor(ours).double() - torch.as_tensor(theirs).double()).abs().max().item()
    print(f"   {what}: {difference:.1e}", flush=True)
    # Written this way round, the test also fails on NaN.
    if not difference <= tolerance:
        raise AssertionError(f"{what} differs by {difference}, more than {tolerance}")


def require_equal(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise AssertionError(f"{what}: {ours!r} against {theirs!r}")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@dataclass
class Server:
    """A server that the checks have started."""

    port: int

    def ask(self, path: str, body: Any = None) -> Any:
        """Posts `body` as JSON, or sends a GET if there is none, and returns the JSON of the response."""
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=300) as response:
            return json.load(response)

    def wait_until_ready(self, health_path: str, process: subprocess.Popen[bytes]) -> None:
        """Returns once the server answers. Raises `OSError` if its process ends first, or takes two minutes."""
        deadline = time.monotonic() + 120
        while True:
            try:
                self.ask(health_path)
                return
            except OSError:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)


@dataclass
class Tools:
    """The programs that a check runs, and the temporary folder that it runs them in."""

    xtask: Path
    llama_cpp: Path
    ollama: Path
    folder: Path

    def run(self, *command: object, **environment: str) -> str:
        """Runs a program to its end, and returns its output."""
        words = [str(word) for word in command]
        done = subprocess.run(words, capture_output=True, text=True, cwd=self.folder, env=os.environ | environment)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(words)}: {done.stderr}")
        return done.stdout

    def tightfit(self, words: str, *more: object) -> Any:
        """Runs a tightfit command, and returns its JSON. `words` is split at spaces, and `more` is passed as it is."""
        store = str(self.folder / ".ollama/models")
        return json.loads(self.run(self.xtask, "tightfit", *words.split(), *more, "--json", OLLAMA_MODELS=store))

    def logits(self, model: object, adapter: object, tokens: list[int]) -> torch.Tensor:
        """tightfit's logits for one row, with the shape [tokens, vocabulary]."""
        text = self.run(self.xtask, "logits", model, "--adapter", adapter, "--tokens", ",".join(map(str, tokens)))
        return torch.tensor(json.loads(text))

    @contextmanager
    def serving(self, command: list[object], server: Server, health: str, **environment: str) -> Iterator[Server]:
        """Runs a server until the block ends. A failed request raises an error with the end of the server's log."""
        log = self.folder / f"server-{server.port}.log"
        with log.open("w") as out:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdout=out, stderr=out, cwd=self.folder, env=os.environ | environment)
        try:
            server.wait_until_ready(health, process)
            yield server
        except OSError as error:
            raise RuntimeError(log.read_text(errors="replace")[-4000:]) from error
        finally:
            process.terminate()
            process.wait()

    @contextmanager
    def llama_server(self, *arguments: object) -> Iterator[Server]:
        server = Server(free_port())
        address = ["--host", "127.0.0.1", "--port", server.port]
        # With these settings, attention is computed in f32 and without approximation.
        exact_attention = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
        settings = ["--offline", "--jinja", "--parallel", 1, "--ctx-size", 512]
        command = [self.llama_cpp / "llama-server", *address, *settings, *exact_attention, *arguments]
        with self.serving(command, server, "/health"):
            yield server

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Changes to the check's folder, so that PEFT finds a base that an adapter names by a relative path."""
        before = Path.cwd()
        os.chdir(self.folder)
        try:
            yield
        finally:
            os.chdir(before)

    def ollama_settings(self, server: Server) -> dict[str, str]:
        return {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(self.folder)}

    @contextmanager
    def ollama_serving(self) -> Iterator[Server]:
        server = Server(free_port())
        with self.serving([self.ollama / "ollama", "serve"], server, "/api/version", **self.ollama_settings(server)):
            yield server

    def ollama_create(self, server: Server, name: str, modelfile: str) -> None:
        self.run(self.ollama / "ollama", "create", name, "-f", modelfile, **self.ollama_settings(server))
