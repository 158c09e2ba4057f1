"""`AdamW4bit` against PyTorch's AdamW, with its schedulers and checkpoints."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.testing import assert_close

from tightfit.torch import AdamW4bit


def parameters(dtype=torch.float32):
    """Makes two matrices whose moments are packed, of which one is not contiguous, and three small tensors."""
    torch.manual_seed(0)
    tensors = torch.randn(80, 64), torch.randn(64, 90).T, torch.randn(7), torch.randn(()), torch.randn(3)
    return [torch.nn.Parameter(tensor.to(dtype)) for tensor in tensors]


def groups(tensors):
    return [{"params": tensors[:2]}, {"params": tensors[2:], "weight_decay": 0.0, "eps": 1e-3}]


def values(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train(optimizer, tensors, steps, scheduler=None):
    """Takes steps on a loss that leaves the last tensor without a gradient, and returns all of the values."""

    def closure():
        optimizer.zero_grad()
        loss = sum(tensor.float().square().sum() for tensor in tensors[:-1])
        loss.backward()
        return loss

    for _ in range(steps):
        assert optimizer.step(closure) > 0
        if scheduler:
            scheduler.step()
    return values(tensors)


def test_groups_and_schedulers_give_pytorchs_steps():
    def run(make, **options):
        tensors = parameters()
        optimizer = make(groups(tensors), weight_decay=0.2, **options)
        # It changes the first beta as well as the rate.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total_steps=12)
        return train(optimizer, tensors, 10, scheduler), optimizer

    start = values(parameters())
    expected, _ = run(torch.optim.AdamW)
    exact, _ = run(AdamW4bit, bits=32)
    assert_close(exact, expected, rtol=0, atol=2e-6)
    packed, optimizer = run(AdamW4bit)
    assert (packed - expected).norm() < 0.25 * (start - expected).norm()
    # Each of the two small tensors with a gradient has a line of sixteen 32-bit moments.
    assert optimizer.state_bytes < 1.1 * (80 * 64 + 64 * 90) + 2 * 16 * 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saved_state_goes_on_bit_for_bit(dtype):
    tensors = parameters(dtype)
    optimizer = AdamW4bit(groups(tensors), lr=0.01)
    train(optimizer, tensors, 3)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    cloned, cloned_tensors = copy.deepcopy((optimizer, tensors))
    resumed_tensors = copy.deepcopy(tensors)
    resumed = AdamW4bit(groups(resumed_tensors), bits=8)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    expected = train(optimizer, tensors, 3)
    assert torch.equal(train(resumed, resumed_tensors, 3), expected)
    assert torch.equal(train(cloned, cloned_tensors, 3), expected)
    assert resumed.state_dict()["state"][0]["step"] == 6


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("bits", "flatten"), [(4, False), (4, True), (8, False), (32, False)])
def test_a_distributed_checkpoint_resumes_bit_for_bit(tmp_path, bits, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def start(**settings):
        model = torch.nn.ParameterList(tensor.detach().contiguous() for tensor in parameters()[:-1])
        return model, AdamW4bit(model, bits=bits, **settings)

    def state(model, optimizer):
        model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
        return {"model": model_state, "optimizer": optimizer_state}

    def train_all(optimizer, model, steps):
        # The extra tensor is the one that `train` leaves without a gradient.
        return train(optimizer, [*model, torch.ones(1)], steps)

    # Each of these settings takes more digits in the state's header than a new optimizer's does.
    model, optimizer = start(lr=1 / 300, betas=(8 / 9, 98 / 99), eps=1e-8 / 3, weight_decay=1 / 70, seed=2**63 - 1)
    train_all(optimizer, model, 12)
    dcp.save(state(model, optimizer), checkpoint_id=tmp_path)
    resumed_model, resumed = start()
    loaded = state(resumed_model, resumed)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        resumed_model, resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"], options=options
    )
    assert torch.equal(train_all(resumed, resumed_model, 3), train_all(optimizer, model, 3))


def test_other_state_is_refused():
    tensors = parameters()
    optimizer = AdamW4bit(tensors)
    train(optimizer, tensors, 1)
    with pytest.raises(ValueError, match="5120 values, not 3"):
        AdamW4bit(tensors[::-1]).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="another optimizer"):
        optimizer.load_state_dict(torch.optim.AdamW(tensors).state_dict())


def test_a_bad_step_changes_nothing():
    tensors = parameters()
    optimizer = AdamW4bit(zip("abcde", tensors, strict=True))
    before = train(optimizer, tensors, 1)
    tensors[2].grad[3] = torch.inf
    with pytest.raises(FloatingPointError, match="gradient of c"):
        optimizer.step()
    assert torch.equal(values(tensors), before)
    assert optimizer.state_dict()["state"][0]["step"] == 1


def test_a_graph_notices_a_step():
    tensors = parameters()
    stale = tensors[0].square().sum()
    train(AdamW4bit(tensors), tensors, 1)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_what_it_cannot_update_is_refused_by_name():
    for options, words in [({"lr": -1}, "lr"), ({"betas": (0.9, 1)}, "betas"), ({"bits": 16}, "bits")]:
        with pytest.raises(ValueError, match=words):
            AdamW4bit(parameters(), **options)
    for tensor, words in [(torch.ones(2, dtype=torch.float16), "float16"), (torch.ones(2, device="meta"), "CPU only")]:
        tensor.grad = torch.ones_like(tensor)
        with pytest.raises((TypeError, ValueError), match=words):
            AdamW4bit([tensor]).step()
