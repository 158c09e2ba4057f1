"""Running tightfit, llama.cpp and Ollama for the checks. Servers listen on the loopback address only."""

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
    port: int

    def ask(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return json.load(response)


@dataclass
class Tools:
    xtask: Path
    llama_cpp: Path
    ollama: Path
    folder: Path

    def run(self, *command: object, **environment: str) -> str:
        words = [str(word) for word in command]
        done = subprocess.run(words, capture_output=True, text=True, cwd=self.folder, env=os.environ | environment)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(words)}: {done.stderr}")
        return done.stdout

    def tightfit(self, words: str, *more: object) -> Any:
        return json.loads(self.run(self.xtask, "tightfit", *words.split(), *more, "--json"))

    def logits(self, model: object, adapter: object, tokens: list[int]) -> torch.Tensor:
        text = self.run(self.xtask, "logits", model, "--adapter", adapter, "--tokens", ",".join(map(str, tokens)))
        return torch.tensor(json.loads(text))

    @contextmanager
    def serving(self, command: list[object], server: Server, health: str, **environment: str) -> Iterator[Server]:
        log = self.folder / f"server-{server.port}.log"
        with log.open("w") as out:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdout=out, stderr=out, cwd=self.folder, env=os.environ | environment)
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    server.ask(health)
                    break
                except OSError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)
            yield server
        except OSError as error:
            raise RuntimeError(log.read_text(errors="replace")[-4000:]) from error
        finally:
            process.terminate()
            process.wait()

    @contextmanager
    def llama_server(self, *arguments: object) -> Iterator[Server]:
        server = Server(free_port())
        command = [
            self.llama_cpp / "llama-server",
            "--host",
            "127.0.0.1",
            "--port",
            server.port,
            "--offline",
            "--jinja",
        ]
        exact = [
            "--parallel",
            1,
            "--ctx-size",
            512,
            "--flash-attn",
            "off",
            "--cache-type-k",
            "f32",
            "--cache-type-v",
            "f32",
        ]
        with self.serving([*command, *exact, *arguments], server, "/health"):
            yield server

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Makes the check's folder the working one, as an adapter names its base as the user typed it."""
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
