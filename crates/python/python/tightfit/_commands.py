"""The commands as functions. Each runs in a process of its own, so that a budget counts that job alone."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, overload

from ._packed import PackedTensor, Quant, Symmetry

if TYPE_CHECKING:
    from ._packed import Array, BlockSize

Path = str | os.PathLike[str]

_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv.pop(1))
from tightfit.__main__ import {0}
sys.exit({0}())
"""
_BAD_USAGE, _WILL_NOT_FIT = 2, 3
_REPEATED = ("data", "eval-data", "template-option")


class Error(RuntimeError):
    """A command failed."""


class UsageError(Error, ValueError):
    """An option is unknown, or its value makes no sense."""


class WillNotFit(Error):
    """The job needs more memory than there is. `plan` has the remedies."""

    def __init__(self, message: str, plan: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.plan = plan or {}


def _word(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={item}" for name, item in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _command_line(entry: str, *words: str) -> list[str]:
    return [sys.executable, "-c", _PROGRAM.format(entry), json.dumps(list(map(str, sys.path))), *words]


def _flag(name: str, is_on: bool, has_config: bool) -> list[str]:
    """Leaving a flag out turns it off, unless a config file turns it on."""
    if is_on:
        return [f"--{name}"]
    return [f"--{name}=false"] if has_config else []


def _switch(name: str, is_on: bool, usage: str, has_config: bool) -> list[str]:
    """An option that takes on and off, a flag, or its `--no-` form, whichever the command has."""
    takes_value = {option: bool(value) for option, value in re.findall(r"^ +--([\w-]+)( <)?", usage, re.MULTILINE)}
    if takes_value.get(name):
        return [f"--{name}={'on' if is_on else 'off'}"]
    if name in takes_value:
        return _flag(name, is_on, has_config)
    if f"no-{name}" in takes_value:
        return _flag(f"no-{name}", not is_on, has_config)
    # The command refuses it, and names any similar option.
    return [f"--{name}"]


def _words(name: str, value: object) -> list[str]:
    """An option's value, or its values if it is one that is repeated. Those may hold commas."""
    if name == "template-option" and isinstance(value, Mapping):
        return [f"{key}={json.dumps(item)}" for key, item in value.items()]
    if name in _REPEATED and isinstance(value, Iterable) and not isinstance(value, str):
        return [_word(item) for item in value]
    return [_word(value)]


def _flags(command: str, options: Mapping[str, object]) -> list[str]:
    flags, usage = [], ""
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            usage = usage or subprocess.check_output(_command_line("main", command, "--help"), encoding="utf-8")
            flags += _switch(name, value, usage, has_config=options.get("config") is not None)
        elif value is not None:
            flags += [f"--{name}={word}" for word in _words(name, value)]
    return flags


@contextmanager
def _postponing_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGTERM, and ends this process only afterwards, so that a restart finds the run saved."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = threading.Event()

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        received.set()
        stop()

    signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)


def _relay(lines: IO[str]) -> str:
    """Passes progress on to `sys.stderr`, which a notebook shows. Returns any error's message."""
    for line in lines:
        if line.startswith("error: "):
            return (line.removeprefix("error: ") + lines.read()).split("\n\nUsage:")[0].split("\n\nFor more")[0].strip()
        print(line, end="", file=sys.stderr, flush=True)
    return ""


def _run(command: str, model: Path | None, options: Mapping[str, object]) -> dict[str, Any]:
    words = [command, "--json", *_flags(command, options), *([] if model is None else ["--", os.fspath(model)])]
    with tempfile.TemporaryFile() as output:
        # In a session of its own, Ctrl-C reaches it once, through stdin. A second signal would cut its saving short.
        with subprocess.Popen(
            _command_line("main_for_caller", *words),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        ) as process:
            assert process.stdin and process.stderr
            try:
                with _postponing_sigterm(process.stdin.close):
                    message, code = _relay(process.stderr), process.wait()
            except KeyboardInterrupt:
                process.stdin.close()
                print(_relay(process.stderr), file=sys.stderr)
                process.wait()
                raise
        output.seek(0)
        result: dict[str, Any] = json.loads(output.read() or "{}")
    if code == _WILL_NOT_FIT:
        raise WillNotFit(message, result)
    if code != 0:
        raise (UsageError if code == _BAD_USAGE else Error)(message or f"tightfit {command} ended with code {code}")
    return result


def plan(model: Path, **options: object) -> dict[str, Any]:
    """The memory that a job needs, as `tightfit plan --json` gives it, whether or not it fits.

    Options are the command's, with underscores: `plan("7B", method="qlora", seq_len=2048, budget="8GB")`.
    """
    try:
        return _run("plan", model, options)
    except WillNotFit as error:
        return error.plan


def train(
    model: Path | None = None, data: Path | Iterable[Path] | None = None, out: Path | None = None, **options: object
) -> dict[str, Any]:
    """Fine-tunes a model, and returns what `tightfit train --json` prints. `config=` may stand for any argument.

    Under `torchrun` every rank must call it, and all but rank 0 get an empty result.
    """
    return _run("train", model, {"data": data, "out": out, **options})


@overload
def quantize(source: Path, out: Path, **options: object) -> dict[str, Any]: ...


@overload
def quantize(
    source: Array,
    *,
    quant: Quant = ...,
    block_size: BlockSize | None = ...,
    symmetry: Symmetry | None = ...,
    no_double_quant: bool = ...,
) -> PackedTensor: ...


def quantize(source: Any, out: Path | None = None, **options: Any) -> dict[str, Any] | PackedTensor:
    """Writes a quantized copy of a model into `out`, as `tightfit quantize` does; or packs an array or a tensor."""
    if isinstance(source, str | os.PathLike):
        return _run("quantize", source, {"out": out, **options})
    if out is not None:
        raise UsageError("`out` is the folder for a model. A packed array is returned")
    return PackedTensor.pack(source, **options)
