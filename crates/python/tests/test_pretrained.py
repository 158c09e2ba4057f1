"""`from_pretrained`, against loading in floats and converting, and against PEFT."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from references import assert_near, gradients, in_peft, load, move_adapters
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tightfit
from tightfit.torch import QLoRALinear, convert, from_pretrained, save_adapter

FAMILIES = ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"]


def assert_same_as_converted(folder, **options):
    torch.manual_seed(0)
    ours = from_pretrained(folder, **options)
    torch.manual_seed(0)
    converted = convert(load(folder), **options)
    assert_close(ours.state_dict(), converted.state_dict(), rtol=0, atol=0)
    assert [each.requires_grad for each in ours.parameters()] == [each.requires_grad for each in converted.parameters()]
    assert ours.generation_config == converted.generation_config
    assert ours.config.to_dict() | {"_name_or_path": ""} == converted.config.to_dict() | {"_name_or_path": ""}
    return ours


def edited_copy(source, folder, edit):
    """Copies a model, and lets `edit` change its tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_as_it_converts_and_trains_as_in_peft(fixtures, family):
    model = move_adapters(assert_same_as_converted(fixtures / family)).train()
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    reference = in_peft(model, fixtures / family)
    ids = torch.arange(40).view(2, 20)
    losses = []
    for each in (model, reference):
        torch.manual_seed(0)
        losses.append(each(input_ids=ids, labels=ids.masked_fill(ids % 3 == 0, -100)).loss)
    assert_close(*losses)
    torch.autograd.backward(losses)
    assert_near(gradients(model), gradients(reference))
    answers = [
        each.eval().generate(input_ids=ids[:1], max_new_tokens=5, do_sample=False) for each in (model, reference)
    ]
    assert torch.equal(*answers)


def test_the_options_of_convert_apply(fixtures):
    options = {"rank": 3, "dora": True, "targets": "q_proj", "skip": "down_proj", "quant": "int8", "block_size": 32}
    assert_same_as_converted(fixtures / "llama", **options)


def test_a_hub_id_and_a_revision_are_found_in_the_cache(fixtures, tmp_path):
    commit = "1" * 40
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(fixtures / "llama-biased", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    model = from_pretrained("someone/tiny", cache_dir=tmp_path, revision="v2", rank=0, attn_implementation="eager")
    assert (model.name_or_path, model.config._attn_implementation) == ("someone/tiny", "eager")
    assert_close(model.state_dict(), convert(load(fixtures / "llama-biased"), rank=0).state_dict(), rtol=0, atol=0)


def test_files_without_the_prefix_and_in_pytorchs_format_load(fixtures, tmp_path):
    tensors = load_file(fixtures / "gpt2/model.safetensors")
    shutil.copy(fixtures / "gpt2/config.json", tmp_path)
    torch.save(
        {key.removeprefix("transformer."): each for key, each in tensors.items()}, tmp_path / "pytorch_model.bin"
    )
    assert_same_as_converted(tmp_path)


def test_a_classifier_loads_in_bfloat16(fixtures):
    model_class = transformers.AutoModelForSequenceClassification
    model = from_pretrained(fixtures / "llama", model_class=model_class, dtype=torch.bfloat16, num_labels=3).train()
    assert isinstance(model.model.layers[0].mlp.up_proj, QLoRALinear)
    output = model(torch.arange(9)[None], labels=torch.tensor([2]))
    output.loss.backward()
    assert (output.logits.shape, output.logits.dtype) == ((1, 3), torch.bfloat16)
    assert model.model.layers[0].mlp.up_proj.lora_B.grad.abs().sum() > 0


def test_the_model_is_pickled_and_its_adapter_is_exported(fixtures, tmp_path):
    model = pickle.loads(pickle.dumps(move_adapters(from_pretrained(fixtures / "llama"))))
    save_adapter(model, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
    tightfit.export(tmp_path / "adapter", tmp_path / "merged", dtype="f32")
    ids = torch.arange(9)[None]
    assert_close(load(tmp_path / "merged")(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


def test_bad_options_and_files_are_refused_by_name(fixtures, tmp_path):
    llama = fixtures / "llama"
    key = "model.layers.1.mlp.up_proj.weight"
    with_nan = edited_copy(llama, tmp_path / "nan", lambda tensors: tensors[key][3].fill_(torch.nan))
    cut = edited_copy(llama, tmp_path / "cut", lambda tensors: tensors.update({key: tensors[key][1:].clone()}))
    without = edited_copy(llama, tmp_path / "without", lambda tensors: tensors.pop(key))
    for folder, options, words in [
        (with_nan, {}, "layers.1.mlp.up_proj.*NaN"),
        (cut, {}, r"layers.1.mlp.up_proj.*\[127, 64\].*\[128, 64\]"),
        (without, {}, "no weight for `model.layers.1.mlp.up_proj`"),
        (fixtures / "llama-nf4", {}, "already quantized, by bitsandbytes"),
        (fixtures / "llama-adapter", {}, "load_adapter"),
        (llama, {"targets": "v_porj"}, "v_porj.*v_proj"),
        (llama, {"quantization_config": {}}, "`quant`"),
        (tmp_path / "absent", {"quant": "nf5"}, "nf5"),
        (tmp_path / "absent", {"saved_dtype": "bf16"}, "saved_dtype"),
    ]:
        with pytest.raises(ValueError, match=words):
            from_pretrained(folder, **options)
    with pytest.raises(TypeError, match="rnak"):
        from_pretrained(llama, rnak=4)
    assert transformers.modeling_utils.safe_open.__name__ == "safe_open"


def test_both_of_transformers_names_for_the_type_are_honoured(fixtures):
    for name in ["dtype", "torch_dtype"]:
        model = from_pretrained(fixtures / "llama", **{name: torch.bfloat16})
        assert model.get_input_embeddings().weight.dtype == torch.bfloat16
