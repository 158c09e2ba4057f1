"""Converted models from transformers, against PEFT and under transformers' `Trainer`."""

import weakref

import pytest
import torch
from references import in_peft, load, move_adapters
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from tightfit.torch import AdamW4bit, convert, load_adapter


@pytest.mark.parametrize(("run", "adapter"), [("qlora", "llama-adapter"), ("qdora", "llama-dora")])
def test_a_converted_model_has_the_gradients_of_peft_on_bitsandbytes(fixtures, rows, run, adapter):
    model = convert(load(fixtures / "llama"), no_double_quant=True)
    expected = load_file(fixtures / "llama-expected.safetensors")
    load_adapter(model, fixtures / adapter)
    rows = [{key: torch.tensor(values) for key, values in row.items()} for row in rows]
    targets = sum((row["labels"][1:] >= 0).sum() for row in rows)
    loss = 0
    for row in rows:
        output = model(input_ids=row["input_ids"][None], labels=row["labels"][None], num_items_in_batch=targets)
        loss = loss + output.loss
    loss.backward()
    assert_close(loss, expected[f"{run}.loss"])
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(trained) == (42 if run == "qdora" else 28)
    for name, parameter in trained.items():
        theirs = expected[f"{run}.{name}.weight"]
        assert_close(parameter.grad, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


@pytest.mark.parametrize(("family", "targets"), [("qwen2", "q_proj,down_proj"), ("gpt2", "all-linear")])
def test_peft_loads_a_saved_adapter(fixtures, family, targets):
    model = load(fixtures / family)
    dense = [weakref.ref(weight) for name, weight in model.named_parameters() if name.endswith("_proj.weight")]
    convert(model, rank=3, targets=targets, dora=True, rslora=True, quant="int8")
    assert dense
    assert all(weight() is None for weight in dense), "a dense weight was not freed"

    reference = in_peft(move_adapters(model), fixtures / family)
    ids = torch.arange(9)[None]
    assert_close(model(ids).logits, reference(ids).logits, rtol=0, atol=1e-4)


def test_shared_layers_stay_shared_and_tied_or_skipped_ones_dense():
    shared = torch.nn.Linear(8, 8)
    embedding = torch.nn.Embedding(5, 8)
    model = torch.nn.Sequential(embedding, shared, shared, torch.nn.Linear(8, 8), torch.nn.Linear(8, 5))
    model[4].weight = embedding.weight
    convert(model, targets="2", skip="3")
    assert model[1] is model[2]
    assert model[1].rank == 16
    assert type(model[3]) is type(model[4]) is torch.nn.Linear
    assert model[4].weight is embedding.weight
    with pytest.raises(AttributeError, match="skip"):
        _ = model[1].weight


def test_a_refusal_leaves_the_model_as_it_was(fixtures):
    model = load(fixtures / "llama")
    for options, words in [({"targets": ["q_proj", "v_porj"]}, "v_porj.*v_proj"), ({"quant": "nf5"}, "nf5")]:
        with pytest.raises(ValueError, match=words):
            convert(model, **options)
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match="layers.1.mlp.up_proj.*NaN"):
        convert(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(ValueError, match="shape"):
        load_adapter(convert(load(fixtures / "qwen2")), fixtures / "llama-adapter")


def test_transformers_trainer_trains_and_resumes(fixtures, rows, tmp_path):
    def train(out, resume=None):
        torch.manual_seed(0)
        model = convert(load(fixtures / "llama"), rank=64, dropout=0.1)
        options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 1, "activation_checkpointing": True}
        arguments = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **options)
        trainer = Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(AdamW4bit, {"lr": 0.01}))
        trainer.train(resume)
        return model.state_dict()

    whole = train(tmp_path / "whole")
    resumed = train(tmp_path / "resumed", tmp_path / "whole/checkpoint-3")
    assert whole["model.layers.0.mlp.up_proj.lora_B"].abs().min() > 0
    assert_close(resumed, whole, rtol=0, atol=0)
