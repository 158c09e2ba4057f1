"""The cross-entropy of a linear head, computed a tile of logits at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import require_cpu

# A tile of logits takes at most 4 MB, whatever the batch and the vocabulary.
TILE_TOKENS = 1024
TILE_CLASSES = 1024


class LogitTransform(NamedTuple):
    """What a model does to its head's output x: `inner·x`, or with a `cap`, `cap·tanh(inner·x)`."""

    inner: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> LogitTransform:
        """This transform followed by a multiplication."""
        if self.cap is None:
            return LogitTransform(self.inner * factor)
        return LogitTransform(self.inner, self.cap * factor)

    def apply(self, x: Tensor) -> Tensor:
        """Computes the logits in a way that autograd can differentiate."""
        if self.inner != 1:
            x = x * self.inner
        return x if self.cap is None else self.cap * x.tanh()

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative with respect to x, from the logits that it gave."""
        if not self.cap:
            return self.inner if self.cap is None else 0.0
        return (1 - (logits / self.cap).square()) * (self.inner * self.cap)


class Head(NamedTuple):
    """A `weight` of [classes, width], any `bias` of [classes], and what is done to their output."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


class _Tile(NamedTuple):
    """The float32 `logits` of some tokens for some classes, and those classes' `rows` of the weight."""

    tokens: slice
    classes: slice
    rows: Tensor
    logits: Tensor

    def find(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows and the columns at which the tile has its tokens' labels."""
        columns = labels[self.tokens] - self.classes.start
        (rows,) = torch.where((columns >= 0) & (columns < len(self.rows)))
        return rows, columns[rows]


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _tiles(hidden: Tensor, head: Head) -> Iterator[_Tile]:
    for classes in _slices(len(head.weight), TILE_CLASSES):
        rows = head.weight[classes].float()
        bias = None if head.bias is None else head.bias[classes].float()
        for tokens in _slices(len(hidden), TILE_TOKENS):
            logits = head.transform.apply(torch.nn.functional.linear(hidden[tokens], rows, bias))
            yield _Tile(tokens, classes, rows, logits)


class _Forward(NamedTuple):
    """Each token's loss, the logarithm of its softmax's denominator, and perhaps its loss's gradient."""

    losses: Tensor
    log_sums: Tensor
    d_hidden: Tensor | None


def _forward(hidden: Tensor, head: Head, labels: Tensor, needs_gradient: bool) -> _Forward:
    """Goes over the head once. A running maximum lets the same pass sum the hidden states' gradient."""
    # The start is finite, so that a tile whose logits are all -inf gives zeros and not NaN.
    largest = hidden.new_full((len(hidden), 1), torch.finfo(torch.float32).min)
    sums = torch.zeros_like(largest)
    label_logits = hidden.new_empty(len(hidden))
    weighted_rows = torch.zeros_like(hidden) if needs_gradient else None  # [tokens, width]
    for tile in _tiles(hidden, head):
        tokens = tile.tokens
        rows, columns = tile.find(labels)
        label_logits[tokens][rows] = tile.logits[rows, columns]
        slope = head.transform.slope(tile.logits)

        # What was summed against a lower maximum shrinks to match the new one.
        new_largest = torch.maximum(largest[tokens], tile.logits.amax(1, keepdim=True))
        shrink = (largest[tokens] - new_largest).exp()
        largest[tokens] = new_largest
        exponentials = tile.logits.sub_(new_largest).exp_()
        sums[tokens] = sums[tokens] * shrink + exponentials.sum(1, keepdim=True)
        if weighted_rows is not None:
            weighted_rows[tokens].mul_(shrink).addmm_(exponentials.mul_(slope), tile.rows)

    losses = (largest.squeeze(1) - label_logits) + sums.squeeze(1).log()
    log_sums = largest + sums.log()
    if weighted_rows is None:
        return _Forward(losses, log_sums, None)
    label_rows = head.weight[labels].float() * head.transform.slope(label_logits[:, None])
    return _Forward(losses, log_sums, weighted_rows.div_(sums).sub_(label_rows))


def _d_outputs(tile: _Tile, head: Head, labels: Tensor, log_sums: Tensor) -> Tensor:
    """The gradient of each token's loss with respect to the head's outputs in a tile."""
    slope = head.transform.slope(tile.logits)
    # A logit's gradient is its probability, less one for the label.
    d_logits = tile.logits.sub_(log_sums[tile.tokens]).exp_()
    d_logits[tile.find(labels)] -= 1
    return d_logits.mul_(slope)


class _TokenLosses(torch.autograd.Function):
    """The loss of each row of `hidden`, which is [tokens, width] in float32."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, labels: Tensor
    ) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            result = _forward(hidden, Head(weight, bias, transform), labels, needs_gradient=ctx.needs_input_grad[0])
        ctx.save_for_backward(hidden, weight, bias, labels, result.log_sums, result.d_hidden)
        ctx.transform = transform
        return result.losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, log_sums, d_hidden = ctx.saved_tensors
        d_losses = d_losses[:, None]
        if d_hidden is not None:
            d_hidden = d_hidden * d_losses
        d_weight = hidden.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        d_bias = hidden.new_zeros(bias.shape) if ctx.needs_input_grad[2] else None

        # Only a head that is trained costs a second pass.
        if d_weight is None and d_bias is None:
            return d_hidden, None, None, None, None
        head = Head(weight, bias, ctx.transform)
        with torch.autocast("cpu", enabled=False):
            for tile in _tiles(hidden, head):
                d_outputs = _d_outputs(tile, head, labels, log_sums).mul_(d_losses[tile.tokens])
                if d_weight is not None:
                    d_weight[tile.classes].addmm_(d_outputs.T, hidden[tile.tokens])
                if d_bias is not None:
                    d_bias[tile.classes] += d_outputs.sum(0)
        return d_hidden, d_weight, d_bias, None, None


def _check_shapes(hidden: Tensor, head: Head, labels: Tensor) -> None:
    require_cpu(hidden, "the hidden state")
    require_cpu(head.weight, "the head")
    if head.weight.ndim != 2 or hidden.shape[-1:] != head.weight.shape[1:]:
        raise ValueError(
            f"the hidden state is {list(hidden.shape)} and the weight {list(head.weight.shape)}, "
            "but they must be [..., width] and [classes, width]"
        )
    if head.bias is not None and head.bias.shape != head.weight.shape[:1]:
        raise ValueError(f"the bias is {list(head.bias.shape)}, but the head has {len(head.weight)} classes")
    if labels.dtype != torch.int64 or labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"the labels are {labels.dtype} {list(labels.shape)}, but must be torch.int64 {list(hidden.shape[:-1])}"
        )


def head_losses(hidden: Tensor, head: Head, labels: Tensor, ignore_index: int) -> Tensor:
    """Returns the loss at each label, in float32. Ignored labels have a loss of 0, and never go through the head."""
    _check_shapes(hidden, head, labels)
    is_target = labels != ignore_index
    targets = labels[is_target]
    outside = targets[(targets < 0) | (targets >= len(head.weight))]
    if len(outside):
        raise ValueError(
            f"a label is {int(outside[0])}, but the head has {len(head.weight)} classes "
            f"and ignore_index is {ignore_index}"
        )
    losses: Tensor = _TokenLosses.apply(hidden[is_target].float(), *head, targets)
    return losses.new_zeros(labels.shape).masked_scatter(is_target, losses)


def mean_over_targets(losses: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Averages as `cross_entropy` does: with no targets, the mean is NaN and its gradients are zeros."""
    return losses.sum() / (labels != ignore_index).sum()


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Computes `cross_entropy(linear(hidden, weight, bias), labels)` in float32, without holding the logits.

    `hidden` is [..., width] and `labels` is [...]; nothing is shifted. The logits are multiplied by `scale`, and with a
    `softcap` they then become `softcap·tanh(logits / softcap)`.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}, but must be finite")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be finite and above 0")
    transform = LogitTransform(scale) if softcap is None else LogitTransform(scale / softcap, softcap)
    losses = head_losses(hidden, Head(weight, bias, transform), labels, ignore_index)
    if reduction == "mean":
        return mean_over_targets(losses, labels, ignore_index)
    return losses.sum() if reduction == "sum" else losses
