"""The commands as functions. Each takes the command's options with underscores, and returns what `--json` prints.

All but `plan` and `devices` take two more keywords. `on_event` is called with each event in place of drawing
progress, and the job waits until it returns. Once `stop` is set, the job stops at its next event and raises `Stopped`.
"""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, overload

from ._errors import UsageError
from ._options import (
    EvalOptions,
    ExportOptions,
    GenerateOptions,
    Path,
    Paths,
    PlanOptions,
    QuantizeOptions,
    TrainOptions,
)
from ._packed import PackedTensor, Quant, Symmetry
from ._process import EventHandler, run

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._packed import Array, BlockSize


def plan(
    model: Path | None = None, *, list_devices: bool = False, list_models: bool = False, **options: Unpack[PlanOptions]
) -> dict[str, Any]:
    """The memory that a job needs, whether or not it fits: `plan("7B", method="qlora", seq_len=2048, budget="8GB")`.

    With no model, its `models` are the plans of the built-in models that fit, the largest first.
    """
    if list_devices:
        return run("list_devices", {})
    if list_models:
        return run("list_models", {})
    if model is None:
        return run("largest_models", options)
    return run("plan", {"model": model, **options})


def devices() -> dict[str, Any]:
    """This machine's GPUs, as `devices`. A job's `device` option takes the `number` of one."""
    return run("devices", {})


def train(
    model: Path | None = None,
    data: Paths | None = None,
    out: Path | None = None,
    *,
    on_event: EventHandler | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[TrainOptions],
) -> dict[str, Any]:
    """Fine-tunes a model. A `config` file may stand for any argument.

    Under `torchrun` every rank must call it, and all but rank 0 get an empty result.
    """
    return run("train", {"model": model, "data": data, "out": out, **options}, on_event, stop)


def evaluate(
    model: Path,
    data: Paths | None = None,
    *,
    on_event: EventHandler | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[EvalOptions],
) -> dict[str, Any]:
    """Measures a model's loss and accuracy on `data`, or else on the rows that its run held out.

    With `others`, the result's `models` are those of `model` and of each other one, with the rows that it won or lost.
    """
    return run("evaluate", {"model": model, "data": data, **options}, on_event, stop)


def generate(
    model: Path,
    prompt: str | None = None,
    *,
    on_event: EventHandler | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[GenerateOptions],
) -> dict[str, Any]:
    """Answers a prompt, or writes an answer to every row of `data` into the file `out`."""
    return run("generate", {"model": model, "prompt": prompt, **options}, on_event, stop)


def export(
    model: Path,
    out: Path,
    *,
    on_event: EventHandler | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[ExportOptions],
) -> dict[str, Any]:
    """Writes a fine-tuned model as GGUF if `out` ends in `.gguf`, and otherwise as a Hugging Face folder."""
    return run("export", {"model": model, "out": out, **options}, on_event, stop)


@overload
def quantize(
    source: Path,
    out: Path,
    *,
    on_event: EventHandler | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[QuantizeOptions],
) -> dict[str, Any]: ...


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
        on_event = options.pop("on_event", None)
        stop = options.pop("stop", None)
        return run("quantize", {"model": source, "out": out, **options}, on_event, stop)
    if out is not None:
        raise UsageError("`out` is the folder for a model. A packed array is returned")
    return PackedTensor.pack(source, **options)
