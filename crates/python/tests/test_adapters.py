"""What `save_adapter` writes gives the trained model back, in PEFT, in `load_adapter` and in the command."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tightfit
from tightfit.torch import AdamW4bit, QLoRALinear, convert, load_adapter, save_adapter

IDS = torch.arange(3, 12)[None]


def load(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)


def train(model):
    optimizer = AdamW4bit([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    for _ in range(3):
        model(IDS).logits.logsumexp(-1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def on_dequantized_base(model, dense, folder):
    """Gives `dense` the decoded weights of `model`, and has PEFT put the adapter in `folder` on it."""
    for name, layer in model.named_modules():
        if isinstance(layer, QLoRALinear):
            dense.get_submodule(name).weight.data = layer.dequantize()
    return PeftModel.from_pretrained(dense, folder).eval()


def export(adapter, out, *options):
    command = [sys.executable, "-m", "tightfit", "export", adapter, "--out", out, *options]
    return subprocess.run(command, capture_output=True, text=True)


def assert_refused(process, word):
    assert process.returncode != 0
    assert word in process.stderr


def assert_same_logits(one, other):
    assert_close(one(IDS).logits, other(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"quant": "fp4", "no_double_quant": True, "dora": True, "targets": "q_proj"}),
        ("gpt2", {"quant": "int4", "block_size": 16}),
        ("qwen2", {"quant": "int8", "block_size": "channel", "symmetry": "zero-point"}),
    ],
)
def test_an_export_merges_onto_the_weights_that_were_trained_against(fixtures, tmp_path, family, options):
    model = train(convert(load(fixtures / family), **options))
    save_adapter(model, tmp_path / "adapter")
    done = export(tmp_path / "adapter", tmp_path / "merged", "--dtype", "f32")
    assert done.returncode == 0, done.stderr
    assert_same_logits(load(tmp_path / "merged"), model)


def test_an_export_honours_the_record_that_the_candle_bridge_writes(fixtures, tmp_path):
    shutil.copytree(fixtures / "llama-adapter", tmp_path / "adapter")
    shutil.copy(fixtures / "stored/candle-record-v2.json", tmp_path / "adapter/tightfit.json")
    model = convert(load(fixtures / "llama"))
    load_adapter(model, tmp_path / "adapter")
    done = export(fixtures / "llama", tmp_path / "merged", "--adapter", tmp_path / "adapter", "--dtype", "f32")
    assert done.returncode == 0, done.stderr
    assert_same_logits(load(tmp_path / "merged"), model)


def test_the_command_refuses_what_it_cannot_reproduce(fixtures, tmp_path):
    save_adapter(convert(load(fixtures / "llama"), skip="up_proj"), tmp_path / "partly")
    assert_refused(export(tmp_path / "partly", tmp_path / "merged"), "up_proj")
    model = convert(load(fixtures / "llama"))
    model.model.norm.requires_grad_()
    save_adapter(model, tmp_path / "more")
    assert_refused(export(tmp_path / "more", tmp_path / "merged"), "all of `model.norm`")


def test_an_adapter_loads_only_onto_the_base_that_it_was_trained_on(fixtures, tmp_path):
    model = train(convert(load(fixtures / "llama"), skip="up_proj"))
    save_adapter(model, tmp_path / "ours")
    same = convert(load(fixtures / "llama"), skip="up_proj")
    load_adapter(same, tmp_path / "ours")
    assert_same_logits(same, model)

    tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / "command", method="qlora", steps=1)
    load_adapter(convert(load(fixtures / "llama")), tmp_path / "command")
    for folder, options, words in [
        ("ours", {}, "up_proj` was not nf4"),
        ("ours", {"skip": "up_proj", "quant": "int8"}, "was nf4.*is int8"),
        ("command", {"no_double_quant": True}, r"double-quantized.*is nf4 \(block 64\)"),
    ]:
        other = convert(load(fixtures / "llama"), **options)
        with pytest.raises(ValueError, match=f"(?i){words}"):
            load_adapter(other, tmp_path / folder)
        assert not other.model.layers[0].mlp.down_proj.lora_B.any()
        load_adapter(other, tmp_path / folder, allow_other_base=True)
        assert other.model.layers[0].mlp.down_proj.lora_B.any()


def test_an_adapter_is_refused_on_other_weights_of_the_same_shapes(fixtures, tmp_path):
    save_adapter(convert(load(fixtures / "llama")), tmp_path / "adapter")
    shutil.copytree(fixtures / "llama", tmp_path / "copy")
    load_adapter(convert(load(tmp_path / "copy")), tmp_path / "adapter")
    changed = load(fixtures / "llama")
    changed.model.norm.weight.data[0] += 1
    changed.save_pretrained(tmp_path / "copy")
    other = convert(load(tmp_path / "copy"))
    with pytest.raises(ValueError, match="copy has other weights"):
        load_adapter(other, tmp_path / "adapter")
    load_adapter(other, tmp_path / "adapter", allow_other_base=True)
    refusal = export(tmp_path / "copy", tmp_path / "merged", "--adapter", tmp_path / "adapter")
    assert_refused(refusal, "other weights")


def test_the_commit_of_a_hub_id_is_recorded(fixtures, tmp_path, monkeypatch):
    commit = "1" * 40
    cache = tmp_path / "hub"
    shutil.copytree(fixtures / "llama", cache / "models--org--tiny/snapshots" / commit)
    (cache / "models--org--tiny/refs").mkdir()
    (cache / "models--org--tiny/refs/v1").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    model = convert(load(fixtures / "llama"))
    save_adapter(model, tmp_path / "adapter", "org/tiny", revision="v1")
    assert json.loads((tmp_path / "adapter/tightfit.json").read_text())["base_revision"] == commit
    done = export(tmp_path / "adapter", tmp_path / "merged")
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_trained_norms_and_embeddings_are_saved(fixtures, tmp_path, family):
    model = convert(load(fixtures / family))
    for module in (model.model.embed_tokens, model.model.norm, model.model.layers[1].input_layernorm):
        module.requires_grad_()
    save_adapter(train(model), tmp_path / "first")
    assert_same_logits(on_dequantized_base(model, load(fixtures / family), tmp_path / "first"), model)
    # What was loaded is saved again.
    for source, destination in [("first", "second"), ("second", "third")]:
        loaded = convert(load(fixtures / family))
        load_adapter(loaded, tmp_path / source)
        assert_same_logits(loaded, model)
        save_adapter(loaded, tmp_path / destination)


@pytest.mark.parametrize("trains_head", [False, True])
def test_a_wrapped_classifier_is_saved_under_its_own_names_with_its_head(fixtures, tmp_path, trains_head):
    model = convert(load(fixtures / "llama", AutoModelForSequenceClassification), targets="q_proj")
    model.score.requires_grad_(trains_head)
    save_adapter(torch.compile(nn.DataParallel(train(model)), backend="eager"), tmp_path)
    new_head = load(fixtures / "llama", AutoModelForSequenceClassification)
    assert_same_logits(on_dequantized_base(model, new_head, tmp_path), model)


def test_batch_statistics_are_saved(tmp_path):
    def network():
        torch.manual_seed(0)
        # To PEFT, the name `1` also stands for `3.1`.
        return nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.LayerNorm(8)))

    model = convert(network())
    x = torch.randn(4, 8)
    model(x)
    save_adapter(model.eval(), tmp_path)
    loaded = convert(network()).eval()
    load_adapter(loaded, tmp_path)
    assert_close(loaded(x), model(x))
    assert_close(on_dequantized_base(model, network(), tmp_path)(x), model(x))


def test_what_an_adapter_cannot_hold_is_refused_and_the_old_one_stays(fixtures, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    model = convert(load(fixtures / "qwen2"))
    save_adapter(model, tmp_path)
    before = files()
    train(model)
    model.model.norm.requires_grad_()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="model.norm.weight.*NaN"):
        save_adapter(model, tmp_path)
    model.model.layers[0].self_attn.q_proj.bias.requires_grad_()
    with pytest.raises(ValueError, match="layers.0.self_attn.q_proj.bias` is trained"):
        save_adapter(model, tmp_path)
    assert files() == before
