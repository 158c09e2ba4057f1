"""Checkpointing that keeps the packed layers' products, against the same layers without it."""

import gc
import weakref

import pytest
import torch
from references import assert_near, gradients, load, move_adapters
from torch import nn
from torch.testing import assert_close

from tightfit import _native
from tightfit.torch import checkpoint, convert, use_recomputation


def block(activation=None, **options):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Linear(40, 70, bias=False), activation or nn.SiLU(), nn.Linear(70, 30), nn.Dropout(0.2), nn.Linear(30, 8)
    )
    return move_adapters(convert(layers, **options))


def results(model, call):
    """Returns the output and all gradients after two backward passes over one graph."""
    torch.manual_seed(1)
    x = torch.randn(3, 9, 40, requires_grad=True)
    model.zero_grad()
    y = call(x)
    for _ in range(2):
        y.square().sum().backward(retain_graph=True)
    return gradients(model) | {"x": x.grad, "y": y.detach()}


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU(inplace=True)])
@pytest.mark.parametrize("options", [{}, {"targets": "2"}, {"dora": True, "dropout": 0.3}, {"precision": "int8"}])
def test_recomputing_changes_no_bit(activation, options):
    model = block(activation, **options)
    assert_close(results(model, lambda x: checkpoint(model, x)), results(model, model), rtol=0, atol=0)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU(inplace=True)])
def test_bfloat16_gives_the_gradients_of_the_rounded_pass(activation):
    model = block(activation)
    for layer in (model[2], model[4]):
        layer.bias = None
    ours = results(model, lambda x: checkpoint(model, x, saved_dtype=torch.bfloat16))
    exact = results(model, model)
    for layer in (model[0], model[2], model[4]):
        layer.register_forward_hook(lambda _, inputs, y: y + (y.bfloat16().float() - y).detach())
    assert_close(ours, results(model, model), rtol=0, atol=0)
    assert not torch.equal(ours["y"], exact["y"])
    assert_near(ours, exact, share=0.02)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_a_model_runs_its_blocks_twice_and_each_product_once(fixtures, family, monkeypatch):
    model = move_adapters(convert(load(fixtures / family), dropout=0.1)).train()
    ids = torch.arange(24).view(2, 12)

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        return gradients(model)

    expected = step()
    use_recomputation(model)
    products, calls = [], []
    forward = _native.forward
    monkeypatch.setattr(_native, "forward", lambda *operands: products.append(1) or forward(*operands))
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(step(), expected, rtol=0, atol=0)
    assert len(products) == len(expected) / 2
    assert len(calls) == 2 * model.config.num_hidden_layers


@pytest.mark.parametrize("runs_backward", [False, True])
def test_inputs_are_freed_at_once_and_products_with_the_graph(runs_backward):
    model = block()
    storages = {}

    def watch(layer, inputs, y):
        storages.setdefault("input", weakref.ref(inputs[0].untyped_storage()))

    model[2].register_forward_hook(watch)
    model[1].register_forward_pre_hook(
        lambda _, inputs: storages.update(product=weakref.ref(inputs[0].untyped_storage()))
    )
    # A cycle would hold the products until the collector happened to run.
    gc.disable()
    try:
        loss = checkpoint(model, torch.ones(5, 40)).sum()
        assert storages["input"]() is None and storages["product"]() is not None
        if runs_backward:
            loss.backward()
        else:
            del loss
        assert storages["product"]() is None
    finally:
        gc.enable()


def test_what_cannot_be_recomputed_is_refused_by_name():
    with pytest.raises(ValueError, match="saved_dtype is torch.int8"):
        checkpoint(block(), torch.ones(40), saved_dtype=torch.int8)
    with pytest.raises(ValueError, match="Sequential has no blocks"):
        use_recomputation(block())
