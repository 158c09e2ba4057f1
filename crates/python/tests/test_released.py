"""The first release's Python programs still work. `crates/released/README.md` says where they come from."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tightfit

REPOSITORY = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def working_folder(fixtures, tmp_path, monkeypatch):
    """Holds the example data, and a tiny random model in a folder with the name that the programs open."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY / "examples", "examples")
    shutil.copytree(fixtures / "llama", MODEL)
    model = AutoModelForCausalLM.from_pretrained(fixtures / "llama")
    # The PyTorch program draws token ids below 1,000.
    # With the fixture's own seed, which an earlier test may have left, the new rows would repeat the old ones.
    torch.manual_seed(1)
    model.resize_token_embeddings(1000, mean_resizing=False)
    model.save_pretrained(MODEL)


def run(name):
    """Runs a program, and returns its variables."""
    return runpy.run_path(str(REPOSITORY / "crates/released/vendor" / name))


def test_commands_as_functions():
    variables = run("python_commands.py")
    assert variables["plan"]["params"] == 8_030_261_248
    assert len(variables["run"]["losses"]) == 10


def test_arrays():
    assert run("python_arrays.py")["packed"].shape == (512, 256)


def test_pytorch():
    run("python_pytorch.py")
    assert Path("out/pytorch/adapter_model.safetensors").exists()


def test_peft_loads_what_training_wrote():
    tightfit.train(MODEL, "examples/tickets-train.jsonl", "out/tickets", steps=1, shuffle=False)
    assert run("python_peft.py")["model"].peft_config["default"].r == 16
