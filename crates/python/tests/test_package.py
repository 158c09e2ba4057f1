"""What works without PyTorch. These tests also run in an environment that lacks it."""

import fcntl
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tightfit


def test_the_command_is_installed_and_imports_neither_numpy_nor_torch():
    command = [Path(sys.executable).parent / "tightfit", "plan", "Llama-3.1-8B", "--budget", "1MB", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, json.loads(done.stdout)["params"]) == (3, 8_030_261_248)
    assert "tightfit._native" in done.stderr and "numpy" not in done.stderr and "torch" not in done.stderr


def test_a_plan_comes_back_whether_or_not_it_fits():
    options = {"method": "qlora", "targets": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 8}, "rslora": False}
    plan = tightfit.plan("Llama-3.1-8B", budget="64GB", **options)
    assert (plan["verdict"], plan["trainable_params"]) == ("fits", 32 * (16 * 8192 + 8 * 5120))
    assert tightfit.plan("Llama-3.1-8B", budget=10**6)["verdict"] == "wont_fit"


def test_a_bool_sets_a_flag_or_its_negative_or_is_refused():
    def peak(**options):
        plan = tightfit.plan("Llama-3.1-8B", method="qlora", budget="64GB", **options)
        # That part is measured, and so varies.
        return plan["peak_bytes"] - plan["components"]["process"]

    assert peak(double_quant=False) == peak(no_double_quant=True) > peak(double_quant=True) == peak()
    assert peak(streaming=True) == peak(streaming="on") < peak(streaming=False, checkpointing=False) == peak()
    with pytest.raises(tightfit.UsageError, match="--checkpoiting"):
        peak(checkpoiting=False)


def test_a_bool_overrides_a_config_file(fixtures, tmp_path):
    def train(out, **options):
        return tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / out, steps=3, **options)[
            "losses"
        ]

    config = tmp_path / "settings.toml"
    config.write_text("rslora = true\nno_shuffle = true\nno_double_quant = true\n")
    common = {"method": "qlora", "rank": 4, "lr": 0.01, "batch_size": 1}
    turned_off = {"rslora": False, "shuffle": True, "no_double_quant": False, "resume": False, "overwrite": True}
    assert train("off", config=config, **turned_off, **common) == train("plain", **common)
    assert train("on", config=config, **common) != train("plain", overwrite=True, **common)


def test_data_may_be_a_list(fixtures, tmp_path):
    rows = (fixtures / "chats.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    parts = [tmp_path / "a, b.jsonl", tmp_path / "c.jsonl"]
    parts[0].write_text("".join(rows[:1]), encoding="utf-8")
    parts[1].write_text("".join(rows[1:]), encoding="utf-8")
    whole = tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / "whole", steps=2)
    assert tightfit.train(fixtures / "llama", parts, tmp_path / "split", steps=2)["losses"] == whole["losses"]


def test_template_options_may_be_a_dict(fixtures, tmp_path):
    model = shutil.copytree(fixtures / "llama", tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{% if enable_thinking %}{{ title }}{{ tags }}{% endif %}" + template.read_text())
    variables = {"enable_thinking": False, "title": "true", "tags": ["a,b", 1]}
    tightfit.train(model, fixtures / "chats.jsonl", tmp_path / "out", steps=1, template_option=variables)
    assert json.loads((tmp_path / "out/tightfit.json").read_text())["prompting"]["template_options"] == variables


def test_failures_are_exceptions_that_name_the_cause(fixtures, tmp_path):
    with pytest.raises(tightfit.UsageError, match="--rnak"):
        tightfit.plan("7B", rnak=4)
    with pytest.raises(tightfit.Error, match="missing.jsonl"):
        tightfit.train(fixtures / "llama", tmp_path / "missing.jsonl", tmp_path / "out")
    with pytest.raises(tightfit.WillNotFit) as refusal:
        tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / "out", budget="1MB")
    assert refusal.value.plan["peak_bytes"] > 10**6


