#!/usr/bin/env python3
"""Times the CPU kernels of PyTorch, bitsandbytes and torchao, and prints their median rates as one JSON object."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import bitsandbytes as bnb
import torch
import torchao.optim

SIDE = 4096


def seconds(work: Callable[[], object], runs: int = 5) -> float:
    """The median time of `work`."""
    # torchao compiles during its first steps, so those are not timed.
    work()
    work()
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def optimizer_rate(make: Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]) -> float:
    """The millions of weights that an optimizer updates in a second."""
    parameter = torch.nn.Parameter(torch.randn(SIDE, SIDE))
    parameter.grad = torch.randn(SIDE, SIDE)
    return SIDE * SIDE / seconds(make([parameter]).step) / 1e6


def main() -> None:
    weight = torch.randn(SIDE, SIDE)
    functional = bnb.functional
    packed, state = functional.quantize_4bit(weight, quant_type="nf4")
    million_weights = weight.numel() / 1e6
    rates = {
        "nf4_quantize_melem_s": million_weights / seconds(lambda: functional.quantize_4bit(weight, quant_type="nf4")),
        "nf4_dequantize_melem_s": million_weights / seconds(lambda: functional.dequantize_4bit(packed, state)),
    }
    for rows in (1, 16, 256):
        x = torch.randn(rows, SIDE)
        gflop = 2 * rows * SIDE * SIDE / 1e9
        rates[f"nf4_matmul_{rows}_gflops"] = gflop / seconds(partial(bnb.matmul_4bit, x, packed.t(), state))
        rates[f"f32_matmul_{rows}_gflops"] = gflop / seconds(partial(torch.matmul, x, weight.T))
    rates["adamw32_fused_melem_s"] = optimizer_rate(lambda p: torch.optim.AdamW(p, fused=True))
    rates["adamw8_bitsandbytes_melem_s"] = optimizer_rate(bnb.optim.AdamW8bit)
    rates["adamw4_torchao_melem_s"] = optimizer_rate(torchao.optim.AdamW4bit)
    if "--with-tightfit" in sys.argv:
        from tightfit.torch import AdamW4bit

        rates["adamw4_tightfit_melem_s"] = optimizer_rate(AdamW4bit)
    print(json.dumps({name: round(rate, 2) for name, rate in rates.items()}))


if __name__ == "__main__":
    main()
