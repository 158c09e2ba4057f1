"""Converted layers among PyTorch's own modules and tools."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.testing import assert_close

from tightfit.torch import AdamW4bit, QLoRALinear, convert


def network(seed=0):
    torch.manual_seed(seed)
    return convert(nn.Sequential(nn.Linear(64, 80), nn.ReLU(), nn.Linear(80, 8)), rank=4)


def adapters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def move_adapters(model):
    for parameter in adapters(model):
        parameter.data += torch.randn_like(parameter) / 10


def dense_twin(model, original):
    """Gives `original` each weight that `model` packed, decoded and with its adapter merged, and returns it."""
    for name, layer in model.named_modules():
        if isinstance(layer, QLoRALinear):
            original.get_submodule(name).weight.data = layer.dequantize() + layer.scale * layer.lora_B @ layer.lora_A
    return original


def assert_is_average(average, model, update, weight_of_newest):
    """Checks that each call of `update` moves the adapters of `average` towards those of `model`, and nothing else."""
    expected = copy.deepcopy(model)
    for _ in range(3):
        move_adapters(model)
        update()
        for mean, newest in zip(adapters(expected), adapters(model), strict=True):
            mean.data.lerp_(newest.data, weight_of_newest)
    assert torch.equal(average[0].packed_weight, model[0].packed_weight)
    x = torch.randn(5, 64)
    assert_close(average(x), expected(x))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        {"multi_avg_fn": get_ema_multi_avg_fn(0.9)},
        {"avg_fn": get_ema_avg_fn(0.9)},
        {"avg_fn": lambda mean, newest, _: torch.lerp(mean, newest, 0.1)},
    ],
)
def test_an_averaged_model_averages_the_adapters_and_keeps_the_base(rule, use_buffers):
    model = pickle.loads(pickle.dumps(network())).to("cpu", torch.float32)
    averaged = AveragedModel(model, use_buffers=use_buffers, **rule)
    averaged.update_parameters(model)
    assert_is_average(averaged.module, model, lambda: averaged.update_parameters(model), 0.1)


def scale_and_add(means, newest):
    for mean, value in zip(means, newest, strict=True):
        mean.data.mul_(0.9).add_(value.data, alpha=0.1)


def assign(means, newest):
    for mean, value in zip(means, newest, strict=True):
        mean.data = 0.9 * mean.data + 0.1 * value.data


@pytest.mark.parametrize(
    "rule", [scale_and_add, assign, lambda means, newest: torch._foreach_lerp_(means, newest, 0.1)]
)
def test_an_average_written_by_hand_keeps_the_base(rule):
    model = network()
    average = network()

    @torch.no_grad()
    def update():
        rule(list(average.parameters()), list(model.parameters()))

    assert_is_average(average, model, update, 0.1)
    with pytest.raises(ValueError, match="cannot be averaged with another"), torch.no_grad():
        rule(list(average.parameters()), list(network(seed=1).parameters()))


def test_a_state_dict_holds_ordinary_tensors():
    assert {type(tensor) for tensor in network().state_dict().values()} == {torch.Tensor}


def test_a_stored_model_and_optimizer_go_on_training(fixtures):
    stored = torch.load(fixtures / "stored/pytorch-v1.pt", weights_only=True)
    model = network()
    optimizer = AdamW4bit(model.parameters())
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    model(stored["x"]).square().mean().backward()
    optimizer.step()
    assert_close(model(stored["x"]), stored["y_after_next_step"])


RANK = """
import sys, torch, torch.distributed as distributed, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from tightfit.torch import convert

rank = int(sys.argv[1])
folder = sys.argv[2]
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(convert(torch.nn.Sequential(torch.nn.Linear(64, 8))))
state = get_model_state_dict(model)
dcp.async_save(state, checkpoint_id=f"{folder}/checkpoint").result()
dcp.load(state, checkpoint_id=f"{folder}/checkpoint")
set_model_state_dict(model, state)
y = model(torch.ones(64))
y.sum().backward()
print(y.tolist(), model.module[0].lora_B.grad.sum().item())
distributed.destroy_process_group()
"""


def test_data_parallel_ranks_get_one_base(tmp_path):
    commands = ([sys.executable, "-c", RANK, str(rank), tmp_path] for rank in range(2))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    first, second = (rank.communicate(timeout=300)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert first == second != b""


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("skip", [(), r"encoder\.layers\.0\..*"])
def test_pytorchs_transformer_evaluates_with_its_adapters(skip):
    torch.manual_seed(0)
    original = nn.Transformer(16, 2, 2, 1, 32, dropout=0.0, batch_first=True)
    model = convert(copy.deepcopy(original), skip=skip)
    move_adapters(model)
    source = torch.randn(2, 5, 16)
    target = torch.randn(2, 3, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        expected = dense_twin(model, original).eval()(source, target, **masks)
        assert_close(model.eval()(source, target, **masks), expected, rtol=0, atol=1e-4)


def test_an_encoder_layer_evaluates_with_a_layer_that_was_replaced_by_hand():
    original = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    layer = copy.deepcopy(original)
    x = torch.randn(2, 5, 16)
    layer.linear2 = QLoRALinear.from_linear(layer.linear2)
    move_adapters(layer.linear2)
    with torch.no_grad():
        assert_close(layer(x), dense_twin(layer, original)(x), rtol=0, atol=1e-4)


def test_layers_whose_weights_pytorch_reads_stay_dense():
    attention = nn.MultiheadAttention(8, 2)
    loss = nn.LinearCrossEntropyLoss(8, 5)
    attention.out_proj = nn.Linear(8, 8)
    model = convert(nn.ModuleList([nn.Linear(8, 8), attention, loss]))
    x = model[0](torch.randn(3, 8))
    loss(attention(x, x, x)[0], torch.arange(3)).backward()
    assert model[0].lora_B.grad.abs().sum() > 0
