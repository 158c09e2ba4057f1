"""The chunked loss, in place of the loss of transformers' causal language models."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from ._lazy_logits import LazyLogits, lazy_linear
from ._loss import head_losses, mean_over_targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound="PreTrainedModel")


def _causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Stands in for transformers' `ForCausalLMLoss`, and leaves it the logits that have been computed already."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not (isinstance(logits, LazyLogits) and logits.recipe.is_pending()):
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        # Each position predicts the next label, and the last predicts nothing.
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    hidden = logits.recipe.hidden.flatten(end_dim=-2)  # [tokens, width]
    shift_labels = shift_labels.flatten()
    losses = head_losses(hidden, logits.recipe.head, shift_labels, ignore_index)
    if num_items_in_batch is None:
        return mean_over_targets(losses, shift_labels, ignore_index)
    return losses.sum() / num_items_in_batch


def _make_head_lazy(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Makes the head lazy for one call that has labels. It is looked up each time, as resizing replaces it."""
    head = model.get_output_embeddings()
    has_plain_head = type(head) is nn.Linear and "forward" not in vars(head)
    if has_plain_head and kwargs.get("labels") is not None:
        head.forward = partial(lazy_linear, head)


def _restore_head(model: Any, args: tuple[Any, ...], output: Any) -> None:
    head = model.get_output_embeddings()
    if getattr(head.forward, "func", None) is lazy_linear:
        del head.forward


def obstacle(model: Any) -> str | None:
    """Says why the model cannot have the chunked loss, or returns None if it can."""
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not isinstance(model, PreTrainedModel):
        return "it is not a model of transformers"
    head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    if type(head) is not nn.Linear:
        return "it has no language head" if head is None else f"its head is a {type(head).__name__}, not an nn.Linear"
    if model.loss_function not in (ForCausalLMLoss, _causal_lm_loss):
        return f"its loss is {getattr(model.loss_function, '__name__', model.loss_function)}, not ForCausalLMLoss"
    return None


def use_chunked_loss(model: Model) -> Model:
    """Makes a causal language model of transformers compute its loss without holding the logits. Returns the model.

    In a call with `labels=`, the output's `logits` are then computed only if something reads them.
    """
    reason = obstacle(model)
    if reason is not None:
        raise ValueError(
            f"{type(model).__name__} cannot have the chunked loss, as {reason}. "
            "Call tightfit.torch.chunked_cross_entropy on its hidden states"
        )
    if model.loss_function is not _causal_lm_loss:
        model.loss_function = _causal_lm_loss
        model.register_forward_pre_hook(_make_head_lazy, with_kwargs=True)
        model.register_forward_hook(_restore_head, always_call=True)
    return model
