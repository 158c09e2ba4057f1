"""The commands as functions. Each runs in a process of its own, so that a budget counts that job alone."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING, Any, overload

from ._distributed import CALL_VARIABLE
from ._packed import PackedTensor, Quant, Symmetry

if TYPE_CHECKING:
    from ._packed import Array, BlockSize

Path = str | os.PathLike[str]

_PROGRAM = """
import json, sys
sys.path[:] = json.loads(sys.argv.pop(1))
from tightfit.__main__ import main_for_caller
sys.exit(main_for_caller())
"""
_BAD_USAGE, _WILL_NOT_FIT = 2, 3
_trainings = itertools.count(1)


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


def _flags(options: Mapping[str, object]) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in options.items()}
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    return [f"--{name}" if value is True else f"--{name}={_word(value)}" for name, value in given.items()]


def _relay(lines: IO[str]) -> str:
    """Passes progress on to `sys.stderr`, which a notebook shows. Returns any error's message."""
    for line in lines:
        if line.startswith("error: "):
            return (line.removeprefix("error: ") + lines.read()).split("\n\nUsage:")[0].split("\n\nFor more")[0].strip()
        print(line, end="", file=sys.stderr, flush=True)
    return ""


def _run(command: str, model: Path | None, options: Mapping[str, object]) -> dict[str, Any]:
    program = [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path)))]
    words = [command, "--json", *_flags(options), *([] if model is None else ["--", os.fspath(model)])]
    environment = os.environ | ({CALL_VARIABLE: str(next(_trainings))} if command == "train" else {})
    with tempfile.TemporaryFile() as output:
        # In a session of its own, Ctrl-C reaches it once, through stdin. A second signal would cut its saving short.
        with subprocess.Popen(
            program + words,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdin and process.stderr
            try:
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
    model: Path | None = None, data: Path | None = None, out: Path | None = None, **options: object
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