def test_a_quantized_model_trains_within_its_plan(fixtures, tmp_path, capsys):
    model, data = tmp_path / "-nf4", fixtures / "chats.jsonl"
    sizes = tightfit.quantize(fixtures / "llama", model)
    run = tightfit.train(model, data, tmp_path / "out", eval_data=data, steps=5, lr=0.01, system="--a, b")
    assert sizes["bytes_after"] < sizes["bytes_before"] and run["eval_loss_after"] < run["eval_loss_before"]
    assert run["peak_rss_bytes"] <= min(run["planned_peak_bytes"], tightfit.plan(model)["peak_bytes"])
    assert "step 5/5" in capsys.readouterr().err
    assert tightfit.train(config=tmp_path / "out/train.toml", out=tmp_path / "again")["losses"] == run["losses"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_saves_when_its_caller_is_stopped(fixtures, tmp_path, stop):
    script = "import sys, tightfit; tightfit.train(*sys.argv[1:], steps=10**6)"
    arguments = [sys.executable, "-c", script, fixtures / "llama", fixtures / "chats.jsonl", tmp_path]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as caller:
        next(line for line in caller.stderr if line.startswith("step "))
        caller.send_signal(stop)
        if stop == signal.SIGTERM:
            assert caller.wait() == -stop and (tmp_path / "adapter_model.safetensors").exists()
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (stop == signal.SIGINT)
    # The run holds this lock until it ends.
    fcntl.flock(os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    assert (tmp_path / "checkpoint.tightfit").exists() and (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(("quant", "bits", "error"), [("nf4", 4.13, 0.1), ("int4", 4.5, 0.1), ("int8", 8.13, 0.01)])
def test_arrays_pack_and_multiply(quant, bits, error):
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((256, 90), np.float32).T, random.standard_normal((2, 3, 256))
    packed = pickle.loads(pickle.dumps(tightfit.quantize(weight, quant=quant)))
    dense = packed.dequantize()
    assert packed.shape == (90, 256) and packed.bits_per_weight == pytest.approx(bits, abs=0.01)
    assert np.linalg.norm(dense - weight) < error * np.linalg.norm(weight)
    np.testing.assert_allclose(packed.linear(x), x @ dense.T, atol=1e-4, equal_nan=False)
    half = weight.astype(np.float16)
    assert np.array_equal(*(tightfit.quantize(values, quant=quant).data for values in (half, half.astype(np.float32))))


def test_arrays_are_not_copied_and_the_gil_is_released():
    weight, ticks, done = np.ones((4096, 4096), np.float32).T, [], threading.Event()
    tracemalloc.start()
    packed = tightfit.quantize(weight)
    assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 8
    tracemalloc.stop()
    assert tightfit.PackedTensor(packed.data).data is packed.data

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    # With so long an interval, the other thread runs only if the GIL is given up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    thread.start()
    try:
        before = len(ticks)
        packed.linear(weight[:256])
        assert len(ticks) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)


def test_bad_arrays_are_refused():
    packed = tightfit.quantize(np.ones((4, 6)))
    for call, words in [
        (lambda: tightfit.quantize(np.array([1.0, np.nan])), r"\[1\] is NaN"),
        (lambda: tightfit.quantize(np.ones(4), block_size=0), "block size"),
        (lambda: tightfit.quantize(np.ones(4), quant="nf5"), "nf5"),
        (lambda: packed.linear(np.ones(4)), "does not fit"),
        (lambda: tightfit.PackedTensor(packed.data[:-1]), "damaged"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_edited_bytes_give_a_tensor_or_an_error():
    random, data, accepted = np.random.default_rng(1), tightfit.quantize(np.ones((40, 60))).data, 0
    for _ in range(3000):
        edited = data.copy()
        edited[random.integers(200, size=2)] = random.choice(list(b'0123456789-"[],\n'), 2)
        try:
            tensor = tightfit.PackedTensor(edited)
        except ValueError:
            continue
        accepted += 1
        assert tensor.dequantize().shape == tensor.shape
    assert 0 < accepted < 3000


def test_the_first_format_opens(fixtures):
    packed = tightfit.PackedTensor(np.fromfile(fixtures / "stored/python-tensor-v1.bin", np.uint8))
    np.testing.assert_allclose(packed.dequantize(), np.linspace(-1, 1, 200).reshape(2, 100), atol=0.16)
