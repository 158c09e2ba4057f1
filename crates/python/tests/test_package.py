"""The command and packed arrays. These tests run in an environment that lacks PyTorch."""

import json
import os
import pickle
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
