"""`QLoRALinear` against dense autograd on its decoded weight."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tightfit
from tightfit.torch import QLoRALinear


def trained(outputs, inputs, quant="nf4", **options):
    """Makes a layer with a bias, whose adapter has moved away from its start."""
    torch.manual_seed(0)
    layer = QLoRALinear(tightfit.quantize(torch.randn(outputs, inputs), quant=quant), torch.randn(outputs), **options)
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 3
    return layer


def dense(layer, x, kept=None):
    """Applies PEFT's formulas to the dequantized weight. `kept` is x after dropout."""
    if kept is None:
        kept = x
    weight = layer.dequantize()
    merged = weight + layer.scale * layer.lora_B @ layer.lora_A if layer.rank else weight
    if layer.lora_magnitude_vector is not None:
        merged = merged * (layer.lora_magnitude_vector / merged.norm(dim=1).detach())[:, None]
    return (x - kept) @ weight.T + kept @ merged.T + layer.bias


def random_transposed(shape, **options):
    """Makes a random tensor of `shape` whose axes lie in memory in the reverse order."""
    return torch.randn(shape[::-1], **options).permute(*reversed(range(len(shape))))


def assert_same_gradients(layer, x, ours, theirs):
    inputs = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    dy = random_transposed(ours.shape)
    expected = torch.autograd.grad(theirs, inputs, dy)
    # A retained graph must give the same gradients a second time.
    for _ in range(2):
        actual = torch.autograd.grad(ours, inputs, dy, retain_graph=True)
        for one, other in zip((ours, *actual), (theirs, *expected), strict=True):
            assert_close(one, other, rtol=0, atol=2e-5 * other.abs().max().item())


@pytest.mark.parametrize("options", [{"rank": 0}, {"rank": 5}, {"rank": 3, "dora": True}])
def test_int8_rounds_the_frozen_product_in_both_passes(options):
    layer = trained(70, 130, precision="int8", **options)
    x = torch.randn(20, 130, requires_grad=True)
    dy = torch.randn(20, 70)
    rounded, exact = ((y, *torch.autograd.grad(y, x, dy)) for y in (layer(x), dense(layer, x)))
    for one, other in zip(rounded, exact, strict=True):
        assert 1e-4 < (one - other).norm() / other.norm() < 0.02


def test_the_precision_is_checked_before_anything_changes():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    with pytest.raises(ValueError, match="must be f32, bf16, int8"):
        tightfit.torch.convert(model, precision="int4")
    assert [layer.precision for layer in tightfit.torch.convert(model, targets="0", precision="int8")] == ["int8"] * 2


@pytest.mark.parametrize("options", [{"rank": 0}, {"rank": 5, "rslora": True}, {"rank": 3, "dora": True}])
@pytest.mark.parametrize("quant", ["nf4", "fp4", "int4", "int8"])
@pytest.mark.parametrize("shape", [(37,), (3, 64), (2, 29, 300)])
def test_every_gradient_matches_dense_autograd(options, quant, shape):
    layer = trained(70, shape[-1], quant, **options)
    layer.bias.requires_grad_()
    x = random_transposed(shape, requires_grad=True)
    assert_same_gradients(layer, x, layer(x), dense(layer, x))


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_has_the_same_masks_in_every_pass(dora):
    layer = trained(50, 40, dropout=0.25, dora=dora)
    x = torch.randn(30, 40, requires_grad=True)
    # An adapter that is the identity on a weight of zeros shows the masks.
    probe = QLoRALinear(torch.zeros(40, 40), rank=40, alpha=40, dropout=0.25)
    probe.lora_A.data = torch.eye(40)
    probe.lora_B.data = torch.eye(40)
    torch.manual_seed(1)
    masks = probe(torch.ones(30, 40)).detach()
    assert 0.2 < (masks == 0).float().mean() < 0.3
    assert masks.max() == pytest.approx(4 / 3)
    torch.manual_seed(1)
    assert_same_gradients(layer, x, checkpoint(layer, x, use_reentrant=False), dense(layer, x, x * masks))
    assert_close(layer.eval()(x), dense(layer, x), rtol=0, atol=1e-3)


def test_a_new_layer_computes_what_its_weight_does_in_any_type():
    linear = torch.nn.Linear(64, 8, dtype=torch.bfloat16)
    layer = QLoRALinear.from_linear(linear, dora=True)
    assert torch.equal(layer.dequantize(), QLoRALinear(linear.weight.float()).dequantize())
    assert layer(torch.randn(0, 3, 64)).shape == (0, 3, 8)
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    expected = (x.float() @ layer.dequantize().T + linear.bias).bfloat16()
    assert_close(layer(x), expected)
    layer.to(torch.bfloat16)(x).sum().backward()
    assert layer.lora_B.grad.dtype == torch.bfloat16
    assert layer.lora_B.grad.abs().sum() > 0


def test_state_is_saved_and_copied_like_any_modules(tmp_path):
    layer = trained(20, 64, dora=True)
    other = QLoRALinear(torch.ones(20, 64), torch.ones(20), dora=True)
    x = torch.ones(64)
    torch.save(layer.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert torch.equal(other(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_what_does_not_fit_is_refused_by_name():
    layer = trained(4, 6)
    for call, words in [
        (lambda: layer(torch.ones(2, 6, device="meta")), "meta.*CPU only"),
        (lambda: copy.deepcopy(layer).to("meta")(torch.ones(6)), "meta.*CPU only"),
        (lambda: layer(torch.ones(2, 4)), r"\[2, 4\].*6"),
        (lambda: QLoRALinear(torch.ones(4, 6), torch.ones(6)), "bias"),
        (lambda: QLoRALinear(torch.ones(4, 6), dropout=1), "dropout"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


FORK = """
import os, sys, torch, tightfit
torch.set_num_threads(2)
x = (torch.ones(512, 512) + 1).numpy()
packed = tightfit.quantize(x)
if os.fork() == 0:
    os._exit(0 if (packed.linear(x) == 2048).all() else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=120).returncode == 0


def test_thread_counts_and_calling_threads_change_no_bit():
    layer = trained(300, 200)
    x = torch.randn(70, 200)
    threads_before = torch.get_num_threads()

    def output(threads):
        torch.set_num_threads(threads)
        return layer(x)

    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(output, [1, 2, 3, 5] * 4)
    torch.set_num_threads(threads_before)
    assert all(torch.equal(first, other) for other in others)


MEASURE = """
import sys, numpy, torch, tightfit
from tightfit.torch import QLoRALinear

def peak():
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

def step(weight):
    QLoRALinear(weight, dora=True)(torch.ones(16, weight.shape[1], requires_grad=True)).sum().backward()

torch.set_num_threads(2)
step(torch.ones(64, 64))
before = peak()
step(tightfit.PackedTensor(numpy.fromfile(sys.argv[1], numpy.uint8)))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_dense_copy_of_the_weight_is_kept_or_made(tmp_path):
    side = 8192
    tightfit.quantize(torch.ones(side, side, dtype=torch.bfloat16)).data.tofile(tmp_path / "weight")
    growth = int(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "weight"]))
    print(f"dense {4 * side**2}, the layer and a step {growth}")
    assert side**2 / 2 < growth < 4 * side**2 / 5
