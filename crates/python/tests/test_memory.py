"""The resident memory that loading, the chunked loss and recomputation save, each in a process of its own.

Run as a script, this file takes one measurement and prints its bytes.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tightfit.torch import from_pretrained

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TOKENS = 1024


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(work):
    """How far the process's peak rises during `work`."""
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def measure(folder, tokens, saved_dtype="float32", **options):
    """Measures a step on so many tokens, or with none, the loading."""
    torch.set_num_threads(1)
    if tokens == 0:
        return growth(lambda: from_pretrained(folder, **options))
    model = from_pretrained(folder, saved_dtype=getattr(torch, saved_dtype), use_cache=False, **options).train()
    ids = torch.arange(tokens)[None] % model.config.vocab_size
    model(ids[:, :16], labels=ids[:, :16]).loss.backward()
    return growth(lambda: model(ids, labels=ids).loss.backward())


def measured(folder, tokens, **options):
    arguments = json.dumps({"folder": str(folder), "tokens": tokens, **options})
    size = int(subprocess.check_output([sys.executable, __file__, arguments]))
    print(f"{arguments}: {size / 1e6:.0f} MB")
    return size


def save_model(folder, width, layers, vocabulary):
    """Saves a random model in float32, and returns its bytes."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes))
    model.save_pretrained(folder)
    return 4 * model.num_parameters()


def test_loading_holds_no_float_copy_and_maps_no_file(tmp_path):
    floats = save_model(tmp_path, width=512, layers=24, vocabulary=256)
    assert floats / 8 < measured(tmp_path, 0, rank=1) < floats / 3


def test_the_chunked_loss_takes_less_than_the_logits_would(tmp_path):
    vocabulary = 32768
    save_model(tmp_path, width=32, layers=1, vocabulary=vocabulary)
    logits = 4 * TOKENS * vocabulary
    assert measured(tmp_path, TOKENS) < logits / 2
    assert measured(tmp_path, TOKENS, chunked_loss=False) > 2 * logits


def test_recomputation_keeps_little_more_than_the_products(tmp_path):
    width, layers = 128, 48
    save_model(tmp_path, width, layers, vocabulary=256)
    # A block's seven products have 13 values for each of the hidden state's.
    products = 4 * TOKENS * layers * 13 * width
    assert measured(tmp_path, TOKENS, rank=1, recompute=False) > 1.7 * products
    assert measured(tmp_path, TOKENS, rank=1) < 1.3 * products
    assert measured(tmp_path, TOKENS, rank=1, saved_dtype="bfloat16") < 0.8 * products


if __name__ == "__main__":
    print(measure(**json.loads(sys.argv[1])))
