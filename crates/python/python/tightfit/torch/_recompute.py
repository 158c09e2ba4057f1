"""Checkpointing that keeps the products of packed layers, and recomputes only what lies between them.

The products take nearly all of a block's time, but their results are only half of what autograd would save. So the
forward pass records them, and when PyTorch runs the block again, each layer gives its recorded result at no cost.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound="PreTrainedModel")


class Product(NamedTuple):
    """A packed layer's output, and whatever else its backward pass needs apart from its input."""

    y: Tensor
    saved: Tensor | None = None


class _Entry(NamedTuple):
    """A recorded product. `version` is its output's count of changes in place, when it was recorded."""

    product: Product
    version: int


class _Pass:
    """A context in which packed layers compute their products. This one computes each as it is."""

    def __enter__(self) -> None:
        _state.passes.append(self)

    def __exit__(self, *exception: object) -> None:
        _state.passes.pop()

    def run(self, compute: Callable[[], Product]) -> Product:
        return compute()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.passes = [_Pass()]


_state = _ThreadState()


class _Recording(_Pass):
    """A block's forward pass, which keeps each product's output in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.entries: list[_Entry] = []

    def run(self, compute: Callable[[], Product]) -> Product:
        y, saved = compute()
        kept = y.to(self.dtype)
        # The block goes on from the rounded values, so that running it again gives the same bits.
        if kept is not y:
            y.copy_(kept)
        # Without `detach`, the entry would hold the graph that holds the entry.
        self.entries.append(_Entry(Product(kept.detach(), saved), kept._version))
        return Product(y, saved)


class _Replay(_Pass):
    """A later pass over the block, which asks for the same products in the same order."""

    def __init__(self, recording: _Recording) -> None:
        self.recording = recording

    def __enter__(self) -> None:
        # A retained graph is replayed once for each backward pass.
        self.remaining = iter(self.recording.entries)
        super().__enter__()

    def run(self, compute: Callable[[], Product]) -> Product:
        entry = next(self.remaining, None)
        if entry is None:
            raise RuntimeError("a checkpointed function called more packed layers when it was run again")
        y, saved = entry.product
        if y._version != entry.version:
            # The block changed the output in place, as `ReLU(inplace=True)` does. Rounded outputs are copies, and safe.
            return compute()
        return Product(y.detach().float(), saved)


def compute_or_replay(compute: Callable[[], Product]) -> Product:
    """Calls `compute`, unless a checkpointed block is being run again and has its result already."""
    return _state.passes[-1].run(compute)


def _contexts(dtype: torch.dtype) -> tuple[_Recording, _Replay]:
    recording = _Recording(dtype)
    return recording, _Replay(recording)


def checkpoint_options(saved_dtype: torch.dtype) -> dict[str, Any]:
    """The keywords that make `torch.utils.checkpoint.checkpoint` keep the products in `saved_dtype`."""
    if saved_dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"saved_dtype is {saved_dtype!r}, but must be torch.float32 or torch.bfloat16")
    return {"use_reentrant": False, "context_fn": partial(_contexts, saved_dtype)}


def checkpoint(
    function: Callable[..., Any], *args: Any, saved_dtype: torch.dtype = torch.float32, **kwargs: Any
) -> Any:
    """Calls `function` as `torch.utils.checkpoint.checkpoint` does, but computes no packed layer's product twice.

    The products' outputs are kept in `saved_dtype`. In bfloat16 they take half the memory, and are rounded in the
    forward pass too.
    """
    return torch.utils.checkpoint.checkpoint(function, *args, **checkpoint_options(saved_dtype), **kwargs)


def use_recomputation(model: Model, *, saved_dtype: torch.dtype = torch.float32) -> Model:
    """Runs each block of a converted transformers model under `checkpoint` while it trains. Returns the model.

    It takes the place of the model's own activation checkpointing, and whichever is turned on last applies.
    """
    options = checkpoint_options(saved_dtype)
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise ValueError(
            f"{type(model).__name__} has no blocks that transformers can checkpoint. "
            "Call its blocks through tightfit.torch.checkpoint"
        )
    model.activation_checkpointing_enable(options)
    # Only reentrant checkpoints need a gradient for the embeddings' output, and its hook cannot be pickled.
    model.disable_input_require_grads()  # type: ignore[no-untyped-call]
    return model
